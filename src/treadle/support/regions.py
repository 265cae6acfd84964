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


def reachable_regions(function: Function, arguments: Iterable[Region]) -> list[Region]:
    """The arguments; and, if the kernel makes pointers from data, all that the system says this process may write."""
    return [*arguments, *writable_memory()] if any(map(_forges_pointer, function.walk())) else list(arguments)


def writable_memory() -> list[Region]:
    maps, regions = Path("/proc/self/maps"), []
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        bounds, permissions, *_ = line.split()  # as in "7f00a000-7f00c000 rw-p ..."
        if permissions.startswith(b"rw"):
            start, end = (int(bound, 16) for bound in bounds.split(b"-"))
            regions.append(Region("memory of the process", start, end - start))
    return regions


class RegionMap:
    """Reads and writes at arrays of host addresses, each of which is checked."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self.regions: list[Region] = []
        for region in sorted(regions, key=lambda region: region.address):
            if self.regions and region.address < (last := self.regions[-1]).end:
                self.regions[-1] = last._replace(size=max(last.end, region.end) - last.address)
            elif region.size:
                self.regions.append(region)
        self._starts = [region.address for region in self.regions]
        self._views: dict[tuple[int, np.dtype[Any]], tuple[int, NDArray[Any]]] = {}

    def gather(self, addresses: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any]:
        values = np.empty(addresses.shape, dtype)
        for view, indices, lanes in self._locate(addresses, dtype):
            values[lanes] = view[indices]
        return values

    def scatter(self, addresses: NDArray[np.int64], values: NDArray[Any]) -> None:
        for view, indices, lanes in self._locate(addresses, values.dtype):
            view[indices] = values[lanes]

    def _locate(self, addresses: NDArray[np.int64], dtype: np.dtype[Any]) -> list[tuple[NDArray[Any], Any, Any]]:
        """For each region touched: its elements, the indices into them, and which of `addresses` these are."""
        if not addresses.size:
            return []
        width = dtype.itemsize
        if int(np.bitwise_or.reduce(addresses, axis=None)) % width:
            address = int(addresses[addresses % width != 0].flat[0])
            raise BadAddress(f"is not aligned to its {width} bytes", address)
        found = []
        for index, lanes in self._split(addresses, width):
            base, view = self._views.get((index, dtype)) or self._view(index, dtype)
            indices = (addresses[lanes] - base) >> (width.bit_length() - 1)  # NumPy shifts faster than it divides
            found.append((view, indices, lanes))
        return found

    def _split(self, addresses: NDArray[np.int64], width: int) -> Iterator[tuple[int, Any]]:
        low, high = int(addresses.min()), int(addresses.max())
        first = bisect_right(self._starts, low) - 1
        if first >= 0 and high + width <= self.regions[first].end:
            yield first, ...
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

    def _outside(self, address: int, width: int) -> BadAddress:
        message = "is outside the storage of every argument"
        if self.regions:
            near = min(self.regions, key=lambda region: max(region.address - address, address + 1 - region.end))
            element = (address - near.address) // width
            message += f": it would be element {element} of `{near.name}`, which has {near.size // width}"
        return BadAddress(message, address)
