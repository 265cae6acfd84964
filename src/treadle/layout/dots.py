"""Chooses each dot's instruction, and how its warps share the product. The operands' layouts follow from that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from treadle.analysis.queries import Flow, blocks_in, is_arithmetic
from treadle.hardware.machine import Bit, Fragment, Machine, MatrixInstruction
from treadle.ir import Block, Builder, DType, Function, Op, Value
from treadle.ir.layouts import Columns, Layout, axis_bits, log2
from treadle.ir.types import f16, f32, i32

_AXES = {"a": "bmk", "b": "bkn", "c": "bmn"}
_WIDEST_ASYNCHRONOUS_N = 256
_REGISTERS_BESIDE_ACCUMULATOR = 32


@dataclass(frozen=True)
class DotPlan:
    instruction: MatrixInstruction
    extents: tuple[int, ...]  # of b, m, n and k
    warps: tuple[Bit, ...]
    k_order: tuple[int, ...]  # the tile's k bit for each of the instruction's: any order gives the same products
    scalar: bool = False  # no matrix instruction: each thread multiplies its own rows and columns

    def extent(self, axis: str) -> int:
        return self.extents["bmnk".index(axis)]

    def column(self, operand: str, bit: Bit) -> int:
        """The index bit of operand "a", "b" or "c" for `bit`; 0 if it has no such axis, or the tile is too small."""
        axis, position = bit
        axes = _AXES[operand]
        if axis not in axes or 1 << position >= self.extent(axis):
            return 0
        bits = axis_bits(tuple(map(self.extent, axes)))[axes.index(axis)]
        return bits[self.k_order[position] if axis == "k" else position]

    def columns(self, operand: str, bits: tuple[Bit, ...]) -> Columns:
        return tuple(self.column(operand, bit) for bit in bits)

    @cached_property
    def repeats(self) -> dict[str, tuple[Bit, ...]]:
        """Along each axis, the bits that a warp covers by repeating the instruction."""
        fragments = (self.instruction.a, self.instruction.b, self.instruction.c)
        taken = {*self.warps, *(bit for fragment in fragments for part in fragment for bit in part)}
        everything = {axis: [(axis, bit) for bit in range(log2(self.extent(axis)))] for axis in "bmnk"}
        return {axis: tuple(bit for bit in bits if bit not in taken) for axis, bits in everything.items()}

    @property
    def steps(self) -> tuple[Bit, ...]:
        """All repeats, fastest first. k varies slowest, so that neighbours do not wait for each other."""
        return tuple(bit for axis in "nmbk" for bit in self.repeats[axis])

    def layout(self, operand: str) -> Layout:
        fragment: Fragment = getattr(self.instruction, operand)
        repeats = tuple(bit for axis in "knmb" for bit in self.repeats[axis])
        registers = tuple(filter(None, self.columns(operand, fragment.registers + repeats)))
        return Layout(registers, self.columns(operand, fragment.lanes), self.columns(operand, self.warps))

    def __repr__(self) -> str:
        return self.instruction.name


def plan_dots(function: Function, machine: Machine, warps: int, max_registers: int | None = None) -> None:
    """Give every dot a `plan`, and widen its operands and accumulator to the types that the plan takes."""
    flow = Flow(function.body)
    registers = min(max_registers or machine.max_registers, machine.registers_per_sm // (warps * machine.lanes))
    dots = [op for op in function.walk() if op.opcode == "dot"]
    feeding = {op: {other for other in dots if other.result in flow.upstream(op.operands[:1])} for op in dots}
    chained = {op for op in dots if feeding[op]}.union(*feeding.values())
    for block in blocks_in(function.body):
        builder, replaced = Builder(Block()), {}
        for op in block.ops:
            builder.span = op.span
            if op.opcode != "dot":
                builder.block.ops.append(op)
                continue
            plan, reason = _plan(op, machine, warps, registers, op in chained, bool(feeding[op]))
            function.decide(op, "dot", plan.instruction.name, *reason)
            inputs = plan.instruction.inputs
            a, b = (value if value.dtype in inputs else builder.cast(value, inputs[0]) for value in op.operands[:2])
            total = builder.cast(op.operands[2], plan.instruction.result)
            if "imprecise" in op.attrs and a.dtype.bits == 8:  # the author wants a real addition after each tile
                product = builder.emit("dot", a, b, builder.const(0, total.dtype, total.shape), plan=plan, **op.attrs)
                product = builder.emit("add", total, product)
            else:
                product = builder.emit("dot", a, b, total, plan=plan, **op.attrs)
            replaced[op.result] = builder.cast(product, op.result.dtype)
        block.ops = builder.block.ops
        block.substitute(replaced)


def _plan(
    op: Op, machine: Machine, warps: int, registers: int, chained: bool, fed: bool
) -> tuple[DotPlan, tuple[str, ...]]:
    a, b, c = op.operands
    *batch, m, n = c.shape
    extents = (batch[0] if batch else 1, m, n, a.shape[-1])
    exact = a.dtype is f32 and op.attrs.get("precision") != "tf32"
    result = c.dtype if c.dtype.bits >= 32 else f32 if c.dtype.is_float else i32
    reason = (f"no matrix instruction multiplies {a.dtype} by {b.dtype}", "")
    second_best: tuple[str, ...] = ()
    narrow = a.dtype.is_float and a.dtype.bits == 8  # f16 holds every fp8 number
    coarse_enough = op.attrs.get("imprecise", extents[3]) >= extents[3]  # fp8 instructions add with few bits
    as_given = [(a.dtype, b.dtype)] if coarse_enough or not narrow else []
    for types in as_given + [(f16, f16)] * narrow:
        for instruction in machine.matrix_instructions:
            if instruction.result is not result or not set(types) <= set(instruction.inputs):
                continue
            if exact and instruction.rounds_inputs:
                reason = ("the matrix instruction would round f32 to tf32", 'pass input_precision="tf32" or "tf32x3"')
            elif extents[3] < instruction.k:
                reason = (f"K is {extents[3]}, and the instruction takes {instruction.k}", "use a longer tile along K")
            elif obstacle := _obstacle_to_asynchrony(instruction, extents, warps, registers):
                second_best = (f"{instruction.name} {obstacle}",)
            else:
                plan = _spread(instruction, extents, warps, chained)
                if fed and a.dtype is f32 and not instruction.asynchronous:
                    return _k_as_in_result(plan), second_best
                a_packing, b_packing = map(_elements_per_word, (a, b))
                if chained or instruction.asynchronous or max(a_packing, b_packing) * a.dtype.bits <= 32:
                    return plan, second_best
                # The operand that is read whole should have the smaller fragment, whose registers are adjacent.
                if machine.swaps_operands and b_packing > a_packing and n >= instruction.m * warps:
                    plan = _spread(instruction.transposed(), extents, warps, chained)
                return _widen_k(plan, max(a_packing, b_packing)), second_best
    return _scalar_plan(a.dtype if a.dtype is b.dtype else result, result, extents, machine, warps), reason


def _obstacle_to_asynchrony(
    instruction: MatrixInstruction, extents: tuple[int, ...], warps: int, registers: int
) -> str:
    batch, m, n, _ = extents
    rows, columns = instruction.m * instruction.group, 2 * instruction.n
    if not instruction.asynchronous:
        return ""
    if batch > 1 or warps < instruction.group or m < rows or n < columns:
        return f"takes {instruction.group} warps, and a 2-D result of at least {rows} by {columns}"
    # Its accumulator cannot be spilled while it runs, so must fit beside the other values.
    if n * m // (warps * 32) + _REGISTERS_BESIDE_ACCUMULATOR > registers:
        return f"would need {n * m // (warps * 32)} registers of each thread for the result alone"
    return ""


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
    """Reorder k so that a thread's elements of packed weights come from one word."""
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
        f"dot{packed}" if packed > 1 else "fma", (source if packed > 1 else result,), result, 1, 1, packed,
        operand, operand, Fragment((), lanes),
    )  # fmt: skip
    return DotPlan(instruction, extents, tuple(bits[len(lanes) : threads]), tuple(range(log2(k))), scalar=True)
