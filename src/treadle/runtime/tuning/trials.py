"""Keeps the trial runs of tuning from changing the program's data.

A kernel that only writes a tensor leaves it as one launch would, however often it runs. One that also reads it does
not: `x += 1` counts every trial. So inside `Trials`, a kernel's first launch copies each storage that the kernel both
reads and writes, and that is put back before each further run and at the end.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import Self

from treadle.abi.contract import overlap
from treadle.ir import Function
from treadle.runtime.drivers import Device
from treadle.runtime.launch import accesses
from treadle.runtime.launch.arguments import Leaf, values_of
from treadle.runtime.launch.arrays import Array
from treadle.runtime.launch.dispatch import forget_launches
from treadle.runtime.tuning.snapshots import CannotRestore, Snapshot, snapshot_of

current: ContextVar[Trials | None] = ContextVar("trials", default=None)

waiting: set[Trials] = set()
"""Those, of any thread, that have seen no launch. Until they have, no launch may become a shortcut past them."""


class NotTuned(UserWarning):
    """A kernel's configurations were not timed, because that would have changed the program's data."""


def warn_not_tuned(kernel: str, reason: CannotRestore) -> None:
    advice = "Name the tensor in `restore_value`, or restore it by a `pre_hook` and a `post_hook`"
    warnings.warn(f"{kernel} is not timed, because {reason}. {advice}.", NotTuned, stacklevel=1)


class Trials:
    """`exempt` are arrays that the caller restores itself. With `has_hooks`, it also sees to what cannot be copied."""

    def __init__(self, exempt: Collection[object] = (), has_hooks: bool = False) -> None:
        self._exempt, self._has_hooks = exempt, has_hooks
        self._snapshots: dict[tuple[int, int], Snapshot] = {}
        self._seen: set[Function] = set()

    def __enter__(self) -> Self:
        self._token = current.set(self)
        waiting.add(self)
        forget_launches()  # only the general path of a launch comes to `before_launch`
        return self

    def __exit__(self, *exception: object) -> None:
        current.reset(self._token)
        waiting.discard(self)
        self.restore()
        self._snapshots.clear()

    def restore(self) -> None:
        for snapshot in reversed(self._snapshots.values()):  # where two overlap, the earlier has the older bytes
            snapshot.restore()

    def before_launch(self, function: Function, leaves: Sequence[Leaf], device: Device | None) -> None:
        if function in self._seen:
            return
        if not self._has_hooks:
            _refuse_hidden_updates(function, leaves)
        for at, array in updated(function, leaves).items():
            self.keep(array, device, function.params[at].name)
        self._seen.add(function)
        waiting.discard(self)

    def keep(self, array: Array, device: Device | None, name: str) -> None:
        """Copy the storage of the parameter `name`, to be put back."""
        if (array.start, array.end) in self._snapshots or any(array.owner is other for other in self._exempt):
            return
        try:
            self._snapshots[array.start, array.end] = snapshot_of(array, device, name)
        except CannotRestore:
            if not self._has_hooks:
                raise


def updated(function: Function, leaves: Sequence[Leaf]) -> dict[int, Array]:
    """By position, the arrays that the kernel writes, and whose storage it also reads: through any argument."""
    read = _arrays_at(accesses.read(function), leaves).values()
    written = _arrays_at(accesses.written(function), leaves)
    return {at: array for at, array in written.items() if any(_share_storage(array, other) for other in read)}


def _arrays_at(positions: Collection[int], leaves: Sequence[Leaf]) -> dict[int, Array]:
    return {at: leaf for at, leaf in enumerate(leaves) if at in positions and isinstance(leaf, Array) and leaf.address}


def _share_storage(first: Array, second: Array) -> bool:
    return overlap(_known_extent(first), _known_extent(second))


def _known_extent(array: Array) -> tuple[int, int]:
    """Of a bare address, only the first byte."""
    return (array.start, array.end) if array.has_known_storage else (array.address, array.address + 1)


def _refuse_hidden_updates(function: Function, leaves: Sequence[Leaf]) -> None:
    """Nothing says how large the memory behind a pointer from a table is."""
    values = values_of(leaves)
    for written in accesses.accessed_indirectly(function, *accesses.WRITES):
        for read in accesses.accessed_indirectly(function, *accesses.READS):
            if values[written] == values[read]:
                raise CannotRestore(f"it both reads and writes at addresses from `{function.params[written].name}`")
