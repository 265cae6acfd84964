"""Finds the padding of a tile: a head of 96 in a tile of 128 has a mask that is false from column 96 on.

That is known where the mask follows from constants alone. The bounds of its elements are worked out as usual, but
with each `arange` along the axis held to the part that is asked about.
"""

from __future__ import annotations

from functools import cache

from treadle.analysis.integers import bounds
from treadle.analysis.integers.bounds import Bounds
from treadle.analysis.integers.on_demand import KnownBounds
from treadle.analysis.queries import VIEWS, index_tiles, source_bits
from treadle.ir import Block, Op, Value
from treadle.ir.layouts import apply, axis_bits
from treadle.ir.types import i1

_STEP = 8  # padding is found in so many elements: no instruction is finer


class Padding:
    def __init__(self, body: Block) -> None:
        self._anywhere, self._indices = KnownBounds(), index_tiles(body)
        self._beyond = cache(self._bounds_beyond)

    def is_false_from(self, mask: Value, axis: int, start: int) -> bool:
        return self._beyond(mask, axis, start).constant == 0

    def false_from(self, mask: Value, axis: int) -> int:
        """An index along `axis` from which the mask keeps nothing; its extent if there is none."""
        start = mask.shape[axis]
        while start > _STEP and self.is_false_from(mask, axis, start - _STEP):
            start -= _STEP
        return start

    def is_zero_from(self, value: Value, axis: int, start: int) -> bool:
        mask = _mask_of_nonzeros(value, axis)
        return mask is not None and self.is_false_from(*mask, start)

    def zero_from(self, value: Value, axis: int) -> int:
        """An index along `axis` from which all elements are zero; its extent if there is none."""
        mask = _mask_of_nonzeros(value, axis)
        return value.shape[axis] if mask is None else self.false_from(*mask)

    def _bounds_beyond(self, value: Value, axis: int, start: int) -> Bounds:
        """Of the elements whose index along `axis` is at least `start`."""
        op = value.op
        if op is None or not bounds.has_rule(op) or not (value in self._indices or _joins_masks(op)):
            return self._anywhere[value]
        if op.opcode == "arange":
            first = op.attrs["start"]
            return bounds.bounded(value.dtype, first + start, first + value.shape[0] - 1)
        if op.opcode in VIEWS:
            source_axis = _same_axis(op, axis)
            return self._anywhere[value] if source_axis is None else self._beyond(op.operands[0], source_axis, start)
        return bounds.transfer(op, [self._beyond(operand, axis, start) for operand in op.operands])


def in_steps(length: int) -> int:
    """`length`, rounded up to where padding may start."""
    return length + -length % _STEP


def _mask_of_nonzeros(value: Value, axis: int) -> tuple[Value, int] | None:
    """A mask outside which `value` is zero, and its axis for `axis`."""
    if op := value.made_by(*VIEWS):
        source_axis = _same_axis(op, axis)
        return None if source_axis is None else _mask_of_nonzeros(op.operands[0], source_axis)
    if op := value.made_by("cast"):
        return _mask_of_nonzeros(op.operands[0], axis)
    if (op := value.made_by("load", "select")) and op.operands[2].constant == 0:
        return op.operands[1 if op.opcode == "load" else 0], axis
    return None


def _joins_masks(op: Op) -> bool:
    """A part that depends on loaded rows leaves the other parts to be read."""
    return op.result.dtype is i1 and bool(op.result.shape) and op.opcode in ("and", *VIEWS)


def _same_axis(view: Op, axis: int) -> int | None:
    """The axis of the view's operand that has the same elements in the same order."""
    moved = tuple(apply(source_bits(view), bit) for bit in axis_bits(view.result.shape)[axis])
    candidates = axis_bits(view.operands[0].shape)
    return candidates.index(moved) if moved and moved in candidates else None
