"""Chooses each dot's instruction, and how its warps share the product. The operands' layouts follow from that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from treadle.analysis.flow import Flow
from treadle.analysis.queries import blocks_in, is_arithmetic
from treadle.hardware.machine import Machine
from treadle.ir import Block, Builder, DType, Function, Op, Value
from treadle.ir.layouts import log2
from treadle.ir.matrix import Bit, DotPlan, Fragment, MatrixInstruction
from treadle.ir.types import f16, f32, i32

_WIDEST_ASYNCHRONOUS_N = 256
_REGISTERS_BESIDE_ACCUMULATOR = 32


class _Choice(NamedTuple):
    plan: DotPlan
    reason: str = ""  # why it is not a better instruction
    advice: str = ""


def plan_dots(function: Function, machine: Machine, warps: int, max_registers: int | None = None) -> None:
    """Give every dot its attribute `dot`, and widen its operands and accumulator to the types that this takes."""
    chooser = _Chooser(function, machine, warps, max_registers)
    for block in blocks_in(function.body):
        builder, replaced = Builder(Block()), {}
        for op in block.ops:
            builder.span = op.span
            if op.opcode != "dot":
                builder.block.ops.append(op)
                continue
            plan, reason, advice = chooser.choose(op)
            function.decide(op, "dot", plan.instruction.name, reason, advice)
            replaced[op.result] = _planned(builder, op, plan)
        block.ops = builder.block.ops
        block.substitute(replaced)


def _planned(builder: Builder, op: Op, plan: DotPlan) -> Value:
    inputs, attrs = plan.instruction.inputs, op.attrs.copy()
    attrs["dot"] = plan
    a, b = (value if value.dtype in inputs else builder.cast(value, inputs[0]) for value in op.operands[:2])
    total = builder.cast(op.operands[2], plan.instruction.result)
    if "imprecise" in attrs and a.dtype.bits == 8:  # the author wants a real addition after each tile
        product = builder.emit("dot", a, b, builder.const(0, total.dtype, total.shape), **attrs)
        total = builder.emit("add", total, product)
    else:
        total = builder.emit("dot", a, b, total, **attrs)
    return builder.cast(total, op.result.dtype)


def _extents(dot: Op) -> tuple[int, ...]:
    *batch, m, n = dot.result.shape
    return batch[0] if batch else 1, m, n, dot.operands[0].shape[-1]


def _sum_type(dot: Op) -> DType:
    wanted = dot.result.dtype
    if wanted.bits >= 32:
        return wanted
    return f32 if wanted.is_float else i32


class _Chooser:
    def __init__(self, function: Function, machine: Machine, warps: int, max_registers: int | None) -> None:
        self.machine, self.warps, self.threads = machine, warps, warps * machine.lanes
        self.registers = min(max_registers or machine.max_registers, machine.registers_per_sm // self.threads)
        flow, dots = Flow(function.body), [op for op in function.walk() if op.opcode == "dot"]
        self.fed: set[Op] = set()  # the dots whose left operand comes from another
        self.chained: set[Op] = set()  # those, and the ones that feed them
        for dot in dots:
            sources = flow.upstream(dot.operands[:1])
            if feeding := [other for other in dots if other.result in sources]:
                self.fed.add(dot)
                self.chained.update([dot, *feeding])

    def choose(self, dot: Op) -> _Choice:
        """The first instruction that takes the dot's types and sizes; or else plain multiply-adds."""
        (a, b, _), extents, result = dot.operands, _extents(dot), _sum_type(dot)
        reason, advice, passed_over = f"no matrix instruction multiplies {a.dtype} by {b.dtype}", "", ""
        for instruction in self._instructions_for(dot):
            if instruction.rounds_inputs and a.dtype is f32 and dot.attrs.get("precision") != "tf32":
                reason, advice = (
                    "the matrix instruction would round f32 to tf32",
                    'pass input_precision="tf32" or "tf32x3"',
                )
            elif extents[3] < instruction.k:
                reason, advice = (
                    f"K is {extents[3]}, and the instruction takes {instruction.k}",
                    "use a longer tile along K",
                )
            elif instruction.asynchronous and (obstacle := self._obstacle_to_asynchrony(instruction, extents)):
                passed_over = f"{instruction.name} {obstacle}"
            else:
                return _Choice(self._plan(dot, instruction), passed_over)
        source = a.dtype if a.dtype is b.dtype else result
        return _Choice(_scalar_plan(source, result, extents, self.machine, self.warps), reason, advice)

    def _instructions_for(self, dot: Op) -> Iterator[MatrixInstruction]:
        a, b, _ = dot.operands
        k, choices = a.shape[-1], [{a.dtype, b.dtype}]
        if a.dtype.is_float and a.dtype.bits == 8:
            # f16 holds every fp8 number. The instructions for fp8 add with few bits, which the author must allow.
            choices = [*choices, {f16}] if dot.attrs.get("imprecise", k) >= k else [{f16}]
        for types in choices:
            for instruction in self.machine.matrix_instructions:
                if instruction.result is _sum_type(dot) and types <= set(instruction.inputs):
                    yield instruction

    def _obstacle_to_asynchrony(self, instruction: MatrixInstruction, extents: tuple[int, ...]) -> str:
        batch, m, n, _ = extents
        rows, columns = instruction.m * instruction.group, 2 * instruction.n
        if batch > 1 or self.warps < instruction.group or m < rows or n < columns:
            return f"takes {instruction.group} warps, and a 2-D result of at least {rows} by {columns}"
        # Its accumulator cannot be spilled while it runs, so must fit beside the other values.
        if n * m // self.threads + _REGISTERS_BESIDE_ACCUMULATOR > self.registers:
            return f"would need {n * m // self.threads} registers of each thread for the result alone"
        return ""

    def _plan(self, dot: Op, instruction: MatrixInstruction) -> DotPlan:
        (a, b, _), extents, chained = dot.operands, _extents(dot), dot in self.chained
        plan = _spread(instruction, extents, self.warps, chained)
        if instruction.asynchronous:
            return plan
        if dot in self.fed and a.dtype is f32:
            return _k_as_in_result(plan)
        a_packing, b_packing = map(_elements_per_word, (a, b))
        if chained or max(a_packing, b_packing) * a.dtype.bits <= 32:
            return plan
        # The operand that is read whole should have the smaller fragment, whose registers are adjacent.
        if self.machine.swaps_operands and b_packing > a_packing and extents[2] >= instruction.m * self.warps:
            plan = _spread(instruction.transposed(), extents, self.warps, chained)
        return _widen_k(plan, max(a_packing, b_packing))


