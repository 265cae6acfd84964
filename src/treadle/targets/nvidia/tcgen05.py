"""Blackwell's asynchronous matrix instruction, which one thread starts, and whose sums lie in tensor memory.

In a role that only starts dots, its rings tell when they are done. In the computing role, each dot arrives at the next
of a few mbarriers. Every warp counts the dots that have started and those that it has yet to wait for, so a wait means
what it does for `wgmma`: all but the last few are done.
"""

from __future__ import annotations

from itertools import product

from treadle.ir import Block, Op, Value
from treadle.ir.layouts import log2
from treadle.ir.matrix import OPERANDS
from treadle.ir.types import Space, bf16, e4m3, e5m2, f16, f32, i8, i32, u8
from treadle.layout.tensor_memory import LANES, chip_axes
from treadle.lower.context import Handler
from treadle.lower.dots import live_extents
from treadle.memory.buffers import BARRIER_BYTES
from treadle.targets.nvidia import descriptors, mbarriers
from treadle.targets.nvidia.context import PtxLowering
from treadle.targets.nvidia.tensor_memory import AFTER_SYNC, address_of, as_address, column_of, is_written

_WIDEST = 256
_STARTED, _FLYING = "dots_started", "dots_flying"

# By the operands' type: the instruction's kind, and the type's code in its descriptor. A u8 holds two e2m1.
_KINDS = {f16: "f16", bf16: "f16", f32: "tf32", e4m3: "f8f6f4", e5m2: "f8f6f4", i8: "i8"}
_TYPE_CODES = {f16: 0, bf16: 1, f32: 2, e4m3: 0, e5m2: 1, i8: 1, u8: 1}
_SUM_CODES = {f32: 1, i32: 2}
# By the scales of each row that one instruction takes.
_SCALED_KINDS = {1: "mxf8f6f4.block_scale.block32", 2: "mxf4.block_scale.block32", 4: "mxf4nvf4.block_scale.block16"}


