"""The analysis that gives each value its bounds and its strides."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from treadle.analysis.integers import bounds
from treadle.analysis.integers.bounds import Bounds, lowest_bit
from treadle.analysis.integers.dataflow import ForwardAnalysis
from treadle.analysis.integers.stride_rules import elementwise_strides
from treadle.analysis.integers.strides import Facts, Need, Strides, common_strides, unknown_strides, unwrapped
from treadle.analysis.queries import VIEWS, behind, is_arithmetic, source_bits
from treadle.ir import Function, Op, Value
from treadle.ir.layouts import log2
from treadle.ir.records import VECTOR_BYTES

_SPREADS_RUNS = ("mul", "shl", "div", "load")  # nobody knows of runs in their results


class Claim(NamedTuple):
    """What the kernel's code does not prove of a value, but the arguments and the grid of a launch may."""

    value: Value
    need: Need


class Alignment(ForwardAnalysis[Facts]):
    """`divisors` has a power of two for each parameter. `grants` says which claims may be relied on."""

    def __init__(
        self,
        function: Function,
        divisors: Sequence[int],
        grants: Callable[[Claim], bool] = lambda claim: False,
        believes_hints: bool = False,
        hopes_for_alignment: bool = False,  # of the pointers that are read from memory
        lookups: Container[Op] = (),  # what follows from these is then only known of the elements that they load
    ) -> None:
        self.lookups = lookups
        self.grants, self.believes_hints, self.hopes_for_alignment = grants, believes_hints, hopes_for_alignment
        self.claims: dict[Claim, None] = {}  # those that it asked for, in order
        self.parameters, given = set(function.params), {}
        for parameter, divisor in zip(function.params, divisors, strict=True):
            given[parameter] = _facts(parameter, bounds.multiple_of(parameter.dtype, max(divisor, _unit(parameter))))
        super().__init__(function.body, given)

    def holds(self, value: Value, need: Need) -> bool:
        return need.is_met(value, self[value].bounds) or self._claim(value, need)

    def _claim(self, value: Value, need: Need) -> bool:
        self.claims[Claim(value, need)] = None
        return self.grants(Claim(value, need))

    def unbroken_run(self, value: Value, axis: int) -> int:
        """The longest runs that count up as whole numbers do."""
        facts = self[value]
        return facts._replace(strides=unwrapped(value, facts.bounds, facts.strides, self.holds)).contiguity(axis)

    def unknown(self, value: Value) -> Facts:
        return _facts(value, bounds.anything(value.dtype))

    def transfer(self, op: Op, operands: Sequence[Facts]) -> Facts:
        result = op.result
        if op.opcode == "hint":
            return self._promised(op) if self.believes_hints else operands[0]
        known = bounds.transfer(op, [facts.bounds for facts in operands])
        if self.hopes_for_alignment and is_pointer_from_memory(op):
            known = _also_multiple_of(result, known, VECTOR_BYTES)
        if not result.shape:
            return _facts(result, self._quotient(op, known) if self._divides_parameters(op) else known)
        found = _facts(result, known, self._strides(op, operands))
        if self.believes_hints and op.opcode not in _SPREADS_RUNS:
            return found._replace(hides_runs=any(_is_cut(facts, found) for facts in operands))
        return found

    def _divides_parameters(self, op: Op) -> bool:
        if op.opcode not in ("div", "shr") or not op.result.dtype.is_integer or self.believes_hints:
            return False
        sources = (behind(value, "cast") for value in op.operands)
        return all(value in self.parameters or value.constant is not None for value in sources)

    def _quotient(self, op: Op, known: Bounds) -> Bounds:
        """A parameter's divisor stops at 16, which says too little of `N // 8`. The launch can say more."""
        granted = [n for n in (4, 8, 16) if n > known.divisor and self._claim(op.result, Need(n))]
        return _also_multiple_of(op.result, known, max(granted, default=1))

    def _strides(self, op: Op, operands: Sequence[Facts]) -> Strides | None:
        bits = range(log2(op.result.type.size))
        if op.opcode == "const":
            return Strides((0,) * len(bits))
        if op.opcode == "arange":
            return Strides(tuple(1 << bit for bit in bits), lowest_bit(op.attrs["start"]))
        if op.opcode in VIEWS:
            return operands[0].strides.through(source_bits(op))
        if op in self.lookups:
            operands = operands[:1]
        if is_arithmetic(op) or (op.opcode == "load" and not op.attrs.get("volatile")):
            # Triton loses a promised run in a product, so a false one is harmless there.
            return elementwise_strides(op, operands, self.holds, follows_scaling=not self.believes_hints)
        return None

    def counter(self, index: Value, start: Facts, stop: Facts, step: Facts) -> Facts:
        return _facts(index, bounds.loop_index(index.dtype, start.bounds, stop.bounds, step.bounds))

    def union(self, a: Facts, b: Facts) -> Facts:
        both = Facts(bounds.union(a.bounds, b.bounds), a.shape, common_strides(a.strides, b.strides), a.unit)
        return both._replace(hides_runs=_is_cut(a, both) or _is_cut(b, both))

    def widened(self, value: Value, old: Facts, new: Facts) -> Facts:
        return self.union(old, new)._replace(bounds=bounds.widened(value.dtype, old.bounds, new.bounds))

    def _promised(self, hint: Op) -> Facts:
        """`multiple_of` speaks of where runs start: those that `max_contiguous` promises, or else the true ones."""
        promises, value = hint.attrs, hint.operands[0]
        while inner := value.made_by("hint"):
            promises, value = inner.attrs | promises, inner.operands[0]
        facts, shape = self[value], value.shape

        def powers(numbers: Sequence[int] | None) -> list[int]:
            return [lowest_bit(number) for number in numbers or [1] * max(len(shape), 1)]

        multiples = powers(promises.get("multiple_of"))
        runs, repeats = powers(promises.get("contiguous")), powers(promises.get("constancy"))
        facts = _with_runs(facts, runs, repeats)._replace(hides_runs=facts.hides_runs and "contiguous" not in promises)
        divisor = facts.strides.divisor
        for axis, extent in enumerate(shape):
            contiguity = facts.contiguity(axis)
            multiple = multiples[axis] if contiguity > 1 else 1
            if facts.hides_runs and contiguity < extent:  # our runs may be pieces of the author's
                multiple = min(multiple, contiguity * facts.unit)
            divisor = max(divisor, multiple)
        # With no runs at all, each element starts one.
        each = 1 if facts.hides_runs or facts.longest_run > 1 else min(multiples)
        strides = facts.strides._replace(divisor=max(divisor, each))
        return facts._replace(bounds=_also_multiple_of(value, facts.bounds, each), strides=strides)


