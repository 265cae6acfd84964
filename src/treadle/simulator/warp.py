"""A warp: registers with one element per lane, and the paths that its lanes have diverged into."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.simulator.barriers import CountingBarrier, Meeting
from treadle.simulator.block import Block
from treadle.simulator.clocks import ASYNC, ASYNC_GLOBAL, GENERIC, Clock, Private
from treadle.simulator.code import Array, Instruction, Mask
from treadle.simulator.faults import SimulationError
from treadle.simulator.memory import LocalMemory
from treadle.simulator.queues import Operation, WarpQueue
from treadle.simulator.releases import Fences
from treadle.simulator.waiting import Wait

Run = Callable[["Warp", Mask], bool | None]
"""Executes one instruction. It returns True to end the warp's turn, as it must after `wait` or `exit`."""


@dataclass(slots=True, eq=False)
class Path:
    pc: int
    lanes: Array
    wait: Wait | None = None
    since: Instruction | None = None  # where it began to wait


class Warp:
    """The running path is `pc` and `mask`, and the others are `parked`. Between turns all of them are parked.

    The path with the lowest pc runs first, and paths that reach one pc merge. An instruction that needs other lanes
    calls `converge`, so the result does not depend on how the code is laid out.
    """

    def __init__(self, block: Block, index: int) -> None:
        kernel = block.kernel
        self.block, self.index = block, index
        self.lanes = np.arange(kernel.machine.lanes)
        self.everyone = np.ones(len(self.lanes), bool)
        self.alive = self.lanes + index * len(self.lanes) < block.launch.threads
        self.registers: list[Any] = kernel.registers.copy()
        self.local = LocalMemory(len(self.lanes), kernel.local_bytes)
        self.pc: int = kernel.entry
        self.mask: Mask = None
        self.running = False
        self.parked = [Path(kernel.entry, self.alive)]
        self.instruction = kernel.instructions[kernel.entry]
        self.agent = block.timeline.agent(f"warp {index}")
        self.global_agent = block.timeline.agent(f"warp {index}")  # apart, as other lanes may know of its accesses
        self.clock, self.private = Clock(), Private(len(self.lanes), kernel.machine.lockstep)
        self.program, self.fences = block.programs[0], Fences(len(self.lanes))
        self._programs_begun = 0
        self.is_early = block.launch.contract.is_dependent  # whether the launch before may still be running
        self.stores: dict[Instruction, int] = {}  # how often it has come to each global store since its last barrier
        self.queues: dict[str, WarpQueue] = {}
        self.being_read: dict[int, Operation] = {}
        self.being_written: dict[int, Operation] = {}
        self.executed: set[Instruction] = set()  # since a decoder last cleared it, at a register fence for one
        self.state: dict[str, Any] = {}  # the decoder's own
        self._last_seen: dict[Instruction, bytes] = {}
        self._time = 0

    def run(self, budget: int) -> int:
        """Execute up to `budget` instructions of the paths that can go on. Gives how many there were."""
        code, registers, width = self.block.kernel.instructions, self.registers, len(self.lanes)
        being_read, being_written, executed, parked = self.being_read, self.being_written, self.executed, self.parked
        self._resume()
        steps = 0
        while steps < budget:
            steps += 1
            instruction = self.instruction = code[self.pc]
            self.pc += 1
            mask, active = self.mask, width
            if instruction.guard is not None:
                chosen = ~registers[instruction.guard] if instruction.negated else registers[instruction.guard]
                mask = chosen if mask is None else mask & chosen
                if (active := int(np.count_nonzero(mask))) == width:
                    mask = None
            if instruction.store is not None:
                self.stores[instruction] = self.stores.get(instruction, 0) + 1
            if active:
                if being_written or being_read:
                    self._require_landed(instruction)
                executed.add(instruction)
                if instruction.run(self, mask):
                    break
            if parked and any(path.pc <= self.pc and path.wait is None for path in parked):
                self._park()
                self._resume()
        if self.running:
            self._park()
        return steps

    def can_run(self) -> bool:
        for path in self.parked:
            if path.wait is not None and path.wait.ready():
                path.wait = None
        return any(path.wait is None for path in self.parked)

    def active(self, mask: Mask) -> Array:
        """The indices of the lanes in `mask`."""
        return self.lanes if mask is None else mask.nonzero()[0]

    def write(self, register: int, value: Array, mask: Mask) -> None:
        self.registers[register] = value if mask is None else np.where(mask, value, self.registers[register])

    def jump(self, target: int, mask: Mask) -> None:
        """Send these lanes of the running path to `target`."""
        if mask is not None and np.count_nonzero(staying := self._running_lanes() & ~mask):
            self.parked.append(Path(target, mask))
            self.mask = staying
        else:
            self.pc = target

    def wait(self, wait: Wait, mask: Mask, again: bool = False) -> bool:
        """Hold these lanes until `wait` is ready. They go on with this instruction `again`, or with the next."""
        resume_at = self.pc - 1 if again else self.pc
        lanes = self._leave(mask)
        self.parked.append(Path(resume_at, lanes, wait, self.instruction))
        return True

    def exit(self, mask: Mask) -> bool:
        if self.is_early:
            raise SimulationError("race", "it ends without waiting for the launch before, as later ones assume")
        lanes = self._leave(mask)
        self.alive = self.alive & ~lanes
        self.block.activity.progress += 1
        return True

    def converge(self, members: Array, mask: Mask) -> bool:
        """Hold the lanes in `mask` if some living `members` are elsewhere, and say whether it did."""
        if mask is None or not np.count_nonzero(missing := members & self.alive & ~mask):
            self.private.converge(self.clock)
            return False
        pc, arrived = self.pc - 1, mask

        def ready() -> bool:
            here = [path.lanes for path in self.parked if path.pc == pc]
            return not np.count_nonzero(members & self.alive & ~np.any([arrived, *here], axis=0))

        return self.wait(Wait(ready, lambda: f"its lanes {_ranges(missing)} to get here", "lanes"), mask, again=True)

    def observe(self, seen: bytes) -> bool:
        """Note what a load that may be a spin on global memory gave. If nothing has changed, let others run."""
        if self._last_seen.get(self.instruction) != seen:
            self._last_seen[self.instruction] = seen
            return False
        return self.wait(Wait(lambda: False, lambda: "global memory to change", "other blocks"), self.mask)

    def queue(self, name: str, proxy: int = GENERIC, ordered: bool = False) -> WarpQueue:
        if name not in self.queues:
            block = self.block
            agent = block.timeline.agent(f"warp {self.index}'s {name}", proxy, asynchronous=True, ordered=ordered)
            self.queues[name] = WarpQueue(self, agent, block.activity, block.timeline, block.checks)
        return self.queues[name]

    def time(self) -> int:
        """Nothing is timed, but a kernel may wait for a timer, so each reading is later than the last."""
        self._time = max(self._time, self.block.steps) + 1000
        return self._time

    def fence_shared_proxies(self) -> None:
        self.clock.stamps[ASYNC] = self.clock.stamps[GENERIC]

    def fence_global_proxies(self, lanes: Array) -> None:
        row = self.clock.stamps[ASYNC_GLOBAL]
        np.maximum(row, self.private.known_to(lanes, self.clock.stamps[GENERIC]), out=row)
        self.clock.fenced |= self.private.releases_known_to(lanes, self.clock)

    def begin_program(self) -> None:
        """The programs of a persistent kernel hand nothing over, so what the block did before is no longer ordered."""
        if self.block.settings.between_programs:
            self.program.ended = True
            self._programs_begun += 1
            self.program = self.block.program(self._programs_begun)
            self.stores.clear()

    def store_operation(self) -> Hashable:
        """Which store of the source this instruction belongs to, and which trip. All warps of a role agree on that."""
        return self.program, self.instruction.store, self.stores.get(self.instruction)

    def arrive(self, barrier: CountingBarrier, expected: int | None) -> Meeting:
        self.stores.clear()
        return barrier.arrive(self, expected)

    def _running_lanes(self) -> Array:
        return self.everyone if self.mask is None else self.mask

    def _leave(self, mask: Mask) -> Array:
        """Take these lanes out of the running path."""
        if mask is None:
            self.running = False
            return self.everyone
        self.mask = self._running_lanes() & ~mask
        self.running = bool(np.count_nonzero(self.mask))
        return mask

    def _park(self) -> None:
        self.parked.append(Path(self.pc, self._running_lanes()))
        self.running = False

    def _resume(self) -> None:
        self.pc = min(path.pc for path in self.parked if path.wait is None)
        merged = [p for p in self.parked if p.pc == self.pc and (p.wait is None or p.wait.kind == "lanes")]
        lanes = merged[0].lanes if len(merged) == 1 else np.any([path.lanes for path in merged], axis=0)
        self.parked[:] = [path for path in self.parked if path not in merged]
        self.mask, self.running = None if np.count_nonzero(lanes) == len(lanes) else lanes, True

    def _require_landed(self, instruction: Instruction) -> None:
        for table, registers, verb, other in (
            (self.being_written, instruction.reads, "read", "written"),
            (self.being_written, instruction.writes, "written", "written"),
            (self.being_read, instruction.writes, "written", "read"),
        ):
            if not table.keys().isdisjoint(registers):
                operation = table[min(table.keys() & registers)]
                message = f"a register is {verb} while it is being {other} by an operation that was not waited for"
                raise SimulationError("in flight", message, [self.block.timeline.site(operation.stamp, other)])


def _ranges(lanes: Array) -> str:
    edges = np.flatnonzero(np.diff(lanes, prepend=False, append=False)).reshape(-1, 2)
    return ", ".join(f"{start}-{end - 1}" if end - start > 1 else str(start) for start, end in edges)
