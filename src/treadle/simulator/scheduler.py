"""The scheduler: which warp runs next, when operations land, and which blocks run at once."""

from __future__ import annotations

import itertools
import random
from collections import defaultdict, deque

import numpy as np

from treadle.simulator.block import Block, Launch
from treadle.simulator.code import Instruction
from treadle.simulator.faults import SimulationError
from treadle.simulator.settings import variable
from treadle.simulator.warp import Path, Warp

TURNS = (16, 256, 4096)  # instructions that a warp may run before another is drawn
EAGERNESS = (0.0, 0.1, 0.9)  # by seed: the chance, after each turn, that one more operation lands unasked
TIMEOUTS = 32  # polls that time out with no progress between them, before that is called a deadlock


def run_launch(launch: Launch) -> None:
    """Blocks run one after another, in order. More are resident only while those spin on global memory."""
    positions = itertools.product(*map(range, reversed(launch.grid)))
    waiting = (Scheduler(Block(launch, (x, y, z))) for z, y, x in positions)
    resident = deque(itertools.islice(waiting, 1))
    while resident:
        scheduler = resident.popleft()
        finished = scheduler.run()
        if not (finished and resident):
            resident.extend(itertools.islice(waiting, 1))
        if not finished:
            resident.append(scheduler)


class Scheduler:
    """Runs the warps of one block."""

    def __init__(self, block: Block) -> None:
        self.block, self.activity = block, block.activity
        self.random = random.Random(f"{block.settings.seed} {block.position}")
        self.warps = [Warp(block, index) for index in range(block.activity.warps)]
        self.living = self.warps.copy()
        for warp in self.warps:
            block.kernel.start(warp)

    def run(self) -> bool:
        """Run to the end and give True, or until only another block can help and give False."""
        try:
            return self._schedule()
        except SimulationError as error:
            block = self.block
            error.context = f"  in block {block.position} of `{block.kernel.name}`, with seed {block.settings.seed}"
            raise

    def _schedule(self) -> bool:
        eagerness = EAGERNESS[self.block.settings.seed % len(EAGERNESS)]
        timeouts, progress = 0, self.activity.progress
        while self.living:
            if ready := [warp for warp in self.living if warp.can_run()]:
                self._take_turn(self.random.choice(ready))
                while self.activity.busy_queues and self.random.random() < eagerness:
                    self.random.choice(self.activity.busy_queues).land_next()
            elif self.activity.busy_queues:
                self.random.choice(self.activity.busy_queues).land_next()
            elif self._wake("other blocks"):
                return False
            else:
                timeouts = timeouts + 1 if progress == self.activity.progress else 0
                progress = self.activity.progress
                if timeouts > TIMEOUTS or not self._wake("poll"):
                    raise self._stuck(SimulationError("deadlock", "no warp can go on"))
        self._finish()
        return True

    def _finish(self) -> None:
        for check in self.block.at_exit.values():
            check()
        while self.activity.busy_queues:
            self.activity.busy_queues[0].land_next()
        for program in self.block.programs:
            program.ended = True
        self.block.counters.report.steps += self.block.steps
        self._dismantle()

    def _take_turn(self, warp: Warp) -> None:
        try:
            self.block.steps += warp.run(self.random.choice(TURNS))
        except SimulationError as error:
            error.sites.insert(0, warp.instruction.site(warp.agent.name))
            raise
        if not np.count_nonzero(warp.alive):
            self.living.remove(warp)
            self.activity.living -= 1
            for barrier in self.block.barriers.values():
                barrier.release_if_complete()
        if self.block.steps > self.block.settings.step_limit * self.block.launch.programs_per_block:
            message = (
                f"the kernel has not ended after {self.block.settings.step_limit} instructions per program; "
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
                places[self.block.kernel.instructions[path.pc], "running"].append(str(warp.index))
        for (instruction, doing), warps in places.items():
            noun = "warps" if len(warps) > 1 else "warp"
            error.sites.append(instruction.site(f"{noun} {', '.join(warps)}: {doing}"))
        if gone := [str(warp.index) for warp in self.warps if warp not in self.living]:
            error.message += f" (these warps have exited: {', '.join(gone)})"
        return error

    def _dismantle(self) -> None:
        """Free the large arrays now: a block is full of cycles, and the collector does not count NumPy's bytes."""
        for warp in self.warps:
            vars(warp).clear()
        vars(self.block).clear()
