"""Sets the two waves of each SIMD a barrier apart, so that one multiplies while the other moves operands.

Barriers meet by their count. Waves 4 to 7 pass one more before the loop, and waves 0 to 3 one more after it. In the
loop, each run of MFMAs stands between two barriers:

    waves 0 to 3    read | MFMAs | write, load | MFMAs       | read  |
    waves 4 to 7         | read  | MFMAs       | write, load | MFMAs |

Safe because each barrier that the loop had becomes such a pair, with no access between its two. What one half of the
waves does before a pair is then over when the other half leaves it, whichever is ahead.
"""

from __future__ import annotations

from itertools import groupby

from treadle.analysis.queries import blocks_in
from treadle.hardware.amd import LANES, SIMDS
from treadle.ir import Block, Builder, Effect, Function, Op, effect_of
from treadle.ir.types import i32
from treadle.targets.amd.codegen.instructions import call
from treadle.targets.amd.ordering.blocks import pin

WAVES = 2 * SIMDS


def alternate_waves(function: Function) -> None:
    for block in list(blocks_in(function.body)):
        for loop in [op for op in block.ops if op.attrs.get("recipe") == "ping-pong"]:
            for inner in list(blocks_in(loop.blocks[0])):
                inner.ops[:-1] = _with_pairs(inner.ops[:-1])
            at = block.ops.index(loop)
            block.ops[at : at + 1] = [*_barrier_for("ge", loop), loop, *_barrier_for("lt", loop)]


def _barrier(at: Op) -> Op:
    return Op("sync", attrs={"role": 0, "threads": WAVES * LANES, "fences": ()}, span=at.span)


def _barrier_for(comparison: str, loop: Op) -> list[Op]:
    """Only for the waves whose threads compare so with the middle of the block."""
    builder = Builder(Block(), loop.span)
    text = call("i32", "amdgcn.readfirstlane", "{i32}")
    thread = builder.op("native_read", [builder.emit("thread_id")], [i32.scalar], gives="i32", text=text).result
    takes_part = builder.emit(comparison, thread, builder.const(SIMDS * LANES, i32))
    builder.op("if", [takes_part], [], [Block([], [_barrier(loop), Op("yield")]), Block([], [Op("yield")])])
    return builder.block.ops


def _calls(op: Op, *intrinsics: str) -> bool:
    return op.opcode == "native_effect" and any(f"@llvm.{name}(" in op.attrs.get("text", "") for name in intrinsics)


def _is_access(op: Op) -> bool:
    """Or may be one."""
    if op.opcode == "sync" or "mfma" in op.attrs or "hold" in op.attrs:
        return False
    if _calls(op, "amdgcn.sched.barrier", "amdgcn.s.waitcnt"):
        return False
    return bool(op.blocks) or effect_of(op) is not Effect.NONE


def _with_pairs(ops: list[Op]) -> list[Op]:
    result: list[Op] = []
    for is_access, group in groupby(ops, _is_access):
        stretch = list(group)
        result += stretch if is_access else _between_barriers(stretch)
    return result


def _between_barriers(stretch: list[Op]) -> list[Op]:
    """Of ops that touch no memory. A wait for copies goes first, so that the barriers tell the other waves of it."""
    waits = [op for op in stretch if _calls(op, "amdgcn.s.waitcnt")]
    rest = [op for op in stretch if op.opcode != "sync" and op not in waits]
    mfmas = [at for at, op in enumerate(rest) if "mfma" in op.attrs]
    if not mfmas and not any(op.opcode == "sync" for op in stretch):
        return stretch
    first, end = (mfmas[0], mfmas[-1] + 1) if mfmas else (0, 0)
    at = stretch[0]
    opening = [*waits, _barrier(at), _priority(1, at), pin(at.span)]
    closing = [pin(at.span), _priority(0, at), _barrier(at), pin(at.span)]
    return [*rest[:first], *opening, *rest[first:end], *closing, *rest[end:]]


def _priority(level: int, at: Op) -> Op:
    """The wave that multiplies goes before the other's arithmetic."""
    return Op("native_effect", attrs={"text": call("void", "amdgcn.s.setprio", f"i16 {level}")}, span=at.span)
