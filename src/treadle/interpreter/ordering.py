"""Happens-before between programs, through their releases and acquires.

Time counts the accesses of a launch. The releases form a graph, in which each points to those that it hands on. A
program walks that graph back only when it is asked, and only as far as the time in question, so a lock that passes
through n programs costs n steps, where vector clocks would cost n * n.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from typing import NamedTuple


class Release(NamedTuple):
    """Whoever acquires it comes after all that `program` did until then, and after the releases `inherited`."""

    program: Program
    inherited: tuple[int, ...]


Releases = dict[int, Release]  # by their times


class Program:
    __slots__ = ("_heads", "_known", "_releases", "_seen", "_unread", "position")

    def __init__(self, position: tuple[int, ...], releases: Releases) -> None:
        self.position, self._releases = position, releases
        self._heads: set[int] = set()  # all that it has acquired is these releases, or is inherited by them
        self._known: dict[Program, int] = {}  # until when each program's accesses are known to come before
        self._seen: set[int] = set()
        self._unread: list[int] = []  # a heap of the releases that are not in `_known` yet, the latest first

    def acquire(self, times: Iterable[int]) -> None:
        self._heads.update(times)
        self._meet(times)

    def release(self, time: int, replaced: Iterable[int]) -> None:
        """`replaced` are the releases that the same elements carried before, which an atomic hands on."""
        self._releases[time] = Release(self, tuple(self._heads.union(replaced)))
        if self._heads.issuperset(replaced):
            self._heads = {time}

    def comes_after(self, other: Program, time: int) -> bool:
        """Whether what `other` did at that time is ordered before what this program does now."""
        if other is self:
            return True
        while self._known.get(other, 0) < time:
            if not self._unread or -self._unread[0] < time:
                return False
            latest = -heapq.heappop(self._unread)
            program, inherited = self._releases[latest]
            self._known[program] = max(self._known.get(program, 0), latest)
            self._meet(inherited)
        return True

    def end(self) -> None:
        """Its accesses keep it alive, but nobody asks it anything more."""
        del self._heads, self._known, self._seen, self._unread

    def _meet(self, times: Iterable[int]) -> None:
        for time in times:
            if time not in self._seen:
                self._seen.add(time)
                heapq.heappush(self._unread, -time)
