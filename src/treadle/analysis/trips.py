"""What can be said, before a launch, of how often a counted loop runs."""

from __future__ import annotations

from treadle.analysis.integers.on_demand import KnownBounds
from treadle.ir import Op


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
