"""Compiles variants side by side, in worker processes."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from treadle.abi.binary import Binary
from treadle.abi.contract import Guards
from treadle.abi.options import Options
from treadle.compiler import PreparedKernel, Widths
from treadle.errors import TreadleError
from treadle.ir import Function, format_function
from treadle.ir.parser import parse_function
from treadle.runtime import knobs
from treadle.support.workers import Pool

Job = Future[Binary]

_pool = Pool(max_workers=lambda: knobs.compilation.workers)
_compiling = threading.Lock()


@contextmanager
def turn() -> Iterator[bool]:
    """Tells whether this thread is the only one that compiles. Threads could only take turns at it."""
    is_alone = _compiling.acquire(blocking=False)
    try:
        yield is_alone
    finally:
        if is_alone:
            _compiling.release()


def submit(function: Function, options: Options, target: str, widths: Widths, failed: Guards = frozenset()) -> Job:
    return _pool.submit(_compile, format_function(function, spans=True), options, target, widths, failed)


def binary_from(job: Job) -> Binary | None:
    """Raises what is wrong with the kernel. Gives None if the job was cancelled or failed in any other way, so that
    the caller compiles for itself, and a fault of the compiler shows with its traceback."""
    if job.cancelled():
        return None
    error = job.exception()
    if error is None or isinstance(error, TreadleError):
        return job.result()
    return None


def _compile(text: str, options: Options, target: str, widths: Widths, failed: Guards) -> Binary:
    return PreparedKernel(parse_function(text), options).compile(target, widths, failed)
