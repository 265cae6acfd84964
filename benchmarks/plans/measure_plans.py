"""On a GPU, times each launch of many programs under many plans: the data to which the cost model is fitted.

treadle run benchmarks/plans/measure_plans.py OUT --serving FOLDER SOURCES --held-out SOURCES --steps STEPS.py

plan_records.py turns what it leaves in OUT into the file that fit.py reads.
"""

import argparse
import multiprocessing
import pickle
import time
import traceback
from functools import partial
from importlib import import_module
from itertools import chain, zip_longest
from pathlib import Path

import triton
from plan_programs import SUITES
from plan_records import measurement
from plan_study import Study

from treadle.compare.trial import unseen
from treadle.compare.watching import Watcher
from treadle.compat.beside import launching
from treadle.runtime import interception
from treadle.runtime.launch.dispatch import Outcome
from treadle.runtime.launch.sizes import sizes_of


class Recorder(Watcher):
    """Studies the first launch of each variant in each grid."""

    def __init__(self, name, options):
        self.name, self.out, self.seen = name, options.out, set()
        self.deadline = min(time.monotonic() + options.program_seconds, options.deadline)

    def has_time(self):
        return time.monotonic() < self.deadline

    def _watch(self, call, function, grid, launch):
        if (function, grid) in self.seen or 0 in grid:
            return Outcome(launch().kernel)
        if not self.has_time():
            raise SystemExit
        self.seen.add((function, grid))
        with unseen():
            study = Study(call, function, grid)
        kernel = launch().kernel
        path = self.out / f"{kernel.hash[:16]}-{'x'.join(map(str, grid))}.pickle"
        if not path.exists():
            path.touch()
            with unseen():
                rivals, times, tritons = study.timed(kernel, self.out / "lock", self.has_time)
            sizes = sizes_of(grid, call.leaves)
            measured = measurement(self.name, call.device.name, kernel, sizes, rivals, times, tritons)
            path.write_bytes(pickle.dumps(measured))
        return Outcome(kernel)


def names_in(suite, options):
    return [(suite, name) for name in SUITES[suite](options) if any(part in name for part in options.parts)]


def run(options, job):
    suite, name = job
    if time.monotonic() > options.deadline:
        return
    recorder = Recorder(name.partition("#")[0], options)
    launching.compile_inductors_kernels_here()
    interception.jit_launch.tools.append(recorder.jit_launch)
    interception.direct_launch.tools.append(recorder.direct_launch)
    triton.runtime.Autotuner.do_bench = staticmethod(_run_once)
    if suite in ("inductor", "ragged", "steps"):
        import_module("torch._inductor.runtime.benchmarking").benchmarker.benchmark_gpu = _run_once
    try:
        SUITES[suite](options)[name]()
    except SystemExit:
        print(name, "ran out of time", flush=True)
    except Exception:
        print(name, traceback.format_exc(-3), flush=True)


def _run_once(work, *_, quantiles=None, **__):
    """In place of a tuner's timer, whose many runs would disturb other processes' timings."""
    work()
    return [1.0] * len(quantiles) if quantiles else 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=[""], help="run only the programs whose names have one of these")
    parser.add_argument("--serving", nargs=2, type=Path, metavar=("FOLDER", "SOURCES"))
    parser.add_argument("--held-out", type=Path, metavar="SOURCES")
    parser.add_argument("--steps", type=Path, metavar="STEPS.py")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--program-seconds", type=float, default=600)
    options = parser.parse_intermixed_args()
    options.out.mkdir(parents=True, exist_ok=True)
    options.deadline = time.monotonic() + options.seconds
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        by_suite = pool.map(partial(names_in, options=options), SUITES, chunksize=1)
        jobs = filter(None, chain.from_iterable(zip_longest(*by_suite)))
        for _ in pool.imap_unordered(partial(run, options), jobs):
            pass


if __name__ == "__main__":
    main()
