"""Runs the jobs of a file of training steps under treadle and under the installed Triton, on a GPU.

    python benchmarks/stack/training_steps.py STEPS.py OUT.json [JOB ...]

All compile at once, with empty caches: in four threads under `max-autotune`, and else in one. A job that is not ready
after --seconds shows where it stands, and fails. Then the two processes of each job take turns at being timed, since
most steps are bound by the host, whose speed drifts.
"""

import argparse
import faulthandler
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from suite_results import COMPILERS

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TREADLE_CACHE_DIR")
TURNS, STEPS_IN_A_TURN = 24, 10
ANSWER = "answer: "


def answer(value):
    print(ANSWER + json.dumps(value), flush=True)


def module_of(steps_file):
    """Dynamo must be able to import it again, by its name."""
    sys.path.append(str(Path(steps_file).parent))
    return import_module(Path(steps_file).stem)


def serve(steps_file, job, seconds):
    """Compiles and checks a job. Then it times a turn for each line that it reads, and at last its kernels."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    import torch

    steps = module_of(steps_file)
    timings, report = steps.timings, {"device": torch.cuda.get_device_name(), "torch": torch.__version__}

    def take_turns(loss, parameters):
        faulthandler.cancel_dump_traceback_later()
        print(job, "compiled in", report["compile_s"], "s", file=sys.stderr)
        answer(report)
        for _ in sys.stdin:
            start = time.perf_counter()
            for _ in range(STEPS_IN_A_TURN):
                steps.step(loss, parameters)
            torch.cuda.synchronize()
            answer((time.perf_counter() - start) * 1000 / STEPS_IN_A_TURN)
        return timings(loss, parameters)

    steps.timings = take_turns
    steps.measure(job, False, report)
    answer(report)


class Worker:
    def __init__(self, compiler, options, job, scratch):
        caches = {name: str(scratch / compiler / job / name) for name in CACHES}
        _, mode = module_of(options.steps).JOBS[job]
        self.process = subprocess.Popen(
            [*COMPILERS[compiler], __file__, options.steps, "--serve", job, f"--seconds={options.seconds}"],
            env=os.environ | caches | {"TORCHINDUCTOR_COMPILE_THREADS": "4" if mode == "max-autotune" else "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def read(self):
        """None if the process has ended."""
        answers = (line.removeprefix(ANSWER) for line in self.process.stdout if line.startswith(ANSWER))
        return json.loads(next(answers, "null"))

    def take_a_turn(self):
        print(file=self.process.stdin, flush=True)
        return self.read()

    def finish(self):
        self.process.stdin.close()
        return self.read()


def timed(workers):
    turns = {compiler: [] for compiler in workers}
    for _ in range(TURNS):
        for compiler, worker in workers.items():
            turns[compiler].append(round(worker.take_a_turn(), 3))
    return {
        compiler: worker.finish() | {"turns_ms": turns[compiler], "step_ms": statistics.median(turns[compiler])}
        for compiler, worker in workers.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps")
    parser.add_argument("out", nargs="?", type=Path)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.steps, options.serve, options.seconds)

    jobs = options.jobs or list(module_of(options.steps).JOBS)
    results = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        workers = {job: {name: Worker(name, options, job, Path(scratch)) for name in COMPILERS} for job in jobs}
        reports = {job: [worker.read() for worker in workers[job].values()] for job in jobs}
        for job in jobs:
            if None in reports[job]:
                print(job, "failed", flush=True)
                continue
            results[job] = timed(workers[job])
            options.out.write_text(json.dumps(results, indent=1) + "\n")
            print(job, *(f"{name} {each['step_ms']:.3f} ms" for name, each in results[job].items()), flush=True)
    return len(results) < len(jobs) or not all(result["treadle"]["right"] for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
