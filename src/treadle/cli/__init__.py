"""The `treadle` command."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

import treadle
from treadle.cli import outputs, programs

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


def _leave_to_triton(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> None:
    if names:
        os.environ["TREADLE_LEAVE_TO_TRITON"] = ",".join(names)


leave_option = click.option(
    "--leave-to-triton",
    multiple=True,
    metavar="NAME",
    callback=_leave_to_triton,
    expose_value=False,
    help="The installed Triton compiles this kernel. NAME may have a `*`.",
)


@program_command
@schedule_option
@leave_option
def run(target: str | None, module: bool, program: Sequence[str]) -> None:
    """Run a Python file or any command. In it and in its children, `import triton` gives treadle."""
    programs.run_instead(target, module, program)


def _absolute(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """The program may change the directory."""
    return path and path.absolute()


kernel_option = click.option("--kernel", "-k", "names", multiple=True, metavar="NAME", help="Only this kernel.")


@program_command
@click.option("--json", "as_json", is_flag=True, help="Print JSON. The program's own output goes to stderr.")
@click.option("--html", type=FILE, callback=_absolute, help="Also write one self-contained page.")
@click.option("--save-schedule", type=FILE, callback=_absolute, help="Also save the schedules in this file.")
@click.option(
    "--diff",
    "before",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Set the kernels beside an earlier version's: that program, or what --json printed for it.",
)
@schedule_option
@kernel_option
def explain(
    target: str | None,
    module: bool,
    program: Sequence[str],
    as_json: bool,
    html: Path | None,
    save_schedule: Path | None,
    before: Path | None,
    names: tuple[str, ...],
) -> None:
    """Run a program, and say what became of each kernel, line by line. It needs no GPU."""
    from treadle.cli.earlier import earlier_kernels
    from treadle.explain.report import Diff, Report
    from treadle.explain.watching import default_target, watching

    outputs.check(program[0], save_schedule, html)
    if before and as_json:
        raise click.UsageError("--diff prints text, so it cannot go with --json")
    target = target or default_target()
    earlier = earlier_kernels(before, target, names, program[1:]) if before else None
    output = outputs.own_stdout(alone=as_json)
    with watching(names) as launched:
        status = programs.run_here(target, module, program)
    if not launched:
        named = f" named {names[0]}" if names else ""
        sys.exit(status or f"No kernel{named} was compiled for a GPU and launched.")
    report = Report(launched)
    for path, save in (save_schedule, report.save_schedule), (html, report.save_html):
        if path and not outputs.saved(partial(save, path)):
            status = status or 1
    if as_json:
        outputs.print_to(output, lambda: print(report.json()))
    else:
        outputs.print_to(output, (report if earlier is None else Diff(earlier, report.kernels)).print)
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

    outputs.check(program[0], output)
    if not drivers.has_gpu():
        raise click.ClickException("tune times kernels on a GPU, and there is none here")
    session = Session(output, budget, names)
    knobs.runtime.launch_enter_hook = knobs.HookChain([session])
    status = programs.run_here(target, module, program)
    if not session.best:
        sys.exit(status or "No kernel was tuned.")
    if session.has_unsaved and not outputs.saved(session.save):
        sys.exit(status or 1)
    click.echo(f"Saved the best schedules. Apply them with: treadle run --schedule {shlex.quote(str(output))} ...")
    sys.exit(status)


@program_command
@click.option("--json", "as_json", is_flag=True, help="Print JSON. The program's own output goes to stderr.")
@click.option("--html", type=FILE, help="Also write one self-contained page.")
@click.option(
    "--replays",
    type=click.Path(file_okay=False, path_type=Path),
    default="treadle-replays",
    show_default=True,
    help="The folder for scripts that replay what differs or is slower.",
)
@click.option("--tolerance", type=click.FloatRange(0), help="The relative error that floats may have. [by type]")
@click.option(
    "--margin", type=click.FloatRange(0), default=10, show_default=True, help="Per cent longer that is slower."
)
@click.option("--max-cases", type=click.IntRange(1), default=32, show_default=True, help="Of each kernel.")
@click.option(
    "--max-copy", type=click.FloatRange(0, 1e9), default=4096, show_default=True, help="MB that may be copied."
)
@click.option("--strict", is_flag=True, help="Also fail if some launch could not be compared.")
@schedule_option
@leave_option
def compare(
    target: str | None,
    module: bool,
    program: Sequence[str],
    as_json: bool,
    html: Path | None,
    replays: Path,
    tolerance: float | None,
    margin: float,
    max_cases: int,
    max_copy: float,
    strict: bool,
) -> None:
    """Run a program, and hold each kernel's outputs and time against the installed Triton's.

    The exit status is 1 if a kernel differs, 3 if one is slower, and 4 if the program fails or nothing is compared.
    """
    from treadle.cli import comparing
    from treadle.compare.records import Settings

    command = programs.command_for(module, program)
    comparing.check(program[0], html)
    programs.prepare(target)
    settings = Settings(tolerance, margin / 100, max_cases, int(max_copy * 2**20))
    report = comparing.compare(command, program, settings, replays, quiet=as_json)
    report.status = report.exit_status(strict)
    comparing.publish(report, as_json, html)
    sys.exit(report.status)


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


@main.command()
@click.option("--simulate", metavar="TARGET", help="Run in the simulator, and not on the GPU.")
@click.option("--only", metavar="TEXT", default="", help="Run the checks that have this in their names.")
@click.option("--time-limit", type=click.FloatRange(0), default=60, show_default=True, help="Seconds for each check.")
def selftest(simulate: str | None, only: str, time_limit: float) -> None:
    """Check the compiler's instructions on this GPU, unverified ones included, and print a report."""
    from treadle.cli import selftesting

    sys.exit(not selftesting.report(simulate, time_limit, only))


@main.command()
def enable() -> None:
    """Make `import triton` give treadle in this whole Python environment, however a program is started."""
    from treadle.cli import environment

    environment.enable()


@main.command()
def disable() -> None:
    """Undo `treadle enable`."""
    from treadle.cli import environment

    environment.disable()


@main.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show_status(as_json: bool) -> None:
    """Say which compiler `import triton` gives here, with the driver, the assembler and the chip."""
    from treadle.cli import environment

    environment.show_status(as_json)
