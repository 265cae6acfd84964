"""Climbs from a kernel's schedule to ever faster neighbours, while workers compile the next ones."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from random import Random
from typing import Any

from treadle.abi.wishes import Wishes
from treadle.errors import TreadleError
from treadle.runtime import knobs
from treadle.runtime.compiled import CompiledKernel, variant
from treadle.runtime.schedules import schedule_of, summary_of, with_schedule
from treadle.runtime.specialization import Specialization
from treadle.schedule_file import with_valid_lock
from treadle.tune.bench import Bench, Untunable
from treadle.tune.moves import Move, moves_from

# A candidate must win each round, of so many runs, by this much. Among many candidates, some win one by luck.
_ROUNDS = (4, 12, 24)
_MARGIN = 0.005
_JITTER_MICROSECONDS = 0.5  # of any launch, however short


class Search:
    """`best` is always a kernel whose output has been checked, so the search can be stopped at any moment."""

    def __init__(self, kernel: CompiledKernel, bench: Bench) -> None:
        self.bench = bench
        self.start = self.best = bench.take_reference(kernel)
        self.taken: list[tuple[str, float]] = []  # each move, with the speed-up that it showed
        self.counts: Counter[str] = Counter()  # of candidates: refused, alike, wrong and timed
        self.faults: list[str] = []
        self._random = Random(0)
        self._codes = {self._code_of(self.start)}
        self._tried = {schedule_of(self.start)}
        self._moves = deque(moves_from(schedule_of(self.start), summary_of(self.start).runners_up, self._random))
        self._leader: Specialization | None = None  # of the best, once that is a candidate
        self._compiling: dict[Future[Any], tuple[Move, Specialization]] = {}

    def try_saved(self, saved: Wishes) -> None:
        """Start from the result of an earlier search, if it is still the faster."""
        own = self.start.specialization
        saved = with_valid_lock(saved, own.facts)._replace(statements=schedule_of(self.start).statements)
        candidate = with_schedule(own, saved)
        try:
            variant(candidate, self.start.src, self.start.widths, self.start.failed)
        except TreadleError as refusal:  # someone's work, with a slip in it
            raise Untunable(f"mend or delete the entry that it has. {refusal}") from None
        self._try(Move("the schedule in the file", saved), candidate)

    def close(self) -> None:
        """The program goes on with its own kernel, so not even the best candidate need stay on the GPU."""
        if self._leader:
            _unload(self._leader)
        self._leader = None

    def run(self, seconds: float, on_progress: Callable[[], object] = lambda: None) -> None:
        """Ends when the time is up, or when no neighbour of the best is left."""
        deadline = time.monotonic() + seconds
        try:
            while (self._moves or self._compiling) and (left := deadline - time.monotonic()) > 0:
                self._order_more()
                done, _ = wait(self._compiling, min(left, 0.1), FIRST_COMPLETED)
                if job := next((job for job in self._compiling if job in done), None):  # the earliest move first
                    self._try(*self._compiling.pop(job))
                on_progress()
        finally:
            self._abandon()

    def _abandon(self) -> None:
        for job, (move, _) in self._compiling.items():
            job.cancel()
            self._tried.discard(move.schedule)
        self._compiling.clear()

    def microseconds(self) -> tuple[float, float]:
        """Of the start and of the best, timed anew: the timings that chose the best flatter it."""
        times = self.bench.microseconds(list(dict.fromkeys([self.start, self.best])), _ROUNDS[-1])
        return times[0], times[-1]

    def _order_more(self) -> None:
        while self._moves and len(self._compiling) < knobs.compilation.workers + 1:
            move = self._moves.popleft()
            if move.schedule not in self._tried:
                self._tried.add(move.schedule)
                candidate = with_schedule(self.start.specialization, move.schedule)
                self._compiling[self._job_for(candidate)] = move, candidate

    def _job_for(self, candidate: Specialization) -> Future[Any]:
        """One that is done already, where no worker takes the candidate. Workers build no fallback variants."""
        if not self.start.failed and (job := candidate.order(self.start.widths)):
            return job
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @staticmethod
    def _code_of(kernel: CompiledKernel) -> object:
        binary = kernel.binary
        return binary and (binary.image or binary.assembly, binary.shared_bytes, binary.contract)

    def _try(self, move: Move, candidate: Specialization) -> None:
        loser: Specialization | None = candidate
        try:
            if (kernel := self._built(move, candidate)) and (gain := self._gain(kernel)):
                loser = self._leader
                self.best, self._leader = kernel, candidate
                self.taken.append((move.description, gain))
                self._abandon()  # those moves lack this gain, and come again with it
                self._moves = deque(moves_from(schedule_of(kernel), summary_of(self.start).runners_up, self._random))
        finally:
            if loser:
                _unload(loser)

    def _built(self, move: Move, candidate: Specialization) -> CompiledKernel | None:
        try:
            kernel = variant(candidate, self.start.src, self.start.widths, self.start.failed)
            if self.bench.device:
                kernel.handle(self.bench.device)  # the driver may yet find that it does not fit
        except TreadleError:
            self.counts["refused"] += 1
            return None
        except Exception as fault:  # the compiler's own, on an unusual schedule: the others are still good
            self.faults.append(f"{move.description}: {fault!r}")
            return None
        return kernel

    def _gain(self, kernel: CompiledKernel) -> float | None:
        """How many times as fast as the best a kernel is, if it is new, right and faster."""
        if self._code_of(kernel) in self._codes:
            self.counts["alike"] += 1
            return None
        self._codes.add(self._code_of(kernel))
        if not self.bench.agrees(kernel):
            self.counts["wrong"] += 1
            return None
        self.counts["timed"] += 1
        for repeats in _ROUNDS:
            old, new = self.bench.microseconds([self.best, kernel], repeats)
            if old - new < max(old * _MARGIN, _JITTER_MICROSECONDS):
                return None
        return old / new


def _unload(candidate: Specialization) -> None:
    for kernel in candidate.variants.values():
        kernel.unload()
