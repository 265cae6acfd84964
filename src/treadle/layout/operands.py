"""Fits a dot's plan to the way in which its operands lie in memory.

The tensor cores fix which lane holds which row, column and k. But any row of the tile may play any row's part, and so
may any k, if both operands agree. A thread can so be given the elements that share a word, or that one read brings.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from treadle.analysis.origins import Origin, bits_within, origins_of
from treadle.analysis.queries import behind
from treadle.hardware.machine import Machine
from treadle.ir import Op, Value
from treadle.ir.layouts import Columns, axis_bits, log2, swizzled
from treadle.ir.matrix import DotPlan
from treadle.ir.records import WORD_BYTES
from treadle.layout.movement import plan_transfer


def loaded(value: Value) -> Op | None:
    """The load that gives `value`, or a view of it."""
    return behind(value, "permute", "reshape").made_by("load")


def _origin(operand: Value) -> Origin | None:
    """The load that brings most of it."""
    return next((origin for origin in origins_of(operand) if origin.load.result.shape), None)


def is_computed(operand: Value) -> bool:
    """Whether threads make it from a loaded matrix, as they do in unpacking weights."""
    origin = _origin(operand)
    return origin is not None and not loaded(operand) and sum(n > 1 for n in origin.load.result.shape) > 1


def _k_bits(dot: Op, position: int) -> Columns:
    return axis_bits(dot.operands[position].shape)[-1 - position]


def runs_across_k(dot: Op, position: int) -> bool:
    """Whether the operand is loaded with m or n adjacent, which asynchronous dots only read if it has 16 bits."""
    operand = dot.operands[position]
    origin = _origin(operand)
    if origin is None or not loaded(operand) or operand.dtype.bits == 16:
        return False
    neighbours = bits_within(origin, 2 * operand.dtype.bytes)
    return bool(neighbours) and neighbours[0] not in _k_bits(dot, position)


def k_in_a_word(dot: Op, position: int) -> int:
    """How many adjacent k of the operand come from one word of memory."""
    origin, count = _origin(dot.operands[position]), 1
    in_word = bits_within(origin, WORD_BYTES) if origin else ()
    for bit in _k_bits(dot, position):
        if bit not in in_word:
            break
        count *= 2
    return count


def with_k_by_words(plan: DotPlan, packing: int, merged: int) -> DotPlan:
    """Reorder k so that a thread's elements of packed weights come from one word. Each of `merged` dots keeps its own.

    Safe because a and b share the order of k, so the same products are summed.
    """
    size, movable = plan.instruction.inputs[0].bytes, plan.k_order[: len(plan.k_order) - log2(merged)]
    # With 16-byte reads, lanes that are 32 bytes apart leave room for the swizzle to put two rows in other banks.
    wanted = log2(packing if packing * size < 16 else 32 // size)
    in_lanes = plan.instruction.b.in_lanes("k")
    own = [bit for bit in movable if bit not in in_lanes]
    if not in_lanes or wanted <= in_lanes[0]:
        return plan
    order = [*own[:wanted], *in_lanes, *own[wanted:], *plan.k_order[len(movable) :]]
    return replace(plan, k_order=tuple(order.index(bit) for bit in plan.k_order))


def with_k_as_in_result(plan: DotPlan) -> DotPlan:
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


def with_cheapest_reads(plan: DotPlan, dot: Op, position: int, machine: Machine) -> DotPlan:
    """Reorder the rows of a, or the columns of b, for as long as exchanging two bits saves reads of shared memory."""
    origin = _origin(dot.operands[position])
    if origin is None or not machine.has_async_copies:
        return plan
    source = origin.load.result
    slot = swizzled(source.shape, origin.load.attrs["access"].axis, source.dtype.bytes)

    def reordered(order: tuple[int, ...]) -> DotPlan:
        return replace(plan, n_order=order) if position else replace(plan, m_order=order)

    def cost(order: tuple[int, ...]) -> int:
        layout = reordered(order).layout("ab"[position]).through(origin.columns)
        return plan_transfer(layout, slot, source.dtype.bytes, machine.matrix_loads).cost

    natural = order = tuple(range(log2(plan.extent("mn"[position]))))
    while (better := min([order, *_with_two_exchanged(order)], key=cost)) != order:
        order = better
    return plan if order == natural else reordered(order)


def _with_two_exchanged(order: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [tuple({a: b, b: a}.get(bit, bit) for bit in order) for a, b in combinations(order, 2)]
