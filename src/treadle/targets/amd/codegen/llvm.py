"""Has LLVM generate code, in child processes that are kept for the next kernel."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError


class LlvmError(TreadleError):
    """LLVM refused a module, or ended its process over it."""


class _Worker:
    def __init__(self) -> None:
        if importlib.util.find_spec("llvmlite") is None:
            raise TreadleError("compiling for AMD's GPUs needs llvmlite: pip install 'treadle[amd]'")
        self.has_greeted = False  # its first message says whether its llvmlite will do
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )  # fmt: skip

    def send(self, request: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()

    def receive(self) -> Any:
        if not self.has_greeted and (unfitness := self._read()):
            raise TreadleError(f"{unfitness}: pip install --upgrade 'treadle[amd]'")
        self.has_greeted = True
        succeeded, reply = self._read()
        if not succeeded:
            raise LlvmError(reply)
        return reply

    def _read(self) -> Any:
        assert self.process.stdout
        try:
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(0)
            raise LlvmError(self.log.read(2000).decode(errors="replace") or f"it ended with status {status}") from None

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.log, self.process:
            pass


_idle: dict[int, list[_Worker]] = {}  # by process, since a fork must not talk to its parent's


@atexit.register
def _close_all() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        worker.close()


def _take(idle: list[_Worker]) -> _Worker:
    try:
        return idle.pop()
    except IndexError:
        return _Worker()


def generate(text: str, chip: str, library: str = "") -> tuple[str, bytes]:
    """The assembly and the relocatable object of a module. `library` is a file of bitcode to link with it.

    llvmlite cannot assemble the text, so each takes its own run of the code generator, side by side.
    """
    # Safe because the generator is deterministic: the simulated text assembles to the object's very bytes
    # (test_lld_makes_the_same_of_the_assembly).
    idle = _idle.setdefault(os.getpid(), [])
    workers = _take(idle), _take(idle)
    try:
        for worker, as_text in zip(workers, (True, False), strict=True):
            worker.send((text, chip, library, as_text))
        assembly, relocatable = (worker.receive() for worker in workers)
    except BaseException:
        for worker in workers:
            worker.close()
        raise
    idle += workers
    return assembly, relocatable
