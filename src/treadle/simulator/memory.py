"""Global, shared and local memory. An access is an array of addresses and a size; data are one row of bytes each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from treadle.analysis.homes import Lines
from treadle.ir import Span
from treadle.simulator.clocks import GENERIC, Actor, Agent, Timeline
from treadle.simulator.code import Array
from treadle.simulator.faults import SimulationError, Site
from treadle.simulator.races import Access, Shadow
from treadle.support.regions import BadAddress, Region, RegionMap

POISON = 0xFF  # what unwritten memory holds: a NaN in every float format
WIDEST = 32  # bytes in one access


def require_aligned(addresses: Array, size: int, space: str) -> None:
    if np.count_nonzero(addresses & (size - 1)):
        address = int(addresses[(addresses & (size - 1)).argmax()])
        raise SimulationError("misaligned", f"{space} address {address:#x} is not a multiple of {size}")


def _require_within(addresses: Array, size: int, start: int, end: int, space: str) -> None:
    outside = (addresses < start) | (addresses > end - size)
    if np.count_nonzero(outside):
        address = int(addresses[outside.argmax()])
        message = f"{size} bytes at {space} address {address:#x} are not within [{start:#x}, {end:#x})"
        raise SimulationError("out of bounds", message)
    require_aligned(addresses, size, space)


def host_buffer(name: str, content: bytes) -> tuple[Region, Array]:
    """Global memory of the simulator's own. The region is valid while the array lives."""
    storage = np.zeros(len(content) + 256, np.uint8)
    array = storage[-storage.ctypes.data % 256 :][: len(content)]
    array[:] = np.frombuffer(content, np.uint8)
    return Region(name, array.ctypes.data, len(content)), array


