"""Happens-before between programs, by releases and acquires.

Clocks count the agents of one block. When a program releases, a copy of its warp's clock is kept, and gets the next
number of the launch. What anyone knows of other programs is then a set of such numbers, held as the bits of an integer.
It travels from a warp to the address that it updates, from there to whoever acquires, and on through barriers.

    program A, warp 1:  store x (stamp 7)   barrier
    program A, warp 0:                      barrier   release on f     release 0 has "warp 1 up to 7"; f holds {0}
    program B, warp 0:  acquire on f        barrier                    warp 0 knows {0}
    program B, warp 1:                      barrier   load x           warp 1 knows {0}, which covers stamp 7

Without A's barrier, release 0 would not cover the store. Without B's, warp 1 would not know of release 0.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treadle.simulator.clocks import CAUSAL, TIME_SHIFT, Actor, Timeline
from treadle.simulator.code import Array


class Order(NamedTuple):
    """What an access or a fence does about other programs. At the scope of one block, it does nothing."""

    strong: bool = False  # atomic or volatile, so that it does not race with others that are
    observes: bool = False  # it is strong, and its thread gets the value
    reaches: bool = False  # it is strong, and its scope takes in other blocks
    acquires: bool = False
    releases: bool = False


PLAIN = Order()


class Release(NamedTuple):
    number: int
    time: int  # of its block, when it got the number: it covers nothing later
    lanes: Array  # that released, as booleans
    common: Array  # the clock's rows for each proxy, as all lanes of the warp knew them
    own: Array  # the same with what each lane knew only of itself


@dataclass(slots=True, eq=False)
class Program:
    """A block; or, in a persistent kernel, one of the programs that a block runs in turn."""

    name: str
    timeline: Timeline
    releases: list[Release] = field(default_factory=list)
    ended: bool = False

    def releases_since(self, stamp: int) -> list[Release]:
        return self.releases[bisect_left(self.releases, stamp >> TIME_SHIFT, key=lambda release: release.time) :]

    def is_stranded(self, stamp: int) -> bool:
        """Whether no release will ever cover this access."""
        return self.ended and (not self.releases or self.releases[-1].time < stamp >> TIME_SHIFT)


class Snapshot:
    """What some lanes knew at a release fence. It becomes a `Release` only if a strong write follows."""

    def __init__(self, warp: Actor, program: Program, lanes: Array) -> None:
        self.program, self.lanes = program, np.zeros(warp.private.width, bool)
        self.lanes[lanes] = True
        self.own = warp.clock.stamps[:CAUSAL, : len(program.timeline.agents)].copy()
        self.common = warp.private.known_to(None, self.own)
        self.releases = warp.private.releases_known_to(lanes, warp.clock)
        self.numbered = False

    def publish(self, numbers: Iterator[int]) -> int:
        """The releases that an acquire learns of from this one, itself included."""
        if not self.numbered:
            release = Release(next(numbers), self.program.timeline.time, self.lanes, self.common, self.own)
            self.program.releases.append(release)
            self.releases |= 1 << release.number
            self.numbered = True
        return self.releases


class Fences:
    """One warp's. A release fence acts through later strong writes, and an acquire fence on earlier strong reads."""

    def __init__(self, width: int) -> None:
        self.last_release: Snapshot | None = None
        self.observed = np.zeros(width, object)  # for each lane, the releases at the addresses that it has read

    def observe(self, lanes: Array, releases: Array) -> None:
        np.bitwise_or.at(self.observed, lanes, releases)

    def acquire(self, warp: Actor, lanes: Array) -> None:
        warp.private.acquire(warp.clock, lanes, self.observed[lanes])

    def released_by(self, lanes: Array, numbers: Iterator[int]) -> int:
        """What a strong write by these lanes hands on."""
        if self.last_release is None or not self.last_release.lanes[lanes].any():
            return 0
        return self.last_release.publish(numbers)
