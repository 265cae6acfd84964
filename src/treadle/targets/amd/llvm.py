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

from treadle.errors import TreadleError


class LlvmError(TreadleError):
    """LLVM refused a module, or ended its process over it."""


class _Worker:
    def __init__(self) -> None:
        if importlib.util.find_spec("llvmlite") is None:
            raise TreadleError("compiling for AMD's GPUs needs llvmlite: pip install 'treadle[amd]'")
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )  # fmt: skip

    def ask(self, request: object) -> tuple[str, bytes]:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            reply: tuple[str, bytes] | str = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(0)
            reply = self.log.read(2000).decode(errors="replace").strip() or f"its process ended with status {status}"
        if isinstance(reply, str):
            raise LlvmError(reply)
        return reply

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.log, self.process:
            pass


_idle: dict[int, list[_Worker]] = {}  # by process, since a fork must not talk to its parent's


@atexit.register
def _close_all() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        worker.close()


def generate(text: str, chip: str, library: str = "") -> tuple[str, bytes]:
    """The assembly and the relocatable object of a module. `library` is a file of bitcode to link with it."""
    idle = _idle.setdefault(os.getpid(), [])
    try:
        worker = idle.pop()
    except IndexError:
        worker = _Worker()
    try:
        reply = worker.ask((text, chip, library))
    except BaseException:
        worker.close()
        raise
    idle.append(worker)
    return reply
