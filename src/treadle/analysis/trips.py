"""What can be said, before a launch, of how often a counted loop runs."""

from __future__ import annotations

from treadle.analysis.flow import Flow
from treadle.analysis.integers.on_demand import KnownBounds
from treadle.analysis.queries import holds_dot, is_innermost_loop
from treadle.ir import Function, Op


def max_trips(loop: Op) -> int:
    """The count is of an unsigned difference, which hides much. So the bounds of the author's `range` count too."""
    counted = KnownBounds()[loop.operands[1]].high
    return min(counted, loop.attrs.get("max_trips", counted))


def fixed_trips(loop: Op) -> int | None:
    """The trips of a loop that has a constant number of them, or else none at all."""
    trips = loop.operands[1]
    choice = trips.made_by("select")
    counts = [value.constant for value in (choice.operands[1:] if choice else [trips])]
    return None if None in counts else int(max(counts))


def loops_set_by_the_launch(function: Function) -> list[Op]:
    """The innermost ones whose trips follow from the arguments and the grid. If some have dots, only those count."""
    loops = [op for op in function.walk() if op.opcode == "for" and is_innermost_loop(op)]
    varying = [loop for loop in list(filter(holds_dot, loops)) or loops if not fixed_trips(loop)]
    flow = Flow(function.body)
    return [loop for loop in varying if not any(value.made_by("load") for value in flow.upstream(loop.operands[1:2]))]
