"""The `treadle` command."""

from __future__ import annotations

import contextlib
import os
import runpy
import shlex
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TextIO

import click

import treadle
from treadle.compat import alias

FILE = click.Path(dir_okay=False, path_type=Path)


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


def _use_schedule(context: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    if path:
        from treadle import schedule_file

        try:
            schedule_file.read(path)
        except treadle.TreadleError as error:
            raise click.ClickException(str(error)) from None
        os.environ["TREADLE_SCHEDULE"] = str(path.absolute())


schedule_option = click.option(
    "--schedule", type=FILE, callback=_use_schedule, expose_value=False, help="Apply this schedule file."
)


@program_command
@schedule_option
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


def _exit_status(target: str | None, module: bool, program: Sequence[str]) -> int | str | None:
    """Run the program here. What it launched until it failed is still worth a report."""
    process = os.getpid()
    status = _outcome(target, module, program)
    if os.getpid() != process:  # a fork of the program's, which has come to its end
        sys.exit(status)
    return status


def _outcome(target: str | None, module: bool, program: Sequence[str]) -> int | str | None:
    """Also shows how the program failed, if it did."""
    try:
        run_here(target, module, program)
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


def _absolute(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """The program may change the directory."""
    return path and path.absolute()


def _check_outputs(program: str, schedule: Path | None, page: Path | None = None) -> None:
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


def _saved(save: Callable[[], None]) -> bool:
    try:
        save()
    except treadle.TreadleError as error:
        click.echo(f"Error: {error}", err=True)
        return False
    return True


def _own_output(alone: bool) -> TextIO:
    """Standard output, whatever the program does to `sys.stdout`.

    If it is to be ours `alone`, all else goes to stderr from here on: native code, children and exit handlers too.
    """
    output = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")  # noqa: SIM115
    if alone:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
    return output


def _print(show: Callable[[], None], output: TextIO) -> None:
    """A reader that has had enough, such as `head`, is no failure."""
    with contextlib.suppress(OSError, ValueError):  # the program may have closed it
        sys.stdout.flush()
    # On a closed pipe, rich exits by itself.
    with contextlib.suppress(BrokenPipeError, SystemExit), output, contextlib.redirect_stdout(output):
        show()


kernel_option = click.option("--kernel", "-k", "names", multiple=True, metavar="NAME", help="Only this kernel.")


@program_command
@click.option("--json", "as_json", is_flag=True, help="Print JSON. The program's own output goes to stderr.")
@click.option("--html", type=FILE, callback=_absolute, help="Also write one self-contained page.")
@click.option("--save-schedule", type=FILE, callback=_absolute, help="Also save the schedules in this file.")
@schedule_option
@kernel_option
def explain(
    target: str | None,
    module: bool,
    program: Sequence[str],
    as_json: bool,
    html: Path | None,
    save_schedule: Path | None,
    names: tuple[str, ...],
) -> None:
    """Run a program, and say what became of each kernel, line by line. It needs no GPU."""
    from treadle.explain import Report
    from treadle.explain.watching import default_target, watching

    _check_outputs(program[0], save_schedule, html)
    output = _own_output(alone=as_json)
    with watching(names) as launched:
        status = _exit_status(target or default_target(), module, program)
    if not launched:
        sys.exit(status or f"No kernel{f' named {names[0]}' if names else ''} was compiled for a GPU and launched.")
    report = Report(launched)
    for path, save in (save_schedule, report.save_schedule), (html, report.save_html):
        if path and not _saved(partial(save, path)):
            status = status or 1
    _print(lambda: print(report.json()) if as_json else report.print(), output)
    sys.exit(status)


@program_command
@click.option("--output", "-o", type=FILE, callback=_absolute, default="schedule.toml", show_default=True)
@click.option("--budget", type=click.FloatRange(0), default=30, show_default=True, help="Seconds for each kernel.")
@schedule_option
@kernel_option
def tune(
    target: str | None, module: bool, program: Sequence[str], output: Path, budget: float, names: tuple[str, ...]
) -> None:
    """Run a program, search for each kernel's fastest schedule on the GPU, and save those."""
    from treadle.runtime import drivers, knobs
    from treadle.tune.session import Session

    _check_outputs(program[0], output)
    if not drivers.has_gpu():
        raise click.ClickException("tune times kernels on a GPU, and there is none here")
    session = Session(output, budget, names)
    knobs.runtime.launch_enter_hook = knobs.HookChain([session])
    status = _exit_status(target, module, program)
    if not session.best:
        sys.exit(status or "No kernel was tuned.")
    if session.has_unsaved and not _saved(session.save):
        sys.exit(status or 1)
    click.echo(f"Saved the best schedules. Apply them with: treadle run --schedule {shlex.quote(str(output))} ...")
    sys.exit(status)


@main.command()
@click.option("--clear", is_flag=True, help="Delete every entry.")
def cache(clear: bool) -> None:
    """Show or clear the cache of compiled kernels and tuning results."""
    from treadle.runtime import knobs
    from treadle.runtime.cache import store

    try:
        limit = knobs.cache.megabytes
        if clear:
            store.shrink(0)
        sizes = [status.st_size for _, status in store.entries()]
    except (OSError, treadle.TreadleError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{knobs.cache.dir}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {limit:g} MB")
