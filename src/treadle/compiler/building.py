"""Builds exactly the plan that it is given, or refuses it as illegal. It weighs nothing."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from treadle.abi.binary import Code
from treadle.abi.options import Options
from treadle.abi.plan import Plan, Registers
from treadle.compiler import pipeline
from treadle.errors import AssemblerRefusal, OutOfResources
from treadle.ir import Function, OpId, Space
from treadle.memory.barriers import insert_barriers
from treadle.memory.buffers import Buffers
from treadle.passes.manager import dump, run_passes
from treadle.schedule.facts import KernelFacts
from treadle.schedule.scheduling import Scheduling
from treadle.schedule.steps import word_for
from treadle.schedule.validation import validate
from treadle.targets.base import Module, Scheduled, Target


@dataclass(frozen=True)
class Built:
    builder: PlanBuilder
    plan: Plan[OpId]
    scheduling: Scheduling
    buffers: Buffers
    shared_bytes: int
    module: Module
    code: Code

    def with_registers(self, registers: Registers) -> Built | None:
        try:
            code = self.module.assemble(registers)
        except AssemblerRefusal:  # one instruction needs more
            return None
        return self.builder.remembered(replace(self, plan=self.plan._replace(registers=registers), code=code))


@dataclass
class PlanBuilder:
    facts: KernelFacts
    target: Target
    options: Options
    source: Function  # one program, before its layouts
    _built: dict[Plan[OpId], Built] = field(default_factory=dict)

    def restructured(self, plan: Plan[OpId]) -> Scheduling:
        validate(plan, self.facts)
        scheduling = Scheduling(self.facts, plan)
        run_passes(scheduling.function, pipeline.restructuring(scheduling))
        return scheduling

    def build(self, plan: Plan[OpId]) -> Built:
        if plan in self._built:
            return self._built[plan]
        scheduling = self.restructured(plan)
        function = scheduling.function
        run_passes(function, pipeline.pipelining(scheduling))
        dump(function.name, "loops.txt", partial(_describe_loops, scheduling))
        buffers = Buffers(function, plan.roles)
        shared_bytes = self._packed(buffers, Space.SHARED)
        self._packed(buffers, Space.TENSOR)
        barriers = partial(insert_barriers, buffers=buffers, guards=scheduling.guards, waived=self.facts.waived)
        run_passes(function, [barriers])
        module = self.target.lower(Scheduled(function, plan, buffers, self.options, self.facts.waived))
        return self.remembered(
            Built(self, plan, scheduling, buffers, shared_bytes, module, module.assemble(plan.registers))
        )

    def _packed(self, buffers: Buffers, space: Space) -> int:
        size, capacity = buffers.pack(space), self.facts.machine.capacity(space)
        if size > capacity:
            raise OutOfResources(size, capacity, f"{space.value} memory", buffers.users_of(space))
        return size

    def remembered(self, built: Built) -> Built:
        return self._built.setdefault(built.plan, built)


def _describe_loops(scheduling: Scheduling) -> str:
    return "\n".join(
        f"the loop at {schedule.loop.span}, in the role {role.name}\n"
        f"{schedule.dump(lambda op: f'{word_for(op)} at {op.span}')}\n"
        for role, schedule in scheduling.loops
    )
