"""Runs a grid of programs."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from treadle.analysis.homes import homes_of
from treadle.errors import Finding
from treadle.interpreter.machine import Frame, Observer, compile_block
from treadle.interpreter.nans import NaNs
from treadle.interpreter.races import Accesses, Races, accesses_to_check
from treadle.ir import Function, Value
from treadle.support.numerics import convert, numpy_type
from treadle.support.regions import Region, RegionMap, forges_pointers, writable_memory

MAX_WAITING_PROGRAMS = 1024

Turn = SimpleQueue[None]  # as a semaphore, which an interrupt cannot leave locked


class Settings(NamedTuple):
    warps: int = 4  # only inline assembly sees them
    races: bool = False  # whether to look for races between programs
    nans: bool = False  # whether to trace each stored NaN to the op that made it
    is_silent: bool = False  # whether what the kernel prints is dropped


class Interpreter:
    """A kernel that is ready to run, any number of times. The function must not change meanwhile."""

    def __init__(self, function: Function) -> None:
        self.function, self.body = function, compile_block(function.body)
        self.homes, self.forges_pointers = homes_of(function), forges_pointers(function)

    @cached_property
    def accesses(self) -> Accesses:
        return accesses_to_check(self.function, self.homes)

    def run(
        self, grid: Sequence[int], arguments: Sequence[Any], regions: Sequence[Region], settings: Settings
    ) -> list[Finding]:
        """Pointers among `arguments` are host addresses. Each must stay in the region with its parameter's name.

        One that has no such region may touch any. Raises `KernelFault` at the first fault.
        """
        with np.errstate(all="ignore"):
            launch = _Launch(self, grid, arguments, regions, settings)
            launch.run()
        return [finding for check in (launch.races, launch.nans) if check for finding in check.findings.values()]


class _Abandoned(BaseException):
    """Ends a waiting program, because another has failed."""


def scalar_for(parameter: Value, argument: Any) -> Any:
    dtype = parameter.dtype
    if dtype.is_float:
        return convert(np.float64(argument), dtype)
    return np.uint64(int(argument) % 2**64).astype(numpy_type(dtype))


class _Launch:
    """Programs run one at a time, in order. One that waits for another gives way, and keeps a thread to resume on."""

    def __init__(
        self,
        kernel: Interpreter,
        grid: Sequence[int],
        arguments: Sequence[Any],
        regions: Sequence[Region],
        settings: Settings,
    ) -> None:
        self.grid, self.warps, self.is_silent = (*grid, 1, 1, 1)[:3], settings.warps, settings.is_silent
        self.memory = RegionMap([*regions, *writable_memory()] if kernel.forges_pointers else regions)
        self.homes = {pointer: self.memory.home(names) for pointer, names in kernel.homes.items()}
        self.has_large_arguments = any(region.size >= 2**31 for region in regions)
        self._body = kernel.body
        self._arguments = [scalar_for(*pair) for pair in zip(kernel.function.params, arguments, strict=True)]
        self._started, self._count = 0, math.prod(self.grid)
        self.races = Races(kernel.accesses, self.memory) if settings.races and self._count > 1 else None
        self.nans = NaNs() if settings.nans else None
        self.observer: Observer | None = self.nans.observe if self.nans else None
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
                    if self.races:
                        self.races.start((x, y, z))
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
        with self.races.suspended() if self.races else nullcontext():
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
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
    """Run `function` once, and look for nothing but faults."""
    Interpreter(function).run(grid, arguments, regions, Settings(warps))
