"""Splits a kernel into roles. The first computes, and each other one fills some of the rings, or starts dots.

Each role gets a copy of the kernel, of which only what it needs is left. A producer so keeps the loops, the branches
and the arithmetic of addresses, and repeats the scalar loads that those depend on.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from treadle.abi.contract import Guard
from treadle.analysis.queries import VIEWS, behind, blocks_in, deciders_of, is_arithmetic, releases
from treadle.analysis.threads import counts_warps
from treadle.ir import Block, Builder, Effect, Function, Op, effect_of
from treadle.ir.opcodes import CONTROL
from treadle.ir.records import Role
from treadle.layout.conversions import lay_out_block
from treadle.passes.dead_code import has_effect, remove_dead_ops
from treadle.schedule.facts import KernelFacts, Obstacle, refusal
from treadle.schedule.scheduling import Scheduling


class Production(NamedTuple):
    """What it takes for a producer to make a load."""

    guards: set[Guard]
    repeated: set[Op]  # the loads that it must make too


def obstacle_to_producers(facts: KernelFacts) -> Obstacle | None:
    if not facts.machine.has_roles:
        return Obstacle("the chip's warps cannot take different roles")
    if assembly := counts_warps(facts.function):
        return Obstacle(f"the assembly at {assembly.span} would see the producer's warps")
    return None


def production_of(load: Op, facts: KernelFacts) -> Production | Obstacle:
    """Safe because a producer, which runs ahead of the computing warps or behind them, passes no access that it may
    meet: the launch keeps their parameters apart. And it works out addresses only by ops that give any warps the same.
    """
    aliasing = facts.aliasing
    if blocker := aliasing.obstacle(load, aliasing.before(load)):
        return Obstacle(f"it must stay behind the {blocker.opcode} at {blocker.span}")
    production = Production(aliasing.passing(load, aliasing.before(load)), set())
    deciders = [value for op in facts.nesting[load] for value in deciders_of(op)]
    sources = {value.op for value in facts.flow.upstream([*load.operands, *deciders])}
    writes = [other for other, effect in aliasing.effects.items() if effect is not Effect.READ]
    for op in (op for op in facts.nesting if op in sources):
        if op.opcode == "load" and effect_of(op) is Effect.READ:
            # The producer may make it late, when a release has already told others that it is done.
            if blocker := aliasing.obstacle(op, writes) or next(filter(releases, aliasing.after(op)), None):
                return Obstacle(
                    f"its address comes from a load that cannot pass the {blocker.opcode} at {blocker.span}"
                )
            production.guards.update(aliasing.passing(op, writes))
            production.repeated.add(op)
        elif op.opcode not in CONTROL and not _gives_same_bits_anywhere(op):
            return Obstacle(f"its address depends on the {op.opcode.removesuffix('_start')} at {op.span}")
    return production


def _gives_same_bits_anywhere(op: Op) -> bool:
    """Whether `op` is cheap, and its result does not depend on the layout."""
    if op.opcode in ("reduce", "scan"):
        return not any(value.dtype.is_float for value in op.operands)
    return is_arithmetic(op) or op.opcode in ("convert", "program_id", "num_programs", "join", "split")


def split_roles(function: Function, scheduling: Scheduling) -> None:
    """With more than one role, the function then is one `roles` op."""
    computing, *others = scheduling.plan.roles
    if not others:
        return
    _check_production(scheduling)
    bodies = [Block((), function.body.ops)]
    issuers = {each.role for each in scheduling.plan.issued_loops}
    for role in others:
        bodies.append(bodies[0].clone({}))
        remove_dead_ops(bodies[-1], partial(_is_run_by, role))
        if role.name not in issuers:  # which hold no tiles
            _forget_layouts(bodies[-1])
            lay_out_block(function, bodies[-1], scheduling.facts.machine, role.warps)
    remove_dead_ops(bodies[0], lambda op: has_effect(op) and _role_of(op) in (None, computing))
    builder = Builder(Block(function.params), function.span)
    builder.op("roles", blocks=bodies, roles=scheduling.plan.roles)
    builder.op("yield")
    function.body = builder.block


def bodies_of(function: Function, roles: Sequence[Role]) -> list[tuple[Role, Block]]:
    top = function.body.ops[0]
    return list(zip(roles, top.blocks if top.opcode == "roles" else [function.body], strict=True))


def _role_of(op: Op) -> Role | None:
    """Of an op that fills a ring or empties it, and of a dot that reads one."""
    if op.opcode == "dot_start" and (wait := behind(op.operands[0], *VIEWS).made_by("ring_wait")):
        op = wait
    if "ring" not in op.attrs:
        return None
    return op.attrs["ring"].consumer if op.opcode in ("ring_wait", "ring_release") else op.attrs["ring"].producer


def _is_run_by(role: Role, op: Op) -> bool:
    return _role_of(op) == role


def _check_production(scheduling: Scheduling) -> None:
    facts, plan = scheduling.facts, scheduling.plan
    if obstacle := obstacle_to_producers(facts):
        raise refusal(facts.function, "has a producer", obstacle)
    in_rings = {facts.ops[load.op] for load in plan.ring_loads}
    for load in plan.ring_loads:
        if plan.rings[load.ring].producer == plan.roles[0].name:
            continue
        production = production_of(facts.ops[load.op], facts)
        if isinstance(production, Production) and production.repeated & in_rings:
            production = Obstacle("its address comes from a load that goes through a ring")
        if isinstance(production, Obstacle):
            raise refusal(facts.ops[load.op], "has a producer make this load", production)
        scheduling.guards |= production.guards


def _forget_layouts(body: Block) -> None:
    for op in body.walk():
        op.attrs.pop("layout", None)
        if op.opcode == "convert":
            op.opcode = "hint"
    for block in blocks_in(body):
        for value in (*block.args, *(value for op in block.ops for value in op.results)):
            value.layout = None
