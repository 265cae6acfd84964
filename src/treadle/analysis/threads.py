"""Where inline assembly lets a kernel see its threads, which the tile language otherwise hides."""

from __future__ import annotations

import re

from treadle.analysis.flow import Flow
from treadle.analysis.queries import deciders_of
from treadle.ir import Function, Op, Value
from treadle.ir.opcodes import CONTROL

# These list every special register and instruction of PTX and AMDGCN that tells of the block, or waits for it.
_THREAD = re.compile(r"%(tid|laneid|lanemask_\w+|warpid|clock\w*|globaltimer\w*)\b|\b(elect|v_mbcnt\w*|s_getreg\w*)\b")
_BLOCK = re.compile(
    r"%(tid|ntid|warpid|\w+_smem_size)\b|\b(bar|barrier|mbarrier|setmaxnreg|s_barrier\w*|s_getreg\w*)\b|\.shared\b"
)
_GRID = re.compile(r"%(n?ctaid|n?clusterid|gridid)\b")
_BETWEEN_LAUNCHES = re.compile(r"griddepcontrol\.\w+; mov\.u32 \$0, 0;")


def _assembly(function: Function) -> list[Op]:
    return [op for op in function.walk() if op.opcode == "inline_asm"]


def counts_warps(function: Function) -> Op | None:
    """Assembly that could tell if the block had more warps than `num_warps`, even ones that never run it."""
    return next((op for op in _assembly(function) if _BLOCK.search(op.attrs["text"])), None)


def counts_computing_warps(function: Function) -> Op | None:
    """Assembly that could tell if more warps ran it. Each thread that holds a copy repeats an effect."""
    visible = (op for op in _assembly(function) if may_differ(op) and not only_orders_launches(op))
    return counts_warps(function) or next(visible, None)


def reads_position(op: Op) -> bool:
    """Whether it is assembly that asks which block it is in."""
    return op.opcode == "inline_asm" and _GRID.search(op.attrs["text"]) is not None


def only_orders_launches(op: Op) -> bool:
    """Whether it is `gdc_wait` or `gdc_launch_dependents`."""
    return op.opcode == "inline_asm" and _BETWEEN_LAUNCHES.fullmatch(op.attrs["text"]) is not None


def divergent_ops(function: Function, flow: Flow) -> set[Op]:
    """The branches and loops at which threads may part, because assembly gave each a scalar of its own."""
    sources = {value for op in _assembly(function) if may_differ(op) for value in op.results if not value.shape}
    if not sources:
        return set()

    def depends(values: list[Value]) -> bool:
        return not sources.isdisjoint(flow.upstream(values))

    return {op for op in function.walk() if op.opcode in CONTROL and depends(deciders_of(op))}


def may_differ(op: Op) -> bool:
    return not op.attrs["pure"] or _THREAD.search(op.attrs["text"]) is not None
