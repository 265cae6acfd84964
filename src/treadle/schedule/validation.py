"""Refuses a plan whose parts do not fit together. Whether each part is legal is checked where it is applied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from treadle.abi.plan import Plan
from treadle.hardware.occupancy import REGISTER_STEP
from treadle.ir import OpId
from treadle.schedule.facts import IllegalPlan, KernelFacts

_REALLOCATABLE = range(24, 257, REGISTER_STEP)  # what `setmaxnreg` takes


def validate(plan: Plan[OpId], facts: KernelFacts) -> None:
    rules = (
        _faults_of_roles,
        _faults_of_registers,
        _faults_of_rings,
        _faults_of_issuers,
        _faults_of_ops,
        _faults_of_grid,
    )
    for rule in rules:
        for fault in rule(plan, facts):
            raise IllegalPlan(f"the plan {fault}", facts.function.span)


def _faults_of_roles(plan: Plan[OpId], facts: KernelFacts) -> Iterator[str]:
    machine, names, first_warp = facts.machine, {role.name for role in plan.roles}, 0
    if not 1 <= len(plan.roles) <= machine.max_roles or len(names) < len(plan.roles):
        yield f"has {len(plan.roles)} roles, but {machine.name} takes 1 to {machine.max_roles}, each with its own name"
    if plan.roles[0].warps != facts.warps or (len(plan.roles) == 1 and plan.warps != facts.warps):
        yield f"has other computing warps than the {facts.warps} that the layouts are for"
    for role in plan.roles:
        # The low bits of a warp's number then count within its role.
        is_aligned = role.warps > 0 and role.warps.bit_count() == 1 and role.first_warp % role.warps == 0
        if role.first_warp != first_warp or not is_aligned or role.reserved < role.warps:
            rule = "each role has a power of two of warps, starts at a multiple of that, and follows the last"
            yield f"has {role.warps} warps in the role {role.name}, but {rule}"
        first_warp += role.reserved
    if plan.warps > machine.max_warps:
        yield f"has {plan.warps} warps, but a block cannot have so many"


def _faults_of_registers(plan: Plan[OpId], facts: KernelFacts) -> Iterator[str]:
    """A role that asks for registers which no other gives up would wait for ever."""
    machine, (limit, by_role, _, accumulator_file) = facts.machine, plan.registers
    if accumulator_file and not machine.has_accumulator_file:
        yield "uses accumulation registers, but its waves have none"
    if not by_role:
        return
    if (
        len(by_role) != len(plan.roles)
        or len(by_role) == 1
        or any(role.reserved % machine.warpgroup for role in plan.roles)
    ):
        yield "reallocates registers, but that takes several roles of whole warpgroups, and a number for each"
    if any(count not in _REALLOCATABLE for count in (limit, *by_role)):
        yield "reallocates registers, but each number must then be a multiple of 8 from 24 to 256"
    taken = sum(count * role.reserved for count, role in zip(by_role, plan.roles, strict=True))
    if not taken <= limit * plan.warps <= machine.registers_per_sm // machine.lanes:
        yield "gives its roles more registers than the block has, or the block more than an SM has"


def _faults_of_rings(plan: Plan[OpId], facts: KernelFacts) -> Iterator[str]:
    names = [role.name for role in plan.roles]
    for ring in plan.rings:
        if ring.slots < 1 or ring.producer not in names:
            yield f"has a ring of {ring.slots} slots that {ring.producer} fills, but needs slots and one of its roles"
    if any(load.ring not in range(len(plan.rings)) for load in plan.ring_loads):
        yield "sends a load through a ring that it does not have"
    if any(loop.role not in names for loop in plan.loops):
        yield "has a loop in a role that it does not have"


def _faults_of_issuers(plan: Plan[OpId], facts: KernelFacts) -> Iterator[str]:
    computing, issuers = plan.roles[0].name, {each.role for each in plan.issued_loops}
    idle = {role.name for role in plan.roles[1:] if role.warps == 1} - {ring.producer for ring in plan.rings}
    if not issuers <= idle or any(each.slots < 1 for each in plan.issued_loops):
        yield "has another role start dots, but that takes a slot, and a role of one warp that fills no ring"
    if len({each.loop for each in plan.issued_loops}) < len(plan.issued_loops):
        yield "has two ways to start the dots of one loop"
    for ring in plan.rings:
        if ring.consumer != computing and (ring.consumer not in issuers or ring.producer == computing):
            yield f"has {ring.consumer} empty a ring, but that role must start dots, and a producer fill the ring"


def _faults_of_ops(plan: Plan[OpId], facts: KernelFacts) -> Iterator[str]:
    loads = [*(load.op for load in plan.ring_loads), *plan.staged_loads]
    stores = [store.op for store in plan.tma_stores]
    loops = {*(each.loop for each in plan.loops), *(each.loop for each in plan.issued_loops)}
    for opcode, keys in ("load", loads), ("store", stores), ("for", loops):
        for key, count in Counter(keys).items():
            op = facts.ops.get(key)
            if op is None or op.opcode != opcode or (opcode != "for" and not op.operands[0].shape):
                yield f"takes for a `{opcode}` of tiles something that is none"
            elif count > 1:
                yield f"has two ways for the {opcode} at {op.span}"
    if not set(plan.direct_loads) <= set(plan.staged_loads):
        yield "has a load go straight to shared memory, but does not stage it"
    if plan.direct_slots < 2:
        yield "gives the loads that go straight to shared memory fewer than 2 slots"
    if plan.hoisted_loads and loads:
        yield "starts loads early, but that is only for kernels whose loads go straight to registers"
    staging = plan.staged_loads or any(loop.recipe or loop.read_ahead for loop in plan.loops)
    if staging and not facts.machine.stages_operands:
        yield f"stages operands through registers, but {facts.machine.name} does not"


def _faults_of_grid(plan: Plan[OpId], facts: KernelFacts) -> Iterator[str]:
    if plan.blocks_per_sm < 1:
        yield "has no blocks on an SM"
    if plan.grid.persistent and facts.machine.stages_operands:
        yield f"has a persistent grid, but the back end for {facts.machine.name} has none"
    if plan.grid.share != facts.share:
        yield "gives a block other programs than the layouts are for"
    if plan.grid.programs_per_block != (1, 1, 1) and (plan.grid.persistent or plan.grid.reversed_axes):
        yield "gives a block several neighbouring programs, which a persistent or reversed grid cannot"
    if not set(plan.grid.reversed_axes) <= {0, 1, 2}:
        yield "reverses an axis that grids do not have"
