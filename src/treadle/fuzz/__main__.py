"""The long run: many kernels on many cores. The first to fail in each way is shrunk and saved."""

from __future__ import annotations

import math
import multiprocessing
import os
import queue
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import Pool
from pathlib import Path

import click
from rich.progress import track

from treadle.fuzz.generator import generate
from treadle.fuzz.kernel import RandomKernel
from treadle.fuzz.shrink import shrink
from treadle.fuzz.trial import FEATURES, Outcome, attempt


class Workers:
    """Each kernel runs in a child process, which is replaced if it hangs or dies, or if its GPU context is spoilt."""

    def __init__(self, count: int, folder: Path, on_gpu: bool, seconds: float) -> None:
        self.folder, self.on_gpu, self.seconds = folder, on_gpu, seconds
        self.idle: queue.LifoQueue[Pool | None] = queue.LifoQueue()
        for _ in range(count):
            self.idle.put(None)

    def attempt(self, kernel: RandomKernel, target: str) -> Outcome:
        child: Pool | None = self.idle.get() or multiprocessing.get_context("spawn").Pool(1)
        assert child is not None
        try:
            outcome: Outcome = child.apply_async(attempt, (kernel, self.folder, target, self.on_gpu)).get(self.seconds)
        except multiprocessing.TimeoutError:
            outcome = Outcome("no answer", f"the process gave none in {self.seconds:g} seconds")
        if outcome.fault.startswith(("no answer", "DriverError")):
            child.terminate()
            child = None
        self.idle.put(child)
        return outcome

    def close(self) -> None:
        for child in filter(None, self.idle.queue):
            child.terminate()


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
    targets: list[str],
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
    seeds, faults, features = range(first, first + count), dict[str, list[int]](), Counter[str]()
    with tempfile.TemporaryDirectory(prefix="treadle-fuzz-") as folder, ThreadPoolExecutor(jobs) as threads:
        os.environ.update(TREADLE_CACHE_DIR=folder, OMP_NUM_THREADS="1")
        workers = Workers(jobs, Path(folder), gpu, timeout)

        def run(kernel: RandomKernel) -> Outcome:
            return workers.attempt(kernel, targets[kernel.seed % len(targets)])

        def report(fault: str, seeds: list[int]) -> str:
            kernel = shrink(
                generate(seeds[0]), lambda smaller: run(smaller).fault == fault, tries * (fault != "no answer")
            )
            save.mkdir(parents=True, exist_ok=True)
            path = save / f"kernel_{kernel.seed}.py"
            path.write_text(kernel.script(), encoding="utf-8")
            command = f"python {path} {targets[kernel.seed % len(targets)]}{' gpu' * gpu}"
            detail = run(kernel).detail if tries else details[kernel.seed]
            return f"\n{fault}, for the seeds {seeds}\n{command}\n{detail}"

        def run_seed(seed: int) -> Outcome | None:
            return run(generate(seed)) if time.monotonic() < deadline else None

        details, done, deadline = {}, 0, time.monotonic() + seconds
        outcomes = zip(seeds, threads.map(run_seed, seeds), strict=True)
        for seed, outcome in track(outcomes, "Running", count, disable=not sys.stdout.isatty()):
            if outcome is None:
                continue
            done += 1
            features.update(outcome.features)
            if outcome.fault:
                faults.setdefault(outcome.fault, []).append(seed)
                details[seed] = outcome.detail
                click.echo(f"seed {seed}: {outcome.fault}")
        # Mismatches look alike, whatever their causes, so several are shrunk.
        groups = [(fault, found) for fault, found in faults.items() if fault != "mismatch"]
        groups += [("mismatch", [seed]) for seed in faults.get("mismatch", [])[:20]]
        for text in threads.map(lambda group: report(*group), groups):
            click.echo(text)
        workers.close()
    shares = ", ".join(f"{feature} {features[feature]}" for feature in FEATURES)
    where = f"{' and '.join(targets)}, {'on the GPU' if gpu else 'simulated'}"
    click.echo(f"{done} kernels for {where}: {len(details)} failed; {shares}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
