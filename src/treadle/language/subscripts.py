"""`x[...]` of a tile: constant indices and slices, `...`, and None for a new axis, all as in NumPy."""

from __future__ import annotations

from typing import Any

from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.conversion import reshaped
from treadle.language.shapes import expand_dims
from treadle.language.trace import emit
from treadle.language.values import List, tensor


def sliced(x: tensor, axis: int, part: slice) -> tensor:
    extent = x.shape[axis]
    bounds = [
        n if n is None else checks.integer(n, "each bound of a slice") for n in (part.start, part.stop, part.step)
    ]
    if bounds[2] == 0:
        raise CompilationError("the step of a slice must not be 0")
    positions = range(extent)[slice(*bounds)]
    if not positions:
        raise CompilationError(
            f"this slice takes none of the {extent} elements along axis {axis}, and no tile is empty"
        )
    if positions == range(extent):
        return x
    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    step = positions.step if len(positions) > 1 else 1
    return emit("slice", x.dtype, shape, x, axis=axis, start=positions.start, step=step)


def _at(x: tensor, axis: int, index: Any) -> tensor:
    if isinstance(index, bool) or (isinstance(index, tensor) and index.handle.constant is None):
        raise checks.expected("an index into a tile", "a constexpr integer (tl.gather takes others)", index)
    position, extent = checks.integer(index, "an index into a tile"), x.shape[axis]
    if not -extent <= position < extent:
        raise CompilationError(f"index {position} is out of range for an axis of extent {extent}")
    position %= extent
    return reshaped(sliced(x, axis, slice(position, position + 1)), x.shape[:axis] + x.shape[axis + 1 :])


def _entries(index: Any, rank: int) -> list[Any]:
    """With as many `:` as a `...` stands for."""
    if isinstance(index, List) and any(entry is not None for entry in index):
        raise CompilationError("a list cannot index a tile: use tl.gather")
    entries = list(checks.sequence(index))
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise CompilationError("an index can have only one `...`")
    for at in ellipses:
        named = sum(entry is not None and entry is not ... for entry in entries)
        entries[at : at + 1] = [slice(None)] * (rank - named)
    return entries


def _subscript(x: tensor, index: Any) -> tensor:
    rank, axis = len(x.shape), 0
    new_axes: list[int] = []
    for entry in _entries(index, rank):
        if entry is None:
            new_axes.append(axis + len(new_axes))
        elif axis < len(x.shape) and isinstance(entry, slice):
            x, axis = sliced(x, axis, entry), axis + 1
        elif axis < len(x.shape):
            x = _at(x, axis, entry)
        elif not (isinstance(entry, slice) and entry.start is entry.stop is entry.step is None):
            # Spare `:`s are let through, as in Triton.
            raise CompilationError(f"too many indices for a tile of rank {rank}")
    return expand_dims(x, tuple(new_axes))


tensor.__getitem__ = _subscript
