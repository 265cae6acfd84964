"""Processes that compile side by side, since threads of one interpreter would only take turns.

They are new interpreters that run this module. A fork is not safe beside a GPU's driver, and multiprocessing's
`spawn` would run the user's script again.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from treadle.binary import Binary
from treadle.compiler import Program, Widths
from treadle.errors import TreadleError
from treadle.ir import Function, serialize
from treadle.options import Options
from treadle.runtime import knobs

_own = threading.local()  # each thread of the pool talks to a process of its own


def submit(function: Function, options: Options, target: str, widths: Widths) -> Future[Binary | None]:
    """The future raises what is wrong with the kernel. It gives None if the worker failed in any other way, so
    that the caller compiles for itself, and a fault of the compiler shows with its traceback."""
    return _pool(os.getpid()).submit(_ask, pickle.dumps((serialize.flatten(function), options, target, widths)))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(knobs.compilation.workers, "treadle-compile")


def _ask(request: bytes) -> Binary | None:
    try:
        if not hasattr(_own, "worker"):
            _own.worker = _start()
        _own.worker.stdin.write(request)
        _own.worker.stdin.flush()
        answer: Binary | TreadleError | None = pickle.load(_own.worker.stdout)
    except Exception:  # unpickling raises almost anything on what is no pickle
        if worker := vars(_own).pop("worker", None):
            _stop(worker, os.getpid())
        return None
    if isinstance(answer, TreadleError):
        raise answer
    return answer


def _start() -> subprocess.Popen[bytes]:
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    worker = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent; a worker ends when its input does
    )
    atexit.register(_stop, worker, os.getpid())
    return worker


def _stop(worker: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        worker.kill()
        worker.wait()


def serve() -> None:
    """Answer requests until the parent has gone, at whatever moment that is, and then end in silence."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        try:
            flat, options, target, widths = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        answer: Binary | TreadleError | None
        try:
            answer = Program(serialize.rebuild(flat), options).compile(target, widths)
        except TreadleError as error:
            answer = error
        except Exception:
            answer = None
        answers.write(pickle.dumps(answer))
        answers.flush()
