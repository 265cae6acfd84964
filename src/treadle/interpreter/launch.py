"""Runs a grid of programs."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from treadle.interpreter.machine import Frame, compile_block
from treadle.ir import Function, Value
from treadle.support.numerics import convert, numpy_type
from treadle.support.regions import Region, RegionMap, reachable_regions

MAX_WAITING_PROGRAMS = 1024

Turn = SimpleQueue[None]  # as a semaphore, which an interrupt cannot leave locked


class _Abandoned(BaseException):
    """Ends a waiting program, because another has failed."""


def _scalar(parameter: Value, argument: Any) -> Any:
    dtype = parameter.dtype
    if dtype.is_float:
        return convert(np.float64(argument), dtype)
    return np.uint64(int(argument) % 2**64).astype(numpy_type(dtype))


class _Launch:
    """Programs run one at a time, in order. One that waits for another gives way, and keeps a thread to resume on."""

    def __init__(
        self, function: Function, grid: Sequence[int], arguments: Sequence[Any], regions: Sequence[Region], warps: int
    ) -> None:
        self.grid, self.warps = (*grid, 1, 1, 1)[:3], warps
        self.memory = RegionMap(reachable_regions(function, regions))
        self.has_large_arguments = any(region.size >= 2**31 for region in regions)
        self._body = compile_block(function.body)
        self._arguments = [_scalar(*pair) for pair in zip(function.params, arguments, strict=True)]
        self._started, self._count = 0, math.prod(self.grid)
        self._waiting: deque[Turn] = deque()
        self._threads: list[threading.Thread] = []
        self._failure: BaseException | None = None
        self._done: Turn = SimpleQueue()

    def run(self) -> None:
        try:
            self._work()
            self._done.get()
        except BaseException as interrupt:
            self._fail(interrupt)
        for thread in self._threads:  # none may be left running on the caller's memory
            thread.join()
        if self._failure is not None:
            raise self._failure

    def _work(self) -> None:
        try:
            with np.errstate(all="ignore"):
                while self._failure is None and self._started < self._count:
                    row, x = divmod(self._started, self.grid[0])
                    z, y = divmod(row, self.grid[1])
                    self._started += 1
                    self._body(Frame(self, (x, y, z)), self._arguments)
            (self._waiting[0] if self._waiting else self._done).put(None)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Keep the first error, and wake every program to abandon it."""
        self._failure = self._failure or error
        for turn in (*self._waiting, self._done):
            turn.put(None)

    def give_way(self) -> None:
        """Let the programs that have not started, or else the one that has waited longest, run for a while."""
        turn: Turn = SimpleQueue()
        self._waiting.append(turn)
        if self._failure is None:
            if len(self._waiting) < MAX_WAITING_PROGRAMS and self._started < self._count:
                thread = threading.Thread(target=self._work, daemon=True)
                thread.start()
                self._threads.append(thread)
            else:
                self._waiting[0].put(None)
            turn.get()
        if self._failure is not None:
            raise _Abandoned
        self._waiting.popleft()


def interpret(
    function: Function, grid: Sequence[int], arguments: Sequence[Any], regions: Sequence[Region], warps: int = 4
) -> None:
    """Run `function` over `grid`. Pointers among `arguments` are host addresses, and must stay inside `regions`.

    Only inline assembly sees `warps`.
    """
    with np.errstate(all="ignore"):
        _Launch(function, grid, arguments, regions, warps).run()
