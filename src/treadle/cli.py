"""The `treadle` command."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import click

import treadle
from treadle.compat import alias


@click.group()
@click.version_option(treadle.__version__, prog_name="treadle")
def main() -> None:
    """Run unmodified Triton programs on treadle's compiler."""


def program_command(function: Callable[..., None]) -> click.Command:
    """A subcommand that takes `target`, `module` and `program`. All after the program's name is the program's own."""
    parameters = (
        click.option(
            "--target", help="cpu, sm80, sm90, gfx942, ... With CPU tensors, a GPU's name simulates that GPU."
        ),
        click.option("-m", "module", is_flag=True, help="PROGRAM is a module's name, as for `python -m`."),
        click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="PROGRAM [ARGUMENTS]..."),
    )
    for parameter in reversed(parameters):
        function = parameter(function)
    return main.command(context_settings={"allow_interspersed_args": False})(function)


def prepare(target: str | None, module: bool, program: Sequence[str]) -> None:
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


@program_command
def run(target: str | None, module: bool, program: Sequence[str]) -> None:
    """Run a Python program, in which `import triton` gives treadle."""
    prepare(target, module, program)
    os.execv(sys.executable, [sys.executable, *["-m"] * module, *program])


def run_here(target: str | None, module: bool, program: Sequence[str]) -> None:
    """Run a program inside this process, for the commands that watch its launches."""
    prepare(target, module, program)
    alias.install()
    sys.argv = list(program)
    sys.path.insert(0, os.getcwd() if module else str(Path(program[0]).resolve().parent))
    if module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")


@main.command()
@click.option("--clear", is_flag=True, help="Delete every entry.")
def cache(clear: bool) -> None:
    """Show or clear the cache of compiled kernels and tuning results."""
    from treadle.runtime import knobs, store

    if clear:
        try:
            store.shrink(0)
        except OSError as error:
            raise click.ClickException(str(error)) from None
    sizes = [status.st_size for _, status in store.entries()]
    click.echo(f"{knobs.cache.dir}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {knobs.cache.megabytes:g} MB")
