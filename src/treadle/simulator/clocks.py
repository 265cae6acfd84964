"""Happens-before, by vector clocks.

An agent is anything whose accesses become visible in order: a warp, a warp's queue of asynchronous operations, or
the copies that signal one barrier. Each access gets a stamp, which packs the block's time, the instruction, the lane
and the agent into one integer.
A clock holds, for each agent, the last stamp that its owner is known to come after. So "are all these accesses before
me?" is `clock[stamps & AGENT_MASK] >= stamps`, and a stamp alone says what to blame.

A clock has a row for each proxy. Ordinary accesses are held against GENERIC. Accesses by an engine that bypasses
the ordinary path are held against ASYNC, which learns of ordinary accesses only when a proxy fence copies GENERIC to
it. Both rows travel through every barrier, so the fence may stand anywhere between the two accesses.

A third row, CAUSAL, holds the waits on phase barriers. It also follows signals that make no memory visible.

A warp has one clock. What single lanes have done or waited for since the warp last converged is in it too, but is
marked as `Private`: it counts only for those lanes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from treadle.simulator.code import Array, Instruction
from treadle.simulator.faults import SimulationError, Site

GENERIC, ASYNC, CAUSAL = 0, 1, 2
LANE_SHIFT, INSTRUCTION_SHIFT, TIME_SHIFT = 8, 15, 34
AGENT_MASK = (1 << LANE_SHIFT) - 1
LANE_MASK = (1 << INSTRUCTION_SHIFT) - (1 << LANE_SHIFT)  # all ones: the whole warp, which is later than any lane
INSTRUCTION_MASK = (1 << TIME_SHIFT) - (1 << INSTRUCTION_SHIFT)

Clock = Array


def new_clock() -> Clock:
    return np.zeros((3, AGENT_MASK + 1), np.int64)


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
        rows = clock[: self.proxy + 1, self.index]
        np.maximum(rows, stamp, out=rows)


class Private:
    """For some of a warp's own agents: the last stamp that all its lanes know of, and the lanes that know more."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.agents: dict[int, tuple[int, Array]] = {}

    def add(self, agent: Agent, clock: Clock, lanes: Array) -> None:
        """Call this before `clock` learns what only `lanes` know."""
        if agent.index not in self.agents:
            self.agents[agent.index] = int(clock[GENERIC, agent.index]), np.zeros(self.width, bool)
        self.agents[agent.index][1][lanes] = True

    def share(self, clock: Clock) -> None:
        """All lanes have learnt `clock`."""
        for index, (common, lanes) in self.agents.items():
            self.agents[index] = max(common, int(clock[GENERIC, index])), lanes

    def known_to(self, lanes: Array | None, rows: Array) -> Array:
        """The proxies' `rows` of the warp's clock, as far as these lanes know them together. None is no lane."""
        rows = rows.copy()
        for index, (common, knowing) in self.agents.items():
            if lanes is None or np.count_nonzero(knowing[lanes]) < np.count_nonzero(knowing):
                rows[..., index] = np.minimum(rows[..., index], common)
        return rows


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
