"""Runs a grid of programs."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.interpreter.machine import Frame, compile_block
from treadle.ir import Function, Value
from treadle.numerics import convert, numpy_type
from treadle.regions import Region, RegionMap, reachable_regions

MAX_WAITING_PROGRAMS = 1024


class _Abandoned(BaseException):
    """Ends a waiting program, because another has failed."""


def _scalar(parameter: Value, argument: Any) -> Any:
    dtype = parameter.dtype
    if dtype.is_float:
        return convert(np.float64(argument), dtype)
    return np.uint64(int(argument) % 2**64).astype(numpy_type(dtype))


class Launch:
    """Programs run one at a time, in order. One that waits for another gives way, and keeps a thread to resume on."""

    def __init__(self, function: Function, grid: Sequence[int], arguments: Sequence[Any], regions: Sequence[Region]):
        self.grid = (*grid, 1, 1, 1)[:3]
        self.memory = RegionMap(reachable_regions(function, regions))
        self.has_large_arguments = any(region.size >= 2**31 for region in regions)
        self._body = compile_block(function.body)
        self._arguments = [_scalar(*pair) for pair in zip(function.params, arguments, strict=True)]
        self._started, self._count = 0, math.prod(self.grid)
        self._waiting: deque[threading.Semaphore] = deque()
        self._failure: BaseException | None = None
        self._done = threading.Semaphore(0)

    def run(self) -> None:
        self._work()
        self._done.acquire()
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
        except BaseException as error:
            self._failure = self._failure or error
        (self._waiting.popleft() if self._waiting else self._done).release()

    def give_way(self) -> None:
        """Let the programs that have not started, or else the one that has waited longest, run for a while."""
        turn = threading.Semaphore(0)
        self._waiting.append(turn)
        if len(self._waiting) < MAX_WAITING_PROGRAMS and self._started < self._count:
            threading.Thread(target=self._work, daemon=True).start()
        else:
            self._waiting.popleft().release()
        turn.acquire()
        if self._failure is not None:
            raise _Abandoned


def interpret(function: Function, grid: Sequence[int], arguments: Sequence[Any], regions: Sequence[Region]) -> None:
    """Run `function` over `grid`. Pointers among `arguments` are host addresses, and must stay inside `regions`."""
    with np.errstate(all="ignore"):
        Launch(function, grid, arguments, regions).run()
