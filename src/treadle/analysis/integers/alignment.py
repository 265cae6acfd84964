"""The analysis that gives each value its bounds and its axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.analysis.integers import axes, bounds
from treadle.analysis.integers.axes import Axis, Facts, Need
from treadle.analysis.integers.bounds import Bounds, lowest_bit
from treadle.analysis.integers.dataflow import ForwardAnalysis
from treadle.analysis.queries import is_arithmetic
from treadle.ir import Function, Op, Value

_VIEWS = ("broadcast", "reshape", "permute", "sample")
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
    ) -> None:
        self.grants, self.believes_hints = grants, believes_hints
        self.claims: dict[Claim, None] = {}  # those that it asked for, in order
        given = {}
        for parameter, divisor in zip(function.params, divisors, strict=True):
            unit = _unit(parameter)
            given[parameter] = Facts(bounds.multiple_of(parameter.dtype, max(divisor, unit)), (), unit)
        super().__init__(function.body, given)

    def holds(self, value: Value, need: Need) -> bool:
        if need.is_met(value, self[value].bounds):
            return True
        self.claims[Claim(value, need)] = None
        return self.grants(Claim(value, need))

    def unbroken_run(self, value: Value, axis: int) -> int:
        return axes.unbroken_run(value, self[value], axis, self.holds)

    def unknown(self, value: Value) -> Facts:
        return Facts(bounds.anything(value.dtype), (Axis(),) * len(value.shape), _unit(value))

    def transfer(self, op: Op, operands: Sequence[Facts]) -> Facts:
        result = op.result
        if op.opcode == "hint":
            return self._promised(op) if self.believes_hints else operands[0]
        known = bounds.transfer(op, [facts.bounds for facts in operands])
        if not result.shape:
            return Facts(known, (), _unit(result))
        along = self._axes(op, operands)
        hides_runs = op.opcode not in _SPREADS_RUNS and any(_is_cut(facts, along) for facts in operands)
        return Facts(known, along, _unit(result), hides_runs)

    def _axes(self, op: Op, operands: Sequence[Facts]) -> tuple[Axis, ...]:
        shape = op.result.shape
        if op.opcode == "const":
            return tuple(Axis(1, extent) for extent in shape)
        if op.opcode == "arange":
            return (Axis(shape[0], 1, lowest_bit(op.attrs["start"])),)
        if op.opcode in _VIEWS:
            return axes.rearranged(op, operands[0])
        if is_arithmetic(op) or (op.opcode == "load" and not op.attrs.get("volatile")):
            return axes.elementwise(op, operands, self.holds)
        return (Axis(),) * len(shape)

    def counter(self, index: Value, start: Facts, stop: Facts, step: Facts) -> Facts:
        return Facts(bounds.loop_index(index.dtype, start.bounds, stop.bounds, step.bounds), ())

    def union(self, a: Facts, b: Facts) -> Facts:
        along = axes.common_axes(a, b)
        return Facts(bounds.union(a.bounds, b.bounds), along, a.unit, _is_cut(a, along) or _is_cut(b, along))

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
        hides_runs = facts.hides_runs and "contiguous" not in promises
        along = []
        for axis, known in enumerate(facts.axes):
            contiguity = max(known.contiguity, min(runs[axis], shape[axis]))
            constancy = max(known.constancy, min(repeats[axis], shape[axis]))
            multiple = multiples[axis] if contiguity > 1 else 1
            if hides_runs and contiguity < shape[axis]:  # our runs may be pieces of the author's
                multiple = min(multiple, contiguity * facts.unit)
            along.append(Axis(contiguity, constancy, max(known.divisibility, multiple)))
        # With no runs at all, each element starts one.
        each = 1 if hides_runs or _longest_run(along) > 1 else min(multiples)
        return Facts(_also_multiple_of(value, facts.bounds, each), tuple(along), facts.unit, hides_runs)


def _also_multiple_of(value: Value, known: Bounds, divisor: int) -> Bounds:
    return bounds.bounded(value.dtype, known.low, known.high, known.bits & -divisor)


def _unit(value: Value) -> int:
    return value.dtype.pointee.bytes if value.dtype.pointee else 1


def _longest_run(along: Sequence[Axis]) -> int:
    return max((axis.contiguity for axis in along), default=1)


def _is_cut(source: Facts, along: Sequence[Axis]) -> bool:
    """Whether we lose track of runs on the way from `source` to a value with these axes."""
    return source.hides_runs or _longest_run(source.axes) > _longest_run(along)
