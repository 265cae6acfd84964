"""Hopper's asynchronous matrix instruction, which four warps run together on tiles in shared memory.

One dot is one block of text, so that nothing can come between its instructions:

    wgmma.fence
    add.u32 low, $descriptor, 2; mov.b64 b, {low, ...};     for each step along n, m and k
    wgmma.mma_async ... {sums}, a, b, 1, ...;
    wgmma.commit_group
"""

from __future__ import annotations

from treadle.analysis.queries import is_same_in_every_trip
from treadle.ir import Op, Value
from treadle.ir.layouts import apply, log2, span
from treadle.ir.matrix import DotPlan
from treadle.ir.opcodes import LOOPS
from treadle.ir.types import f32
from treadle.lower.context import Handler
from treadle.lower.dots import live_extents
from treadle.targets.nvidia import assembler, descriptors
from treadle.targets.nvidia.context import PtxLowering, operand_type, register_list

_FIRST_TURN_BARRIER = 4  # or later: before it come the whole block's, and one for each role


def _descriptor(lowering: PtxLowering, plan: DotPlan, view: Value, operand: str) -> Value:
    """The low word of the descriptor of this group's first block."""
    builder, group = lowering.builder, log2(plan.instruction.group)
    by_warp = [0] * group + [view.memory_layout.offset(column) for column in plan.columns(operand, plan.warps[group:])]
    address = builder.emit("add", lowering.scalars[view], builder.linear(lowering.warp, by_warp))
    return descriptors.low_word(lowering, plan, view, operand, address)


def _may_be_overwritten(lowering: PtxLowering, dot: Op, operand: Value) -> bool:
    """ptxas before 13.1 may give a later dot the registers that the next trip still needs.

    That was seen beside a call, which much can make: an assertion, the device library, or ptxas itself.
    """
    loops = [op for op in lowering.buffers.nesting[dot] if op.opcode in LOOPS]
    return bool(loops) and is_same_in_every_trip(operand, loops[-1]) and assembler.release() < (13, 1)


