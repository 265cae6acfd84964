"""Compiles variants side by side, in worker processes."""

from __future__ import annotations

from concurrent.futures import Future

from treadle.abi.binary import Binary
from treadle.abi.options import Options
from treadle.compiler import PreparedKernel, Widths
from treadle.errors import TreadleError
from treadle.ir import Function, format_function
from treadle.ir.parser import parse_function
from treadle.runtime import knobs
from treadle.support.workers import Pool

Job = Future[Binary]

_pool = Pool(max_workers=lambda: knobs.compilation.workers)


def submit(function: Function, options: Options, target: str, widths: Widths) -> Job:
    return _pool.submit(_compile, format_function(function, spans=True), options, target, widths)


def binary_from(job: Job) -> Binary | None:
    """Raises what is wrong with the kernel. Gives None if the job was cancelled or failed in any other way, so that
    the caller compiles for itself, and a fault of the compiler shows with its traceback."""
    if job.cancelled():
        return None
    error = job.exception()
    if error is None or isinstance(error, TreadleError):
        return job.result()
    return None


def _compile(text: str, options: Options, target: str, widths: Widths) -> Binary:
    return PreparedKernel(parse_function(text), options).compile(target, widths)
