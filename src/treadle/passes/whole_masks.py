"""Skips a `where` in the tiles that its mask keeps whole, as attention's keeps all but those on the diagonal.

    x = where(start + columns <= first + rows, x, -inf)    ->    if not start + 63 <= first: x = where(...)

The test is on scalars: the least and the greatest element of each side of a comparison.

Safe because the kernel tests that neither side wraps between those two. Where the test fails, the `where` is made.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.analysis.integers.bounds import multiple_of
from treadle.analysis.integers.on_demand import KnownBounds
from treadle.analysis.queries import behind, blocks_in, holds_dot
from treadle.hardware.machine import Machine
from treadle.ir import Block, Builder, DType, Function, Op, Value
from treadle.ir.opcodes import MIRRORED
from treadle.ir.types import i1

_FEWEST_ELEMENTS = 16  # in a thread: fewer do not repay the branch
_WIDEST = 1 << 24  # of a tile's elements, from the least to the greatest
_VIEWS = ("broadcast", "reshape", "permute", "hint")


class _Unknown(Exception):
    """No test on scalars can show that the mask is whole."""


class _Spread(NamedTuple):
    """Each element is the sum of some scalars and a number from `low` to `high`, as integers wrap."""

    terms: tuple[Value, ...]
    low: int
    high: int


def skip_whole_masks(function: Function, machine: Machine) -> None:
    """Only beside dots: other kernels wait for memory, and the branch would cost them registers.

    A target that stages its operands orders each loop's instructions as one piece, which a branch would cut.
    """
    if machine.stages_operands or not any(map(holds_dot, function.body.ops)):
        return
    pointers = (value for op in function.walk() for value in op.operands if value.dtype.pointee)
    known = KnownBounds({pointer: multiple_of(pointer.dtype, 1) for pointer in pointers})  # a mask may test alignment
    for block in list(blocks_in(function.body)):
        for select in list(filter(_is_large_select, block.ops)):
            test = _Test(Builder(Block(), select.span), known)
            try:
                test.require(select.operands[0])
            except _Unknown:
                continue
            at = block.ops.index(select)
            block.ops[at : at + 1] = _only_unless(test.outcome(), select, test.builder)


def _is_large_select(op: Op) -> bool:
    if op.opcode != "select" or op.result.held is None or op.operands[1].layout is None:
        return False
    mask = op.operands[0]
    return mask.layout is None and mask.constant is None and len(op.result.held.offsets) >= _FEWEST_ELEMENTS


def _only_unless(is_whole: Value, select: Op, builder: Builder) -> list[Op]:
    result, masked = select.result, select.clone({})
    arms = [Block(ops=[Op("yield", select.operands[1:2])]), Block(ops=[masked, Op("yield", masked.results)])]
    branch = builder.op("if", [is_whole], [], arms)
    branch.results, result.op = [result], branch
    return builder.block.ops


class _Test:
    def __init__(self, builder: Builder, known: KnownBounds) -> None:
        self.builder, self.known = builder, known
        self._conditions: list[Value] = []
        self._seen: set[Value] = set()

    def outcome(self) -> Value:
        whole = self.builder.const(1, i1)
        for condition in self._conditions:
            whole = self.builder.emit("and", whole, condition)
        return whole

    def require(self, mask: Value) -> None:
        """Adds conditions under which all its elements are true."""
        mask = behind(mask, *_VIEWS)
        if mask in self._seen or self.known[mask].constant == 1:
            return
        self._seen.add(mask)
        op = mask.op
        if not mask.shape:
            self._conditions.append(mask)
        elif op and op.opcode == "and":
            for operand in op.operands:
                self.require(operand)
        elif op and op.opcode in ("lt", "le"):
            self._require_order(op.opcode, *op.operands)
        elif op and op.opcode in ("gt", "ge"):
            self._require_order(MIRRORED[op.opcode], *op.operands[::-1])
        else:
            self.require(_condition_behind(mask))

    def _require_order(self, opcode: str, left: Value, right: Value) -> None:
        if not left.dtype.is_integer or left.dtype.bits < 32:
            raise _Unknown
        lesser, greater = self._spread(left), self._spread(right)
        if lesser.terms == greater.terms and lesser.high > greater.low:  # it cuts every tile alike
            raise _Unknown
        highest, lowest = self._ends(lesser, left.dtype)[1], self._ends(greater, left.dtype)[0]
        self._conditions.append(self.builder.emit(opcode, highest, lowest))

    def _ends(self, spread: _Spread, dtype: DType) -> tuple[Value, Value]:
        """The least and the greatest element, with the condition that they are."""
        if spread.high - spread.low > _WIDEST:
            raise _Unknown
        least = self.builder.const(spread.low, dtype)
        for term in spread.terms:
            least = self.builder.emit("add", term, least)
        greatest = self.builder.emit("add", least, self.builder.const(spread.high - spread.low, dtype))
        if spread.high > spread.low:
            self._conditions.append(self.builder.emit("le", least, greatest))
        return least, greatest

    def _spread(self, value: Value) -> _Spread:
        value, (low, high, _) = behind(value, *_VIEWS), self.known[value]
        if not value.shape and low < high:
            return _Spread((value,), 0, 0)
        if high - low < value.type.size * 2:  # it is made of its coordinates alone
            return _Spread((), low, high)
        if op := value.made_by("add", "sub"):
            left, right = map(self._spread, op.operands)
            right = self._scaled(right, -1) if op.opcode == "sub" else right
            return _Spread(left.terms + right.terms, left.low + right.low, left.high + right.high)
        if (op := value.made_by("mul")) and op.operands[1].constant is not None:
            return self._scaled(self._spread(op.operands[0]), op.operands[1].constant)
        if (op := value.made_by("cast")) and (source := op.operands[0]).dtype.is_integer and source.dtype.bits >= 32:
            inner = self._spread(source)
            return _Spread(
                (self.builder.cast(self._ends(inner, source.dtype)[0], value.dtype),), 0, inner.high - inner.low
            )
        raise _Unknown

    def _scaled(self, spread: _Spread, factor: int) -> _Spread:
        terms = (self.builder.emit("mul", term, self.builder.const(factor, term.dtype)) for term in spread.terms)
        return _Spread(tuple(terms), *sorted((spread.low * factor, spread.high * factor)))


def _condition_behind(mask: Value) -> Value:
    """Of `where(condition, 1, 0) != 0`."""
    differs = mask.made_by("ne")
    choice = differs.operands[0].made_by("select") if differs and differs.operands[1].constant == 0 else None
    if choice is None or not choice.operands[1].constant:
        raise _Unknown
    return choice.operands[0]