class _Dot:
    """Builds the text of one dot. Its operands are the results, the sums that they start from, and then `inputs`."""

    def __init__(self, lowering: PtxLowering, op: Op) -> None:
        self.lowering, self.op, self.plan = lowering, op, op.attrs["dot"]
        a, b, c = op.operands
        self.operands = {"a": a, "b": b}
        self.left, self.right = ("b", "a") if self.plan.instruction.swapped else ("a", "b")
        self.layout = self.plan.layout("c")
        first = self.operands[self.left]
        self.read_left = None if first.type.in_memory else lowering.reader(first, self.plan.layout(self.left))
        self.copies_left = self.read_left is not None and _may_be_overwritten(lowering, op, first)
        self.sums = [] if c.constant == 0 else list(map(lowering.reader(c, self.layout), self.layout.offsets))
        self.inputs: dict[Value, int] = {}
        self.lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]

    def start(self) -> None:
        lowering, plan, offsets = self.lowering, self.plan, self.layout.offsets
        blocks = plan.repeats["n"] + plan.repeats["m"]  # each has its own accumulator
        steps, registers = blocks + plan.repeats["k"], 1 << len(plan.instruction.c.registers)
        width = self._width()
        name, flags, live = self._name(width), self._flags(), {"k": live_extents(self.op)["k"]}
        for step in (step for step in range(1 << len(steps)) if not plan.is_padding(steps, step, live)):
            k_step, block = divmod(step, 1 << len(blocks))
            left = self._left(apply(plan.columns(self.left, steps), step))
            right = self._described(self.right, apply(plan.columns(self.right, steps), step))
            adds = bool(self.sums) or k_step > 0
            self.lines.append(
                f"{name} {register_list(block * registers, width // 2)}, {left}, {right}, {int(adds)}{flags};"
            )
        text = "\n".join([*self.lines, "wgmma.commit_group.sync.aligned; }"])
        types = [plan.instruction.result.scalar] * len(offsets)
        made = lowering.builder.op("native_effect", [*self.sums, *self.inputs], types, text=text, tied=len(self.sums))
        unused = lowering.builder.const(0, plan.instruction.result)
        sums = (value if at % registers < width // 2 else unused for at, value in enumerate(made.results))
        lowering.tiles[self.op.result] = dict(zip(offsets, sums, strict=True))
        lowering.read_in_flight[self.op.attrs["id"]] = list(self.inputs) if self.read_left else []

    def _width(self) -> int:
        """Of the chip's second operand, less the columns that are padding. Each thread holds half as many sums."""
        instruction = self.plan.instruction
        if instruction.swapped:
            return instruction.m
        step = 8 if instruction.result is f32 else 16
        return min(-(-live_extents(self.op)["n"] // step) * step, instruction.n)

    def _name(self, width: int) -> str:
        instruction = self.plan.instruction
        inputs = (operand_type(self.operands[name].dtype) for name in (self.left, self.right))
        types = ".".join(["f32" if instruction.result is f32 else "s32", *inputs])
        return f"wgmma.mma_async.sync.aligned.m64n{width}k{instruction.k}.{types}"

    def _flags(self) -> str:
        """The operands' signs, for floats; and for 16 bits, whether those in shared memory are transposed."""
        flags = [1, 1] if self.plan.instruction.result is f32 else []
        for operand in self.left, self.right:
            view = self.operands[operand]
            if view.dtype.bits == 16 and view.type.in_memory:
                flags.append(int(descriptors.is_transposed(view, operand)))
        return "".join(f", {flag}" for flag in flags)

    def _input(self, value: Value) -> str:
        return f"${len(self.layout.offsets) + len(self.sums) + self.inputs.setdefault(value, len(self.inputs))}"

    def _left(self, index: int) -> str:
        if self.read_left is None:
            return self._described(self.left, index)
        fragment = span(self.plan.columns(self.left, getattr(self.plan.instruction, self.left).registers))
        words = self.lowering.builder.to_words([self.read_left(index | offset) for offset in fragment])
        if self.copies_left:  # ptxas would see through a `mov`
            words = [self.lowering.shuffle_word(word, 0) for word in words]
        return "{" + ", ".join(map(self._input, words)) + "}"

    def _described(self, operand: str, index: int) -> str:
        view = self.operands[operand]
        low = self._input(_descriptor(self.lowering, self.plan, view, operand))
        self.lines.append(descriptors.moved_to(self.plan, view, index, low, operand))
        return operand


def _start(lowering: PtxLowering, op: Op) -> None:
    _Dot(lowering, op).start()


def _wait(lowering: PtxLowering, op: Op) -> None:
    """The results pass through the wait, and the registers that the dot reads live until it."""
    builder, tied = lowering.builder, list[Value]()
    for value, result in zip(op.operands, op.results, strict=True):
        tied += map(lowering.reader(value, result.register_layout), result.register_layout.offsets)
    held = list(filter(builder.sees, lowering.read_in_flight.pop(op.attrs["id"], [])))
    text, types = f"wgmma.wait_group.sync.aligned {op.attrs['pending']};", [value.type for value in tied]
    ready = iter(builder.op("native_effect", tied + held, types, text=text, tied=len(tied)).results)
    for result in op.results:
        lowering.define(result, lambda _: next(ready))


def _turn_barrier(lowering: PtxLowering, ahead: int) -> Value:
    """Each warpgroup has a barrier, at which it waits for the one before it."""
    builder, groups = lowering.builder, lowering.role.warps // lowering.machine.warpgroup
    first = max(_FIRST_TURN_BARRIER, 1 + len(lowering.plan.roles))
    group = builder.apply("add", builder.apply("shr", lowering.warp, 2), ahead)
    return builder.apply("add", builder.apply("and", group, groups - 1), first)


def give_turn(lowering: PtxLowering, _: Op | None = None) -> None:
    lowering.builder.effect("bar.arrive $0, 256;", _turn_barrier(lowering, 1))


def take_turn(lowering: PtxLowering, _: Op | None = None) -> None:
    lowering.builder.effect("bar.sync $0, 256;", _turn_barrier(lowering, 0))


HANDLERS: dict[str, Handler] = {"dot_start": _start, "dot_wait": _wait, "turn_take": take_turn, "turn_give": give_turn}
