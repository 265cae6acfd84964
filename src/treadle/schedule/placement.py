"""A stage and a cluster for each of a loop's ops, whatever stands for an op: the IR's own, or its name in a file.

An op in stage s works on the iteration that the ops of stage 0 began s steps ago. Within a step, ops run cluster by
cluster, and in source order inside a cluster. With `load` in stage 0 and a later cluster than `dot` in stage 1:

    step 0:          load 0
    step 1:  dot 0   load 1
    step 2:  dot 1   load 2
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Self, TypeVar

from treadle.abi.plan import Places

Item = TypeVar("Item", bound=Hashable)


class Cluster:
    """Known only by its place in the list of clusters, so that others can be inserted around it."""

    __slots__ = ()


class Place(NamedTuple):
    stage: int
    cluster: Cluster


class Placement(Generic[Item]):
    """`ops` are in source order. One that has no place runs last, in the last stage."""

    def __init__(self, ops: Sequence[Item], stages: int = 1) -> None:
        self.ops, self.stages = list(ops), stages
        self.position = {op: index for index, op in enumerate(self.ops)}
        self.clusters: list[Cluster] = []
        self.places: dict[Item, Place] = {}

    def cluster_at_front(self) -> Cluster:
        return self._new_cluster(0)

    def cluster_at_back(self) -> Cluster:
        return self._new_cluster(len(self.clusters))

    def cluster_before(self, member: Cluster) -> Cluster:
        return self._new_cluster(self.clusters.index(member))

    def _new_cluster(self, index: int) -> Cluster:
        self.clusters.insert(index, Cluster())
        return self.clusters[index]

    def insert(self, op: Item, stage: int, cluster: Cluster) -> None:
        self.places[op] = Place(stage, cluster)
        self.stages = max(self.stages, stage + 1)

    def insert_if_absent(self, op: Item, stage: int, cluster: Cluster) -> bool:
        absent = op not in self.places
        if absent:
            self.insert(op, stage, cluster)
        return absent

    def insert_minimum(self, op: Item, stage: int, cluster: Cluster) -> bool:
        """Keep the earlier of the old and the new place, and say whether that is the new one."""
        earlier = op not in self.places or (stage, self.clusters.index(cluster)) < self.time(op)
        if earlier:
            self.insert(op, stage, cluster)
        return earlier

    def shrink_to_fit(self) -> None:
        """Drop the empty stages at both ends."""
        used = [stage for stage, _ in self.places.values()] or [0]
        first = min(used)
        self.places = {op: Place(stage - first, cluster) for op, (stage, cluster) in self.places.items()}
        self.stages = max(used) - first + 1

    def split_cluster_before(self, op: Item) -> Cluster:
        """Move the ops ahead of `op` in its cluster to a new one just before. Returns `op`'s."""
        cluster = self.places[op].cluster
        ahead = [other for other in self.ops[: self.position[op]] if self.in_same_cluster(other, op)]
        if ahead:
            front = self.cluster_before(cluster)
            self.places.update({other: Place(self.places[other].stage, front) for other in ahead})
        return cluster

    def time(self, op: Item) -> tuple[int, int]:
        """Its stage, and the rank of its cluster."""
        place = self.places.get(op)
        return (place.stage, self.clusters.index(place.cluster)) if place else (self.stages - 1, len(self.clusters))

    def is_before(self, first: Item, second: Item) -> bool:
        """Whether `first` runs before `second`, for one and the same iteration."""
        return (self.time(first), self.position[first]) < (self.time(second), self.position[second])

    def in_earlier_cluster(self, first: Item, second: Item) -> bool:
        return self.time(first)[1] < self.time(second)[1]

    def in_same_cluster(self, first: Item, second: Item) -> bool:
        return self.time(first)[1] == self.time(second)[1]

    def final_order(self) -> list[tuple[Item, int]]:
        """Every op with its stage, as the steady loop runs them."""
        times = {op: self.time(op) for op in self.ops}
        return [(op, times[op][0]) for op in sorted(self.ops, key=lambda op: times[op][1])]

    def serialise(self) -> Places:
        places = tuple(self.time(op) if op in self.places else None for op in self.ops)
        return Places(self.stages, len(self.clusters), places)

    def read_back(self, serialised: Places) -> Self:
        """Take these places, in place of all that it has."""
        self.stages, self.places = serialised.stages, {}
        self.clusters = [Cluster() for _ in range(serialised.clusters)]
        for op, place in zip(self.ops, serialised.places, strict=True):
            if place is not None:
                self.insert(op, place[0], self.clusters[place[1]])
        return self

    def dump(self, describe: Callable[[Item], str] = str) -> str:
        lines = []
        for stage in range(self.stages):
            lines.append(f"stage {stage}")
            for op in (op for op, own in self.final_order() if own == stage):
                cluster = self.time(op)[1] if op in self.places else "-"
                lines.append(f"  cluster {cluster}: {describe(op)}")
        return "\n".join(lines)


def serialised(times: Sequence[tuple[int, float] | None]) -> Places:
    """From each op's stage and cluster as people give them, where only differences and order count."""
    given = [time for time in times if time is not None]
    first, last = min((stage for stage, _ in given), default=0), max((stage for stage, _ in given), default=0)
    ranks = {cluster: rank for rank, cluster in enumerate(sorted({cluster for _, cluster in given}))}
    places = tuple(None if time is None else (time[0] - first, ranks[time[1]]) for time in times)
    return Places(last - first + 1, len(ranks), places)
