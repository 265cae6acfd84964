"""What can be said, before a launch, of how often a counted loop runs."""

from __future__ import annotations

from treadle.ir import Op


def max_trips(loop: Op) -> int | None:
    """The trips of a loop that has a fixed number of them, or none at all."""
    trips = loop.operands[1]
    choice = trips.made_by("select")
    bounds = [value.constant for value in (choice.operands[1:] if choice else [trips])]
    return None if None in bounds else int(max(bounds))
