"""Runs the user's program, with `import triton` giving treadle."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import click

import treadle
from treadle.compat import alias


def _prepare(target: str | None, module: bool, program: Sequence[str]) -> None:
    """Check the command line, and set the environment that the program and its children inherit."""
    if not module and not Path(program[0]).exists():
        raise click.UsageError(f"there is no file {program[0]!r}")
    if target := target or os.environ.get("TREADLE_TARGET"):
        from treadle.runtime.targets import checked

        try:
            os.environ["TREADLE_TARGET"] = checked(target)
        except treadle.TreadleError as error:
            raise click.UsageError(str(error)) from None
    os.environ.update(alias.environment())


def run_instead(target: str | None, module: bool, program: Sequence[str]) -> None:
    """Run it in the place of this process."""
    _prepare(target, module, program)
    flags = ["-m"] if module else []
    os.execv(sys.executable, [sys.executable, *flags, *program])


def _run(target: str | None, module: bool, program: Sequence[str]) -> None:
    _prepare(target, module, program)
    alias.install()
    sys.argv = list(program)
    sys.path.insert(0, os.getcwd() if module else str(Path(program[0]).resolve().parent))
    if module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")


def run_here(target: str | None, module: bool, program: Sequence[str]) -> int | str | None:
    """Run it inside this process, for the commands that watch its launches, and give its exit status.

    What it launched until it failed is still worth a report.
    """
    process = os.getpid()
    status = _outcome(target, module, program)
    if os.getpid() != process:  # a fork of the program's, which has come to its end
        sys.exit(status)
    return status


def _outcome(target: str | None, module: bool, program: Sequence[str]) -> int | str | None:
    """Also shows how the program failed, if it did."""
    try:
        _run(target, module, program)
    except SystemExit as ending:
        return ending.code
    except KeyboardInterrupt:
        return 130
    except click.UsageError:
        raise
    except treadle.TreadleError as error:
        click.echo(f"Error: {error}", err=True)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0
