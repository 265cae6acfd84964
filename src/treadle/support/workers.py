"""Worker processes: for work that threads could only take turns at, and for work that may crash or hang.

    pool = Pool()
    job = pool.submit(math.factorial, 20)   # a Future; the function is pickled by its name
    job.result()

A worker is a new interpreter, and is kept for the next job. No library's pool does all that is needed here:

- The program's script is not run again, and there is no fork, which is unsafe beside a GPU's driver. The standard
  library's pools, and pebble's, do one or the other.
- A crash costs only its own job, and `cancel` ends a job that is running, so Ctrl-C need not wait for it. loky and
  `concurrent.futures` fail every job at a crash, and cancel only those that have not begun.
- Workers, and the tools that they start, end with the program. In all of those libraries they outlive a kill.
"""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 2  # for a worker to end its tools, and to delete their files
_POLL_SECONDS = 0.05  # between two looks at whether a job has been cancelled
_WATCH_SECONDS = 0.25  # between a worker's looks at its parent
_LOG_BYTES = 2000

# Imports this very copy of the package, wherever the path would lead by now.
_START = f"""
import sys
sys.path.insert(0, sys.argv[1])
import {__name__} as workers
del sys.path[0]
workers.serve(int(sys.argv[2]))
"""


class WorkerDied(Exception):
    """A job's process has ended. The text is what it printed, if its pool is quiet, or else its status."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[object, ...]


class _Answer(NamedTuple):
    result: Any = None
    error: Exception | None = None


class Pool:
    """Each worker has a thread here that talks to it. They are daemons: Python would wait for others at exit.

    `max_workers` is asked whenever all workers are busy. The workers of a `quiet` pool print nothing to the program's
    stderr. A worker is replaced after a result that `spoils` it.
    """

    def __init__(
        self,
        max_workers: Callable[[], int] = lambda: sys.maxsize,
        quiet: bool = False,
        spoils: Callable[[Any], bool] = lambda result: False,
    ) -> None:
        self._max_workers, self._quiet, self._spoils = max_workers, quiet, spoils
        self._start_empty()
        os.register_at_fork(after_in_child=self._start_empty)  # the workers and the jobs stay the parent's
        atexit.register(self.stop)

    def _start_empty(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], _Call]] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._workers: set[_Worker] = set()
        self._idle_threads = threading.Semaphore(0)
        self._thread_count = 0

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """The job stays pending while a worker has it, so it can be cancelled at any time."""
        job: Future[T] = Future()
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.discard)
        self._queue.put((job, _Call(function, arguments)))
        if not self._idle_threads.acquire(blocking=False) and self._thread_count < max(self._max_workers(), 1):
            self._thread_count += 1
            threading.Thread(target=self._work, name="treadle-worker", daemon=True).start()
        return job

    def stop(self) -> None:
        """Cancel every job, and wait for the workers to end. A later job starts new ones."""
        cancel(self._unfinished.copy())
        workers = self._workers.copy()
        for worker in workers:
            worker.process.terminate()
        for worker in workers:
            worker.end()

    def _work(self) -> None:
        worker = None
        while True:
            job, call = self._queue.get()
            answer = _Answer()
            if not job.cancelled():
                answer, worker = self._run(job, call, worker)
            self._idle_threads.release()  # first, so that whoever waits for this job finds a worker for its next
            with suppress(InvalidStateError):  # it has been cancelled
                if answer.error is None:
                    job.set_result(answer.result)
                else:
                    job.set_exception(answer.error)

    def _run(self, job: Future[Any], call: _Call, worker: _Worker | None) -> tuple[_Answer, _Worker | None]:
        """Also gives the worker for the next job, unless this one is of no more use."""
        if worker and worker.process.poll() is not None:
            self._retire(worker)
            worker = None
        try:
            worker = worker or _Worker(self._quiet)
            self._workers.add(worker)
            answer = worker.ask(call, job.cancelled)
            if answer.error is not None or not self._spoils(answer.result):
                return answer, worker
        except Exception as error:
            answer = _Answer(error=error)
        if worker:
            self._retire(worker)
        return answer, None

    def _retire(self, worker: _Worker) -> None:
        worker.end()
        worker.close()
        self._workers.discard(worker)


def cancel(jobs: Iterable[Future[Any]]) -> None:
    """Those that are not done. The workers that have begun on them end."""
    for job in jobs:
        job.cancel()


class _Worker:
    """The parent's side of one process."""

    def __init__(self, quiet: bool) -> None:
        self._log = tempfile.TemporaryFile() if quiet else None  # noqa: SIM115
        self._ending = threading.Lock()
        self._has_ended = False
        self._connection, theirs = Pipe()
        path = os.pathsep.join(str(folder) for folder in sys.path if folder)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, Path(__file__).parents[2], str(os.getpid())],
                stdin=theirs.fileno(),  # a socket, so it carries the answers too
                stdout=self._log or subprocess.DEVNULL,
                stderr=self._log,
                env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent; and the worker leads a group, with its tools
            )

    def ask(self, call: _Call, is_cancelled: Callable[[], bool]) -> _Answer:
        with suppress(EOFError, OSError):
            self._connection.send(call)
            # A death need not close the connection: the worker's tools may hold it open.
            while not self._connection.poll(_POLL_SECONDS) and self.process.poll() is None:
                if is_cancelled():
                    raise CancelledError
            if self._connection.poll():
                answer: _Answer = self._connection.recv()
                return answer
        self.end()
        raise WorkerDied(self._printed() or f"it ended with status {self.process.returncode}")

    def _printed(self) -> str:
        if self._log is None:
            return ""
        self._log.seek(0)
        return self._log.read(_LOG_BYTES).decode(errors="replace")

    def end(self) -> None:
        """Any thread may call this, any number of times."""
        with self._ending:
            if self._has_ended:
                return
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_PATIENCE_SECONDS)
            with suppress(OSError):  # nothing is left of its group
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._has_ended = True

    def close(self) -> None:
        self._connection.close()
        if self._log:
            self._log.close()


def serve(parent: int) -> None:
    """A worker's life: it answers calls until the parent has gone, at whatever moment that is, and ends in silence."""
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    sys.stdout = sys.stderr
    connection = Connection(os.dup(0))
    with suppress(EOFError, OSError):
        while True:
            function, arguments = connection.recv()
            try:
                answer = _Answer(function(*arguments))
            except Exception as error:
                answer = _Answer(error=error)
            connection.send(answer)


def _leave(*signalled: object) -> None:
    """End the tools, and exit by an exception so that their files are deleted."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    sys.exit()


def _end_with(parent: int) -> None:
    """The connection does not tell when the parent ends: nobody reads it during a job, and forks hold it open."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_PATIENCE_SECONDS)  # native code keeps Python from running `_leave`
    os.killpg(os.getpid(), signal.SIGKILL)
