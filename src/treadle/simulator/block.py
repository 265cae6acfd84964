"""What the blocks of a launch share, and what the warps of a block share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.abi.contract import Contract, Grid
from treadle.simulator.barriers import CountingBarrier, PhaseBarrier
from treadle.simulator.clocks import Timeline
from treadle.simulator.code import Kernel
from treadle.simulator.counters import Counters
from treadle.simulator.global_races import GlobalRaces
from treadle.simulator.memory import GlobalMemory, SharedMemory
from treadle.simulator.releases import Program
from treadle.simulator.settings import Settings
from treadle.simulator.uniformity import Agreements
from treadle.simulator.waiting import Activity


@dataclass
class Launch:
    kernel: Kernel
    grid: Grid  # of blocks
    threads: int
    shared_bytes: int
    parameters: int  # their global address
    memory: GlobalMemory
    counters: Counters
    settings: Settings
    programs: Grid  # which may be more than the blocks
    contract: Contract
    races: GlobalRaces | None  # if races between programs are checked

    @property
    def programs_per_block(self) -> int:
        return -(-math.prod(self.programs) // math.prod(self.grid))


class Block:
    def __init__(self, launch: Launch, position: Grid) -> None:
        kernel, settings = launch.kernel, launch.settings
        self.launch, self.position, self.kernel, self.settings = launch, position, kernel, settings
        self.memory, self.counters = launch.memory, launch.counters
        self.checks = settings.checks
        self.timeline = Timeline(kernel.instructions)
        self.programs = [Program(f"block {position}", self.timeline)]  # then those that it runs in turn
        self.races = launch.races or (GlobalRaces(self.memory) if self.checks else None)
        self.agreements = Agreements(kernel.machine.lanes, self.checks)
        end = kernel.dynamic_shared_start + launch.shared_bytes
        self.shared = SharedMemory(kernel.shared_start, end, self.timeline, settings.checks)
        self.barriers: dict[int, CountingBarrier] = {}
        self.phase_barriers: dict[int, PhaseBarrier] = {}
        self.state: dict[str, Any] = {}  # the decoder's own
        self.at_exit: dict[object, Callable[[], None]] = {}  # checks to make once every warp has exited
        self.steps = 0
        warps = -(-launch.threads // kernel.machine.lanes)
        self.activity = Activity(warps, living=warps)

    def program(self, turn: int) -> Program:
        """The one that this block runs in its `turn`, counted from 1."""
        if turn == len(self.programs):
            position = self._position_in(turn)
            self.programs.append(Program(f"program {position}", self.timeline))
        return self.programs[turn]

    def _position_in(self, turn: int) -> tuple[int, ...]:
        launch = self.launch
        if not launch.contract.resident_blocks:
            steps = zip(self.position, launch.grid, launch.contract.programs_per_block, strict=True)
            return tuple(at + (turn - 1) * blocks * (each > 1) for at, blocks, each in steps)
        (width, height, _), number = launch.programs, self.position[0] + (turn - 1) * launch.grid[0]
        return number % width, number // width % height, number // (width * height)

    def barrier(self, number: int) -> CountingBarrier:
        if number not in self.barriers:
            self.barriers[number] = CountingBarrier(self.activity, f"barrier {number}")
        return self.barriers[number]