def is_pointer_from_memory(op: Op) -> bool:
    gives_pointer = op.opcode in ("load", "cast", "bitcast") and op.result.dtype.pointee is not None
    return gives_pointer and behind(op.result, "cast", "bitcast").made_by("load") is not None


def _facts(value: Value, known: Bounds, strides: Strides | None = None) -> Facts:
    by_bit, divisor = strides or unknown_strides(value)
    return Facts(known, value.shape, Strides(by_bit, max(divisor, known.divisor)), _unit(value))


def _with_runs(facts: Facts, runs: Sequence[int], repeats: Sequence[int]) -> Facts:
    """`facts`, with runs and equal groups of at least these lengths along the axes."""
    by_bit = list(facts.strides.by_bit)
    for axis in range(len(facts.shape)):
        for bit in facts.bits_of(axis, repeats[axis]):
            by_bit[bit] = 0
        for position, bit in enumerate(facts.bits_of(axis, runs[axis])):
            by_bit[bit] = facts.unit << position
    return facts._replace(strides=facts.strides._replace(by_bit=tuple(by_bit)))


def _also_multiple_of(value: Value, known: Bounds, divisor: int) -> Bounds:
    return bounds.bounded(value.dtype, known.low, known.high, known.bits & -divisor)


def _unit(value: Value) -> int:
    return value.dtype.pointee.bytes if value.dtype.pointee else 1


def _is_cut(source: Facts, result: Facts) -> bool:
    """Whether we lose track of runs on the way from `source` to `result`."""
    return source.hides_runs or source.longest_run > result.longest_run
