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
import time
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from treadle.abi.binary import Binary
from treadle.abi.options import Options
from treadle.compiler import PreparedKernel, Widths
from treadle.errors import TreadleError
from treadle.ir import Function, format_function
from treadle.ir.parser import parse_function
from treadle.runtime import knobs

Job = Future[Binary | None]
Worker = subprocess.Popen[bytes]

_PATIENCE_SECONDS = 2  # for a worker to end its assembler, and to delete that one's files
_WATCH_SECONDS = 0.25  # between a worker's looks at its parent


def submit(function: Function, options: Options, target: str, widths: Widths) -> Job:
    """The future raises what is wrong with the kernel. It gives None if the worker failed in any other way, so
    that the caller compiles for itself, and a fault of the compiler shows with its traceback."""
    return _pool(os.getpid()).submit(pickle.dumps((format_function(function, spans=True), options, target, widths)))


def stop(jobs: Iterable[Job]) -> None:
    """Cancel those that are not done, and end the workers that have begun on them."""
    for job in [job for job in jobs if job.cancel()]:
        if worker := _pool(os.getpid()).busy.get(job):
            worker.terminate()


class _Pool:
    """Each thread talks to a worker of its own. They are daemons: Python would wait for an executor's at exit.

    A job stays pending while a worker has it, so it can be cancelled at any time.
    """

    def __init__(self) -> None:
        self.busy: dict[Job, Worker] = {}
        self._queue: SimpleQueue[tuple[Job, bytes]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads = 0

    def submit(self, request: bytes) -> Job:
        job: Job = Future()
        self._queue.put((job, request))
        if not self._idle.acquire(blocking=False) and self._threads < max(knobs.compilation.workers, 1):
            self._threads += 1
            threading.Thread(target=self._work, name="treadle-compile", daemon=True).start()
        return job

    def _work(self) -> None:
        worker = None
        while True:
            job, request = self._queue.get()
            if not job.cancelled():
                worker = self._do(job, request, worker)
            self._idle.release()

    def _do(self, job: Job, request: bytes, worker: Worker | None) -> Worker | None:
        """Gives the worker for the next job, unless this one is of no more use."""
        answer = None
        try:
            self.busy[job] = worker = worker or _start()
            assert worker.stdin and worker.stdout
            if not job.cancelled():
                worker.stdin.write(request)
                worker.stdin.flush()
                answer = pickle.load(worker.stdout)
        except Exception:  # unpickling raises almost anything on what is no pickle
            if worker:
                _end(worker, os.getpid())
            worker = None
        self.busy.pop(job, None)
        with suppress(InvalidStateError):  # it has been cancelled
            if isinstance(answer, TreadleError):
                job.set_exception(answer)
            else:
                job.set_result(answer)
        return worker


@cache
def _pool(process: int) -> _Pool:
    return _Pool()


def _start() -> Worker:
    path = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
    worker = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve({os.getpid()})"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent
    )
    atexit.register(_end, worker, os.getpid())
    return worker


def _end(worker: Worker, parent: int) -> None:
    if os.getpid() == parent:
        worker.terminate()
        with suppress(subprocess.TimeoutExpired):
            worker.wait(_PATIENCE_SECONDS)
        worker.kill()
        worker.wait()


def _end_with(parent: int) -> None:
    """However the parent ends. Its pipe does not tell: nobody reads it during a compile, and forks hold it open."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _leave(*signalled: object) -> None:
    """End the assemblers, and exit by an exception so that their files are deleted."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)  # the group that this worker leads
    sys.exit()


def serve(parent: int) -> None:
    """Answer requests until the parent has gone, at whatever moment that is, and then end in silence."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        try:
            text, options, target, widths = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        answer: Binary | TreadleError | None
        try:
            answer = PreparedKernel(parse_function(text), options).compile(target, widths)
        except TreadleError as error:
            answer = error
        except Exception:
            answer = None
        answers.write(pickle.dumps(answer))
        answers.flush()
