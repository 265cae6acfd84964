"""Decides how wide each global access is. A kernel is specialised on these answers, and on nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir import Block, Builder, Effect, Function, Op, Value, effect_of, tile
from treadle.passes.alignment import Alignment
from treadle.passes.queries import ACCESSES, blocks_in, index_tiles

VECTOR_BYTES = 16
_NEGLIGIBLE = 16  # a tile so many times smaller than the largest is not worth advice


class Access(NamedTuple):
    """Lengths count elements along `axis`, and none is more than a vector."""

    axis: int  # the one along which addresses are adjacent, if any
    run: int  # how many are adjacent
    aligned: int  # how many may be moved as one, for the address's part
    whole: int  # how many of those are also masked as one
    realigned: int = 0  # 1 if whole vectors are moved all the same: a load is then shifted and masked at run time

    @property
    def width(self) -> int:
        return min(self.aligned, self.whole)

    @property
    def vector(self) -> int:
        """How many a thread would move at once, if it held them."""
        return self.run if self.realigned else self.width


def _tile_accesses(function: Function) -> list[Op]:
    return [op for op in function.walk() if op.opcode in ACCESSES and op.operands[0].shape]


def _element_bytes(op: Op) -> int:
    return op.operands[2].dtype.bytes


def access_widths(function: Function, divisors: Sequence[int]) -> tuple[int, ...]:
    alignment, indices = Alignment(function, divisors), index_tiles(function.body)
    widths: list[int] = []
    for op in _tile_accesses(function):
        pointer, mask = (alignment[value] for value in op.operands[:2])
        shape, size = op.operands[0].shape, _element_bytes(op)
        axis = max(range(len(shape)), key=lambda axis: (pointer.axes[axis].run, shape[axis] > 1, axis))
        run = min(pointer.axes[axis].run, VECTOR_BYTES // size)

        def coarse(length: int, most: int, word: int = max(4 // size, 1)) -> int:
            """Steps between a whole vector and one word would gain little, and each would cost a variant."""
            return most if length >= most else word if length >= word else 1

        aligned = coarse(pointer.aligned_run(axis), run)
        whole = coarse(mask.axes[axis].flat, aligned)
        able = effect_of(op) is Effect.READ or (op.opcode == "store" and aligned == run)
        realigned = able and op.operands[1] in indices and whole < run and run * size == VECTOR_BYTES and size < 8
        widths += Access(axis, run, aligned, whole, int(realigned and _is_prefix(op.operands[1], axis, run, alignment)))
    return tuple(widths)


def _is_prefix(mask: Value, axis: int, length: int, alignment: Alignment) -> bool:
    """Whether, in each group of `length` along `axis`, no element that `mask` keeps follows one that it drops."""
    if alignment[mask].axes[axis].flat >= length:
        return True
    if op := mask.made_by("and", "broadcast"):
        return all(_is_prefix(value, axis, length, alignment) for value in op.operands)
    if (op := mask.made_by("reshape")) and op.operands[0].shape == (mask.type.size,) == mask.shape[axis : axis + 1]:
        return _is_prefix(op.operands[0], 0, length, alignment)
    if op := mask.made_by("lt", "le", "gt", "ge"):
        index, bound = (alignment[value] for value in op.operands[:: 1 if op.opcode[0] == "l" else -1])
        # An unsigned comparison tests both ends of a range, since a run may then start below zero and wrap.
        run = index.aligned_run(axis) if op.operands[0].dtype.kind == "uint" else index.axes[axis].run
        return min(run, bound.axes[axis].flat) >= length
    return False


def apply_widths(function: Function, widths: Sequence[int]) -> None:
    fields = len(Access._fields)
    accesses = _tile_accesses(function)
    largest = max((op.operands[2].type.bytes for op in accesses), default=0)
    for index, op in enumerate(accesses):
        access = op.attrs["access"] = Access(*widths[index * fields : (index + 1) * fields])
        size = _element_bytes(op)
        reason = advice = ""
        if access.run == 1 and op.operands[0].type.size > 1:
            reason = "no axis of the tile is known to have adjacent addresses"
            advice = "make one axis run over adjacent elements, with a stride of 1"
        elif access.aligned < access.run:
            reason = f"the addresses are not known to be multiples of {access.run * size} bytes"
            advice = "pad the rows to a multiple of 16 bytes, or promise the alignment with tl.multiple_of"
        elif access.whole < access.aligned:
            reason = "the mask may change inside a vector"
            advice = f"make the mask's bound a multiple of {access.aligned}"
        width = f"{access.width * size} bytes"
        if access.realigned:
            width = f"{VECTOR_BYTES} bytes, {'shifted' if access.aligned < access.run else 'masked'} at run time"
        matters = op.operands[2].type.bytes * _NEGLIGIBLE > largest
        function.decide(op, "width", width, reason, advice * matters)


def load_repeats_once(function: Function) -> bool:
    """Where a tile's addresses repeat along an axis, load the distinct ones and repeat the values. True if any do."""
    alignment = Alignment(function, [-1] * len(function.params))  # it holds for every launch
    indices, found = index_tiles(function.body), False
    for block in blocks_in(function.body):
        builder, replaced = Builder(Block()), {}
        for op in block.ops:
            builder.span = op.span
            if op.opcode == "load" and not op.attrs.get("volatile") and indices.issuperset(op.operands):
                flats = [[along.flat for along in alignment[value].axes] for value in op.operands]
                repeats = [min(lengths) for lengths in zip(*flats, strict=True)]
                if max(repeats) > 1:
                    replaced[op.result] = _load_distinct(builder, op, repeats)
                    function.decide(op, "repeats", f"one load for every {repeats} elements", "their addresses repeat")
                    continue
            builder.block.ops.append(op)
        block.ops = builder.block.ops
        block.substitute(replaced)
        found |= bool(replaced)
    return found


def _load_distinct(builder: Builder, load: Op, repeats: list[int]) -> Value:
    def sampled(value: Value) -> Value:
        for axis, step in enumerate(repeats):
            if step > 1:
                shape = tuple(n // step if other == axis else n for other, n in enumerate(value.shape))
                value = builder.emit("sample", value, type=tile(value.dtype, shape), axis=axis, step=step)
        return value

    small = builder.emit("load", *map(sampled, load.operands), **load.attrs)
    pairs = list(zip(small.shape, repeats, strict=True))
    column = builder.reshape(small, tuple(n for extent, _ in pairs for n in (extent, 1)))
    return builder.reshape(builder.broadcast(column, tuple(n for pair in pairs for n in pair)), load.result.shape)
