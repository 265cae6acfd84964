"""The schedules next to a given one. Most moves of an op are illegal, and it is the compiler's checker that says so."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, zip_longest
from random import Random
from typing import NamedTuple

from treadle.abi.summary import Pin, Pinned, PinnedLoop, Setting

_SWITCHES = ("roles", "tma", "persistent", "overlap", "turns", "prefetch", "frugal")
_DEPTHS, _BLOCKS = range(1, 9), range(5)
_NEAREST_CLUSTERS = (0.5, -0.5, 1.5, -1.5, 1, -1)


class Move(NamedTuple):
    description: str
    schedule: Pinned


def moves_from(start: Pinned, hints: Sequence[str], random: Random) -> list[Move]:
    """The likeliest gains first: one change to the plan, or two switches on; then other pairs, and moves of ops."""
    plan = dict(start.plan)
    changes: list[tuple[str, Setting]] = [(name, not plan[name]) for name in _SWITCHES]
    changes += [("depth", depth) for depth in sorted(_DEPTHS, key=lambda depth: abs(depth - int(plan["depth"])))]
    changes += [("hint", hint) for hint in hints] + [("blocks", blocks) for blocks in _BLOCKS]
    changes = [(name, value) for name, value in changes if plan[name] != value]
    singles = [_replanned(start), *(_replanned(start, change) for change in changes)]
    # Some mechanisms pay only together, as a producer does with a persistent grid.
    singles += [_replanned(start, *both) for both in combinations((c for c in changes if c[1] is True), 2)]
    pairs = [_replanned(start, one, other) for one, other in combinations(changes, 2) if one[0] != other[0]]
    shifts = [move for index in range(len(start.loops)) for move in _shifts(start, index)]
    random.shuffle(pairs)
    random.shuffle(shifts)
    turns = zip_longest(shifts[0::3], shifts[1::3], shifts[2::3], pairs)
    return [*singles, *(move for turn in turns for move in turn if move)]


def _replanned(start: Pinned, *changes: tuple[str, Setting]) -> Move:
    """Another plan has other ops, which the policy places. If it is not frugal, it may still become so to fit."""
    plan = {name: value for name, value in dict((*start.plan, *changes)).items() if value or name != "frugal"}
    description = ", ".join(f"{name} = {str(value).lower()}" for name, value in changes)
    return Move(description or "the policy's places", start._replace(plan=tuple(plan.items()), loops=()))


def _shifts(start: Pinned, index: int) -> Iterator[Move]:
    """Move one op, or all of a stage's ops in one cluster: to a cluster nearby, to either end, or round the ends."""
    loop = start.loops[index]
    last = max((pin.cluster for pin in loop.pins), default=0)
    groups = [(pin,) for pin in loop.pins] + [tuple(p for p in loop.pins if p[1:] == pin[1:]) for pin in loop.pins]
    for group in dict.fromkeys(groups):
        name, stage, cluster = group[0]
        places = [(stage, cluster + step) for step in _NEAREST_CLUSTERS if -1 < cluster + step < last + 1]
        places += [(stage, -1), (stage, last + 1), (stage + 1, -1), (stage - 1, last + 1)]
        places += [(stage + 1, cluster), (stage - 1, cluster)]
        for place in places if len(group) < len(loop.pins) else ():
            pins = _renumbered([Pin(pin.name, *place) if pin in group else pin for pin in loop.pins])
            loops = (*start.loops[:index], PinnedLoop(loop.name, pins), *start.loops[index + 1 :])
            what = f"{name}{' and the rest of its cluster' * (len(group) > 1)}"
            yield Move(f"{what} to stage {place[0]}, cluster {place[1]:g}", start._replace(loops=loops))


def _renumbered(pins: Sequence[Pin]) -> tuple[Pin, ...]:
    """So that moves which come to the same are equal."""
    first, clusters = min(pin.stage for pin in pins), sorted({pin.cluster for pin in pins})
    return tuple(Pin(pin.name, pin.stage - first, clusters.index(pin.cluster)) for pin in pins)
