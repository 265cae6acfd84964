"""Fits the plans of dots to the LDS and to the register file: the order of k, and the order of the MFMAs."""

from __future__ import annotations

from dataclasses import replace

from treadle.analysis.queries import feeding_dots
from treadle.hardware.machine import Machine
from treadle.ir import Function, Op
from treadle.ir.layouts import log2
from treadle.ir.records import VECTOR_BYTES


def order_k_for_reads(function: Function, machine: Machine, kpack: int) -> None:
    """A lane's k become adjacent, so that one LDS read serves `kpack` MFMAs (0: as many as it can).

    Safe because a and b share the order, so the same products are summed. It follows from no schedule or hint, so none
    of those changes a bit (test_no_hint_changes_a_bit).
    """
    if not machine.stages_operands:
        return
    ops = list(function.walk())
    feeding = feeding_dots(ops)
    for op in ops:
        if op.opcode != "dot" or (plan := op.attrs["dot"]).scalar:
            continue
        sources = [other for other in ops if other in feeding.get(op.operands[0], ())]
        lanes, places = plan.instruction.a.in_lanes("k"), _places_of_lanes(op, sources, kpack)
        bits = range(len(plan.k_order))
        rest = (position for position in bits if position not in places)
        order = tuple(places[lanes.index(bit)] if bit in lanes else next(rest) for bit in bits)
        op.attrs["dot"] = replace(plan, k_order=order, by_slabs=True)


def _places_of_lanes(dot: Op, sources: list[Op], kpack: int) -> list[int]:
    """The bits of the tile's k that tell the lanes apart.

    Where a comes from another dot, those are the bits of that one's n, and a then never leaves its registers.
    """
    plan, a = dot.attrs["dot"], dot.operands[0]
    lanes, count = plan.instruction.a.in_lanes("k"), len(plan.k_order)
    for source in reversed(sources):
        given = source.attrs["dot"].instruction.c.in_lanes("n")
        if source.result.shape == a.shape and len(given) == len(lanes) and max(given) < count:
            return given
    widest = log2(VECTOR_BYTES // a.dtype.bytes)
    first = min(lanes[0] + log2(kpack) if kpack else widest, widest, count - len(lanes))
    return list(range(first, first + len(lanes)))
