"""Fits the plans of dots to the LDS and to the register file: the order of k, of n, and of the MFMAs."""

from __future__ import annotations

from dataclasses import replace

from treadle.analysis.origins import bits_within, origins_of
from treadle.analysis.queries import feeding_dots
from treadle.hardware.machine import Machine
from treadle.ir import Function, Op
from treadle.ir.layouts import axis_bits, log2
from treadle.ir.records import VECTOR_BYTES, WORD_BYTES
from treadle.layout.operands import loaded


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
        if plan.instruction.a_scales:
            op.attrs["dot"] = replace(plan, by_slabs=True)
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


def order_n_for_writes(function: Function, machine: Machine) -> None:
    """Where b is loaded along n, the columns of one loaded vector go to one lane's different MFMAs.

    The lanes that write b to the LDS and those that read it then differ in the same bits of n. Otherwise one side's
    registers stand for the other's lanes, the swizzle takes in those bits, and each of them doubles the addresses that
    a lane must keep. Safe because each column is still the same sum. A transposing read needs the columns in order.
    """
    if not machine.stages_operands or machine.has_transposing_reads:
        return
    ops = list(function.walk())
    dots, feeding = [op for op in ops if op.opcode == "dot"], feeding_dots(ops)
    sources = {source for dot in dots for operand in dot.operands[:2] for source in feeding.get(operand, ())}
    for shape in dict.fromkeys(dot.result.shape for dot in dots):
        alike = [dot for dot in dots if dot.result.shape == shape and dot not in sources]
        orders = {_n_order(dot) for dot in alike}
        if len(orders) == 1:  # results of one shape may meet, and should agree
            (order,) = orders
            for dot in alike:
                dot.attrs["dot"] = replace(dot.attrs["dot"], n_order=order)


def _n_order(dot: Op) -> tuple[int, ...]:
    """Elements of a word or more are not transposed on their way."""
    plan, b = dot.attrs["dot"], dot.operands[1]
    if plan.scalar or "live_n" in dot.attrs or b.dtype.bytes >= WORD_BYTES or not loaded(b):
        return ()
    along_n = axis_bits(b.shape)[-1]
    in_vector = [bit for origin in origins_of(b) for bit in bits_within(origin, VECTOR_BYTES)]
    if not in_vector or tuple(in_vector) != along_n[: len(in_vector)]:
        return ()
    first = [position for _, position in plan.repeats["n"]][: len(in_vector)]
    by_tile_bit = [*first, *(position for position in range(len(along_n)) if position not in first)]
    return tuple(map(by_tile_bit.index, range(len(along_n)))) if first else ()