@cache
def _cell(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


class Pointer(NamedTuple):
    """An argument of the launch."""

    address: int
    element_bytes: int


class StrayAccess(SimulationError):
    """`size` bytes at a global address are not where they may be. `home` has what its pointer comes from, if known."""

    def __init__(self, address: int, size: int, writes: bool, memory: RegionMap, home: RegionMap | None = None) -> None:
        near = (home or memory).nearest(address)
        relative = f"byte {address - near.address} of `{near.name}`, which has {near.size}"
        place = f"global address {address % 2**64:#x} ({relative})"
        if address % size:
            super().__init__("misaligned", f"{place} is not a multiple of {size}")
        else:
            where = f"outside the storage of {home.names()}" if home else "in no argument"
            super().__init__("out of bounds", f"{size} bytes at {place} are {where}")
        self.address, self.size, self.writes = address, size, writes


class GlobalMemory:
    """The process's own memory, of which a kernel may touch only the regions that it was given.

    With `lines`, the accesses of a source line may touch only the arguments that its pointers come from, and the
    regions that are the simulator's `own`.
    """

    def __init__(
        self,
        regions: Sequence[Region],
        pointers: Iterable[Pointer] = (),
        own: Sequence[Region] = (),
        lines: Lines | None = None,
    ) -> None:
        self.map, self._own = RegionMap([*regions, *own]), RegionMap(own)
        self.regions, self.pointers, self._lines = regions, list(pointers), lines or {}

    def _home(self, span: Span | None, writes: bool) -> RegionMap | None:
        return self.map.home(self._lines.get((span.file, span.line, writes))) if span else None

    def require_at_home(self, span: Span | None, addresses: Array, size: int, writes: bool, partly: bool) -> None:
        """Of an access that is in some region. One that is made `partly` needs only a byte at home."""
        if home := self._home(span, writes):
            if partly:
                inside = home.holds(addresses[:, None] + np.arange(size), 1).any(axis=1)
            else:
                inside = home.holds(addresses, size)
            if not inside.all() and not (inside := inside | self._own.holds(addresses, 1)).all():
                raise StrayAccess(int(addresses[inside.argmin()]), 1 if partly else size, writes, self.map, home)

    def blame(self, stray: StrayAccess) -> None:
        """Now that the access's line is known, describe it by the argument that it has left."""
        span = stray.sites[0].span if stray.sites else None
        if home := self._home(span, stray.writes) or self._home(span, True):  # a bulk store is first checked as a read
            stray.message = StrayAccess(stray.address, stray.size, stray.writes, self.map, home).message

    def load(self, addresses: Array, size: int, writes: bool = False) -> Array:
        """With `writes`, it is the first step of a write, and a fault is that write's."""
        try:
            return self.map.gather(addresses, _cell(size)).view(np.uint8).reshape(-1, size)
        except BadAddress as error:
            raise StrayAccess(error.address, size, writes, self.map) from None

    def load_partly(self, addresses: Array, size: int) -> Array:
        """For aligned vectors that may reach past an argument, which no GPU faults on. Each must have a byte in one."""
        require_aligned(addresses, size, "global")
        each = addresses[:, None] + np.arange(size)
        inside = self.map.holds(each, 1)
        if not (touches := inside.any(axis=1)).all():
            raise StrayAccess(int(addresses[touches.argmin()]), size, False, self.map)
        data = np.full(each.shape, POISON, np.uint8)
        data[inside] = self.load(each[inside], 1)[:, 0]
        return data

    check = load  # for an access that is made later: a fault belongs to the instruction that issues it

    def store(self, addresses: Array, data: Array) -> None:
        try:
            self.map.scatter(addresses, data.view(_cell(data.shape[1]))[:, 0])
        except BadAddress as error:
            raise StrayAccess(error.address, data.shape[1], True, self.map) from None

    def store_partly(self, addresses: Array, data: Array) -> None:
        """The counterpart of `load_partly`: bytes outside the arguments are dropped."""
        each = addresses[:, None] + np.arange(data.shape[1])
        inside = self.map.holds(each, 1)
        self.store(each[inside], data[inside][:, None])

    def string(self, address: int) -> bytes:
        """The bytes from `address` up to a zero."""
        text = bytearray()
        while byte := int(self.load(np.array([address + len(text)]), 1)[0, 0]):
            text.append(byte)
        return bytes(text)

    def describe(self, address: int) -> str:
        """As an element of each argument that reaches it."""
        indices = {
            region.name: (address - pointer.address) // pointer.element_bytes
            for pointer, region in self._arguments()
            if region.address <= address < region.end
        }
        if not indices:
            return f"global address {address:#x}"
        # Views of one storage all have the whole of it as their region, but seldom reach back from their start.
        names = [name for name in indices if indices[name] >= 0] or list(indices)
        first, *others = (f"element {indices[name]} of `{name}`" for name in names)
        return f"{first} (which is also {' and '.join(others)})" if others else first

    def _arguments(self) -> Iterator[tuple[Pointer, Region]]:
        """Regions come in the order of their pointers, though not every pointer has one."""
        unclaimed = list(self.regions)
        for pointer in self.pointers:
            if region := next((each for each in unclaimed if each.address <= pointer.address <= each.end), None):
                unclaimed.remove(region)
                yield pointer, region


class SharedMemory:
    """One block's. `touch` is an access as the checks see it; `load` and `store` move its data, then or later."""

    def __init__(self, start: int, end: int, timeline: Timeline, checks: bool) -> None:
        self.start, self.end, self.timeline = start, end, timeline
        self.bytes = np.full(-(-end // WIDEST) * WIDEST, POISON, np.uint8)
        self.shadow = Shadow(len(self.bytes), timeline) if checks else None

    def touch(
        self,
        warp: Actor,
        access: Access,
        addresses: Array,
        size: int,
        agent: Agent | None = None,
        data: Array | None = None,
        lanes: Array | None = None,
    ) -> int:
        """Check an access by `warp`, or issued by it to an asynchronous `agent`, and give its stamp.

        A write that passes its `data` is forgiven for racing with the same instruction storing the same bytes.
        `lanes` gives the lane for each address, or one for all; with none, the warp acts as one.
        """
        _require_within(addresses, size, self.start, self.end, "shared")
        stamp = self.timeline.stamp(agent or warp.agent, warp.instruction)
        if self.shadow is not None:
            unchanged = None if data is None else lambda: (self.load(addresses, size) == data).all(axis=1)
            self.shadow.access(warp, access, addresses, size, stamp, lanes, unchanged)
        if agent is None:
            if lanes is not None:
                warp.private.add(warp.agent, warp.clock, lanes)
            warp.clock.stamps[GENERIC, warp.agent.index] = stamp
        return stamp

    def overwritten(self, address: int, stamp: int) -> Site | None:
        """The last write to `address`, if the checks are on and it is not the one with this stamp."""
        last = stamp if self.shadow is None else int(self.shadow.writes[address // self.shadow.granule])
        return None if last == stamp else self.timeline.site(last, "written")

    def load(self, addresses: Array, size: int) -> Array:
        return self.bytes.reshape(-1, size).take(addresses // size, axis=0)

    def store(self, addresses: Array, data: Array) -> None:
        self.bytes.reshape(-1, data.shape[1])[addresses // data.shape[1]] = data


class LocalMemory:
    """The private memory of each lane of one warp."""

    def __init__(self, lanes: int, size: int) -> None:
        self.size = size
        self.bytes = np.full((lanes, -(-size // WIDEST) * WIDEST), POISON, np.uint8)

    def load(self, lanes: Array, addresses: Array, size: int) -> Array:
        _require_within(addresses, size, 0, self.size, "local")
        data: Array = self.bytes.reshape(len(self.bytes), -1, size)[lanes, addresses // size]
        return data

    def store(self, lanes: Array, addresses: Array, data: Array) -> None:
        size = data.shape[1]
        _require_within(addresses, size, 0, self.size, "local")
        self.bytes.reshape(len(self.bytes), -1, size)[lanes, addresses // size] = data
