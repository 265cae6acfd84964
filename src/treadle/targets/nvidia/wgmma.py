"""Hopper's asynchronous matrix instruction, which four warps run together on tiles in shared memory."""

from __future__ import annotations

from treadle.ir import Op, Value
from treadle.ir.layouts import apply, log2, span
from treadle.ir.matrix import DotPlan
from treadle.ir.types import f32, u32
from treadle.lower.context import Handler
from treadle.targets.nvidia.context import PtxLowering, operand_type, register_list

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_FIRST_TURN_BARRIER = 4  # or later: before it come the whole block's, and one for each role


def _is_transposed(view: Value, operand: str) -> bool:
    """Whether m or n, and not k, is the axis of adjacent elements."""
    return view.memory_layout.axis != len(view.shape) - 1 - "ab".index(operand)


def _descriptor(lowering: PtxLowering, plan: DotPlan, view: Value, operand: str) -> Value:
    """The low word of the descriptor of this group's first block."""
    builder, axis = lowering.builder, "m" if operand == "a" else "n"
    shared = view.memory_layout
    between_strips = 16
    if _is_transposed(view, operand):
        between_strips = shared.offset(plan.column(operand, (axis, log2(shared.row_bytes // view.dtype.bytes)))) or 16
    group = log2(plan.instruction.group)
    by_warp = [0] * group + [shared.offset(column) for column in plan.columns(operand, plan.warps[group:])]
    address = builder.emit("add", lowering.scalars[view], builder.linear(lowering.warp, by_warp))
    return builder.apply("add", builder.apply("shr", builder.cast(address, u32), 4), between_strips >> 4 << 16)


def _start(lowering: PtxLowering, op: Op) -> None:
    builder, (a, b, c) = lowering.builder, op.operands
    plan = op.attrs["dot"]
    instruction, layout = plan.instruction, plan.layout("c")
    from_zero = c.constant == 0
    operands = [] if from_zero else list(map(lowering.reader(c, layout), layout.offsets))
    first_input = len(layout.offsets) + len(operands)
    inputs: dict[Value, int] = {}

    def name(value: Value) -> str:
        return f"${first_input + inputs.setdefault(value, len(inputs))}"

    def described(view: Value, operand: str, index: int) -> str:
        """Each descriptor is made just before its use: hoisted out of a loop, they would fill the uniform registers."""
        shared, low = view.memory_layout, name(_descriptor(lowering, plan, view, operand))
        high = 8 * shared.row_bytes >> 4 | _SWIZZLE_CODES[shared.row_bytes] << 30
        lines.append(f"add.u32 low, {low}, {shared.offset(index) >> 4}; mov.b64 {operand}, {{low, {high:#x}}};")
        return operand

    read_a = None if a.type.in_memory else lowering.reader(a, plan.layout("a"))
    in_a, count = span(plan.columns("a", instruction.a.registers)), 1 << len(instruction.c.registers)
    result = "f32" if instruction.result is f32 else "s32"
    shape = f"m64n{instruction.n}k{instruction.k}.{result}.{operand_type(a.dtype)}.{operand_type(b.dtype)}"
    flags = ", 1, 1" if result == "f32" else ""
    if a.dtype.bits == 16:
        flags += "".join(f", {int(_is_transposed(v, n))}" for v, n in ((a, "a"), (b, "b")) if v.type.in_memory)
    blocks, lines = (
        plan.repeats["n"] + plan.repeats["m"],
        ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"],
    )
    for step in range(1 << len(blocks) + len(plan.repeats["k"])):
        at_a, at_b = (apply(plan.columns(operand, blocks + plan.repeats["k"]), step) for operand in "ab")
        if read_a is None:
            left = described(a, "a", at_a)
        else:
            left = "{" + ", ".join(map(name, builder.to_words([read_a(at_a | offset) for offset in in_a]))) + "}"
        right = described(b, "b", at_b)
        sums, adds = register_list(step % (1 << len(blocks)) * count, count), not from_zero or step >> len(blocks) > 0
        lines.append(f"wgmma.mma_async.sync.aligned.{shape} {sums}, {left}, {right}, {int(adds)}{flags};")
    text = "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])
    types = [instruction.result.scalar] * len(layout.offsets)
    results = builder.op("native_effect", [*operands, *inputs], types, text=text, tied=len(operands)).results
    lowering.tiles[op.result] = dict(zip(layout.offsets, results, strict=True))
    lowering.read_in_flight[op.attrs["id"]] = list(inputs) if read_a else []


def _wait(lowering: PtxLowering, op: Op) -> None:
    """The results pass through the wait, and the registers that the dot reads live until it."""
    sums = [
        (result, list(map(lowering.reader(v, result.register_layout), result.register_layout.offsets)))
        for v, result in zip(op.operands, op.results, strict=True)
    ]
    tied = [element for _, elements in sums for element in elements]
    held = list(filter(lowering.builder.sees, lowering.read_in_flight.pop(op.attrs["id"], [])))
    text = f"wgmma.wait_group.sync.aligned {op.attrs['pending']};"
    ready = iter(
        lowering.builder.op("native_effect", tied + held, [v.type for v in tied], text=text, tied=len(tied)).results
    )
    for result, _ in sums:
        lowering.define(result, lambda _: next(ready))


def _turn_barrier(lowering: PtxLowering, ahead: int) -> Value:
    """Each group of warps has a barrier, at which it waits for the group before it."""
    builder, groups = lowering.builder, lowering.role.warps // lowering.machine.warpgroup
    first = max(_FIRST_TURN_BARRIER, 1 + len(lowering.plan.roles))
    group = builder.apply("add", builder.apply("shr", lowering.warp, 2), ahead)
    return builder.apply("add", builder.apply("and", group, groups - 1), first)


def give_turn(lowering: PtxLowering, _: Op | None = None) -> None:
    lowering.builder.effect("bar.arrive $0, 256;", _turn_barrier(lowering, 1))


def take_turn(lowering: PtxLowering, _: Op | None = None) -> None:
    lowering.builder.effect("bar.sync $0, 256;", _turn_barrier(lowering, 0))


HANDLERS: dict[str, Handler] = {"dot_start": _start, "dot_wait": _wait, "turn_take": take_turn, "turn_give": give_turn}
