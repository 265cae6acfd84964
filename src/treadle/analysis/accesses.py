"""Decides how wide each global access is. A kernel is specialised on these answers.

Three readings of the addresses take part:

- a guess, which believes every hint and claim. It only picks the axis that the layout will follow;
- what is proved, with all that the launch knows of its arguments and without the author's hints;
- what the hints promise, with no more knowledge of the arguments than Triton has.

Safe because a width is never more than one of the last two allows. Real hints are often false at an array's edge,
and only harmless since Triton does not widen the access there. So a hint is never combined with our finer divisors,
and never allows a load to be realigned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from treadle.analysis.integers.alignment import Alignment, Claim
from treadle.analysis.integers.axes import Axis, Facts
from treadle.analysis.queries import ACCESSES, blocks_in, index_tiles
from treadle.ir import Block, Builder, Effect, Function, Op, Value, effect_of, tile
from treadle.passes.simplify import simplify

VECTOR_BYTES = 16
_WORD_BYTES = 4
_NEGLIGIBLE = 16  # a tile so many times smaller than the largest is not worth advice


class Access(NamedTuple):
    """Lengths count elements along `axis`, and none is more than a vector."""

    axis: int  # the one along which addresses are adjacent, if any
    run: int  # how many are likely to be adjacent
    aligned: int  # how many may be moved as one, for the address's part
    whole: int  # how many of those are also masked as one
    realigned: bool = False  # whole vectors are moved all the same: a load is then shifted and masked at run time
    repeats: tuple[int, ...] = ()  # along each axis, how many elements share one load; empty if none do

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


class AccessAnalysis:
    """The accesses of one function, given a power of two that divides each parameter."""

    def __init__(self, function: Function, divisors: Sequence[int]) -> None:
        self.function, self.divisors = function, divisors
        self.ops, self.indices = _tile_accesses(function), index_tiles(function.body)
        self.has_hints = any(op.opcode == "hint" for op in function.walk())
        self.guess = Alignment(function, divisors, lambda claim: True, believes_hints=True)

    def decide(self, grants: Callable[[Claim], bool]) -> tuple[tuple[Access, ...], list[Claim]]:
        """The accesses, if the claims that `grants` accepts hold; and all claims that might have helped."""
        readings = _Readings(self, grants)
        return tuple(map(readings.access, self.ops)), readings.claims()


class _Readings:
    def __init__(self, analysis: AccessAnalysis, grants: Callable[[Claim], bool]) -> None:
        self.analysis, self.grants, self.guess = analysis, grants, analysis.guess
        self._made: list[Alignment] = []

    def _reading(self, divisors: Sequence[int], believes_hints: bool = False) -> Alignment:
        self._made.append(Alignment(self.analysis.function, divisors, self.grants, believes_hints))
        return self._made[-1]

    @cached_property
    def proved(self) -> Alignment:
        return self._reading(self.analysis.divisors)

    @cached_property
    def promised(self) -> Alignment:
        divisors = [divisor if divisor >= VECTOR_BYTES else 1 for divisor in self.analysis.divisors]
        return self._reading(divisors, believes_hints=True)

    @cached_property
    def at_any_alignment(self) -> Alignment:
        return self._reading([1] * len(self.analysis.divisors))

    def claims(self) -> list[Claim]:
        return list(dict.fromkeys(claim for reading in self._made for claim in reading.claims))

    def access(self, op: Op) -> Access:
        repeats = self._repeats(op)
        likely = _distinct(self.guess[op.operands[0]], repeats)
        shape = [extent // step for extent, step in zip(op.operands[0].shape, repeats, strict=False)]
        shape = shape or list(op.operands[0].shape)
        axis = max(range(len(shape)), key=lambda axis: (likely.axes[axis].contiguity, shape[axis] > 1, axis))
        run = min(likely.axes[axis].contiguity, VECTOR_BYTES // _element_bytes(op))
        narrowest = Access(axis, run, 1, 1, repeats=repeats)
        proved = _widened(op, narrowest, self.proved)
        if proved.width < run and self.analysis.has_hints:
            promised = _widened(op, narrowest, self.promised)
            if promised.width == run or (promised.width > proved.width and not self._can_realign(op, proved)):
                return promised._replace(aligned=promised.width)
        return proved._replace(realigned=self._can_realign(op, proved))

    def _repeats(self, op: Op) -> tuple[int, ...]:
        """Repeats change the layouts, so they are those that hold at any alignment."""
        if op.opcode != "load" or op.attrs.get("volatile") or not self.analysis.indices.issuperset(op.operands):
            return ()
        if not _equal_groups(op, self.guess):
            return ()
        return _equal_groups(op, self.at_any_alignment)

    def _can_realign(self, op: Op, access: Access) -> bool:
        """Safe because an aligned vector lies in one page, and only those that hold a wanted element are read."""
        pointer, mask = op.operands[:2]
        size = _element_bytes(op)
        if access.whole == access.run or access.run * size < VECTOR_BYTES or size >= 8:
            return False
        if effect_of(op) is not Effect.READ and not (op.opcode == "store" and access.aligned == access.run):
            return False
        if mask not in self.analysis.indices or self.proved[pointer].axes[access.axis].contiguity < access.run:
            return False
        return _is_prefix(mask, access.axis, access.run, self.proved)


def _equal_groups(load: Op, alignment: Alignment) -> tuple[int, ...]:
    """Along each axis, the length of the groups in which all operands repeat; empty if there are none."""
    operands = [alignment[value].axes for value in load.operands]
    lengths = tuple(min(axis.constancy for axis in axes) for axes in zip(*operands, strict=True))
    return lengths if max(lengths) > 1 else ()


def _distinct(facts: Facts, repeats: Sequence[int]) -> Facts:
    """What is left of `facts` when only the first element of each group is kept."""
    if not repeats:
        return facts
    return facts._replace(axes=tuple(Axis() if n > 1 else axis for axis, n in zip(facts.axes, repeats, strict=True)))


def _widened(op: Op, access: Access, alignment: Alignment) -> Access:
    pointer, mask = (_distinct(alignment[value], access.repeats) for value in op.operands[:2])
    word = max(_WORD_BYTES // _element_bytes(op), 1)

    def rounded(length: int, most: int) -> int:
        """Steps between a whole vector and one word would gain little, and each would cost a variant."""
        if length >= most:
            return most
        return word if length >= word else 1

    aligned = rounded(pointer.aligned_run(access.axis), access.run)
    return access._replace(aligned=aligned, whole=rounded(mask.axes[access.axis].constancy, aligned))


def _is_prefix(mask: Value, axis: int, length: int, alignment: Alignment) -> bool:
    """Whether, in each group of `length` along `axis`, no element that `mask` keeps follows one that it drops."""
    if alignment[mask].axes[axis].constancy >= length:
        return True
    if op := mask.made_by("and", "broadcast"):
        return all(_is_prefix(value, axis, length, alignment) for value in op.operands)
    if (op := mask.made_by("reshape")) and op.operands[0].shape == (mask.type.size,) == mask.shape[axis : axis + 1]:
        return _is_prefix(op.operands[0], 0, length, alignment)
    if op := mask.made_by("lt", "le", "gt", "ge"):
        index, bound = op.operands if op.opcode in ("lt", "le") else reversed(op.operands)
        return alignment[bound].axes[axis].constancy >= length and alignment.unbroken_run(index, axis) >= length
    return False


def apply_widths(function: Function, accesses: Sequence[Access]) -> None:
    """Give each access of a tile its attribute `access`."""
    for op, access in zip(_tile_accesses(function), accesses, strict=True):
        op.attrs["access"] = access
    if any(access.repeats for access in accesses):
        _load_repeats_once(function)
        simplify(function)
    ops = _tile_accesses(function)
    largest = max((op.operands[2].type.bytes for op in ops), default=0)
    for op in ops:
        _record_width(function, op, matters=op.operands[2].type.bytes * _NEGLIGIBLE > largest)


def _record_width(function: Function, op: Op, matters: bool) -> None:
    access, size = op.attrs["access"], _element_bytes(op)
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
    function.decide(op, "width", width, reason, advice if matters else "")


def _load_repeats_once(function: Function) -> None:
    """Where a tile's addresses repeat along an axis, load the distinct ones and repeat the values."""
    for block in blocks_in(function.body):
        builder, replaced = Builder(Block()), {}
        for op in block.ops:
            builder.span = op.span
            if "access" in op.attrs and (repeats := op.attrs["access"].repeats):
                replaced[op.result] = _load_distinct(builder, op, repeats)
                function.decide(op, "repeats", f"one load for every {list(repeats)} elements", "their addresses repeat")
            else:
                builder.block.ops.append(op)
        block.ops = builder.block.ops
        block.substitute(replaced)


def _load_distinct(builder: Builder, load: Op, repeats: Sequence[int]) -> Value:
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