class _Dot:
    """Builds the text of one dot, whose operands are `inputs`."""

    def __init__(self, lowering: PtxLowering, op: Op) -> None:
        self.lowering, self.op, self.plan = lowering, op, op.attrs["dot"]
        self.views = dict(zip(OPERANDS, op.operands, strict=False))
        self.scales = OPERANDS[3 : len(op.operands)]
        self.left, self.right = ("b", "a") if self.plan.instruction.swapped else ("a", "b")
        self.rows, self.columns = chip_axes(self.plan)
        self.sizes = {
            self.rows: min(self.plan.extent(self.rows), LANES),
            self.columns: min(self.plan.extent(self.columns), _WIDEST),
            "k": self.plan.instruction.k,
        }
        self.inputs: dict[Value, int] = {}
        self.lines = ["{ .reg .b32 low, shape; .reg .b64 a, b;", AFTER_SYNC]

    def start(self) -> None:
        lowering, plan = self.lowering, self.plan
        extents = {"k": max(live_extents(self.op)["k"], 1), "m": plan.extent("m"), "n": plan.extent("n")}
        leader, name = self._input(lowering.leader()), f"tcgen05.mma.cta_group::1.kind::{self._kind()}"
        for starts in product(*(range(0, extent, self.sizes[axis]) for axis, extent in extents.items())):
            corner = dict(zip(extents, starts, strict=True))
            adds = lowering.builder.true if corner["k"] else is_written(lowering, self.views["c"])
            operands = [self._operand(each, corner) for each in ("c", self.left, self.right)]
            operands += ["shape", *(self._operand(each, corner) for each in self.scales), self._input(adds)]
            self.lines.append(f"mov.b32 shape, {self._instruction_descriptor(corner):#010x};")
            self.lines.append(f"@{leader} {name} {', '.join(operands)};")
        lowering.builder.effect("\n".join(self.lines) + " }", *self.inputs)

    def _kind(self) -> str:
        instruction = self.plan.instruction
        return _SCALED_KINDS[instruction.k // instruction.scale_group] if self.scales else _KINDS[self.views["a"].dtype]

    def _input(self, value: Value) -> str:
        return f"${self.inputs.setdefault(value, len(self.inputs))}"

    def _index(self, name: str, corner: dict[str, int]) -> int:
        bits = [(axis, bit) for axis, start in corner.items() for bit in range(start.bit_length()) if start >> bit & 1]
        return sum(self.plan.columns(name, tuple(bits)))

    def _operand(self, name: str, corner: dict[str, int]) -> str:
        lowering, view, index = self.lowering, self.views[name], self._index(name, corner)
        if view.type.space is Space.TENSOR:
            return f"[{self._input(address_of(lowering, view))}+{as_address(view.memory_layout.offset(index))}]"
        low = descriptors.low_word(lowering, self.plan, view, name, lowering.scalars[view])
        self.lines.append(descriptors.moved_to(self.plan, view, index, self._input(low), name))
        return name

    def _instruction_descriptor(self, corner: dict[str, int]) -> int:
        """Its fields, by their first bits."""
        fields = {17: self.sizes[self.columns] // 8, 24: self.sizes[self.rows] // 16}
        for name, type_at, transposed_at in (self.left, 7, 15), (self.right, 10, 16):
            view = self.views[name]
            fields[type_at] = _TYPE_CODES[view.dtype]
            fields[transposed_at] = view.type.space is Space.SHARED and descriptors.is_transposed(view, name)
        if not self.scales:
            fields[4] = _SUM_CODES[self.plan.instruction.result]
        for name, byte_at in zip(self.scales, (29, 4), strict=False):
            fields[byte_at] = self.views[name].memory_layout.offset(self._index(name, corner)) % 4
            fields[23] = self.views[name].dtype is u8
        return sum(value << first for first, value in fields.items())


def _barrier_count(lowering: PtxLowering) -> int:
    barriers = lowering.buffers.dot_barriers
    return barriers.bytes // BARRIER_BYTES if barriers else 0


def _barrier(lowering: PtxLowering, dot: Value) -> Value:
    """The one for the dot with this number."""
    builder, barriers = lowering.builder, lowering.buffers.dot_barriers
    assert barriers is not None
    offset = builder.apply("mul", builder.apply("and", dot, _barrier_count(lowering) - 1), BARRIER_BYTES)
    return builder.apply("add", builder.emit("add", lowering.shared, offset), barriers.offset)


def initialise_barriers(lowering: PtxLowering) -> None:
    """For one thread to run."""
    for dot in range(_barrier_count(lowering)):
        mbarriers.initialise(lowering, _barrier(lowering, lowering.builder.index(dot)), 1)


def initialise_counts(lowering: PtxLowering) -> None:
    for name in (_STARTED, _FLYING) if _barrier_count(lowering) else ():
        lowering.builder.op("set", [lowering.builder.index(0)], variable=name)


def _counts(lowering: PtxLowering) -> list[Value]:
    return [lowering.builder.op("get", variable=name).result for name in (_STARTED, _FLYING)]


def _start(lowering: PtxLowering, op: Op) -> None:
    builder = lowering.builder
    lowering.scalars[op.result] = column_of(lowering, op.operands[2])
    if lowering.role != lowering.plan.roles[0]:
        _Dot(lowering, op).start()
        return
    started, flying = _counts(lowering)

    def by_one_warp() -> None:
        _Dot(lowering, op).start()
        mbarriers.arrive_after_dots(lowering, _barrier(lowering, started))

    builder.branch(builder.apply("eq", lowering.warp, 0), by_one_warp)
    for name, count in (_STARTED, started), (_FLYING, flying):
        builder.op("set", [builder.apply("add", count, 1)], variable=name)


def _wait(lowering: PtxLowering, op: Op) -> None:
    """Each phase of an mbarrier must be waited for, so the dots are taken one by one."""
    builder, (started, flying) = lowering.builder, _counts(lowering)
    left, oldest = builder.apply("min", flying, op.attrs["pending"]), builder.emit("sub", started, flying)
    with builder.inside(Block([Value(i32.scalar)]), hoist=False) as body:
        dot = builder.emit("add", oldest, body.args[0])
        parity = builder.apply("and", builder.apply("shr", dot, log2(_barrier_count(lowering))), 1)
        mbarriers.wait(lowering, _barrier(lowering, dot), parity)
        builder.op("yield")
    bounds = [builder.index(0), builder.emit("sub", flying, left), builder.index(1)]
    builder.op("for", bounds, blocks=[body], rolled=True)
    builder.op("set", [left], variable=_FLYING)
    lowering.scalars.update(zip(op.results, map(lowering.scalars.__getitem__, op.operands), strict=True))


HANDLERS: dict[str, Handler] = {"dot_start": _start, "dot_wait": _wait}
