"""Pipelines each loop as its plan says: adds its ops, has the checker prove their places, and expands it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from treadle.abi.plan import LoopPlan
from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import blocks_in, holds_dot, uses_tensor_memory
from treadle.ir import Block, Function, Op, OpId
from treadle.ir.records import Role
from treadle.schedule import staging
from treadle.schedule.checker import check
from treadle.schedule.expander import expand, name_carried_values
from treadle.schedule.facts import Obstacle, refusal
from treadle.schedule.grid import is_over_programs
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.roles import bodies_of
from treadle.schedule.scheduling import Scheduling

TURN = ("turn_take", "turn_give")
MAX_BATCH = 32


class LoopSite(NamedTuple):
    role: Role
    block: Block  # that holds the loop
    loop: Op


def loop_sites(scheduling: Scheduling) -> Iterator[LoopSite]:
    """Inner loops first, since their prologues become ops of the loop around them."""
    for role, body in bodies_of(scheduling.function, scheduling.plan.roles):
        for block in list(blocks_in(body)):
            for loop in [op for op in block.ops if op.opcode == "for" and not is_over_programs(op)]:
                yield LoopSite(role, block, loop)


def aliasing_in(loop: Op, scheduling: Scheduling) -> AliasAnalysis:
    return AliasAnalysis(Block(ops=[loop]), scheduling.facts.waived)


def pipeline_loops(function: Function, scheduling: Scheduling) -> None:
    """A loop that the plan does not list runs in source order."""
    plans = {(plan.role, plan.loop): plan for plan in scheduling.plan.loops}
    for site in loop_sites(scheduling):
        key = site.loop.attrs["id"]
        plan = plans.get((site.role.name, key)) or LoopPlan(key, site.role.name)
        add_planned_ops(site, plan, scheduling)
        schedule = LoopSchedule(site.loop)
        pipeline(site, schedule.read_back(plan.places) if plan.places else schedule, scheduling)
        if schedule.batch > 1:
            function.decide(site.loop, "pipeline", f"{schedule.stages} stages, in batches of {schedule.batch} trips")
        elif schedule.stages > 1 or schedule.of_kind("ring_wait"):
            function.decide(site.loop, "pipeline", f"{schedule.stages} stages in the role {site.role.name}")


def add_planned_ops(site: LoopSite, plan: LoopPlan[OpId], scheduling: Scheduling) -> None:
    loop, (body,) = site.loop, site.loop.blocks
    if plan.recipe:
        loop.attrs["recipe"] = plan.recipe
    if plan.batch != 1:
        if obstacle := obstacle_to_batches(loop, plan.batch):
            raise refusal(loop, f"has batches of {plan.batch} trips here", obstacle)
        loop.attrs["batch"] = plan.batch
    staging.read_ahead(body, plan)
    staging.mark_speculative(body, plan.speculative)
    if plan.turn:
        _add_turn(site, plan.turn, scheduling)
    for load in (_own_op(loop, key, "load") for key in plan.cache_hints):
        if not scheduling.facts.machine.has_cache_hints or not load.result.shape:
            raise refusal(load, "hints this load to the cache", Obstacle("only NVIDIA's chips can, and only for tiles"))
        hint = Op("prefetch", load.operands, attrs=load.attrs.copy(), span=load.span)
        hint.attrs["max_warps_per_sm"] = scheduling.plan.cache_hint_warps
        body.ops.insert(body.ops.index(load), hint)
    name_carried_values(loop)


def obstacle_to_batches(loop: Op, trips: int) -> Obstacle | None:
    if trips.bit_count() != 1 or not 1 < trips <= MAX_BATCH:
        return Obstacle(f"a batch is a power of two, up to {MAX_BATCH}")
    if holds_dot(loop) or any("ring" in op.attrs for op in loop.walk()):
        return Obstacle("that is for loops with no dots and no rings")
    return None


def _add_turn(site: LoopSite, dots: tuple[OpId, ...], scheduling: Scheduling) -> None:
    ops = site.loop.blocks[0].ops
    first, last = (_own_op(site.loop, key, "dot_start") for key in (dots[0], dots[-1]))
    if uses_tensor_memory(first):
        raise refusal(first, "has turns here", Obstacle("one warp starts these dots for all"))
    if site.role.warps <= scheduling.facts.machine.warpgroup or ops.index(last) < ops.index(first):
        raise refusal(first, "has turns here", Obstacle("they take several warpgroups, and dots in source order"))
    ops.insert(ops.index(first), Op("turn_take", span=first.span))
    ops.insert(ops.index(last) + 1, Op("turn_give", span=last.span))


def remove_turn(loop: Op) -> None:
    loop.blocks[0].ops = [op for op in loop.blocks[0].ops if op.opcode not in TURN]


def _own_op(loop: Op, key: OpId, opcode: str) -> Op:
    for op in loop.blocks[0].ops:
        if op.opcode == opcode and op.attrs["id"] == key:
            return op
    raise refusal(loop, f"names a {opcode} of this loop", Obstacle("the loop has none such at its own level"))


def pipeline(site: LoopSite, schedule: LoopSchedule, scheduling: Scheduling) -> None:
    """Put the expanded loop in the loop's place."""
    scheduling.guards |= check(schedule, aliasing_in(site.loop, scheduling))
    scheduling.loops.append((site.role, schedule))
    ops, results = expand(schedule)
    position = site.block.ops.index(site.loop)
    site.block.ops[position : position + 1] = ops
    later = Block(ops=site.block.ops[position + len(ops) :])
    later.substitute(dict(zip(site.loop.results, results, strict=True)))
