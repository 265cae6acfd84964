"""The scheduler: which warp runs next, when operations land, and which blocks run at once."""

from __future__ import annotations

import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.launching import Grid
from treadle.simulator.barriers import CountingBarrier, PhaseBarrier
from treadle.simulator.clocks import Timeline
from treadle.simulator.code import Instruction, Kernel
from treadle.simulator.counters import Counters
from treadle.simulator.faults import SimulationError
from treadle.simulator.memory import GlobalMemory, SharedMemory
from treadle.simulator.queues import Queue
from treadle.simulator.settings import Settings, variable
from treadle.simulator.warp import Path, Warp

TURNS = (16, 256, 4096)  # instructions that a warp may run before another is drawn
EAGERNESS = (0.0, 0.1, 0.9)  # by seed: the chance, after each turn, that one more operation lands unasked
TIMEOUTS = 32  # polls that time out with no progress between them, before that is called a deadlock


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

    def run(self) -> None:
        """Blocks run one after another, in order. More are resident only while those spin on global memory."""
        waiting = (Block(self, (x, y, z)) for z, y, x in itertools.product(*map(range, reversed(self.grid))))
        resident = deque(itertools.islice(waiting, 1))
        while resident:
            block = resident.popleft()
            finished = block.run()
            if not (finished and resident):
                resident.extend(itertools.islice(waiting, 1))
            if not finished:
                resident.append(block)


class Block:
    def __init__(self, launch: Launch, position: Grid) -> None:
        kernel, settings = launch.kernel, launch.settings
        self.launch, self.position, self.kernel, self.settings = launch, position, kernel, settings
        self.memory, self.counters = launch.memory, launch.counters
        self.random = random.Random(f"{settings.seed} {position}")
        self.timeline = Timeline(kernel.instructions)
        end = kernel.dynamic_shared_start + launch.shared_bytes
        self.shared = SharedMemory(kernel.shared_start, end, self.timeline, settings.checks)
        self.barriers: dict[int, CountingBarrier] = {}
        self.phase_barriers: dict[int, PhaseBarrier] = {}
        self.busy_queues: list[Queue] = []
        self.state: dict[str, Any] = {}  # the decoder's own
        self.at_exit: dict[object, Callable[[], None]] = {}  # checks to make once every warp has exited
        self.steps = 0
        self.progress = 0  # counts whatever could end another warp's wait
        self.warps = [Warp(self, index) for index in range(-(-launch.threads // kernel.machine.lanes))]
        self.living = self.warps.copy()
        for warp in self.warps:
            kernel.start(warp)

    def barrier(self, number: int) -> CountingBarrier:
        if number not in self.barriers:
            self.barriers[number] = CountingBarrier(self, f"barrier {number}")
        return self.barriers[number]

    def run(self) -> bool:
        """Run to the end and give True, or until only another block can help and give False."""
        try:
            return self._schedule()
        except SimulationError as error:
            error.context = f"  in block {self.position} of `{self.kernel.name}`, with seed {self.settings.seed}"
            raise

    def _schedule(self) -> bool:
        eagerness = EAGERNESS[self.settings.seed % len(EAGERNESS)]
        timeouts, progress = 0, self.progress
        while self.living:
            if ready := [warp for warp in self.living if warp.can_run()]:
                self._take_turn(self.random.choice(ready))
                while self.busy_queues and self.random.random() < eagerness:
                    self.random.choice(self.busy_queues).land_next()
            elif self.busy_queues:
                self.random.choice(self.busy_queues).land_next()
            elif self._wake("other blocks"):
                return False
            else:
                timeouts = timeouts + 1 if progress == self.progress else 0
                progress = self.progress
                if timeouts > TIMEOUTS or not self._wake("poll"):
                    raise self._stuck(SimulationError("deadlock", "no warp can go on"))
        for check in self.at_exit.values():
            check()
        while self.busy_queues:
            self.busy_queues[0].land_next()
        self.counters.report.steps += self.steps
        self._dismantle()
        return True

    def _take_turn(self, warp: Warp) -> None:
        try:
            self.steps += warp.run(self.random.choice(TURNS))
        except SimulationError as error:
            error.sites.insert(0, warp.instruction.site(warp.agent.name))
            raise
        if not np.count_nonzero(warp.alive):
            self.living.remove(warp)
            for barrier in self.barriers.values():
                barrier.release_if_complete()
        if self.steps > self.settings.step_limit * self.launch.programs_per_block:
            message = (
                f"the kernel has not ended after {self.settings.step_limit} instructions per program; "
                f"if it is only long, raise {variable('step_limit')}"
            )
            raise self._stuck(SimulationError("step limit", message))

    def _paths(self) -> list[tuple[Warp, Path]]:
        return [(warp, path) for warp in self.living for path in warp.parked]

    def _wake(self, kind: str) -> bool:
        sleepers = [path for _, path in self._paths() if path.wait is not None and path.wait.kind == kind]
        for path in sleepers:
            path.wait = None
        return bool(sleepers)

    def _stuck(self, error: SimulationError) -> SimulationError:
        """Add where every warp is, and what it waits for."""
        places: dict[tuple[Instruction, str], list[str]] = defaultdict(list)
        for warp, path in self._paths():
            if path.wait is not None and path.since is not None:
                places[path.since, f"waiting for {path.wait.describe()},"].append(str(warp.index))
            else:
                places[self.kernel.instructions[path.pc], "running"].append(str(warp.index))
        for (instruction, doing), warps in places.items():
            error.sites.append(instruction.site(f"warp{'s' * (len(warps) > 1)} {', '.join(warps)}: {doing}"))
        if gone := [str(warp.index) for warp in self.warps if warp not in self.living]:
            error.message += f" (these warps have exited: {', '.join(gone)})"
        return error

    def _dismantle(self) -> None:
        """Free the large arrays now: a block is full of cycles, and the collector does not count NumPy's bytes."""
        for warp in self.warps:
            vars(warp).clear()
        vars(self).clear()
