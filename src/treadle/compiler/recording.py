"""Writes down what the compiler made of a kernel, while the scheduled IR is still at hand."""

from __future__ import annotations

from collections.abc import Set

from treadle.abi.binary import Binary
from treadle.abi.contract import Contract, Guard
from treadle.abi.summary import Allocation, LoopSummary, RoleSummary, ScheduleSummary
from treadle.analysis.queries import ACCESSES
from treadle.compiler.building import Built
from treadle.compiler.entries import access_bytes
from treadle.hardware import occupancy
from treadle.ir import Function, Op, Space, format_function
from treadle.lower.accesses import vectors
from treadle.planner.choice import Choice
from treadle.schedule import steps
from treadle.schedule.roles import bodies_of


def binary_of(built: Built, choice: Choice, more_guards: Set[Guard] = frozenset()) -> Binary:
    facts, plan, code, function = built.builder.facts, built.plan, built.code, built.scheduling.function
    _record_ways(function)
    overlaps = sorted(guard.parameters for guard in built.scheduling.guards | more_guards)
    contract = Contract(
        tensor_maps=code.tensor_maps,
        disjoint=tuple((first, second) for first, second in overlaps),
        reach=code.reach,
        resident_blocks=plan.blocks_per_sm if plan.grid.persistent else 0,
        programs_per_block=plan.grid.programs_per_block,
        is_dependent=plan.grid.dependent,
    )
    return Binary(
        name=function.name,
        target=facts.machine.name,
        parameters=tuple(value.dtype.name for value in built.builder.source.params),
        assembly=code.assembly,
        image=code.image,
        threads=plan.warps * facts.machine.lanes,
        shared_bytes=built.shared_bytes,
        registers=code.registers,
        spills=code.spills,
        contract=contract,
        decisions=list(dict.fromkeys([*function.decisions, *choice.notes, *code.decisions])),
        listings={"scheduled": format_function(function), **code.listings},
        scales=choice.scales,
        summary=_summary(built, choice),
    )


def _summary(built: Built, choice: Choice) -> ScheduleSummary:
    facts, plan, position = built.builder.facts, built.plan, built.buffers.position
    _, computing = bodies_of(built.scheduling.function, plan.roles)[0]
    length = position[computing.ops[-1]]
    registers = plan.registers.by_role or (built.code.registers,) * len(plan.roles)
    slots = {built.buffers.of[ring]: ring.slots for ring in built.buffers.rings}
    innermost = [op for op in computing.walk() if op.opcode == "for" and steps.has_lasting_names(op)]
    return ScheduleSummary(
        settings=choice.settings,
        runners_up=choice.runners_up,
        plan=plan.renamed(int),
        sites=tuple((steps.source_word(op), op.span) for op in facts.ops.values()),
        failures=tuple(sorted(guard.describe([p.name for p in facts.function.params]) for guard in facts.waived)),
        widths=access_bytes(built.builder.source),
        roles=tuple(RoleSummary(r.name, r.warps, count) for r, count in zip(plan.roles, registers, strict=True)),
        loops=tuple(
            LoopSummary(schedule.loop.span, role.name, steps.steps_of(schedule), schedule.batch)
            for role, schedule in built.scheduling.loops
            if steps.has_lasting_names(schedule.loop)
        ),
        buffers=tuple(
            Allocation(b.name, b.span, b.offset, b.bytes, slots.get(b, 1), min(b.first, length), min(b.last, length))
            for b in built.buffers.all()
            if b.space is Space.SHARED
        ),
        length=length,
        stretches=tuple((op.span, position[op], position[op.blocks[0].ops[-1]]) for op in innermost),
        blocks=tuple(_blocks_by_resource(built).items()),
    )


def _blocks_by_resource(built: Built) -> dict[str, int]:
    machine, warps = built.builder.facts.machine, built.plan.warps
    blocks = {"threads": min(occupancy.blocks_by_threads(machine, warps), machine.blocks_per_sm)}
    if built.shared_bytes:
        blocks["shared memory"] = occupancy.blocks_by_memory(machine, built.shared_bytes, warps)
    if allocated := built.buffers.tensor_allocation():
        blocks["tensor memory"] = occupancy.blocks_by_tensor_memory(machine, allocated)
    if built.code.registers:
        blocks["registers"] = occupancy.blocks_by_registers(machine, built.code.registers, warps)
    return blocks


def _record_ways(function: Function) -> None:
    """Say by what means each tile moves, now that the rings have taken over some loads and conversions."""
    for op in function.walk():
        if op.opcode == "ring_push":
            slots, means = op.attrs["ring"].slots, "copy engine" if "box" in op.attrs else "asynchronous copies"
            function.decide(op, "way", means, f"into a ring of {slots} {'slot' if slots == 1 else 'slots'}")
        elif op.opcode == "copy_out":
            function.decide(op, "way", "copy engine", "from a staging buffer, in the background")
        elif op.opcode in ACCESSES and "access" in op.attrs:
            function.decide(op, "way", "plain", _why_narrower(op))
        elif "conversion" in op.attrs:
            source, maker = op.operands[0], op.operands[0].op
            reach = "within" if source.register_layout.warps == op.result.register_layout.warps else "across"
            made = f"the {maker.opcode} at line {maker.span.line}" if maker and maker.span else "the last iteration"
            choice = f"{op.result.type} through shared memory, {reach} warps"
            function.decide(op, "conversion", choice, f"{made} leaves it in other threads than need it here")


def _why_narrower(access: Op) -> str:
    widest = access.attrs["access"].vector
    held = len(vectors(access, access.attrs.get("layout"), widest)[0])
    if held == widest:
        return ""
    size = held * access.operands[2].dtype.bytes
    return f"{size} bytes at a time, since a thread holds no more neighbours in this layout"
