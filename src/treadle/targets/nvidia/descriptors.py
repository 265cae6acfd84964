"""The descriptors through which `wgmma` and `tcgen05.mma` read a tile in shared memory. Each has two words."""

from __future__ import annotations

from treadle.ir import Value
from treadle.ir.layouts import log2
from treadle.ir.matrix import DotPlan
from treadle.ir.types import u32
from treadle.targets.nvidia.context import PtxLowering

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_OF_BLACKWELL = 1 << 14  # in the high word


def is_transposed(view: Value, operand: str) -> bool:
    """Whether m or n, and not k, is the axis of adjacent elements."""
    return view.memory_layout.axis != len(view.shape) - 1 - "ab".index(operand)


def low_word(lowering: PtxLowering, plan: DotPlan, view: Value, operand: str, address: Value) -> Value:
    """For the block of `view` that starts at `address`."""
    builder, axis, shared = lowering.builder, "m" if operand == "a" else "n", view.memory_layout
    between_strips = 0 if plan.instruction.in_tensor_memory else 16  # what Triton gives where nothing reads it
    if is_transposed(view, operand):
        second_strip = plan.column(operand, (axis, log2(shared.row_bytes // view.dtype.bytes)))
        between_strips = shared.offset(second_strip) or between_strips
    return builder.apply("add", builder.apply("shr", builder.cast(address, u32), 4), between_strips >> 4 << 16)


def moved_to(plan: DotPlan, view: Value, index: int, low: str, register: str) -> str:
    """The text that puts the descriptor of the block at `index` in `register`. It needs a register named `low`.

    Each descriptor is made just before its use: hoisted out of a loop, they would fill the uniform registers.
    """
    shared = view.memory_layout
    high = 8 * shared.row_bytes >> 4 | _SWIZZLE_CODES[shared.row_bytes] << 30
    if plan.instruction.in_tensor_memory:
        high |= _OF_BLACKWELL
    return f"add.u32 low, {low}, {shared.offset(index) >> 4}; mov.b64 {register}, {{low, {high:#x}}};"
