"""The race checker for global memory, as the decoders call it. It serves a whole launch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Protocol

import numpy as np

from treadle.simulator.clocks import GENERIC, Actor, Agent
from treadle.simulator.code import Array
from treadle.simulator.conflicts import Conflicts
from treadle.simulator.faults import SimulationError
from treadle.simulator.histories import Cells, GlobalShadow, History, Record
from treadle.simulator.memory import GlobalMemory
from treadle.simulator.races import Access
from treadle.simulator.releases import PLAIN, Fences, Order, Program, Snapshot

Step = Callable[[Conflicts, History], History]


class Accessor(Actor, Protocol):
    """A warp, as far as this checker needs to know it."""

    program: Program
    global_agent: Agent
    fences: Fences
    is_early: bool

    def store_operation(self) -> Hashable: ...


class GlobalRaces:
    """Each access is `size` bytes at each address, each by one of `lanes`, and has been found to be in some region.

    One that a warp issues to an asynchronous agent comes with that agent's `stamp`.
    """

    def __init__(self, memory: GlobalMemory) -> None:
        self.memory, self.shadow = memory, GlobalShadow(memory.map.regions)
        self.release_numbers = itertools.count()

    def read(
        self,
        warp: Accessor,
        lanes: Array,
        addresses: Array,
        size: int,
        order: Order = PLAIN,
        partly: bool = False,
        stamp: int = 0,
    ) -> None:
        self._access(warp, _record(warp, "read", order, lanes, addresses, size, stamp, partly), Conflicts.read)

    def write(
        self, warp: Accessor, lanes: Array, addresses: Array, data: Array, order: Order = PLAIN, stamp: int = 0
    ) -> None:
        """Call this before the data are stored."""
        changed = self.memory.load(addresses, data.shape[1], writes=True) != data
        record = _record(warp, "written", order, lanes, addresses, data.shape[1], stamp)
        if order.strong:
            self._write_strongly(warp, record)
        else:
            record.operation = warp.store_operation()
            self._access(warp, record, Conflicts.change, changed)

    def update(
        self, warp: Accessor, lanes: Array, addresses: Array, size: int, order: Order, partly: bool = False
    ) -> None:
        self._write_strongly(warp, _record(warp, "updated", order, lanes, addresses, size, 0, partly))

    def _write_strongly(self, warp: Accessor, record: Record) -> None:
        releases = 0
        if record.order.releases:
            releases = Snapshot(warp, warp.program, record.lanes).publish(self.release_numbers)
        elif record.order.reaches:
            releases = warp.fences.released_by(record.lanes, self.release_numbers)
        self._access(warp, record, partial(Conflicts.write_strongly, releases=releases))

    def _access(self, warp: Accessor, record: Record, step: Step, changed: Array | None = None) -> None:
        """`changed` marks the bytes that a plain store changes. It takes the `step` only at cells that have one."""
        if not len(record.addresses):
            return
        if warp.is_early:
            raise SimulationError("race", f"global memory is {record.access} while the launch before may be running")
        writes = record.access != "read"
        if not warp.instruction.may_have_users_line:
            self.memory.require_at_home(warp.instruction.span, record.addresses, record.size, writes, record.partial)
        alignment = int(np.bitwise_or.reduce(record.addresses)) | record.size
        for cells, rows in self.shadow.split(record.addresses):
            cells.refine(alignment & -alignment)
            addresses, lanes = record.addresses[rows], record.lanes[rows]
            if record.size > cells.granule:
                addresses = (addresses[:, None] + np.arange(0, record.size, cells.granule)).ravel()
                lanes = lanes.repeat(record.size // cells.granule)
            if changed is None:
                self._visit(warp, record, step, cells, addresses, lanes)
                continue
            changing = changed[rows].view(f"V{cells.granule}").ravel() != np.void(cells.granule)
            if np.count_nonzero(changing) < len(changing):
                self._visit(warp, record, Conflicts.keep, cells, addresses[~changing], lanes[~changing])
                addresses, lanes = addresses[changing], lanes[changing]
            self._visit(warp, record, step, cells, addresses, lanes)

    def _visit(self, warp: Accessor, record: Record, step: Step, cells: Cells, addresses: Array, lanes: Array) -> None:
        positions = cells.positions(addresses)
        found = cells.histories.take(positions)
        conflicts = Conflicts(warp, record, self.memory, cells.granule, addresses, lanes, found)
        histories = found.tolist()
        following = {history: step(conflicts, history) for history in dict.fromkeys(histories)}
        if len(following) == 1:
            cells.histories[positions] = following[histories[0]]
        else:
            cells.histories[positions] = np.fromiter(map(following.get, histories), object, len(histories))
        # Only now: an acquire does not order itself, as it might have run before the release that it happens to see.
        if record.order.observes and record.order.reaches and any(history.releases for history in following):
            releases = np.array([history.releases for history in histories], object)
            warp.fences.observe(lanes, releases)
            if record.order.acquires:
                warp.private.acquire(warp.clock, lanes, releases)


def _record(
    warp: Accessor,
    access: Access,
    order: Order,
    lanes: Array,
    addresses: Array,
    size: int,
    stamp: int,
    partly: bool = False,
) -> Record:
    timeline = warp.program.timeline
    if not stamp:
        stamp = timeline.stamp(warp.global_agent, warp.instruction)
        warp.private.add(warp.global_agent, warp.clock, lanes)
        warp.clock.stamps[GENERIC, warp.global_agent.index] = stamp
    agent = timeline.author(stamp)
    return Record(access, order, warp.program, warp.index, agent, stamp, lanes, addresses, size, partly)
