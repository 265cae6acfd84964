"""Happens-before, by vector clocks.

An agent is anything whose accesses become visible in order: a warp, a warp's queue of asynchronous operations, or
the copies that signal one barrier. Each access gets a stamp, which packs the block's time, the instruction and the
agent into one integer. A clock holds, for each agent, the last stamp that its owner is known to come after. So
"are all these accesses before me?" is `clock[stamps & AGENT_MASK] >= stamps`, and a stamp alone says what to blame.

A clock has a row for each proxy. Ordinary accesses are held against GENERIC. Accesses by an engine that bypasses
the ordinary path are held against ASYNC, which learns of ordinary accesses only when a proxy fence copies GENERIC to
it. Both rows travel through every barrier, so the fence may stand anywhere between the two accesses.

A third row, CAUSAL, holds the waits on phase barriers. It also follows signals that make no memory visible.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from treadle.simulator.code import Array, Instruction
from treadle.simulator.faults import SimulationError, Site

GENERIC, ASYNC, CAUSAL = 0, 1, 2
AGENT_BITS, INSTRUCTION_BITS = 8, 20
AGENT_MASK = (1 << AGENT_BITS) - 1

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
        return (self.time << INSTRUCTION_BITS | instruction.index) << AGENT_BITS | agent.index

    def author(self, stamp: int) -> Agent:
        return self.agents[stamp & AGENT_MASK]

    def instruction(self, stamp: int) -> Instruction:
        return self.instructions[stamp >> AGENT_BITS & (1 << INSTRUCTION_BITS) - 1]

    @staticmethod
    def same_instruction(stamps: Array, stamp: int) -> Array:
        same: Array = (stamps ^ stamp) >> AGENT_BITS & (1 << INSTRUCTION_BITS) - 1 == 0
        return same

    def site(self, stamp: int, verb: str) -> Site:
        return self.instruction(stamp).site(f"{verb} by {self.author(stamp).name}")
