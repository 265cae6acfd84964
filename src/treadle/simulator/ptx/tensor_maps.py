"""Tensor maps, and which bytes a copy through one moves. The hardware's encoding is opaque, so this is our own."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from treadle.abi.contract import TensorMap
from treadle.simulator.code import Array
from treadle.simulator.faults import SimulationError
from treadle.simulator.memory import GlobalMemory

CHUNK = 16  # bytes that a swizzle keeps together
SIZE, ALIGNMENT = 128, 64
_MAGIC = b"tmap"
_ENCODING = struct.Struct("<4sQ3B5I4Q5H")


def swizzle(addresses: Array, width: int, base: int = 0) -> Array:
    """Chunks trade places within each row of 128 bytes, by the row's number. `width` is 0, 32, 64 or 128."""
    return addresses ^ ((addresses >> 7) - base & width // CHUNK - 1) << 4 if width else addresses


def encode(map: TensorMap) -> bytes:
    """Refuses what `cuTensorMapEncodeTiled` refuses."""
    rank, row = len(map.box), map.box[0] * map.element_bytes
    for holds, rule in (
        (1 <= rank <= 5 and len(map.extents) == len(map.strides) + 1 == rank, "from 1 to 5 axes"),
        (all(1 <= side <= 256 for side in map.box), "a box of 1 to 256 elements a side"),
        (row % CHUNK == 0, "a box whose rows are a multiple of 16 bytes"),
        (map.swizzle_bytes in (0, 32, 64, 128), "a swizzle of 0, 32, 64 or 128 bytes"),
        (map.swizzle_bytes in (0, row), "a box whose rows are as wide as its swizzle"),
        (all(value % CHUNK == 0 for value in (map.address, *map.strides)), "a base and strides aligned to 16 bytes"),
    ):
        if not holds:
            raise SimulationError("undefined", f"a tensor map must have {rule}: {map}")
    padded = [(*values, 0, 0, 0, 0)[:count] for values, count in ((map.extents, 5), (map.strides, 4), (map.box, 5))]
    return _ENCODING.pack(_MAGIC, map.address, rank, map.element_bytes, map.swizzle_bytes, *sum(padded, ()))


def fetch(memory: GlobalMemory, address: int) -> TensorMap:
    if address % ALIGNMENT:
        raise SimulationError("misaligned", f"the tensor map at {address:#x} is not aligned to {ALIGNMENT} bytes")
    raw = memory.load(address + np.arange(0, SIZE, CHUNK), CHUNK).tobytes()
    magic, base, rank, element_bytes, swizzle_bytes, *rest = _ENCODING.unpack_from(raw)
    if magic != _MAGIC:
        raise SimulationError("undefined", f"there is no tensor map at {address:#x}")
    return TensorMap(
        base, element_bytes, tuple(rest[:rank]), tuple(rest[5 : 4 + rank]), tuple(rest[9 : 9 + rank]), swizzle_bytes
    )


@lru_cache(maxsize=256)
def box_addresses(start: int, size: int, swizzle_bytes: int) -> Array:
    """The shared address of each chunk of a box, in row-major order."""
    if start % 128:
        raise SimulationError("misaligned", f"a tensor copy's shared address {start:#x} is not a multiple of 128")
    return swizzle(start + np.arange(0, size, CHUNK), swizzle_bytes)


class Box:
    """The part of a tensor that one copy moves.

    Where the end of a row cuts a chunk, a load reads up to that end. A store writes the whole chunk, as an H200 does.
    """

    def __init__(self, map: TensorMap, corner: Sequence[int], stores: bool = False) -> None:
        if len(corner) != len(map.box):
            raise SimulationError("undefined", f"{len(corner)} coordinates are given for a map of {len(map.box)} axes")
        element = map.element_bytes
        if corner[0] * element % CHUNK:
            raise SimulationError(
                "misaligned", f"a box starts {corner[0] * element} bytes into a row, not a multiple of 16"
            )
        self.size = math.prod(map.box) * element
        offsets = corner[0] * element + np.arange(0, map.box[0] * element, CHUNK)
        addresses = map.address + offsets
        inside = np.where(offsets < 0, 0, (map.extents[0] * element - offsets).clip(0, CHUNK))  # bytes of each chunk
        for start, side, extent, stride in zip(corner[1:], map.box[1:], map.extents[1:], map.strides, strict=True):
            indices = start + np.arange(side)[:, None]
            addresses = (indices * stride + addresses).ravel()
            inside = np.where((indices >= 0) & (indices < extent), inside, 0).ravel()
        if stores:
            inside = np.where(inside > 0, CHUNK, 0)
        # Each piece is a size, positions in the box in units of that size, and the global addresses of those.
        whole = np.flatnonzero(inside == CHUNK)
        self.pieces = [(CHUNK, whole, addresses[whole])]
        cut = np.flatnonzero(inside % CHUNK)
        if len(cut):
            within = np.arange(0, inside[cut[0]], element)
            self.pieces.append(
                (element, ((cut[:, None] * CHUNK + within) // element).ravel(), (addresses[cut, None] + within).ravel())
            )

    def check(self, memory: GlobalMemory) -> None:
        for size, _, addresses in self.pieces:
            memory.check(addresses, size)

    def load(self, memory: GlobalMemory) -> Array:
        """As rows of one chunk. What is outside the tensor is zero."""
        data = np.zeros((self.size // CHUNK, CHUNK), np.uint8)
        for size, positions, addresses in self.pieces:
            data.reshape(-1, size)[positions] = memory.load(addresses, size)
        return data

    def store(self, memory: GlobalMemory, data: Array) -> None:
        for size, positions, addresses in self.pieces:
            memory.store(addresses, data.reshape(-1, size)[positions])
