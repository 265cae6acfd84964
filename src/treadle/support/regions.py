"""The host memory that a kernel may touch when it runs on the CPU."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.ir import Function, Op


class Region(NamedTuple):
    """The storage behind the argument `name`. The size is in bytes."""

    name: str
    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size


class BadAddress(Exception):
    """An access is misaligned, or outside every region. The text completes a sentence about the access."""

    def __init__(self, message: str, address: int) -> None:
        super().__init__(message)
        self.address = address


def _forges_pointer(op: Op) -> bool:
    from_data = op.opcode == "load" or (op.opcode == "bitcast" and op.operands[0].dtype.pointee is None)
    return from_data and op.result.dtype.pointee is not None


def forges_pointers(function: Function) -> bool:
    """Whether the kernel makes pointers from data."""
    return any(map(_forges_pointer, function.walk()))


def reachable_regions(function: Function, arguments: Iterable[Region]) -> list[Region]:
    """The arguments; and, if the kernel makes pointers from data, all that the system says this process may write."""
    return [*arguments, *writable_memory()] if forges_pointers(function) else list(arguments)


def writable_memory() -> list[Region]:
    maps, regions = Path("/proc/self/maps"), []
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        bounds, permissions, *_ = line.split()  # as in "7f00a000-7f00c000 rw-p ..."
        if permissions.startswith(b"rw"):
            start, end = (int(bound, 16) for bound in bounds.split(b"-"))
            regions.append(Region("memory of the process", start, end - start))
    return regions


class Piece(NamedTuple):
    """The part of an access that lies in one region."""

    region: Region
    base: int  # the address of the first element of `view`
    view: NDArray[Any]  # the region's elements
    indices: NDArray[np.int64]  # into `view`
    lanes: Any  # which of the access's addresses these are


class RegionMap:
    """Reads and writes at arrays of host addresses, each of which is checked."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._given = list(regions)
        self.regions: list[Region] = []  # those that overlap are merged
        for region in sorted(self._given, key=lambda region: region.address):
            if self.regions and region.address < (last := self.regions[-1]).end:
                self.regions[-1] = last._replace(size=max(last.end, region.end) - last.address)
            elif region.size:
                self.regions.append(region)
        self._starts = [region.address for region in self.regions]
        self._views: dict[tuple[int, np.dtype[Any]], tuple[int, NDArray[Any]]] = {}
        self._homes: dict[frozenset[str] | None, RegionMap | None] = {None: None}

    def home(self, names: frozenset[str] | None) -> RegionMap | None:
        """The storage of just these arguments, or None if that of some is not known."""
        if names is not None and names not in self._homes:
            regions = [region for region in self._given if region.name in names]
            self._homes[names] = RegionMap(regions) if {region.name for region in regions} == names else None
        return self._homes[names]

    def gather(self, addresses: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any]:
        return gathered(self.locate(addresses, dtype), addresses.shape, dtype)

    def scatter(self, addresses: NDArray[np.int64], values: NDArray[Any]) -> None:
        for piece in self.locate(addresses, values.dtype):
            piece.view[piece.indices] = values[piece.lanes]

    def locate(self, addresses: NDArray[np.int64], dtype: np.dtype[Any], home: RegionMap | None = None) -> list[Piece]:
        """A piece for each region that is touched. With a `home`, the addresses must also lie in that."""
        if not addresses.size:
            return []
        width = dtype.itemsize
        if int(np.bitwise_or.reduce(addresses, axis=None)) % width:
            address = int(addresses[addresses % width != 0].flat[0])
            raise BadAddress(f"is not aligned to its {width} bytes", address)
        low, end = int(addresses.min()), int(addresses.max()) + width
        if home and home._holder(low, end) is None and not (inside := home.holds(addresses, width)).all():
            raise home._outside(int(addresses[~inside].flat[0]), width, home.names())
        pieces = []
        for index, lanes in self._split(addresses, width, self._holder(low, end)):
            base, view = self._views.get((index, dtype)) or self._view(index, dtype)
            indices = (addresses[lanes] - base) >> (width.bit_length() - 1)  # NumPy shifts faster than it divides
            pieces.append(Piece(self.regions[index], base, view, indices, lanes))
        return pieces

    def holds(self, addresses: NDArray[np.int64], width: int) -> NDArray[np.bool_]:
        """For each address, whether one region has all `width` bytes from there."""
        inside = np.zeros(addresses.shape, bool)
        for region in self.regions:
            inside |= (addresses >= region.address) & (addresses <= region.end - width)
        return inside

    def _holder(self, low: int, end: int) -> int | None:
        """The index of the region that has all of these bytes."""
        index = bisect_right(self._starts, low) - 1
        return index if index >= 0 and end <= self.regions[index].end else None

    def _split(self, addresses: NDArray[np.int64], width: int, holder: int | None) -> Iterator[tuple[int, Any]]:
        if holder is not None:
            yield holder, ...
            return
        owners = np.searchsorted(self._starts, addresses, side="right") - 1
        for index in np.unique(owners).tolist():
            lanes = owners == index
            stray = lanes if index < 0 else lanes & (addresses > self.regions[index].end - width)
            if stray.any():
                raise self._outside(int(addresses[stray].flat[0]), width)
            yield index, lanes

    def _view(self, index: int, dtype: np.dtype[Any]) -> tuple[int, NDArray[Any]]:
        region, width = self.regions[index], dtype.itemsize
        base = region.address + -region.address % width
        memory = (ctypes.c_char * ((region.end - base) // width * width)).from_address(base)
        self._views[index, dtype] = entry = base, np.frombuffer(memoryview(memory), dtype)
        return entry

    def nearest(self, address: int) -> Region:
        return min(self._given, key=lambda region: max(region.address - address, address + 1 - region.end))

    def names(self) -> str:
        return " and ".join(dict.fromkeys(f"`{region.name}`" for region in self._given))

    def _outside(self, address: int, width: int, whose: str = "every argument") -> BadAddress:
        message = f"is outside the storage of {whose}"
        if self._given:
            near = self.nearest(address)
            element = (address - near.address) // width
            message += f": it would be element {element} of `{near.name}`, which has {near.size // width}"
        return BadAddress(message, address)


def gathered(pieces: Iterable[Piece], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    values = np.empty(shape, dtype)
    for piece in pieces:
        values[piece.lanes] = piece.view[piece.indices]
    return values
