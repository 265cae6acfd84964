"""Holds one access to global memory against the histories that it meets, and gives the histories that follow.

| The access                   | Must come after                                                   |
|------------------------------|-------------------------------------------------------------------|
| a plain read                 | one of the stores of the cell's value, and every strong write     |
| a strong read                | one of those stores                                               |
| a strong write               | every plain access                                                |
| a store that changes bytes   | every access                                                      |
| a store that changes nothing | what a plain read must; or else all that the first store did      |

The last row keeps the verdict from depending on which of two equal stores happened to run first.
"""

from __future__ import annotations

from functools import cache
from typing import NoReturn

import numpy as np

from treadle.simulator.clocks import ASYNC_GLOBAL, GENERIC, Actor
from treadle.simulator.code import Array
from treadle.simulator.faults import Kind, SimulationError
from treadle.simulator.histories import History, Record, Uses, groups, with_record
from treadle.simulator.memory import GlobalMemory
from treadle.simulator.releases import Release
from treadle.simulator.settings import variable

_LETTING_THROUGH = f"  If either order will do, {variable('between_programs')}=0 checks only within each program."


class Conflicts:
    """`record` is `warp`'s access. It touches cells of `granule` bytes, at `addresses`, whose histories are `found`."""

    def __init__(
        self,
        warp: Actor,
        record: Record,
        memory: GlobalMemory,
        granule: int,
        addresses: Array,
        lanes: Array,
        found: Array,
    ) -> None:
        self.warp, self.record, self.memory = warp, record, memory
        self.granule, self.addresses, self.lanes, self.found = granule, addresses, lanes, found
        self.row = GENERIC if record.agent.proxy == GENERIC else ASYNC_GLOBAL

    def read(self, history: History) -> History:
        if history.stores and (unordered := self._unordered_with_stores(history)) is not None:
            self._conflict(history.stores[-1], unordered)
        if self.record.order.strong:
            strong = with_record(history.strong, self.record)
            return History(history.stores, history.plain, strong, history.releases, history.before)
        self._follow_strong(history, history.strong, reads_too=False)
        plain = with_record(history.plain, self.record)
        if plain is history.plain:
            return history
        return History(history.stores, plain, history.strong, history.releases, history.before)

    def write_strongly(self, history: History, releases: int) -> History:
        """An update hands on the releases that it finds, with its own. A store hands on only its own."""
        self._follow_plain(history, history.plain)
        if self.record.access == "updated":
            releases |= history.releases
        strong = with_record(history.strong, self.record)
        return History(history.stores, history.plain, strong, releases, history.before)

    def change(self, history: History) -> History:
        self._follow_strong(history, history.strong, reads_too=True)
        if self._follow_plain(history, history.plain):
            return self._beside(history)
        return History((self.record,), with_record(None, self.record), before=(history.plain, history.strong))

    def keep(self, history: History) -> History:
        self._follow_strong(history, history.strong, reads_too=False)
        if self._unordered_with_stores(history) is None:
            plain = with_record(history.plain, self.record)
            return History(history.stores, plain, history.strong, history.releases, history.before)
        plain_before, strong_before = history.before
        self._follow_plain(history, plain_before)
        self._follow_strong(history, strong_before, reads_too=True)
        return self._beside(history)

    def _beside(self, history: History) -> History:
        """This store joins the cell's, of which it may as well have been the first or the last."""
        stores = [store for store in history.stores if store.program is self.record.program or not store.is_stranded()]
        plain = with_record(history.plain, self.record)
        return History((*stores, self.record), plain, history.strong, history.releases, history.before)

    def _follow_plain(self, history: History, uses: Uses | None) -> bool:
        """Gives whether another part of this same store has written here, which the language allows."""
        operation, duplicated = self.record.operation, False
        for records in groups(uses):
            for earlier in records:
                if (unordered := self._unordered(history, earlier)) is None:
                    continue
                if operation is not None and earlier.operation == operation:
                    duplicated = True
                else:
                    self._conflict(earlier, unordered)
        return duplicated

    def _follow_strong(self, history: History, uses: Uses | None, reads_too: bool) -> None:
        """Who comes after a strong read also comes after the other programs' writes that it saw, with no acquire."""
        if uses is None:
            return
        writes_seen = False
        for records in groups(uses):
            skip_writes = writes_seen
            for earlier in records:
                matters = reads_too if earlier.access == "read" else not skip_writes
                unordered = self._unordered(history, earlier)
                if unordered is None:
                    writes_seen = writes_seen or earlier.order.observes
                elif matters:
                    self._conflict(earlier, unordered)
            if writes_seen and not reads_too:
                return

    def _unordered_with_stores(self, history: History) -> Array | None:
        """The cells with this history at which this access comes after none of the stores."""
        cells = None
        for store in reversed(history.stores):
            after = self._lanes_after(store, self.row)
            if after is True:
                return None
            if cells is None:
                cells = np.flatnonzero(self.found == history)
            if after is not False:
                ordered = store.touches(self.addresses[cells]) & after[self.lanes[cells]][:, store.lanes]
                cells = cells[~ordered.any(axis=1)]
                if not len(cells):
                    return None
        return cells

    def _unordered(self, history: History, earlier: Record) -> Array | None:
        """The cells with this history at which this access does not come after every lane of `earlier`."""
        after = self._lanes_after(earlier, self.row)
        if after is True:
            return None
        cells = np.flatnonzero(self.found == history)
        if after is not False:
            unordered = earlier.touches(self.addresses[cells]) & ~after[self.lanes[cells]][:, earlier.lanes]
            cells = cells[unordered.any(axis=1)]
        return cells if len(cells) else None

    def _lanes_after(self, earlier: Record, row: int) -> Array | bool:
        """Whether each lane of this warp comes after each lane of `earlier`: a matrix, or one answer for all."""
        clock, private, index = self.warp.clock, self.warp.private, earlier.agent.index
        if earlier.program is self.record.program:
            if earlier.stamp > clock.stamps[row, index]:
                return False
            return private.is_common(index, earlier.stamp) or _same_lane(private.width)
        after: Array | bool = False
        for release in earlier.program.releases_since(earlier.stamp):
            # A proxy fence may stand on either side of the release.
            their_row = GENERIC if clock.fenced >> release.number & 1 else row
            covered = _covered_lanes(release, their_row, index, earlier.stamp)
            informed = covered is not False and private.lanes_knowing(release.number, clock)
            if informed is True and covered is True:
                return True
            if informed is not False:
                after = after | np.outer(private.everyone & informed, private.everyone & covered)
        return after

    def _conflict(self, earlier: Record, cells: Array) -> None:
        """A partial access wants at least one byte at each address, so it has raced once all of those are contested."""
        partials = [record for record in (earlier, self.record) if record.partial]
        if not partials:
            self._report(earlier, int(cells[0]))
        if len(partials) == 2:
            return
        (partial,) = partials
        contested = self.addresses[cells][:, None] + np.arange(self.granule)
        partial.contested = partial.contested.union(contested.ravel().tolist())
        for start in set(partial.addresses.tolist()):
            if partial.contested.issuperset(range(start, start + partial.size)):
                self._report(earlier, int(cells[np.abs(self.addresses[cells] - start).argmin()]))

    def _report(self, earlier: Record, cell: int) -> NoReturn:
        record, address, lane = self.record, self.addresses[cell : cell + 1], int(self.lanes[cell])
        their_lanes = earlier.lanes[earlier.touches(address)[0]]
        after = self._lanes_after(earlier, self.row)
        their_lane = int(their_lanes[0 if isinstance(after, bool) else after[lane, their_lanes].argmin()])
        width = self.warp.private.width
        ours, theirs = f"thread {record.warp * width + lane}", f"thread {earlier.warp * width + their_lane}"
        if earlier.program is not record.program:
            ours, theirs = f"{ours} of {record.program.name}", f"{theirs} of {earlier.program.name}"
        kind, link = self._diagnose(earlier, lane, their_lane)
        place = self.memory.describe(int(address[0]))
        message = f"{place} is {record.access} by {ours}{link} {earlier.access} by {theirs}"
        advice = _LETTING_THROUGH if kind == "race" and earlier.program is not record.program else ""
        raise SimulationError(kind, message, [earlier.program.timeline.site(earlier.stamp, earlier.access)], advice)

    def _diagnose(self, earlier: Record, lane: int, their_lane: int) -> tuple[Kind, str]:
        after = self._lanes_after(earlier, GENERIC)
        if after if isinstance(after, bool) else after[lane, their_lane]:
            return "proxy fence", " through the async proxy, with no proxy fence for global memory since it was"
        if earlier.program is not self.record.program:
            return "race", ", with no release and acquire between the two since it was"
        if earlier.agent.asynchronous and earlier.stamp > earlier.agent.finished:
            return "in flight", ", while nobody has waited for the copy in which it is"
        if earlier.warp == self.record.warp:
            return "race", ", with no warp barrier since it was"
        return "race", ", with no barrier since it was"


@cache
def _same_lane(width: int) -> Array:
    return np.eye(width, dtype=bool)


def _covered_lanes(release: Release, row: int, agent: int, stamp: int) -> Array | bool:
    """The lanes whose part of an access comes before `release`."""
    if agent >= release.own.shape[1] or stamp > release.own[row, agent]:
        return False
    return bool(stamp <= release.common[row, agent]) or release.lanes
