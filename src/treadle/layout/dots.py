"""Chooses each dot's instruction, and how its warps share the product. The operands' layouts follow from that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.analysis.flow import Flow
from treadle.analysis.queries import blocks_in, scales_of
from treadle.hardware.machine import Machine
from treadle.ir import Block, Builder, DType, Function, Op, Value
from treadle.ir.layouts import log2
from treadle.ir.matrix import Bit, DotPlan, Fragment, MatrixInstruction, narrow_operand, transposed_bits
from treadle.ir.types import f16, f32, i32
from treadle.layout import operands, tensor_memory
from treadle.layout.tensor_budget import TensorBudget

_WIDEST_ASYNCHRONOUS_N = 256
_REGISTERS_BESIDE_ACCUMULATOR = 32
_SIDE_IN_TENSOR_MEMORY = 16  # the least that a warp takes of the sums, each way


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
        total = builder.emit("dot", a, b, total, *scales_of(op), **attrs)
    return builder.cast(total, op.result.dtype)


def _extents(dot: Op) -> tuple[int, ...]:
    *batch, m, n = dot.result.shape
    return batch[0] if batch else 1, m, n, dot.operands[0].shape[-1]


def _transposed(extents: tuple[int, ...]) -> tuple[int, ...]:
    batch, m, n, k = extents
    return batch, n, m, k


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
        self.linked: set[Op] = set()  # the dots that take anything from another, or give it
        for dot in dots:
            sources = flow.upstream(dot.operands[:1])
            if feeding := [other for other in dots if other.result in sources]:
                self.fed.add(dot)
                self.chained.update([dot, *feeding])
            sources = flow.upstream(dot.operands)
            if feeding := [other for other in dots if other.result in sources and other is not dot]:
                self.linked.update([dot, *feeding])
        self.for_chains = tuple(filter(self._suits_every_chained_dot, machine.instructions_for_chains))
        self.budget = TensorBudget(function, machine.tensor_memory)
        for dot in filter(scales_of, dots) if machine.tensor_memory else ():  # these have no other instruction
            self.budget.take(dot, self.choose(dot).plan)

    def _suits_every_chained_dot(self, instruction: MatrixInstruction) -> bool:
        """Whether each warp has all the rows of one such instruction, and no other's."""
        shapes = (dot.result.shape[-2:] for dot in self.chained)
        return all(rows >= instruction.m * self.warps and columns >= instruction.n for rows, columns in shapes)

    def choose(self, dot: Op) -> _Choice:
        """The first instruction that takes the dot's types and sizes; or else plain multiply-adds."""
        (a, b), extents, result = dot.operands[:2], _extents(dot), _sum_type(dot)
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
            elif not instruction.asynchronous:
                return _Choice(self._plan(dot, instruction), passed_over)
            elif instruction.a_scales:  # the front end keeps scales only for the shapes that it takes
                return _Choice(tensor_memory.spread(instruction, extents, self.warps))
            elif isinstance(choice := self._asynchronous_choice(dot, instruction), _Choice):
                return choice
            else:
                passed_over = f"{instruction.name} {choice}"
        source = a.dtype if a.dtype is b.dtype else result
        return _Choice(_scalar_plan(source, result, extents, self.machine, self.warps), reason, advice)

    def _asynchronous_choice(self, dot: Op, instruction: MatrixInstruction) -> _Choice | str:
        """Or else the obstacle."""
        why = self._reason_to_swap(dot, instruction)
        if not why and (obstacle := self._obstacle_to_asynchrony(instruction, _extents(dot))):
            return obstacle
        plan = self._asynchronous_plan(dot, instruction, swapped=bool(why))
        if instruction.in_tensor_memory:
            if not self.budget.has_room_for(dot, plan):
                return "would need more tensor memory than is left"
            self.budget.take(dot, plan)
        return _Choice(plan, why and f"with b first, {why}")

    def _instructions_for(self, dot: Op) -> Iterator[MatrixInstruction]:
        a, b = dot.operands[:2]
        k, choices = a.shape[-1], [{a.dtype, b.dtype}]
        if a.dtype.is_float and a.dtype.bits == 8:
            # f16 holds every fp8 number. The instructions for fp8 add with few bits, which the author must allow.
            choices = [*choices, {f16}] if dot.attrs.get("imprecise", k) >= k else [{f16}]
        preferred = self.for_chains if dot in self.chained else ()
        narrow = narrow_operand(a.dtype, b.dtype)
        for types in choices:
            for instruction in preferred + self.machine.matrix_instructions:
                taken = [instruction.scale_type] * 2 if instruction.a_scales else []
                scales_alike = taken == [scales.dtype for scales in scales_of(dot)]
                inputs_alike = types <= set(instruction.inputs) and instruction.narrow == narrow
                if scales_alike and inputs_alike and instruction.result is _sum_type(dot):
                    yield instruction

    def _obstacle_to_asynchrony(self, instruction: MatrixInstruction, extents: tuple[int, ...]) -> str:
        batch, m, n, _ = extents
        rows, columns = instruction.m * instruction.group, instruction.n
        if instruction.in_tensor_memory:
            columns = _SIDE_IN_TENSOR_MEMORY * max(self.warps * _SIDE_IN_TENSOR_MEMORY // m, 1)
        if batch > 1 or self.warps < instruction.group or m < rows or n < columns:
            return f"takes {instruction.group} warps, and a 2-D result of at least {rows} by {columns}"
        # Its accumulator cannot be spilled while it runs, so must fit beside the other values.
        if n * m // self.threads + _REGISTERS_BESIDE_ACCUMULATOR > self.registers:
            return f"would need {n * m // self.threads} registers of each thread for the result alone"
        return ""

    def _reason_to_swap(self, dot: Op, instruction: MatrixInstruction) -> str:
        """Only the chip's first operand may come from registers, and only its second may be narrow."""
        (a, b, _), extents = dot.operands, _extents(dot)
        if dot in self.linked or self._obstacle_to_asynchrony(instruction, _transposed(extents)):
            return ""
        if not operands.loaded(a) or operands.runs_across_k(dot, 0):  # it would have to be written to shared memory
            return ""
        has_few_rows = extents[1] < instruction.m * instruction.group
        if has_few_rows and a.dtype.is_float and a.dtype.bits == 8:  # it would add coarsely what Triton adds in f32
            return ""
        if operands.is_computed(b):
            # With the fewest rows, a warp gains more from choosing its own k, and from not waiting.
            return "which is computed in registers" if extents[1] > instruction.m else ""
        if operands.runs_across_k(dot, 1):
            return "which is transposed on its way to the registers"
        return "since a has few rows" if has_few_rows and operands.loaded(b) else ""

    def _asynchronous_plan(self, dot: Op, instruction: MatrixInstruction, swapped: bool) -> DotPlan:
        extents = _extents(dot)
        spread = tensor_memory.spread if instruction.in_tensor_memory else partial(_spread, first="m")
        plan = spread(instruction, _transposed(extents) if swapped else extents, self.warps)
        if swapped:
            plan = DotPlan(plan.instruction.transposed(), extents, transposed_bits(plan.warps), plan.k_order)
        left = plan.instruction.left
        plan = replace(plan, transposes_left=operands.runs_across_k(dot, left))
        if dot not in self.linked and (plan.transposes_left or operands.is_computed(dot.operands[left])):
            return operands.with_cheapest_reads(plan, dot, left, self.machine)
        return plan

    def _plan(self, dot: Op, instruction: MatrixInstruction) -> DotPlan:
        (a, b), extents = dot.operands[:2], _extents(dot)
        if instruction.a_scales:  # k keeps its order, since the instruction knows which numbers share a scale
            return _spread(instruction, extents, self.warps, first="m" if dot in self.chained else "")
        if dot in self.chained:  # if its rows stay in one warp, its reductions and its next dot need no other
            plan = _spread(instruction, extents, self.warps, first="m")
            return operands.with_k_as_in_result(plan) if dot in self.fed and a.dtype is f32 else plan
        if dot in self.linked or not operands.is_computed(b) or operands.is_computed(a):
            plan = _spread(instruction, extents, self.warps)
        else:
            # No two warps should compute the same, and the operand that is read whole should have the smaller fragment.
            swaps = self.machine.swaps_operands and extents[2] >= instruction.m * self.warps
            plan = _spread(instruction.transposed() if swaps else instruction, extents, self.warps, first="n")
        packing = max(operands.k_in_a_word(dot, position) for position in (0, 1))
        if packing * a.dtype.bits > 32:
            plan = operands.with_k_by_words(plan, packing, dot.attrs.get("merged", 1))
        for position, operand in enumerate((a, b)):
            if dot not in self.linked and (operands.is_computed(operand) or operands.runs_across_k(dot, position)):
                plan = operands.with_cheapest_reads(plan, dot, position, self.machine)
        return plan


def _spread(instruction: MatrixInstruction, extents: tuple[int, ...], warps: int, first: str = "") -> DotPlan:
    """Share the product among the warps: along the axis `first` as far as may be, or else in blocks near to square."""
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
        axis = next((axis for axis in ("b", first) if axis in axes), max(axes, key=left.__getitem__))
        left[axis] //= 2
        bits.append((axis, log2(left[axis])))
    if instruction.asynchronous:
        width = min(left["n"], _WIDEST_ASYNCHRONOUS_N)
        more = tuple(("n", bit) for bit in range(log2(instruction.n), log2(width)))
        instruction = replace(instruction, n=width, c=instruction.c._replace(registers=instruction.c.registers + more))
    return DotPlan(instruction, extents, (*bits[: log2(group)], *sorted(bits[log2(group) :])), tuple(range(log2(k))))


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
