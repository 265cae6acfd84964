"""The long run: many kernels on many cores. The first to fail in each way is shrunk and saved."""

from __future__ import annotations

import math
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import click
from rich.progress import track

from treadle.errors import TreadleError
from treadle.fuzz.generator import generate
from treadle.fuzz.kernel import Feature, RandomKernel
from treadle.fuzz.shrink import shrink
from treadle.fuzz.trial import MISMATCH, Outcome
from treadle.fuzz.workers import NO_ANSWER, Workers
from treadle.runtime import drivers
from treadle.targets import target_named

_MAX_MISMATCHES_SHRUNK = 20  # they look alike, whatever their causes


def _run_all(
    threads: ThreadPoolExecutor, run: Callable[[RandomKernel], Outcome], seeds: range, seconds: float
) -> dict[int, Outcome]:
    """The outcomes of the seeds that were started within `seconds`."""
    deadline, outcomes = time.monotonic() + seconds, {}
    results = threads.map(lambda seed: run(generate(seed)) if time.monotonic() < deadline else None, seeds)
    for seed, outcome in track(
        zip(seeds, results, strict=True), "Running", len(seeds), disable=not sys.stdout.isatty()
    ):
        if outcome is not None:
            outcomes[seed] = outcome
            if outcome.fault:
                click.echo(f"seed {seed}: {outcome.fault}")
    return outcomes


def _failing_alike(outcomes: dict[int, Outcome]) -> list[list[int]]:
    by_fault: dict[str, list[int]] = {}
    for seed, outcome in outcomes.items():
        if outcome.fault:
            by_fault.setdefault(outcome.fault, []).append(seed)
    mismatches = by_fault.pop(MISMATCH, [])[:_MAX_MISMATCHES_SHRUNK]
    return [*by_fault.values(), *([seed] for seed in mismatches)]


@click.command()
@click.option(
    "--target", "targets", multiple=True, default=["sm90", "sm80"], show_default=True, help="Seeds take turns."
)
@click.option("--count", type=click.IntRange(1), default=2000, show_default=True, help="How many kernels.")
@click.option("--first", type=click.IntRange(0), default=0, show_default=True, help="The first kernel's seed.")
@click.option("--gpu", is_flag=True, help="Run on the GPU, and not in the simulator.")
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), help="Processes; one for each core by default.")
@click.option(
    "--shrink", "tries", type=click.IntRange(0), default=150, show_default=True, help="Tries for each failure."
)
@click.option("--timeout", type=click.FloatRange(1), default=300, show_default=True, help="Seconds for each kernel.")
@click.option("--seconds", type=click.FloatRange(1), default=math.inf, help="Start no kernel after this long.")
@click.option("--save", type=click.Path(file_okay=False, path_type=Path), default="fuzz-failures", show_default=True)
def main(
    targets: Sequence[str],
    count: int,
    first: int,
    gpu: bool,
    jobs: int,
    tries: int,
    timeout: float,
    seconds: float,
    save: Path,
) -> None:
    """Compile random kernels, and compare their results with the tile interpreter's."""
    if "cpu" in targets:
        raise click.BadParameter("the interpreter is the reference: name a GPU", param_hint="--target")
    try:
        for target in targets:
            target_named(target)
        if gpu:
            drivers.gpu()
    except TreadleError as error:
        raise click.ClickException(str(error)) from None

    def target_of(kernel: RandomKernel) -> str:
        return targets[kernel.seed % len(targets)]

    def run(kernel: RandomKernel) -> Outcome:
        return workers.attempt(kernel, target_of(kernel))

    def report(seeds: list[int]) -> str:
        kernel, outcome = generate(seeds[0]), outcomes[seeds[0]]
        if tries and outcome.fault != NO_ANSWER:
            kernel = shrink(kernel, lambda smaller: run(smaller).fault == outcome.fault, tries)
            outcome = outcome._replace(detail=run(kernel).detail)
        save.mkdir(parents=True, exist_ok=True)
        path = save / f"kernel_{kernel.seed}.py"
        path.write_text(kernel.script(), encoding="utf-8")
        command = shlex.join(["python", str(path), target_of(kernel), *(["gpu"] if gpu else [])])
        return f"\n{outcome.fault}, for the seeds {seeds}\n{command}\n{outcome.detail}"

    with (
        tempfile.TemporaryDirectory(prefix="treadle-fuzz-") as folder,
        ThreadPoolExecutor(jobs) as threads,
        closing(Workers(Path(folder), gpu, timeout)) as workers,  # closed first, so that Ctrl-C waits for no kernel
    ):
        os.environ.update(TREADLE_CACHE_DIR=folder, OMP_NUM_THREADS="1")
        outcomes = _run_all(threads, run, range(first, first + count), seconds)
        for text in threads.map(report, _failing_alike(outcomes)):
            click.echo(text)
    failed = sum(bool(outcome.fault) for outcome in outcomes.values())
    where = f"{' and '.join(targets)}, {'on the GPU' if gpu else 'simulated'}"
    click.echo(f"{len(outcomes)} kernels for {where}: {failed} failed")
    for feature in Feature:
        click.echo(f"{sum(feature in outcome.features for outcome in outcomes.values()):6} {feature}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
