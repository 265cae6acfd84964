"""Prints the report of `treadle selftest`."""

from __future__ import annotations

import platform
import textwrap

import click

import treadle
from treadle.abi.options import Options
from treadle.cli.environment import hardware
from treadle.runtime import drivers, targets
from treadle.runtime.errors import DriverError
from treadle.selftest.running import Setup, run_checks
from treadle.targets import target_named


def report(simulated: str | None, time_limit: float, part: str) -> bool:
    """Whether all checks pass."""
    try:
        setups = _setups(simulated)
    except DriverError as error:
        raise click.ClickException(f"{error}. Without a GPU, name a target with --simulate") from None
    except treadle.TreadleError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"treadle {treadle.__version__}, Python {platform.python_version()}, {platform.platform()}")
    for name, fact in hardware().items():
        click.echo(f"  {name:<10} {fact}")
    faults = []
    for setup in setups:
        option = ", with TREADLE_UNVERIFIED=1" if setup.unverified else ""
        click.echo(f"\n{setup.target}{option}, {'on the GPU' if setup.on_gpu else 'simulated'}")
        for name, fault, seconds in run_checks(setup, time_limit, part):
            click.echo(f"  {'FAILED' if fault else 'ok':<6} {seconds:4.1f} s  {name}")
            if fault:
                click.echo(textwrap.indent(fault, " " * 9))
            faults.append(fault)
    if not faults:
        raise click.ClickException(f"no check has {part!r} in its name")
    click.echo(f"\n{faults.count('')} of {len(faults)} checks passed")
    return not any(faults)


def _setups(simulated: str | None) -> list[Setup]:
    """A GPU that runs another chip's code, by TREADLE_TARGET, lacks that chip's own instructions."""
    device = None if simulated else drivers.device(0)
    usual = Setup(simulated or targets.target_for(device), on_gpu=device is not None)
    plain, daring = (target_named(usual.target).configured(Options(unverified=on)).machine for on in (False, True))
    has_more = plain != daring and (device is None or device.target == usual.target)
    return [usual, usual._replace(unverified=True)] if has_more else [usual]
