"""Asynchronous operations. Each is issued, lands (its effects happen) and is retired (its warp knows so).

An operation lands when something waits for it, and for some seeds earlier. Those of one queue land in order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from treadle.simulator.clocks import Actor, Agent, Timeline
from treadle.simulator.code import Array, Mask
from treadle.simulator.waiting import Activity


@dataclass(slots=True, eq=False)
class Operation:
    stamp: int
    effect: Callable[[], None] | None  # None once it has landed
    reads: frozenset[int] = frozenset()  # registers that nothing may write until it is retired
    writes: frozenset[int] = frozenset()  # registers that nothing may touch until then


class Issuer(Actor, Protocol):
    """A warp, as far as its queues need to know it."""

    everyone: Array
    being_read: dict[int, Operation]
    being_written: dict[int, Operation]


class Queue:
    """Operations that have yet to land."""

    def __init__(self, activity: Activity, agent: Agent) -> None:
        self.activity, self.agent = activity, agent
        self.flying: deque[Operation] = deque()

    def launch(self, operation: Operation) -> None:
        if not self.flying:
            self.activity.busy_queues.append(self)
        self.flying.append(operation)

    def land_next(self) -> None:
        operation = self.flying.popleft()
        if not self.flying:
            self.activity.busy_queues.remove(self)
        effect, operation.effect = operation.effect, None
        assert effect is not None
        effect()

    def land_through(self, operation: Operation) -> None:
        while operation.effect is not None:
            self.land_next()


@dataclass(slots=True)
class _Pending:
    operation: Operation
    groups: Array  # how many groups each lane had committed at the issue
    lanes: Array  # that issued it
    unwaited: Array  # those that have not waited for it
    unsignalled: Array  # those that have not tied it to a barrier either


class WarpQueue(Queue):
    """A queue that its own warp waits for, by groups. Each lane has its own groups, and waits only for its own part.

    A hardware counter of outstanding operations is the same thing with a `commit` after every `issue`.
    """

    def __init__(self, warp: Issuer, agent: Agent, activity: Activity, timeline: Timeline, checks: bool) -> None:
        super().__init__(activity, agent)
        self.warp, self.timeline, self.checks = warp, timeline, checks
        self.committed = np.zeros(len(warp.everyone), np.int64)
        self.pending: deque[_Pending] = deque()

    def stamp(self) -> int:
        """For an operation that gets none from touching shared memory."""
        return self.timeline.stamp(self.agent, self.warp.instruction)

    def issue(self, operation: Operation, mask: Mask = None) -> None:
        lanes = self.warp.everyone if mask is None else mask
        self.launch(operation)
        self.pending.append(_Pending(operation, self.committed, lanes, lanes, lanes))
        if self.checks:
            self.warp.being_read.update(dict.fromkeys(operation.reads, operation))
            self.warp.being_written.update(dict.fromkeys(operation.writes, operation))

    def commit(self, mask: Mask = None) -> None:
        self.committed = self.committed + (1 if mask is None else mask)

    def wait(self, leave: int, mask: Mask = None, privately: bool = False) -> None:
        """Retire everything that was committed, but for the newest `leave` groups.

        `privately`, each lane learns only of its own part, until the warp converges.
        """
        horizon = self.committed - leave if mask is None else np.where(mask, self.committed - leave, 0)
        for entry in self.pending:
            waited = entry.groups < horizon
            if not np.count_nonzero(waited):
                break
            entry.unwaited = entry.unwaited & ~waited
            if privately:
                self.warp.private.add(self.agent, self.warp.clock, entry.lanes)
        self._retire(lambda entry: not np.count_nonzero(entry.unwaited))

    def signal(self, mask: Mask, effect: Callable[[int], None]) -> None:
        """Call `effect` once all earlier operations have landed, with the last stamp that these lanes vouch for."""
        # What a barrier has told the warp needs no `wait`, and must not pile up.
        known = self.warp.clock.stamps[self.agent.proxy, self.agent.index]
        stamp = self._retire(lambda entry: entry.operation.stamp <= known)
        covered = True
        for entry in self.pending:
            entry.unsignalled = entry.unsignalled & entry.unwaited & (False if mask is None else ~mask)
            covered = covered and not np.count_nonzero(entry.unsignalled)
            stamp = entry.operation.stamp if covered else stamp
        self.launch(Operation(stamp, lambda: effect(stamp)))

    def _retire(self, finished: Callable[[_Pending], bool]) -> int:
        """Retire the oldest operations while they are `finished`. Gives the last stamp that the warp knows of."""
        warp, operation = self.warp, None
        while self.pending and finished(self.pending[0]):
            operation = self.pending.popleft().operation
            self.land_through(operation)
            for registers, table in (operation.reads, warp.being_read), (operation.writes, warp.being_written):
                for register in registers:
                    if table.get(register) is operation:
                        del table[register]
        if operation is not None:
            self.agent.record(warp.clock, operation.stamp)
            self.agent.finished = max(self.agent.finished, operation.stamp)
        return int(warp.clock.stamps[self.agent.proxy, self.agent.index])
