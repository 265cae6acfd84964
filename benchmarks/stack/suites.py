"""Runs other projects' own tests of their kernels under treadle and under the installed Triton, and compares.

    python benchmarks/stack/suites.py OUT --flaggems FlagGems --vllm vllm --sglang site-packages

Each option names the folder that has a project's tests; its package must be importable. With no GPU, each compiler
interprets the kernels, and treadle also compiles them for sm90. A run goes on from what OUT already holds. The exit
status is 1 if, in any suite, under 98% of the tests that pass under Triton pass under treadle, or none passes there.

With --only-failures, Triton runs only the tests that do not pass under treadle. The share is then of the tests that
pass under either compiler, and one that Triton does not reach counts against treadle.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pretence import HAS_GPU
from suite_files import SUITES, files_of
from suite_results import COMPILERS, files_in_doubt, read_records, report

GOAL = 0.98
TRITON_ON_CPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # or else vLLM, with no driver, switches it off


class Batch(NamedTuple):
    """Some files of a suite, for one process under one compiler."""

    suite: str
    number: int
    files: list[str]
    compiler: str = "treadle"


def batches_of(suite, options):
    files = list(files_of(SUITES[suite], getattr(options, suite)))
    count = min(options.batches, len(files))
    return [Batch(suite, at, files[at::count]) for at in range(count)]


def command_for(batch, outcomes, options):
    suite = SUITES[batch.suite]
    return [
        *COMPILERS[batch.compiler],
        *("-m", "pytest", "-p", f"for_{batch.suite}", "-p", "recording", "-p", "no:cacheprovider"),
        *("-q", "--tb=no", "--disable-warnings", "--continue-on-collection-errors", "--import-mode=importlib"),
        *("--rootdir=.", f"--outcomes={outcomes}", f"--cases={options.cases}", f"--sample-seed={options.seed}"),
        f"--test-seconds={options.test_seconds}",
        *(["--simulate"] if options.simulate else []),
        *(["--only-failures"] if options.only_failures else []),
        *suite.options,
        *(() if HAS_GPU else suite.options_on_cpu),
        *batch.files,
    ]


def environment_for(batch, scratch):
    """Both compilers get the same cases, and no test looks for a network."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]),
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "FLAGGEMS_CACHE_DIR": str(scratch),
    }
    if HAS_GPU:
        return environment
    return environment | ({"TREADLE_TARGET": "sm90"} if batch.compiler == "treadle" else TRITON_ON_CPU)


def run_in_turn(batch, options, deadline):
    """treadle goes first, since its records say what Triton is spared."""
    if "treadle" in options.compilers:
        run(batch, options, deadline)
    files = files_in_doubt(batch.files, options.out / batch.suite) if options.only_failures else batch.files
    if "triton" in options.compilers and files:
        run(batch._replace(files=files, compiler="triton"), options, deadline)


def run(batch, options, deadline):
    """A process that dies is started again, for as long as that gets further."""
    stem = options.out / batch.suite / f"{batch.compiler}-{batch.number}"
    outcomes = stem.with_suffix(".jsonl")
    stem.parent.mkdir(parents=True, exist_ok=True)
    while time.monotonic() < deadline:
        known = len(read_records([outcomes]))
        with stem.with_suffix(".log").open("a") as log:
            process = subprocess.Popen(
                command_for(batch, outcomes, options),
                cwd=getattr(options, batch.suite),
                env=environment_for(batch, stem.with_suffix(".cache")),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        status = wait_and_clear_up(process, deadline)
        if status is None:
            forget_unfinished(outcomes)
        if status == 0 or len(read_records([outcomes])) == known:
            return


def wait_and_clear_up(process, deadline):
    """Its status, or None at the deadline. Whatever it has started is ended."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(deadline - time.monotonic())
    status = process.returncode
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return status


def forget_unfinished(outcomes):
    """The test that the deadline cut short has not crashed."""
    lines = outcomes.read_text().splitlines(keepends=True) if outcomes.exists() else []
    if lines and '"seconds"' not in lines[-1]:
        outcomes.write_text("".join(lines[:-1]))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=lambda name: Path(name).resolve())
    parser.add_argument("--flaggems", type=Path, metavar="FOLDER", help="its checkout")
    parser.add_argument("--vllm", type=Path, metavar="FOLDER", help="its checkout, or its source distribution")
    parser.add_argument("--sglang", type=Path, metavar="FOLDER", help="in which its wheel is installed")
    parser.add_argument("--cases", type=int, default=1, help="of each test function")
    parser.add_argument("--seed", default="0", help="of the sample")
    parser.add_argument("--test-seconds", type=float, default=10, help="the limit of one test")
    parser.add_argument("--seconds", type=float, default=86400, help="the limit of the run; with 0, it only reports")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    parser.add_argument("--batches", type=int, default=10, help="into which each suite's files are dealt")
    parser.add_argument("--simulate", action="store_true", help="with no GPU, treadle runs the PTX in its simulator")
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=COMPILERS)
    parser.add_argument("--only-failures", action="store_true", help="spare Triton the tests that pass under treadle")
    return parser.parse_args()


def main():
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    suites = [suite for suite in SUITES if getattr(options, suite)]
    batches = [batch for suite in suites for batch in batches_of(suite, options)]
    batches.sort(key=lambda batch: batch.number)  # the suites take turns
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda batch: run_in_turn(batch, options, deadline), batches))
    shares = report([options.out / suite for suite in suites], options.only_failures)
    return any(share is None or share < GOAL for share in shares)


if __name__ == "__main__":
    sys.exit(main())
