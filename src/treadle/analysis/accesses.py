"""Decides how wide each global access is. A kernel is specialised on these answers.

These readings of the addresses take part:

- a guess, which believes every hint and claim. It only picks the axis that the layout will follow;
- what is proved, with all that the launch knows of its arguments and without the author's hints;
- what the hints promise, with no more knowledge of the arguments than Triton has;
- what would hold if pointers that are read from memory were aligned, which the kernel then tests.

Safe because a width is never more than a proof or a hint allows. Real hints are often false at an array's edge,
and only harmless since Triton does not widen the access there. So a hint is never combined with our finer divisors,
and never allows a load to be realigned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from treadle.analysis.integers.alignment import Alignment, Claim, is_pointer_from_memory
from treadle.analysis.integers.strides import Facts
from treadle.analysis.lookups import lookups_in
from treadle.analysis.queries import ACCESSES, index_tiles, reduces_floats
from treadle.ir import Effect, Function, Op, Value, effect_of
from treadle.ir.records import VECTOR_BYTES, WORD_BYTES, Access

_LONG_ROW = 1024  # elements


def tile_accesses(function: Function) -> list[Op]:
    return [op for op in function.walk() if op.opcode in ACCESSES and op.operands[0].shape]


def _element_bytes(op: Op) -> int:
    return op.operands[2].dtype.bytes


class AccessAnalysis:
    """The accesses of one function, given a power of two that divides each parameter."""

    def __init__(self, function: Function, divisors: Sequence[int]) -> None:
        self.function, self.divisors = function, divisors
        self.ops, self.indices = tile_accesses(function), index_tiles(function.body)
        self.has_hints = any(op.opcode == "hint" for op in function.walk())
        self.reads_pointers = any(map(is_pointer_from_memory, function.walk()))
        self.sums_floats = reduces_floats(function.body)
        self.lookups = lookups_in(function.body)
        self.guess = Alignment(function, divisors, lambda claim: True, believes_hints=True, lookups=self.lookups)

    def decide(self, grants: Callable[[Claim], bool]) -> tuple[tuple[Access, ...], list[Claim]]:
        """The accesses, if the claims that `grants` accepts hold; and all claims that might have helped."""
        readings = _Readings(self, grants)
        return tuple(map(readings.access, self.ops)), readings.claims()


class _Readings:
    def __init__(self, analysis: AccessAnalysis, grants: Callable[[Claim], bool]) -> None:
        self.analysis, self.grants, self.guess = analysis, grants, analysis.guess
        self._made: list[Alignment] = []

    def _reading(self, divisors: Sequence[int], believes_hints: bool = False, hopes: bool = False) -> Alignment:
        function, lookups = self.analysis.function, self.analysis.lookups
        self._made.append(Alignment(function, divisors, self.grants, believes_hints, hopes, lookups))
        return self._made[-1]

    @cached_property
    def proved(self) -> Alignment:
        return self._reading(self.analysis.divisors)

    @cached_property
    def promised(self) -> Alignment:
        divisors = [divisor if divisor >= VECTOR_BYTES else 1 for divisor in self.analysis.divisors]
        return self._reading(divisors, believes_hints=True)

    @cached_property
    def hopeful(self) -> Alignment:
        return self._reading(self.analysis.divisors, hopes=True)

    @cached_property
    def at_any_alignment(self) -> Alignment:
        return self._reading([1] * len(self.analysis.divisors))

    def claims(self) -> list[Claim]:
        return list(dict.fromkeys(claim for reading in self._made for claim in reading.claims))

    def access(self, op: Op) -> Access:
        repeats = self._repeats(op)
        likely = _distinct(self.guess[op.operands[0]], repeats)
        shape = likely.shape
        axis = max(range(len(shape)), key=lambda axis: (likely.contiguity(axis), shape[axis] > 1, axis))
        contiguity = min(likely.contiguity(axis), VECTOR_BYTES // _element_bytes(op))
        narrowest = Access(axis, contiguity, 1, 1, repeats=repeats)
        proved = _widened(op, narrowest, self.proved)
        if repeats and repeats[axis] > 1:  # Triton widens no such load, so it has no hint to believe
            return proved
        if proved.width < contiguity and self.analysis.has_hints:
            promised = _widened(op, narrowest, self.promised)
            if promised.width == contiguity or (promised.width > proved.width and not self._can_realign(op, proved)):
                return promised._replace(aligned=promised.width)
        realigned = self._can_realign(op, proved) and not self._is_short_and_stored_narrowly(op, proved)
        return proved._replace(realigned=realigned, hoped=self._may_be_aligned(op, proved))

    def _is_short_and_stored_narrowly(self, load: Op, access: Access) -> bool:
        """Such a store needs another layout than shifted vectors have. Only a long row repays the conversion."""
        shape, axis = load.operands[0].shape, access.axis
        if access.aligned == access.contiguity or shape[axis] >= _LONG_ROW:
            return False
        stores = [op for op in self.analysis.ops if op.opcode == "store" and op.operands[0].shape == shape]
        return any(self.proved[store.operands[0]].aligned_run(axis) == 1 for store in stores)

    def _may_be_aligned(self, op: Op, access: Access) -> bool:
        """Safe because only the alignment is hoped for, and the kernel tests that of each vector."""
        if op.opcode != "load" or not self.analysis.reads_pointers or access.width == access.contiguity:
            return False
        pointer, mask = (_distinct(self.proved[value], access.repeats) for value in op.operands[:2])
        is_whole = min(pointer.contiguity(access.axis), mask.constancy(access.axis)) >= access.contiguity
        return is_whole and _widened(op, access, self.hopeful).width == access.contiguity

    def _repeats(self, op: Op) -> tuple[int, ...]:
        """Repeats change the layouts. Where that could change a sum, they are those that hold at any alignment."""
        if op.opcode != "load" or op.attrs.get("volatile") or not self.analysis.indices.issuperset(op.operands):
            return ()
        if not _equal_groups(op, self.guess):
            return ()
        is_vector = op.result.type.size in op.result.shape
        return _equal_groups(op, self.proved if is_vector and not self.analysis.sums_floats else self.at_any_alignment)

    def _can_realign(self, op: Op, access: Access) -> bool:
        """Safe because an aligned vector lies in one page, and only those that hold a wanted element are read."""
        pointer, mask = op.operands[:2]
        size = _element_bytes(op)
        if access.whole == access.contiguity or access.contiguity * size < VECTOR_BYTES or size >= 8:
            return False
        if effect_of(op) is not Effect.READ and not (op.opcode == "store" and access.aligned == access.contiguity):
            return False
        if mask not in self.analysis.indices or self.proved[pointer].contiguity(access.axis) < access.contiguity:
            return False
        return _is_prefix(mask, access.axis, access.contiguity, self.proved)


def _equal_groups(load: Op, alignment: Alignment) -> tuple[int, ...]:
    """Along each axis, the length of the groups in which all operands repeat; empty if there are none."""
    axes = range(len(load.result.shape))
    lengths = tuple(min(alignment[value].constancy(axis) for value in load.operands) for axis in axes)
    return lengths if max(lengths) > 1 else ()


def _distinct(facts: Facts, repeats: Sequence[int]) -> Facts:
    """What is left of `facts` when only the first element of each group is kept."""
    return facts.sampled(repeats) if repeats else facts


def _widened(op: Op, access: Access, alignment: Alignment) -> Access:
    pointer, mask = (_distinct(alignment[value], access.repeats) for value in op.operands[:2])
    word = max(WORD_BYTES // _element_bytes(op), 1)

    def rounded(length: int, most: int) -> int:
        """Steps between a whole vector and one word would gain little, and each would cost a variant."""
        if length >= most:
            return most
        return word if length >= word else 1

    aligned = rounded(pointer.aligned_run(access.axis), access.contiguity)
    return access._replace(aligned=aligned, whole=rounded(mask.constancy(access.axis), aligned))


def _is_prefix(mask: Value, axis: int, length: int, alignment: Alignment) -> bool:
    """Whether, in each group of `length` along `axis`, no element that `mask` keeps follows one that it drops."""
    if alignment[mask].constancy(axis) >= length:
        return True
    if op := mask.made_by("and", "broadcast"):
        return all(_is_prefix(value, axis, length, alignment) for value in op.operands)
    if (op := mask.made_by("reshape")) and op.operands[0].shape == (mask.type.size,) == mask.shape[axis : axis + 1]:
        return _is_prefix(op.operands[0], 0, length, alignment)
    if op := mask.made_by("lt", "le", "gt", "ge"):
        index, bound = op.operands if op.opcode in ("lt", "le") else reversed(op.operands)
        return alignment[bound].constancy(axis) >= length and alignment.unbroken_run(index, axis) >= length
    return False
