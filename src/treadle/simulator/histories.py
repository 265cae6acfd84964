"""What the race checker remembers of global memory: for each cell, the accesses that a later one could race with.

A history is never changed, so all the cells that were accessed alike share one. A warp's access then meets one history
or a few, and not one for each lane; and whatever no cell refers to any more is freed.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from treadle.simulator.clocks import AGENT_MASK, INSTRUCTION_MASK, Agent
from treadle.simulator.code import Array
from treadle.simulator.races import Access
from treadle.simulator.releases import Order, Program
from treadle.support.regions import Region, RegionMap

PAGE_SHIFT = 10
PAGE = 1 << PAGE_SHIFT  # bytes that get their cells together, when the first of them is touched
MARGIN = 64  # a partial access stays within aligned bytes of this many


@dataclass(slots=True, eq=False)
class Record:
    """One warp's access: `size` bytes at each address, each by one of `lanes`."""

    access: Access
    order: Order
    program: Program
    warp: int
    agent: Agent
    stamp: int
    lanes: Array
    addresses: Array
    size: int
    partial: bool = False  # only some of the bytes at each address are wanted, and the simulator is not told which
    contested: frozenset[int] = frozenset()  # of a partial one: the bytes at which it has met an unordered access
    operation: Hashable = None  # of a store: equal for all instructions and warps of one store of the source

    def touches(self, addresses: Array) -> Array:
        """For each of these bytes, which of this record's addresses cover it."""
        offsets = addresses[:, None] - self.addresses
        covered: Array = (offsets >= 0) & (offsets < self.size)
        return covered

    def is_stranded(self) -> bool:
        return self.program.is_stranded(self.stamp)


@dataclass(slots=True, eq=False)
class Uses:
    """Records in groups, each of one program, from the newest group back."""

    program: Program
    records: dict[int, Record]  # the last one for each agent and instruction
    older: Uses | None


def groups(uses: Uses | None) -> Iterator[Iterable[Record]]:
    while uses is not None:
        yield uses.records.values()
        uses = uses.older


def with_record(uses: Uses | None, record: Record) -> Uses:
    """However many programs read a cell, one read that nothing can come after is enough to find a later race."""
    key = record.stamp & (INSTRUCTION_MASK | AGENT_MASK)
    if uses is None:
        return Uses(record.program, {key: record}, None)
    if uses.program is record.program:
        return Uses(uses.program, {**uses.records, key: record}, uses.older)
    if record.order.observes:
        return Uses(record.program, {key: record}, _from_last_read(uses) if record.access == "updated" else uses)
    for earlier in uses.records.values():
        if _stands_for(earlier, record):
            return uses
    return Uses(record.program, {key: record}, uses)


def _from_last_read(uses: Uses | None) -> Uses | None:
    """Whatever comes after an update that gave its value also comes after the writes before it, so those can go."""
    while uses is not None and all(record.access != "read" for record in uses.records.values()):
        uses = uses.older
    return uses


def _stands_for(earlier: Record, record: Record) -> bool:
    """Whether all that races with `record` will also race with `earlier`."""
    if earlier.partial and not record.partial:
        return False
    if record.order.strong and earlier.access == "read":
        return False
    return earlier.is_stranded()


@dataclass(slots=True, eq=False)
class History:
    """Of a cell, since a plain store last changed it."""

    stores: tuple[Record, ...] = ()  # that one, and those that stored the same beside it: a read needs any one
    plain: Uses | None = None  # every plain access, those stores included
    strong: Uses | None = None
    releases: int = 0  # what an acquire learns here
    before: tuple[Uses | None, Uses | None] = (None, None)  # `plain` and `strong` until that store


UNTOUCHED = History()


class Cells:
    """The histories of one stretch of memory. Only the pages that were touched take room."""

    def __init__(self, region: Region) -> None:
        self.start, self.size = region.address, region.size
        self.granule = 16  # bytes in a cell: the narrowest access so far
        self.places = np.zeros(-(-region.size // PAGE), np.int64)  # where each page's bytes start in `histories`, or 0
        self.pages = 1
        self.histories = np.full(PAGE // self.granule, UNTOUCHED, object)

    def refine(self, granule: int) -> None:
        if granule < self.granule:
            self.histories, self.granule = self.histories.repeat(self.granule // granule), granule

    def positions(self, addresses: Array) -> Array:
        """Where in `histories` the cells at these addresses are."""
        offsets = addresses - self.start
        pages = offsets >> PAGE_SHIFT
        places = self.places.take(pages)
        if np.count_nonzero(places) < len(places):
            self._allocate(list(set(pages[places == 0].tolist())))
            places = self.places.take(pages)
        positions: Array = (places + (offsets & PAGE - 1)) >> self.granule.bit_length() - 1
        return positions

    def _allocate(self, pages: list[int]) -> None:
        first, self.pages = self.pages, self.pages + len(pages)
        self.places[pages] = range(first * PAGE, self.pages * PAGE, PAGE)
        needed = self.pages * PAGE // self.granule
        if needed > len(self.histories):
            more = np.full(needed + needed // 2 - len(self.histories), UNTOUCHED, object)
            self.histories = np.concatenate([self.histories, more])


class GlobalShadow:
    """Each argument has its own cells, so that narrow accesses to one do not make all of them small."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self.regions = RegionMap(_with_margins(region) for region in regions if region.address < 1 << 62).regions
        self.starts = np.array([region.address for region in self.regions], np.int64)
        self.cells: dict[int, Cells] = {}

    def split(self, addresses: Array) -> list[tuple[Cells, Array | slice]]:
        """The cells of each argument that is touched, and which of `addresses` are in it."""
        owners = self.starts.searchsorted(addresses, "right")
        distinct = set(owners.tolist())
        for owner in distinct - self.cells.keys():
            self.cells[owner] = Cells(self.regions[owner - 1])
        if len(distinct) == 1:
            return [(self.cells[distinct.pop()], slice(None))]
        return [(self.cells[owner], owners == owner) for owner in distinct]


def _with_margins(region: Region) -> Region:
    start, end = region.address // MARGIN * MARGIN, -(-region.end // MARGIN) * MARGIN
    return Region(region.name, start, end - start)
