"""Tests, for one launch, the claims that a kernel's code leaves open.

`(pid * 64 + arange(0, 64)) % n` keeps its runs only if the sum never wraps below zero. No code proves that, but a
grid of 500 programs does. So the bounds are worked out again from the launch's arguments and grid, for just the
ops that the claims depend on. With `by_program`, a claim that this leaves open gets the exact bounds of `programs.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import lru_cache

from treadle.analysis.flow import Flow
from treadle.analysis.integers import bounds
from treadle.analysis.integers.alignment import Claim
from treadle.analysis.integers.bounds import Bounds
from treadle.analysis.integers.dataflow import BoundsAnalysis
from treadle.analysis.integers.programs import bounds_by_program
from treadle.analysis.queries import is_arithmetic
from treadle.ir import Block, DType, Function, Op, Value
from treadle.ir.opcodes import CONTROL
from treadle.ir.types import i32

_ORDINARY_SIZE = 1 << 14


def ordinary_launch(function: Function, by_program: bool = False) -> BoundsAnalysis:
    """The bounds in a launch of one program, with middling sizes. What fails even there is not worth testing."""
    sizes = [value for value in function.params if value.dtype.kind in ("int", "uint") and value.dtype.bits >= 16]
    return _bounds_in_launch(function.body, dict.fromkeys(sizes, _ORDINARY_SIZE), (1, 1, 1), by_program)


def _bounds_in_launch(
    body: Block, arguments: Mapping[Value, int], grid: Sequence[int], by_program: bool
) -> BoundsAnalysis:
    given = {value: bounds.exactly(value.dtype, number) for value, number in arguments.items()}
    if by_program and (exact := bounds_by_program(body, arguments, grid)):
        given |= exact
        body = _slice(body, {value for op in body.walk() for value in op.results if value not in exact})
    return BoundsAnalysis(body, given, [bounds.exactly(i32, size) for size in grid])


class LaunchTest:
    def __init__(self, function: Function, claims: Sequence[Claim], by_program: bool = False) -> None:
        self.claims, self._by_program = claims, by_program
        needed = _sources(function, [claim.value for claim in claims], with_conditions=by_program)
        self._body = _slice(function.body, needed)
        self._parameters = {at: value for at, value in enumerate(function.params) if value in needed}
        self.positions = tuple(self._parameters)  # of the parameters that it reads
        self.reads_grid = any(op.opcode in ("program_id", "num_programs") for op in self._body.walk())
        self._refuted_within = lru_cache(1024)(self._refuted)
        self._refuted_in = lru_cache(1024)(self._refuted_exactly)

    def refuted(self, values: Mapping[int, int] | Sequence[int], grid: Sequence[int]) -> frozenset[Claim]:
        """The claims that this launch does not prove."""
        numbers = [(value.dtype, int(values[at])) for at, value in self._parameters.items()]
        numbers += [(i32, size if self.reads_grid else 1) for size in grid]
        # Most claims only need numbers that are not huge. One answer then serves all launches of a like size.
        roughly = self._refuted_within(
            tuple(_magnitude(dtype, number.bit_length(), number < 0) for dtype, number in numbers)
        )
        return roughly and self._refuted_in(tuple(number for _, number in numbers))

    def unproved_within(self, max_grid: Sequence[int]) -> frozenset[Claim]:
        """The claims that may fail, with any arguments, in some grid that is no larger than this."""
        sizes = [bounds.bounded(i32, 1, size) for size in max_grid]
        return self._unmet(BoundsAnalysis(self._body, {}, sizes))

    def _refuted(self, ranges: tuple[Bounds, ...]) -> frozenset[Claim]:
        given = dict(zip(self._parameters.values(), ranges, strict=False))
        return self._unmet(BoundsAnalysis(self._body, given, ranges[-3:]))

    def _refuted_exactly(self, numbers: tuple[int, ...]) -> frozenset[Claim]:
        arguments, grid = dict(zip(self._parameters.values(), numbers, strict=False)), numbers[-3:]
        refuted = self._unmet(_bounds_in_launch(self._body, arguments, grid, by_program=False))
        if refuted and self._by_program:
            refuted &= self._unmet(_bounds_in_launch(self._body, arguments, grid, by_program=True))
        return refuted

    def _unmet(self, found: BoundsAnalysis) -> frozenset[Claim]:
        return frozenset(claim for claim in self.claims if not claim.need.is_met(claim.value, found[claim.value]))


@lru_cache(1024)
def _magnitude(dtype: DType, bits: int, negative: bool) -> Bounds:
    """The numbers of one sign that have so many bits."""
    least, most = (1 << bits) // 2, (1 << bits) - 1
    return bounds.bounded(dtype, -most, -least) if negative else bounds.bounded(dtype, least, most)


def _sources(function: Function, values: Iterable[Value], with_conditions: bool) -> set[Value]:
    """`values`, and the integers from whose bounds theirs follow."""
    flow, found, work = Flow(function.body), set(), list(values)
    while work:
        value = work.pop()
        if value in found or not value.dtype.is_integer:
            continue
        found.add(value)
        if value.op is None or value.op.opcode in CONTROL or is_arithmetic(value.op):
            work += flow.sources(value)
        if with_conditions and (branch := value.made_by("if")):
            work += branch.operands
    return found


def _slice(block: Block, needed: Set[Value]) -> Block:
    """The ops that give these values, in their control flow. They are shared with `block`, not copied."""
    ops = []
    for op in block.ops:
        if op.opcode in CONTROL:
            outline = Op(op.opcode, op.operands, blocks=[_slice(inner, needed) for inner in op.blocks])
            outline.results = op.results
            if any(len(inner.ops) > 1 for inner in outline.blocks) or _defines_any(op, needed):
                ops.append(outline)
        elif op.opcode == "yield" or _defines_any(op, needed):
            ops.append(op)
    return Block(block.args, ops)


def _defines_any(op: Op, values: Set[Value]) -> bool:
    return not values.isdisjoint([*op.results, *(argument for block in op.blocks for argument in block.args)])
