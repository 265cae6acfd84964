"""What the blocks of a launch share, and what the warps of a block share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.launching import Grid
from treadle.simulator.barriers import CountingBarrier, PhaseBarrier
from treadle.simulator.clocks import Timeline
from treadle.simulator.code import Kernel
from treadle.simulator.counters import Counters
from treadle.simulator.global_races import GlobalRaces
from treadle.simulator.memory import GlobalMemory, SharedMemory
from treadle.simulator.releases import Program
from treadle.simulator.settings import Settings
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
    programs_per_block: int = 1
    races: GlobalRaces | None = None  # none if they are not checked


class Block:
    def __init__(self, launch: Launch, position: Grid) -> None:
        kernel, settings = launch.kernel, launch.settings
        self.launch, self.position, self.kernel, self.settings = launch, position, kernel, settings
        self.memory, self.counters = launch.memory, launch.counters
        self.checks = settings.checks
        self.timeline = Timeline(kernel.instructions)
        self.program, self.races = Program(f"block {position}", self.timeline), launch.races
        end = kernel.dynamic_shared_start + launch.shared_bytes
        self.shared = SharedMemory(kernel.shared_start, end, self.timeline, settings.checks)
        self.barriers: dict[int, CountingBarrier] = {}
        self.phase_barriers: dict[int, PhaseBarrier] = {}
        self.state: dict[str, Any] = {}  # the decoder's own
        self.at_exit: dict[object, Callable[[], None]] = {}  # checks to make once every warp has exited
        self.steps = 0
        warps = -(-launch.threads // kernel.machine.lanes)
        self.activity = Activity(warps, living=warps)

    def barrier(self, number: int) -> CountingBarrier:
        if number not in self.barriers:
            self.barriers[number] = CountingBarrier(self.activity, f"barrier {number}")
        return self.barriers[number]
