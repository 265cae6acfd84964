"""Runs each kernel in a child process, which is replaced if it hangs or dies, or if its GPU context is spoilt."""

from __future__ import annotations

import multiprocessing
import queue
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from treadle.fuzz.kernel import RandomKernel
from treadle.fuzz.trial import Outcome, attempt

NO_ANSWER, DIED = "no answer", "the process died"


def _serve(connection: Connection, folder: Path, on_gpu: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    with suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            kernel, target = connection.recv()
            connection.send(attempt(kernel, folder, target, on_gpu))


class _Child:
    def __init__(self, folder: Path, on_gpu: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, folder, on_gpu), daemon=True)
        with theirs:
            self.process.start()

    def attempt(self, kernel: RandomKernel, target: str, seconds: float) -> Outcome:
        try:
            self.connection.send((kernel, target))
            if not self.connection.poll(seconds):
                return Outcome(NO_ANSWER, f"the process gave none in {seconds:g} seconds")
            outcome: Outcome = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Outcome(DIED, f"its status is {self.process.exitcode}")
        return outcome


class Workers:
    """For any number of threads: each takes an idle child, or starts one."""

    def __init__(self, folder: Path, on_gpu: bool, seconds: float) -> None:
        self.folder, self.on_gpu, self.seconds = folder, on_gpu, seconds
        self.started: list[_Child] = []
        self.idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()
        self.closed = False

    def attempt(self, kernel: RandomKernel, target: str) -> Outcome:
        if self.closed:
            raise InterruptedError("the run has been stopped")
        try:
            child = self.idle.get_nowait()
        except queue.Empty:
            self.started.append(child := _Child(self.folder, self.on_gpu))
        outcome = child.attempt(kernel, target, self.seconds)
        if outcome.fault.startswith((NO_ANSWER, DIED, "DriverError")):
            child.process.kill()
        else:
            self.idle.put(child)
        return outcome

    def close(self) -> None:
        """Ends the attempts that are under way, too."""
        self.closed = True
        for child in self.started:
            child.process.kill()
