"""The schedule of one loop: a stage and a cluster for each op of its body.

An op in stage s works on the iteration that the ops of stage 0 began s steps ago. Within a step, ops run cluster by
cluster, and in source order inside a cluster.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.ir import Op


class Cluster:
    """Known only by its place in the schedule's list, so that others can be inserted around it."""

    __slots__ = ()


class Place(NamedTuple):
    stage: int
    cluster: Cluster


class LoopSchedule:
    def __init__(self, loop: Op, stages: int = 1) -> None:
        self.loop, self.stages = loop, stages
        (self.body,) = loop.blocks
        self.ops = self.body.ops[:-1]
        self.clusters: list[Cluster] = []
        self.places: dict[Op, Place] = {}
        self._position = {op: index for index, op in enumerate(self.ops)}
        self.carried = dict(zip(self.body.args[1:], self.body.yielded, strict=True))

    def cluster_at_front(self) -> Cluster:
        return self._new_cluster(0)

    def cluster_at_back(self) -> Cluster:
        return self._new_cluster(len(self.clusters))

    def cluster_before(self, member: Cluster) -> Cluster:
        return self._new_cluster(self.clusters.index(member))

    def _new_cluster(self, index: int) -> Cluster:
        self.clusters.insert(index, Cluster())
        return self.clusters[index]

    def insert(self, op: Op, stage: int, cluster: Cluster) -> None:
        self.places[op] = Place(stage, cluster)
        self.stages = max(self.stages, stage + 1)

    def insert_if_absent(self, op: Op, stage: int, cluster: Cluster) -> bool:
        absent = op not in self.places
        if absent:
            self.insert(op, stage, cluster)
        return absent

    def insert_minimum(self, op: Op, stage: int, cluster: Cluster) -> bool:
        """Keep the earlier of the old and the new place, and say whether that is the new one."""
        earlier = op not in self.places or (stage, self.clusters.index(cluster)) < self._time(op)[:2]
        if earlier:
            self.insert(op, stage, cluster)
        return earlier

    def producers(self, op: Op, through_carried: bool = False) -> list[Op]:
        """The ops of the body whose results `op` uses, in nested blocks too."""
        found = []
        for value in op.inputs():
            seen = set()
            while through_carried and value in self.carried and value not in seen:
                seen.add(value)
                value = self.carried[value]
            if value.op is not None and value.op in self._position:
                found.append(value.op)
        return found

    def upstream(self, op: Op, through_carried: bool = False) -> list[Op]:
        """The producers of `op`, theirs, and so on."""
        found = dict.fromkeys(self.producers(op, through_carried))
        work = list(found)
        for user in work:
            fresh = [source for source in self.producers(user, through_carried) if source not in found]
            found.update(dict.fromkeys(fresh))
            work += fresh
        return list(found)

    def insert_dependencies(
        self, op: Op, stage: int, cluster: Cluster, through_carried: bool = False, if_earlier: bool = False
    ) -> bool:
        """Give a place to all that `op` depends on; with `if_earlier`, also move what has a later one."""
        insert = self.insert_minimum if if_earlier else self.insert_if_absent
        work = [op]
        for user in work:
            work += [source for source in self.producers(user, through_carried) if insert(source, stage, cluster)]
        return len(work) > 1

    def insert_all_dependencies(self) -> None:
        for op in sorted(self.places, key=self._time):
            self.insert_dependencies(op, *self.places[op], if_earlier=True)

    def shrink_to_fit(self) -> None:
        used = [stage for stage, _ in self.places.values()] or [0]
        first = min(used)
        self.places = {op: Place(stage - first, cluster) for op, (stage, cluster) in self.places.items()}
        self.stages = max(used) - first + 1

    def split_cluster_before(self, op: Op) -> Cluster:
        """Move the ops ahead of `op` in its cluster to a new one just before. Returns `op`'s."""
        cluster = self.places[op].cluster
        ahead = [o for o in self.ops[: self._position[op]] if o in self.places and self.places[o].cluster is cluster]
        if ahead:
            front = self.cluster_before(cluster)
            self.places.update({other: Place(self.places[other].stage, front) for other in ahead})
        return cluster

    def _time(self, op: Op) -> tuple[int, int, int]:
        stage, cluster = self.places[op]
        return stage, self.clusters.index(cluster), self._position[op]

    def is_before(self, first: Op, second: Op) -> bool:
        """Whether `first` runs before `second`, for one and the same iteration."""
        return self._time(first) < self._time(second)

    def in_earlier_cluster(self, first: Op, second: Op) -> bool:
        return self._time(first)[1] < self._time(second)[1]

    def in_same_cluster(self, first: Op, second: Op) -> bool:
        return self.places[first].cluster is self.places[second].cluster

    def final_order(self) -> list[tuple[Op, int]]:
        """Every op with its stage, as the steady loop runs them. One with no place comes last, in the last stage."""
        placed = sorted(self.places, key=lambda op: self._time(op)[1:])
        rest = [(op, self.stages - 1) for op in self.ops if op not in self.places]
        return [(op, self.places[op].stage) for op in placed] + rest

    def serialise(self) -> dict[str, Any]:
        places = [list(self._time(op)[:2]) if op in self.places else None for op in self.ops]
        return {"stages": self.stages, "clusters": len(self.clusters), "places": places}

    @staticmethod
    def read_back(loop: Op, data: dict[str, Any]) -> LoopSchedule:
        schedule = LoopSchedule(loop, data["stages"])
        schedule.clusters = [Cluster() for _ in range(data["clusters"])]
        for op, place in zip(schedule.ops, data["places"], strict=True):
            if place is not None:
                schedule.insert(op, place[0], schedule.clusters[place[1]])
        return schedule

    def dump(self) -> str:
        lines = []
        for stage in range(self.stages):
            lines.append(f"stage {stage}")
            for op, own in self.final_order():
                if own == stage:
                    cluster = self._time(op)[1] if op in self.places else "-"
                    lines.append(f"  cluster {cluster}: {op.opcode} at {op.span}")
        return "\n".join(lines)
