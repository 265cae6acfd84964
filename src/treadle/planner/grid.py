"""Decides how programs are dealt to blocks."""

from __future__ import annotations

from collections.abc import Set

from treadle.abi.plan import GridPlan
from treadle.analysis.queries import deciders_of, holds_dot
from treadle.analysis.trips import fixed_trips
from treadle.ir import Op, Value
from treadle.planner.problem import Notes
from treadle.planner.roles import large_dots
from treadle.planner.strategy import Strategy
from treadle.schedule.facts import KernelFacts
from treadle.schedule.grid import obstacle_to_persistence

_DEEPEST_GUESS = 16  # ops that it looks through
_WIDE_TILE = 64


def choose_grid(facts: KernelFacts, strategy: Strategy, has_producer: bool, notes: Notes) -> GridPlan:
    grid = facts.share
    if grid.is_a_parameter:
        notes.add(facts.function, "grid", str(grid), "one is too little work for a block")
    elif has_producer:
        grid = _for_a_producer(facts, strategy, notes)
    return grid._replace(dependent=strategy.dependent)


def _for_a_producer(facts: KernelFacts, strategy: Strategy, notes: Notes) -> GridPlan:
    """A persistent block loads its next program during the epilogue of the last."""
    grid, reason = GridPlan(), ""
    if not strategy.persistent:
        reason = "it was switched off, or the launch is cooperative or dependent"
    elif not large_dots(facts):
        reason = "its tiles are small, so other resident blocks hide each one's start and end"
    elif obstacle := obstacle_to_persistence(facts.function, facts.waived):
        reason = obstacle.reason
    elif uneven := _unequal_work(facts):
        reason = f"the {uneven.opcode} at {uneven.span} gives programs unequal work"
        grid = GridPlan(reversed_axes=_axes_that_grow(facts))  # so that the last blocks to finish are short ones
    else:
        grid = GridPlan(persistent=True)
    notes.add(facts.function, "grid", str(grid), reason)
    return grid


def _unequal_work(facts: KernelFacts) -> Op | None:
    """A loop or a branch around dots that depends on the program's position."""
    for op in facts.function.walk():
        varies = op.opcode == "if" or (op.opcode == "for" and not fixed_trips(op))
        if varies and holds_dot(op):
            sources = facts.flow.upstream(deciders_of(op))
            by_position = any(value.made_by("program_id") for value in sources)
            if by_position and not _skips_padding(op, sources, large_dots(facts)):
                return op
    return None


def _skips_padding(branch: Op, sources: Set[Value], dots: list[Op]) -> bool:
    """Whether it lets the programs of a list return early by what they load, as a mixture of experts does.

    Those come in long runs, so the others are still shared out evenly. Narrow tiles gain too little to risk that.
    """
    if branch.opcode != "if" or all(any(map(holds_dot, arm.ops)) for arm in branch.blocks):
        return False
    axes = {op.attrs["axis"] for value in sources if (op := value.made_by("program_id"))}
    is_wide = all(min(op.result.shape) >= _WIDE_TILE for op in branch.walk() if op in dots)
    return is_wide and axes == {0} and any(value.made_by("load") for value in sources)


def _axes_that_grow(facts: KernelFacts) -> tuple[int, ...]:
    trips = [op.operands[1] for op in facts.function.walk() if op.opcode == "for"]
    return tuple(axis for axis in range(3) if sum(_growth(count, axis) for count in trips) > 0)


def _growth(value: Value, axis: int, depth: int = _DEEPEST_GUESS) -> int:
    """A guess: 1 if `value` grows with the program's position along `axis`, -1 if it shrinks, and otherwise 0."""
    op = value.op
    if op is None or not depth or op.blocks or op.opcode in ("load", "rem"):
        return 0
    if op.opcode == "program_id":
        return int(op.attrs["axis"] == axis)
    signs = [_growth(operand, axis, depth - 1) for operand in _followed(op)]
    total = signs[0] - signs[1] if op.opcode == "sub" else sum(signs)
    return max(min(total, 1), -1)


def _followed(op: Op) -> list[Value]:
    """The operands that its result rises and falls with."""
    if op.opcode == "select":
        return op.operands[1:]
    return op.operands[:1] if op.opcode in ("div", "in_range") else op.operands
