"""Computes a thread's indices anew after each loop of MFMAs, so that they take no registers during it.

The epilogue shares rows, columns and masks with the prologue. LLVM would keep those through the loop, or spill them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from treadle.analysis.queries import blocks_in
from treadle.hardware.amd import LANES
from treadle.ir import Block, Builder, Effect, Function, Op, Value, effect_of
from treadle.ir.types import i32
from treadle.targets.amd.codegen.instructions import call

_DEAR = ("div", "rem")
_MAX_THREADS = 1024


def rematerialise_indices(function: Function, is_uniform: Callable[[Value], bool]) -> None:
    for block in list(blocks_in(function.body)):
        loops = [op for op in block.ops if op.opcode == "for" and any("mfma" in each.attrs for each in op.walk())]
        for loop in reversed(loops):  # what has been made anew is no longer known as an index
            _after_loop(block, loop, is_uniform)


def _indices(ops: list[Op], is_uniform: Callable[[Value], bool]) -> list[Op]:
    """Those of `ops` that follow cheaply from the thread's number and from scalars."""
    found: dict[Op, None] = {}
    for op in ops:
        is_cheap = len(op.results) == 1 and not op.blocks and op.opcode not in _DEAR and effect_of(op) is Effect.NONE
        follows = is_cheap and all(value.op in found or is_uniform(value) for value in op.operands)
        if follows and op.result.dtype.is_integer and not is_uniform(op.result):
            found[op] = None
    return list(found)


def _after_loop(block: Block, loop: Op, is_uniform: Callable[[Value], bool]) -> None:
    """Each index is made just before its first use. Nothing that the loop keeps goes into it: else LLVM would see that
    it has been computed before."""
    at = block.ops.index(loop)
    before, after = Builder(Block(), loop.span), Builder(Block(), loop.span)
    indices, fresh = set(_indices(block.ops[:at], is_uniform)), dict[Value, Value]()

    def repeat(values: Iterable[Value]) -> None:
        for value in values:
            if value.op is None or value.op not in indices or value in fresh:
                continue
            repeat(value.op.operands)
            if value.op.opcode == "thread_id":
                fresh[value] = _thread_number(before, after, value)
            else:
                after.block.ops.append(value.op.clone(fresh))

    for op in block.ops[at + 1 :]:
        repeat(op.inputs())
        after.block.ops.append(op)
    after.block.substitute(fresh)
    block.ops[at:] = [*before.block.ops, loop, *after.block.ops]


def _thread_number(before: Builder, after: Builder, thread: Value) -> Value:
    """From the wave's first, which waits in a scalar register, and a count of the lanes below."""

    def native(builder: Builder, name: str, *operands: Value) -> Value:
        text = call("i32", f"amdgcn.{name}", *["{i32}"] * len(operands))
        return builder.op("native_read", operands, [i32.scalar], gives="i32", text=text).result

    first = before.emit("and", native(before, "readfirstlane", thread), before.const(_MAX_THREADS - LANES, i32))
    all_lanes = after.const(-1, i32)
    lane = native(after, "mbcnt.hi", all_lanes, native(after, "mbcnt.lo", all_lanes, after.const(0, i32)))
    return after.emit("or", first, after.emit("and", lane, after.const(LANES - 1, i32)))
