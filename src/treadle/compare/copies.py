"""Copies of the memory that a launch writes, and the launch's arguments moved to those.

Triton, and all timed runs, work on the copies. The program's own memory is written once, by its own launch. Arrays that
share a storage share its copy, at the same distances and alignments, so that both compilers choose the same code.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass, replace
from typing import Any

from treadle.abi.contract import overlap
from treadle.compare.rules import NotCompared
from treadle.compat.beside import tensors
from treadle.ir import Function
from treadle.runtime.launch import accesses
from treadle.runtime.launch.arguments import Leaf
from treadle.runtime.launch.arrays import Array

ALIGNMENT = 128  # bytes: a cache line


@dataclass
class Storage:
    """Memory that some arguments share, which are listed by their positions among the leaves."""

    start: int
    end: int
    arrays: dict[int, Array]

    def memory(self) -> Any:
        """As a tensor of bytes."""
        first = next(iter(self.arrays.values()))
        if (first.start, first.end) == (self.start, self.end):
            return tensors.storage_of(first)
        return tensors.bytes_at(self.start, self.end, first.place == "gpu")


def storages_of(leaves: Sequence[Leaf]) -> list[Storage]:
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Array)}
    storages: list[Storage] = []
    for at, array in sorted(arrays.items(), key=lambda item: item[1].start):
        if not (array.address and array.has_known_storage):
            continue
        if not storages or not overlap((storages[-1].start, storages[-1].end), (array.start, array.end)):
            storages.append(Storage(array.start, array.end, {}))
        storages[-1].end = max(storages[-1].end, array.end)
        storages[-1].arrays[at] = array
    return storages


class Copy:
    """Of one storage: the program's `own` bytes, what they were `before` the launch, and a `spare` to work on."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.own = storage, storage.memory()
        self.before = self.own.clone()
        room = self.own.new_empty(len(self.own) + ALIGNMENT)
        skip = (storage.start - room.data_ptr()) % ALIGNMENT
        self.spare = room[skip : skip + len(self.own)]
        self.reset()

    def reset(self) -> None:
        self.spare.copy_(self.before)

    def moved(self, array: Array) -> Array:
        distance = self.spare.data_ptr() - self.storage.start
        owner = tensors.typed(self.spare[array.address - self.storage.start :], array.dtype)
        extent = {"address": array.address + distance, "start": array.start + distance, "end": array.end + distance}
        return replace(array, **extent, owner=owner, from_torch=True, stream=None)


class Copies:
    """Made before the launch."""

    def __init__(self, function: Function, leaves: Sequence[Leaf], max_bytes: int) -> None:
        self.written, read = accesses.written(function), accesses.read(function)
        storages = [storage for storage in storages_of(leaves) if self.written & storage.arrays.keys()]
        size = sum(storage.end - storage.start for storage in storages)
        if size > max_bytes:
            raise NotCompared(f"it writes to storages of {size / 2**20:,.0f} MB, which is more than --max-copy")
        self.all = [Copy(storage) for storage in storages]
        self._updated = [copy for copy in self.all if read & copy.storage.arrays.keys()]
        self.leaves = list(leaves)
        for copy in self.all:
            for at, array in copy.storage.arrays.items():
                self.leaves[at] = copy.moved(array)

    def reset_inputs(self) -> None:
        """So that the next run does the work of the first."""
        for copy in self._updated:
            copy.reset()

    def with_spare_as_own(self) -> Copies:
        """To hold a second run against the first, whose outputs stand for the program's. The spares are reset."""
        other = shallow_copy(self)
        other.all = [shallow_copy(copy) for copy in self.all]
        for copy in other.all:
            copy.own = copy.spare.clone()
            copy.reset()
        return other
