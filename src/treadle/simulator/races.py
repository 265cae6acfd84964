"""The race checker: a shadow of shared memory that holds each byte's last write, and its reads since then.

Its size depends on the block's shared memory and warps, never on how long the kernel runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NoReturn

import numpy as np

from treadle.simulator.clocks import (
    AGENT_MASK,
    GENERIC,
    INSTRUCTION_MASK,
    LANE_MASK,
    LANE_SHIFT,
    Actor,
    Agent,
    Clock,
    Timeline,
)
from treadle.simulator.code import Array
from treadle.simulator.faults import SimulationError

Access = Literal["read", "written", "updated"]  # an update is atomic, so two of them do not race


class Shadow:
    def __init__(self, size: int, timeline: Timeline) -> None:
        self.timeline = timeline
        self.granule = 16  # bytes per stamp: the narrowest access so far
        self.writes = np.zeros(-(-size // 16), np.int64)
        # One row of stamps for each agent that has read, and one for each that has updated.
        self.uses = np.zeros((0, len(self.writes)), np.int64)
        self.rows: dict[tuple[int, Access], int] = {}
        self.update_rows: list[int] = []

    def access(
        self,
        warp: Actor,
        access: Access,
        addresses: Array,
        size: int,
        stamp: int,
        lanes: Array | None,
        unchanged: Callable[[], Array] | None,
    ) -> None:
        """Check and record an access to `size` bytes at each address, each by one of `lanes` or by the whole warp.

        `unchanged` marks the addresses where a write stores the bytes that are already there.
        """
        if size < self.granule:
            factor, self.granule = self.granule // size, size
            self.writes, self.uses = self.writes.repeat(factor), self.uses.repeat(factor, axis=1)
        agent = self.timeline.author(stamp)
        row = None if access == "written" else self._row(agent, access)
        known = warp.clock.stamps[agent.proxy]
        if agent.asynchronous and agent.ordered:
            known = known.copy()
            known[agent.index] = stamp
        common = warp.private.known_to(None, known) if lanes is not None and warp.private.agents else known
        own = stamp if lanes is None else (lanes << LANE_SHIFT | stamp & ~LANE_MASK)[:, None]
        cells, width = addresses // size, size // self.granule
        writes = self.writes.reshape(-1, width)
        uses = self.uses.reshape(len(self.uses), len(writes), width)

        def require_before(stamps: Array, other: Access | None) -> None:
            unordered = stamps > common.take(stamps & AGENT_MASK)
            if not np.count_nonzero(unordered):
                return
            same_lane = ((stamps ^ own) & LANE_MASK == 0) | (stamps & LANE_MASK == LANE_MASK)
            unordered &= ~same_lane | (stamps > known.take(stamps & AGENT_MASK))
            if other == "written" and unchanged is not None:
                # Threads that hold copies of one element may all store it, with one instruction.
                unordered &= ~(unchanged()[:, None] & ((stamps ^ stamp) & INSTRUCTION_MASK == 0))
            if np.count_nonzero(unordered):
                at = np.unravel_index(np.where(unordered, stamps, 0).argmax(), stamps.shape)
                other = other or ("updated" if at[0] in self.update_rows else "read")
                address = int(addresses[at[-2]] + at[-1] * self.granule)
                self.report(access, other, int(stamps[at]), address, warp.clock, agent.proxy)

        last = writes.take(cells, axis=0)
        require_before(last, "written")
        if row is None:
            used = uses.take(cells, axis=1)
            if np.count_nonzero(used):
                require_before(used, None)
                uses[:, cells] = 0
            writes[cells] = own
            return
        if np.count_nonzero(last) != last.size:
            cell, part = np.argwhere(last == 0)[0]
            address = addresses[cell] + part * self.granule
            raise SimulationError("uninitialised", f"{self.place(address)} is {access} before anything wrote it")
        if access == "updated":
            read_rows = [other for other in self.rows.values() if other not in self.update_rows]
            require_before(uses.take(cells, axis=1)[read_rows], "read")
        elif self.update_rows:
            require_before(uses.take(cells, axis=1)[self.update_rows], "updated")
        uses[row][cells] = own

    def _row(self, agent: Agent, access: Access) -> int:
        row = self.rows.get((agent.index, access))
        if row is None:
            row = self.rows[agent.index, access] = len(self.rows)
            if row == len(self.uses):
                self.uses = np.concatenate([self.uses, np.zeros((4, len(self.writes)), np.int64)])
            if access == "updated":
                self.update_rows.append(row)
        return row

    def place(self, address: int) -> str:
        return f"shared address {address:#x}"

    def report(self, access: Access, other: Access, stamp: int, address: int, clock: Clock, proxy: int) -> NoReturn:
        author, sites = self.timeline.author(stamp), [self.timeline.site(stamp, other)]
        what = f"{self.place(address)} is {access}"
        if stamp <= clock.stamps[proxy, author.index]:
            message = f"{what}, with no warp barrier since it was {other} for another lane"
            raise SimulationError("race", message, sites)
        if stamp <= clock.stamps[GENERIC, author.index]:
            message = f"{what} through the async proxy, with no proxy fence since it was {other} in the ordinary way"
            raise SimulationError("proxy fence", message, sites)
        if author.asynchronous and stamp > author.finished:
            message = f"{what} while it is being {other} by an operation that nobody has waited for"
            raise SimulationError("in flight", message, sites)
        raise SimulationError("race", f"{what}, with no barrier since it was {other}", sites)
