"""Runs each check in a worker process, which is replaced if it hangs or dies, or if a fault spoils its GPU context."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.fuzz import trial
from treadle.fuzz.device import DeviceStorage
from treadle.fuzz.generator import generate
from treadle.selftest import kernels
from treadle.selftest.cases import CASES
from treadle.support.workers import Pool, WorkerDied

_RANDOM_KERNELS = 8  # for all that is no dot: atomics, reductions, scans, masks and control flow


class Setup(NamedTuple):
    target: str
    on_gpu: bool  # or else in the simulator
    unverified: bool = False


class Result(NamedTuple):
    name: str
    fault: str  # empty if it passed
    seconds: float


def check_case(name: str, setup: Setup) -> str:
    """Its fault, if any. TREADLE_TARGET must name the target."""
    case = CASES[name]()
    arrays = case.inputs | {"out": case.blank()}
    copies = {name: DeviceStorage(array) for name, array in arrays.items() if setup.on_gpu}
    for copy in copies.values():
        copy.send()
    views = {name: storage[0:] for name, storage in (copies or arrays).items()}
    try:
        getattr(kernels, case.kernel)[case.grid](**views, **case.keywords, unverified=setup.unverified)
        for copy in copies.values():
            copy.retrieve()
    except TreadleError as error:
        return f"{type(error).__name__}: {error}"
    return case.fault(arrays["out"])


def _check_random_kernel(seed: int, folder: str, setup: Setup) -> str:
    outcome = trial.attempt(generate(seed), Path(folder), setup.target, setup.on_gpu)
    return outcome.fault and str(outcome)


def _in_worker(check: Callable[[Setup], str], setup: Setup, folder: str) -> str:
    """With an empty cache, so that the compiler and the assembler are checked too."""
    os.environ.update(TREADLE_TARGET=setup.target, TREADLE_UNVERIFIED=str(int(setup.unverified)))
    os.environ.update(TREADLE_CACHE_DIR=folder, TREADLE_SCHEDULE="")
    return check(setup)


def run_checks(setup: Setup, time_limit: float, part: str = "") -> Iterator[Result]:
    """Those whose names have `part` in them."""
    pool = Pool(spoils=bool, quiet=True)
    with tempfile.TemporaryDirectory(prefix="treadle-selftest-") as folder:
        checks = {name: partial(check_case, name) for name in CASES}
        for seed in range(_RANDOM_KERNELS):
            checks[f"random kernel {seed}"] = partial(_check_random_kernel, seed, folder)
        try:
            for name in (name for name in checks if part in name):
                start = time.monotonic()
                fault = _fault_of(pool.submit(_in_worker, checks[name], setup, folder), time_limit)
                yield Result(name, fault, time.monotonic() - start)
        finally:
            pool.stop()


def _fault_of(job: Future[str], time_limit: float) -> str:
    try:
        return job.result(time_limit)
    except TimeoutError:
        job.cancel()
        return f"it did not end within {time_limit:g} seconds"
    except WorkerDied as error:
        return f"its process died: {error}"
    except Exception as error:  # a fault of the compiler's own belongs in the report too
        return repr(error)
