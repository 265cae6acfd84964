"""Builds exactly the plan that it is given, or refuses it as illegal. It weighs nothing."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from treadle.abi.binary import Code
from treadle.abi.options import Options
from treadle.abi.plan import GridPlan, Plan, Registers
from treadle.analysis.lockstep import combines_exactly
from treadle.compiler import pipeline
from treadle.errors import AssemblerRefusal, OutOfResources
from treadle.ir import Function, OpId, Space
from treadle.layout.reduction import tree_of
from treadle.memory.barriers import insert_barriers
from treadle.memory.buffers import Buffers
from treadle.passes.manager import dump, run_passes
from treadle.schedule.facts import KernelFacts, refusal
from treadle.schedule.grid import obstacle_to_sharing, warps_of_a_block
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
    _by_share: dict[GridPlan, PlanBuilder] = field(default_factory=dict)

    def with_share(self, share: GridPlan) -> PlanBuilder:
        """For blocks that have this share of the grid. It is asked of the builder for one program."""
        alone = self.facts
        if share == alone.share:
            return self
        if share not in self._by_share:
            if obstacle := obstacle_to_sharing(alone, share):
                raise refusal(alone.function, f"has {share}", obstacle)
            function, warps = self._packed_function(share) if share.packed > 1 else (alone.function, alone.warps)
            facts = KernelFacts(function, alone.machine, warps, alone.waived, share)
            self._by_share[share] = PlanBuilder(facts, self.target, self.options, self.source)
        return self._by_share[share]

    def _packed_function(self, share: GridPlan) -> tuple[Function, int]:
        """Each sum keeps the order that it has in one program."""
        function, warps = self.source.clone(), warps_of_a_block(self.facts.machine, self.facts.warps, share.packed)
        reductions = ([op for op in each.walk() if op.opcode == "reduce"] for each in (function, self.facts.function))
        for op, alone in zip(*reductions, strict=True):
            if not combines_exactly(op):
                op.attrs["tree"] = tree_of(alone)
            if "chained" in alone.attrs:
                op.attrs["chained"] = alone.attrs["chained"]
        run_passes(function, pipeline.packing(share.along, share.packed))
        run_passes(function, pipeline.layouts(self.facts.machine, self.options, warps, share.packed))
        run_passes(function, pipeline.numbering())
        return function, warps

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
