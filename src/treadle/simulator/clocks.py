"""Happens-before, by vector clocks.

An agent is anything whose accesses become visible in order: a warp, a warp's queue of asynchronous operations, or
the copies that signal one barrier. Each access gets a stamp, which packs the block's time, the instruction, the lane
and the agent into one integer.
A clock holds, for each agent, the last stamp that its owner is known to come after. So "are all these accesses before
me?" is `clock[stamps & AGENT_MASK] >= stamps`, and a stamp alone says what to blame.

A clock has a row for each proxy. Ordinary accesses are held against GENERIC. Accesses by an engine that bypasses
the ordinary path are held against ASYNC, which learns of ordinary accesses only when a proxy fence copies GENERIC to
it. A fence may cover shared or global memory alone, so ASYNC_GLOBAL is the same for global memory. The rows travel
through every barrier, so the fence may stand anywhere between the two accesses.

The last row, CAUSAL, holds the waits on phase barriers. It also follows signals that make no memory visible.

A warp has one clock. What single lanes have done or waited for since the warp last converged is in it too, but is
marked as `Private`: it counts only for those lanes.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np

from treadle.simulator.code import Array, Instruction
from treadle.simulator.faults import SimulationError, Site

GENERIC, ASYNC, ASYNC_GLOBAL, CAUSAL = range(4)
LANE_SHIFT, INSTRUCTION_SHIFT, TIME_SHIFT = 8, 15, 34
AGENT_MASK = (1 << LANE_SHIFT) - 1
LANE_MASK = (1 << INSTRUCTION_SHIFT) - (1 << LANE_SHIFT)  # all ones: the whole warp, which is later than any lane
INSTRUCTION_MASK = (1 << TIME_SHIFT) - (1 << INSTRUCTION_SHIFT)


class Clock:
    __slots__ = ("fenced", "releases", "stamps")

    def __init__(self) -> None:
        self.stamps = np.zeros((CAUSAL + 1, AGENT_MASK + 1), np.int64)
        self.releases = 0  # those of other programs that its owner comes after, as bits: see `releases.py`
        self.fenced = 0  # those that a proxy fence for global memory has followed

    def join(self, other: Clock) -> None:
        np.maximum(self.stamps, other.stamps, out=self.stamps)
        self.releases |= other.releases
        self.fenced |= other.fenced

    def join_causally(self, other: Clock) -> None:
        """Come after `other` in time, without seeing its memory."""
        np.maximum(self.stamps[CAUSAL], other.stamps[CAUSAL], out=self.stamps[CAUSAL])


@dataclass(slots=True, eq=False)
class Agent:
    index: int
    name: str
    proxy: int = GENERIC
    asynchronous: bool = False
    ordered: bool = True  # its own accesses never race with each other
    finished: int = 0  # of an asynchronous agent: the last stamp that some warp has waited for

    def record(self, clock: Clock, stamp: int) -> None:
        """Make `clock` come after this agent's accesses up to `stamp`."""
        rows = clock.stamps[: GENERIC + 1 if self.proxy == GENERIC else CAUSAL, self.index]
        np.maximum(rows, stamp, out=rows)


class Private:
    """What only some lanes of a warp know. In `lockstep`, the lanes of a warp know everything together."""

    def __init__(self, width: int, lockstep: bool) -> None:
        self.width, self.lockstep, self.everyone = width, lockstep, np.ones(width, bool)
        # For some of the warp's own agents: the last stamp that all lanes know of, and the lanes that know more.
        self.agents: dict[int, tuple[int, Array]] = {}
        self.releases: Array | None = None  # those that each lane has acquired

    def add(self, agent: Agent, clock: Clock, lanes: Array) -> None:
        """Call this before `clock` learns what only `lanes` know."""
        if self.lockstep:
            return
        if agent.index not in self.agents:
            self.agents[agent.index] = int(clock.stamps[GENERIC, agent.index]), np.zeros(self.width, bool)
        self.agents[agent.index][1][lanes] = True

    def acquire(self, clock: Clock, lanes: Array, releases: Array) -> None:
        """Each of `lanes` learns of its own set of `releases`."""
        if self.releases is None:
            self.releases = np.zeros(self.width, object)
        np.bitwise_or.at(self.releases, lanes, releases)
        if self.lockstep:
            self.converge(clock)

    def converge(self, clock: Clock) -> None:
        self.agents.clear()
        if self.releases is not None:
            clock.releases, self.releases = self.releases_known_to(self.everyone, clock), None

    def share(self, clock: Clock) -> None:
        """All lanes have learnt `clock`."""
        for index, (common, lanes) in self.agents.items():
            self.agents[index] = max(common, int(clock.stamps[GENERIC, index])), lanes

    def known_to(self, lanes: Array | None, rows: Array) -> Array:
        """The proxies' `rows` of the warp's clock, as far as these lanes know them together. None is no lane."""
        rows = rows.copy()
        for index, (common, knowing) in self.agents.items():
            if lanes is None or np.count_nonzero(knowing[lanes]) < np.count_nonzero(knowing):
                rows[..., index] = np.minimum(rows[..., index], common)
        return rows

    def is_common(self, agent: int, stamp: int) -> bool:
        """Whether all lanes know of an access that the warp's clock has."""
        return agent not in self.agents or stamp <= self.agents[agent][0]

    def releases_known_to(self, lanes: Array, clock: Clock) -> int:
        """To any of these lanes."""
        acquired = [] if self.releases is None else self.releases[lanes].tolist()
        return reduce(operator.or_, acquired, clock.releases)

    def lanes_knowing(self, release: int, clock: Clock) -> Array | bool:
        if clock.releases >> release & 1:
            return True
        return self.releases is not None and (self.releases >> release & 1).astype(bool)


class Actor(Protocol):
    """A warp, as far as the checks need to know it."""

    index: int
    agent: Agent
    instruction: Instruction  # the one that it is executing
    clock: Clock
    private: Private


class Timeline:
    """The agents of one block, and the time that their stamps share."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self.instructions = instructions
        self.agents = [Agent(0, "nobody")]
        self.time = 0

    def agent(self, name: str, proxy: int = GENERIC, asynchronous: bool = False, ordered: bool = True) -> Agent:
        if len(self.agents) > AGENT_MASK:
            raise SimulationError("undefined", f"the simulator follows at most {AGENT_MASK} warps, queues and barriers")
        self.agents.append(Agent(len(self.agents), name, proxy, asynchronous, ordered))
        return self.agents[-1]

    def stamp(self, agent: Agent, instruction: Instruction) -> int:
        self.time += 1
        return self.time << TIME_SHIFT | instruction.index << INSTRUCTION_SHIFT | LANE_MASK | agent.index

    def author(self, stamp: int) -> Agent:
        return self.agents[stamp & AGENT_MASK]

    def instruction(self, stamp: int) -> Instruction:
        return self.instructions[(stamp & INSTRUCTION_MASK) >> INSTRUCTION_SHIFT]

    def site(self, stamp: int, verb: str) -> Site:
        return self.instruction(stamp).site(f"{verb} by {self.author(stamp).name}")
