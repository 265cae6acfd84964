"""The files that a command writes, and its standard output, beside a program that may do anything."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TextIO

import click

import treadle


def check(program: str, schedule: Path | None, page: Path | None = None) -> None:
    """Before the program runs, so that a slip in the command costs no time."""
    from treadle import schedule_file
    from treadle.explain.page import replacing
    from treadle.support import files

    for path in filter(None, (schedule, page)):
        if files.is_same(path, program):
            raise click.UsageError(f"cannot write {path}: it is the program")
    if schedule and page and files.is_same(schedule, page) and not page.is_char_device():
        raise click.UsageError(f"cannot write both the page and the schedules to {page}")
    try:
        if schedule:
            schedule_file.check_destination(schedule)
        if page:
            files.check(page, partial(replacing, ""))
    except treadle.TreadleError as error:
        raise click.UsageError(str(error)) from None


def saved(save: Callable[[], None]) -> bool:
    """Whether `save` succeeded. If not, this has said why."""
    try:
        save()
    except treadle.TreadleError as error:
        click.echo(f"Error: {error}", err=True)
        return False
    return True


def own_stdout(alone: bool) -> TextIO:
    """Standard output, whatever the program does to `sys.stdout`.

    If it is to be ours `alone`, all else goes to stderr from here on: native code, children and exit handlers too.
    """
    output = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")  # noqa: SIM115
    if alone:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
    return output


def print_to(output: TextIO, show: Callable[[], None]) -> None:
    """A reader that has had enough, such as `head`, is no failure."""
    with contextlib.suppress(OSError, ValueError):  # the program may have closed it
        sys.stdout.flush()
    # On a closed pipe, rich exits by itself.
    with contextlib.suppress(BrokenPipeError, SystemExit), output, contextlib.redirect_stdout(output):
        show()
