"""The schedule of one loop of the IR: a placement of its body's ops, which knows what each depends on."""

from __future__ import annotations

from treadle.ir import Op
from treadle.schedule.placement import Cluster, Placement


class LoopSchedule(Placement[Op]):
    def __init__(self, loop: Op, stages: int = 1) -> None:
        self.loop = loop
        (self.body,) = loop.blocks
        self.batch = loop.attrs.get("batch", 1)  # trips that go through each stage together, if more than 1
        super().__init__(self.body.ops[:-1], stages)
        self.carried = dict(zip(self.body.args[1:], self.body.yielded, strict=True))

    def of_kind(self, *opcodes: str) -> list[Op]:
        return [op for op in self.ops if op.opcode in opcodes]

    def producers(self, op: Op, through_carried: bool = False) -> list[Op]:
        """The ops of the body whose results `op` uses, in nested blocks too."""
        found = []
        for value in op.inputs():
            seen = set()
            while through_carried and value in self.carried and value not in seen:
                seen.add(value)
                value = self.carried[value]
            if value.op is not None and value.op in self.position:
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
        for op in sorted(self.places, key=lambda op: (self.time(op), self.position[op])):
            self.insert_dependencies(op, *self.places[op], if_earlier=True)
