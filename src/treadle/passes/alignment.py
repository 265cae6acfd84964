"""What is known of integers and pointers along each axis: where they count up, repeat, and what divides them.

All lengths are powers of two, and speak of groups that start at a multiple of that length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir import OPCODES, Block, Function, Op, Value
from treadle.ir.opcodes import CONTROL
from treadle.passes.dead_code import carried_values
from treadle.passes.queries import is_arithmetic

_HUGE = 1 << 30


class Along(NamedTuple):
    run: int = 1  # in groups this long, each element is one more than the last (one pointee more, for a pointer)
    flat: int = 1  # in groups this long, the elements are equal
    start: int = 1  # divides the first element of each run


class Facts(NamedTuple):
    axes: tuple[Along, ...]
    divisor: int = 1  # of every element; in bytes for a pointer
    unit: int = 1  # what "one more" adds
    negative: bool = True  # whether an element may be below zero, where `//` and `%` break runs

    def first(self, axis: int, group: int) -> int:
        """What divides the first element of each group of that length."""
        run, _, start = self.axes[axis]
        return max(self.divisor, start if group >= run else min(start, group * self.unit))

    def aligned_run(self, axis: int) -> int:
        """The longest runs that start at a multiple of their length."""
        run = self.axes[axis].run
        return max(min(run, self.first(axis, run) // self.unit), 1)


def _unit(value: Value) -> int:
    return value.dtype.pointee.bytes if value.dtype.pointee else 1


def _lowest_bit(number: int) -> int:
    return min(number & -number, _HUGE) if number else _HUGE


def _unknown(value: Value) -> Facts:
    return Facts((Along(),) * len(value.shape), _unit(value), _unit(value), value.dtype.kind == "int")


def _meet(a: Facts, b: Facts) -> Facts:
    axes = []
    for axis, (x, y) in enumerate(zip(a.axes, b.axes, strict=True)):
        run = min(x.run, y.run)
        axes.append(Along(run, min(x.flat, y.flat), min(a.first(axis, run), b.first(axis, run))))
    return Facts(tuple(axes), min(a.divisor, b.divisor), a.unit, a.negative or b.negative)


class Alignment:
    """`divisors` has a power of two for each parameter, or -1 for an integer that may be negative."""

    def __init__(self, function: Function, divisors: Sequence[int]) -> None:
        self.facts: dict[Value, Facts] = {
            param: Facts((), max(divisor, _unit(param)), _unit(param), divisor < 0)
            for param, divisor in zip(function.params, divisors, strict=True)
        }
        self._visit(function.body)

    def __getitem__(self, value: Value) -> Facts:
        return self.facts.get(value) or _unknown(value)

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.opcode in CONTROL:
                self._visit_control(op)
            elif len(op.results) == 1 and not op.blocks and (op.result.dtype.kind != "float" or op.result.shape):
                self.facts[op.result] = self._of(op, [self[value] for value in op.operands])

    def _visit_control(self, op: Op) -> None:
        slots = [carried_values(op, index) for index in range(len(op.results))]
        if op.opcode != "if":
            for same, (initial, _) in slots:
                self.facts.update(dict.fromkeys(same, self[initial]))
        changed = True
        while changed:
            for block in op.blocks:
                self._visit(block)
            changed = False
            for same, sources in slots:
                merged = _meet(self[sources[0] if op.opcode == "if" else same[0]], self[sources[1]])
                changed |= op.opcode != "if" and merged != self[same[0]]
                self.facts.update(dict.fromkeys(same, merged))

    def _of(self, op: Op, operands: list[Facts]) -> Facts:
        result, opcode = op.result, op.opcode
        match opcode:
            case "const":
                number = 1 if result.dtype.is_float else op.attrs["value"]
                return Facts(tuple(Along(1, n) for n in result.shape), _lowest_bit(number), 1, number < 0)
            case "arange":
                start = op.attrs["start"]
                return Facts((Along(result.shape[0], 1, _lowest_bit(start)),), 1, 1, start < 0)
            case "program_id" | "num_programs":
                return Facts((), negative=False)
            case "broadcast" | "reshape" | "permute" | "sample":
                return _rearranged(op, operands[0])
            case "hint":
                return self._promised(op)
        facts = _unknown(result)
        if not operands or not (opcode == "load" or (OPCODES[opcode].elementwise and opcode != "inline_asm")):
            return facts
        flats = [min(facts.axes[axis].flat for facts in operands) for axis in range(len(result.shape))]
        facts = facts._replace(axes=tuple(Along(1, flat) for flat in flats))
        on_floats = any(value.dtype.is_float for value in (result, *op.operands))
        return facts if on_floats or opcode == "load" else _of_integers(op, operands, facts)

    def _hides_runs(self, value: Value, depth: int = 12) -> bool:
        """Whether the author may know of longer runs than we do. A promise about their starts then tells us nothing."""
        op = value.op
        if op is None or not value.shape or not depth or not is_arithmetic(op) or op.opcode in ("mul", "shl", "div"):
            return False
        longest = max(along.run for along in self[value].axes)
        cut = any(along.run > longest for source in op.operands for along in self[source].axes)
        return cut or any(self._hides_runs(source, depth - 1) for source in op.operands)

    def _promised(self, op: Op) -> Facts:
        # In a stack of hints, `multiple_of` speaks of the runs that `max_contiguous` promises, whichever comes first.
        promises, value = dict(op.attrs), op.operands[0]
        while inner := value.made_by("hint"):
            promises, value = {**inner.attrs, **promises}, inner.operands[0]
        facts, shape = self[value], value.shape
        multiples = [_lowest_bit(number) for number in promises.get("multiple_of", ())]
        if "contiguous" not in promises and self._hides_runs(value):
            multiples = []
        if not shape:
            return facts._replace(divisor=max([facts.divisor, *multiples]))
        axes = []
        for axis, (run, flat, start) in enumerate(facts.axes):
            if "contiguous" in promises:
                run = max(run, min(_lowest_bit(promises["contiguous"][axis]), shape[axis]))
            if "constancy" in promises:
                flat = max(flat, min(_lowest_bit(promises["constancy"][axis]), shape[axis]))
            axes.append(Along(run, flat, max([start, *multiples[axis : axis + 1]])))
        every = min(multiples) if multiples and all(along.run == 1 for along in axes) else 1
        return facts._replace(axes=tuple(axes), divisor=max(facts.divisor, every))


def _rearranged(op: Op, source: Facts) -> Facts:
    old, new = op.operands[0].shape, op.result.shape
    if op.opcode == "permute":
        axes = [source.axes[axis] for axis in op.attrs["order"]]
    elif op.opcode == "sample":
        axes = [Along() if axis == op.attrs["axis"] else along for axis, along in enumerate(source.axes)]
    elif op.opcode == "broadcast":
        axes = [source.axes[axis] if old and old[axis] == n else Along(1, n) for axis, n in enumerate(new)]
    else:  # an axis keeps its facts if as many elements lie after it as before
        by_stride, stride = {}, 1
        for axis in reversed(range(len(old))):
            by_stride[stride] = axis
            stride *= old[axis]
        axes, stride = [], 1
        for extent in reversed(new):
            along = Along()
            if extent > 1 and stride in by_stride:
                run, flat, _ = source.axes[by_stride[stride]]
                run = min(run, extent)
                along = Along(run, min(flat, extent), source.first(by_stride[stride], run))
            axes.insert(0, along)
            stride *= extent
    return source._replace(axes=tuple(axes))


def _of_integers(op: Op, operands: list[Facts], facts: Facts) -> Facts:
    """Improve on `facts`, which only says where all of the operands repeat."""
    opcode, a, b = op.opcode, operands[0], operands[-1]
    axes, number = list(facts.axes), op.operands[-1].constant
    negative = facts.negative and any(operand.negative for operand in operands)
    if opcode in ("add", "sub", "addptr"):
        for axis, (x, y) in enumerate(zip(a.axes, b.axes, strict=True)):
            run = max(min(x.run, y.flat), 1 if opcode == "sub" else min(x.flat, y.run))
            axes[axis] = Along(run, axes[axis].flat, min(a.first(axis, run), b.first(axis, run) * a.unit))
        negative |= facts.negative and opcode == "sub"
        return Facts(tuple(axes), min(a.divisor, b.divisor * a.unit), a.unit, negative)
    if opcode in ("mul", "shl"):
        factor = b.divisor if opcode == "mul" else 1 << min(max(number or 0, 0), 30)
        return facts._replace(divisor=min(a.divisor * factor, _HUGE), negative=negative)
    if opcode in ("cast", "bitcast"):
        source = op.operands[0].dtype
        computed = op.operands[0].op is not None  # a loop's counter is not, and stays small
        negative |= facts.negative and source.kind == "uint" and op.result.dtype.bits <= source.bits and computed
        if a.unit != facts.unit:
            return facts._replace(divisor=max(a.divisor, facts.unit))
        if min(source.bits, op.result.dtype.bits) < 32:  # these do wrap in working code
            return facts._replace(negative=facts.negative and (a.negative or op.result.dtype.bits <= source.bits))
        if source.kind == "uint" and op.result.dtype.bits > source.bits:  # a run may have wrapped from below zero
            runs = map(a.aligned_run, range(len(axes)))
            a = a._replace(axes=tuple(Along(n, a.axes[at].flat, a.first(at, n)) for at, n in enumerate(runs)))
        return a._replace(negative=negative)
    if opcode in ("min", "max", "select"):
        merged = _meet(operands[-2], b)
        for axis, along in enumerate(merged.axes):
            run = min(along.run, a.axes[axis].flat) if opcode == "select" else 1
            axes[axis] = Along(run, axes[axis].flat, merged.first(axis, run))
        return merged._replace(axes=tuple(axes))
    if opcode in ("gt", "le"):
        a, b = b, a
    period = b.divisor  # the result changes its pattern only where `a` crosses a multiple of this
    if opcode == "shr" and number is not None and 0 <= number < 31:
        period = 1 << number
    elif opcode == "and" and number is not None and number > 0:
        period = _lowest_bit(number + 1)
    elif opcode not in ("lt", "ge", "gt", "le") and (opcode not in ("div", "rem") or a.negative):
        period = 1
    for axis, along in enumerate(axes):
        group = min(a.aligned_run(axis), b.axes[axis].flat, period)
        wraps = opcode in ("rem", "and")
        axes[axis] = Along(group, along.flat, group) if wraps else Along(1, max(along.flat, group))
    divisor = {"rem": min, "or": min, "xor": min, "and": max}.get(opcode, lambda *_: 1)(a.divisor, b.divisor)
    # Like Triton, take it that a quotient or remainder of scalars (the position of a tile) is not negative,
    # unless it is of a difference.
    offset = op.operands[0].made_by("sub", "add")
    lowered = offset is not None and (offset.opcode == "sub" or (offset.operands[1].constant or 0) < 0)
    positional = opcode in ("div", "rem") and not axes and not lowered
    return Facts(tuple(axes), divisor, 1, negative and not positional)