def _spread(instruction: MatrixInstruction, extents: tuple[int, ...], warps: int, chained: bool) -> DotPlan:
    """Share the product among the warps, each taking a block as near to square as may be.

    A chained dot's rows stay in one warp if they can: its reductions and its next dot then need no other warp.
    """
    batch, m, n, k = extents
    group = instruction.group
    bits: list[Bit] = [("m", log2(instruction.m) + bit) for bit in range(log2(group))]
    least = {"b": 1, "m": instruction.m * group, "n": instruction.n * (2 if instruction.asynchronous else 1)}
    left = {"b": batch, "m": m, "n": n}
    for _ in range(log2(warps // group)):
        axes = [axis for axis in "bmn" if left[axis] > least[axis]]
        if not axes:
            bits.append(("b", log2(batch)))  # beyond the tile: these warps repeat the work of others
            continue
        by_rows = chained or instruction.asynchronous
        axis = axes[0] if by_rows or axes[0] == "b" else max(axes, key=left.__getitem__)
        left[axis] //= 2
        bits.append((axis, log2(left[axis])))
    if instruction.asynchronous:
        width = min(left["n"], _WIDEST_ASYNCHRONOUS_N)
        more = tuple(("n", bit) for bit in range(log2(instruction.n), log2(width)))
        instruction = replace(instruction, n=width, c=instruction.c._replace(registers=instruction.c.registers + more))
    return DotPlan(instruction, extents, (*bits[: log2(group)], *sorted(bits[log2(group) :])), tuple(range(log2(k))))


def _elements_per_word(value: Value, depth: int = 12) -> int:
    """The most elements of a computed operand that come from 32 bits of one load."""
    op = value.op
    if op is None or not depth or not value.shape:
        return 1
    if op.opcode == "load":
        return max(32 // value.dtype.bits, 1)
    if not is_arithmetic(op):
        return 1
    # `load_repeats_once` spreads a matrix by giving each of its axes a second one, along which it repeats.
    copies = value.shape[1] * value.shape[3] if op.opcode == "broadcast" and len(value.shape) == 4 else 1
    return copies * max((_elements_per_word(source, depth - 1) for source in op.operands), default=1)


def _widen_k(plan: DotPlan, packing: int) -> DotPlan:
    """Reorder k so that a thread's elements of packed weights come from one word.

    Safe because a and b share the order of k, so the same products are summed.
    """
    size = plan.instruction.inputs[0].bytes
    # With 16-byte reads, lanes that are 32 bytes apart leave room for the swizzle to put two rows in other banks.
    wanted = log2(packing if packing * size < 16 else 32 // size)
    in_lanes = [bit for axis, bit in plan.instruction.b.lanes if axis == "k"]
    own = [bit for bit in plan.k_order if bit not in in_lanes]
    if not in_lanes or wanted <= in_lanes[0]:
        return plan
    order = own[:wanted] + in_lanes + own[wanted:]
    return replace(plan, k_order=tuple(order.index(bit) for bit in plan.k_order))


def _k_as_in_result(plan: DotPlan) -> DotPlan:
    """Reorder k so that lanes hold the left operand's columns as they hold a product's, if that is all that differs."""
    instruction = plan.instruction
    pairs = [
        (ours, theirs) for ours, theirs in zip(instruction.a.lanes, instruction.c.lanes, strict=True) if ours != theirs
    ]
    if any(ours[0] != "k" or theirs[0] != "n" or theirs[1] >= len(plan.k_order) for ours, theirs in pairs):
        return plan
    moved = {ours[1]: theirs[1] for ours, theirs in pairs}
    others = (bit for bit in plan.k_order if bit not in moved.values())
    return replace(plan, k_order=tuple(moved[bit] if bit in moved else next(others) for bit in plan.k_order))


def _scalar_plan(source: DType, result: DType, extents: tuple[int, ...], machine: Machine, warps: int) -> DotPlan:
    batch, m, n, k = extents
    packed = next((count for given, made, count in machine.packed_dots if (given, made) == (source, result)), 1)
    if k < packed:  # extents are powers of two, so this is the only remainder that there can be
        packed = 1
    threads = log2(machine.lanes * warps)
    own = max(log2(batch * m * n) - threads, 0)
    own_n = min(max((own + 1) // 2, own - log2(batch * m)), log2(n))
    low = min(own_n, 2)
    bits: list[Bit] = [("n", low + bit) for bit in range(log2(n) - own_n)]
    bits += [(axis, bit) for axis, extent in (("m", m), ("b", batch)) for bit in range(log2(extent))]
    bits += [("b", log2(batch))] * threads
    lanes = tuple(bits[: log2(machine.lanes)])
    operand = Fragment(tuple(("k", bit) for bit in range(log2(packed))), lanes)
    instruction = MatrixInstruction(
        name=f"dot{packed}" if packed > 1 else "fma",
        inputs=(source if packed > 1 else result,),
        result=result,
        m=1,
        n=1,
        k=packed,
        a=operand,
        b=operand,
        c=Fragment((), lanes),
    )
    return DotPlan(instruction, extents, tuple(bits[len(lanes) : threads]), tuple(range(log2(k))), scalar=True)
