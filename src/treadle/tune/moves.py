"""The schedules next to a given one. Most moves of an op are illegal, and it is the compiler's checker that says so."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import NamedTuple

from treadle.abi.hints import HINTS
from treadle.abi.wishes import LoopRows, Name, Row, Setting, Settings, Wishes
from treadle.schedule.placement import Cluster, Placement, serialised

Change = tuple[str, Setting]  # a word of the plan, and its new value

_SWITCHES = ("tma", "persistent", "overlap", "turns", "prefetch", "frugal")  # which the cost model seldom weighs


class Move(NamedTuple):
    description: str
    schedule: Wishes


class _Shift(NamedTuple):
    """Where some ops of a loop go."""

    words: str
    stages: int  # how many later
    cluster: Callable[[Placement[Name], int], Cluster | None]  # from the rank of the one that they are in


def _new_cluster(offset: int) -> Callable[[Placement[Name], int], Cluster | None]:
    """One just before the cluster that is `offset` ranks away. There is none beyond the ends."""

    def make(placement: Placement[Name], rank: int) -> Cluster | None:
        inside = 0 <= rank + offset < len(placement.clusters)
        return placement.cluster_before(placement.clusters[rank + offset]) if inside else None

    return make


def _old_cluster(offset: int) -> Callable[[Placement[Name], int], Cluster | None]:
    def find(placement: Placement[Name], rank: int) -> Cluster | None:
        return placement.clusters[rank + offset] if 0 <= rank + offset < len(placement.clusters) else None

    return find


_SHIFTS = (
    _Shift("just behind its cluster", 0, _new_cluster(1)),
    _Shift("just ahead of its cluster", 0, _new_cluster(0)),
    _Shift("behind the next cluster", 0, _new_cluster(2)),
    _Shift("ahead of the cluster before", 0, _new_cluster(-1)),
    _Shift("into the next cluster", 0, _old_cluster(1)),
    _Shift("into the cluster before", 0, _old_cluster(-1)),
    _Shift("to the front", 0, lambda placement, _: placement.cluster_at_front()),
    _Shift("to the back", 0, lambda placement, _: placement.cluster_at_back()),
    _Shift("to the front of the next stage", 1, lambda placement, _: placement.cluster_at_front()),
    _Shift("to the back of the stage before", -1, lambda placement, _: placement.cluster_at_back()),
    _Shift("a stage later", 1, _old_cluster(0)),
    _Shift("a stage earlier", -1, _old_cluster(0)),
)


def moves_from(start: Wishes, runners_up: Sequence[Settings], random: Random) -> list[Move]:
    """The likeliest gains first: the plans that the cost model ranks next, one change to the plan, and moves of ops."""
    plan = dict(start.plan)
    changes: list[Change] = [(word, not plan[word]) for word in _SWITCHES]
    changes += [("hint", hint) for hint in HINTS if plan.get("hint", hint) != hint]
    plans = [_replanned(start, *_differences(plan, dict(other))) for other in runners_up]
    plans += [_replanned(start), *(_replanned(start, change) for change in changes)]
    shifts = [move for index in range(len(start.loops)) for move in _shifts(start, index)]
    random.shuffle(shifts)
    return plans + shifts


def _differences(plan: dict[str, Setting], other: dict[str, Setting]) -> list[Change]:
    plain = {word: 1 for word in ("pack", "in_turn", "batch") if word in plan}
    return [(word, value) for word, value in (plain | other).items() if plan.get(word) != value]


def _replanned(start: Wishes, *changes: Change) -> Move:
    """Another plan has other ops, which the policy places. If it is not frugal, it may still become so to fit."""
    plan = {word: value for word, value in dict((*start.plan, *changes)).items() if value or word != "frugal"}
    description = ", ".join(f"{word} = {str(value).lower()}" for word, value in changes)
    return Move(description or "the policy's places", start._replace(plan=tuple(plan.items()), loops=(), lock=None))


def _shifts(start: Wishes, index: int) -> Iterator[Move]:
    """Move one op, or all of a stage's ops in one cluster. The rest of the plan stays locked."""
    loop = start.loops[index]
    together = (tuple(other for other in loop.rows if other[1:] == row[1:]) for row in loop.rows)
    for group in dict.fromkeys([*((row,) for row in loop.rows), *together]):
        what = f"{group[0].name} and the rest of its cluster" if len(group) > 1 else str(group[0].name)
        for shift in _SHIFTS if len(group) < len(loop.rows) else ():
            if shifted := _shifted(loop, group, shift):
                loops = (*start.loops[:index], shifted, *start.loops[index + 1 :])
                yield Move(f"{what} {shift.words}", start._replace(loops=loops))


def _shifted(loop: LoopRows, group: Sequence[Row], shift: _Shift) -> LoopRows | None:
    names = [row.name for row in loop.rows]
    placement = Placement(names).read_back(serialised([(row.stage, row.cluster) for row in loop.rows]))
    stage, rank = placement.time(group[0].name)
    cluster = shift.cluster(placement, rank)
    if cluster is None:
        return None
    for row in group:
        placement.insert(row.name, stage + shift.stages, cluster)
    placement.shrink_to_fit()
    # Without its empty clusters, so that moves which come to the same are equal.
    places = serialised(placement.serialise().places).places
    return LoopRows(loop.name, tuple(Row(name, *place) for name, place in zip(names, places, strict=True) if place))
