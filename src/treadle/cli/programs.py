"""Runs the user's program, with `import triton` giving treadle."""

from __future__ import annotations

import codecs
import os
import runpy
import shutil
import signal
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

import click

import treadle
from treadle.compat import alias, children


def command_for(module: bool, program: Sequence[str]) -> list[str]:
    """The command that starts a module, a Python file, another file, or a program on the PATH."""
    name, *arguments = program
    path = Path(name)
    if module:
        return [sys.executable, "-m", *program]
    if not path.is_file():
        # A checkout of vLLM has a folder `vllm`, which is not what `vllm serve` means.
        if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
            return [found, *arguments]
        if not path.exists():
            raise click.UsageError(f"there is no file {name!r}, and no such command")
        return [sys.executable, *program]
    if interpreter := _interpreter_of(path):
        return [*interpreter, *program]
    return [str(path.absolute()), *arguments]


def _interpreter_of(path: Path) -> list[str]:
    """Python's files run in this Python, whichever their first line names."""
    if path.suffix == ".py":
        return [sys.executable]
    try:
        with path.open("rb") as file:
            first = file.readline(4096).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise click.UsageError(f"cannot read {path}: {error.strerror}") from None
    if first.startswith(b"\x7fELF"):
        return []
    if first.startswith(b"#!") and b"python" not in first:
        return os.fsdecode(first[2:]).strip().split(maxsplit=1)
    return ["/bin/sh"] if path.suffix == ".sh" else [sys.executable]


def prepare(target: str | None) -> None:
    """Set the environment that the program and its children inherit."""
    if target := target or os.environ.get("TREADLE_TARGET"):
        from treadle.runtime.targets import checked

        try:
            os.environ["TREADLE_TARGET"] = checked(target)
        except treadle.TreadleError as error:
            raise click.UsageError(str(error)) from None
    if path := os.environ.get("PYTHONPATH"):  # the program may change the directory
        os.environ["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in path.split(os.pathsep) if entry)
    children.inherit()


def run_instead(target: str | None, module: bool, program: Sequence[str]) -> None:
    """Run it in the place of this process."""
    command = command_for(module, program)
    prepare(target)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell's pipelines would inherit that
    try:
        os.execv(command[0], command)
    except OSError as error:
        raise click.UsageError(f"cannot run {command[0]}: {error.strerror}") from None


def _run(target: str | None, module: bool, program: Sequence[str]) -> None:
    if not module and not Path(program[0]).exists():
        raise click.UsageError(f"there is no file {program[0]!r}")
    prepare(target)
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
