"""`treadle compare`: starts the program, and reports what its processes have recorded."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import msgspec

import treadle
from treadle.cli import environment, outputs
from treadle.compare import page, records, report, terminal
from treadle.compare.records import Settings
from treadle.compare.report import Report
from treadle.compat.beside import loading
from treadle.support import files


def check(program: str, html: Path | None) -> None:
    """Before the program runs, so that a slip costs no time."""
    if loading.installed() is None:
        raise click.UsageError("there is no Triton to compare with: pip install triton")
    if html and files.is_same(html, program):
        raise click.UsageError(f"cannot write {html}: it is the program")
    try:
        if html:
            files.check(html, partial(page.replacing, ""))
    except treadle.TreadleError as error:
        raise click.UsageError(str(error)) from None


def compare(command: list[str], typed: Sequence[str], settings: Settings, replays: Path, quiet: bool) -> Report:
    """If the program is to be `quiet`, its output goes to stderr."""
    with tempfile.TemporaryDirectory(prefix="treadle-compare-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        records.write_settings(folder, settings)
        # Inductor's own cache would keep it from tuning, and so Triton from being timed on each configuration.
        variables = {records.VARIABLE: name, "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
        status = _run(command, os.environ | variables, quiet)
        kernels, devices = report.gather(folder, settings)
        report.keep_replays(kernels, replays)
    for kernel in kernels:
        if kernel.place.startswith(name):
            kernel.place = "made by Inductor"
    ours, theirs = sum(kernel.treadle_us or 0 for kernel in kernels), sum(kernel.triton_us or 0 for kernel in kernels)
    return Report(
        command=os.fsencode(shlex.join(typed)).decode(errors="replace"),
        program_status=status,
        treadle=treadle.__version__,
        triton=environment.tritons_version(),
        devices=devices,
        kernels=kernels,
        speedup=theirs / ours if ours else None,
        untimed_launches=sum(case.launches for kernel in kernels for case in kernel.cases if not case.treadle_us),
    )


def _run(command: list[str], variables: dict[str, str], quiet: bool) -> int:
    """A server ends by Ctrl-C, which reaches it from the terminal, or by SIGTERM, which is passed on."""
    try:
        process = subprocess.Popen(command, env=variables, stdout=2 if quiet else None)
    except OSError as error:
        raise click.UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: process.terminate())
    try:
        status = process.wait()
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return status if status >= 0 else 128 - status  # as a shell tells of a signal


def publish(found: Report, as_json: bool, html: Path | None) -> None:
    """A page that cannot be saved makes the comparison incomplete."""
    if html and not outputs.saved(partial(files.update, html, partial(page.replacing, page.render(found)))):
        found.status = found.status or report.INCOMPLETE
    if as_json:
        show = partial(click.echo, msgspec.json.format(msgspec.json.encode(found)).decode())
    else:
        show = partial(terminal.show, found)
    outputs.print_to(outputs.own_stdout(alone=False), show)
