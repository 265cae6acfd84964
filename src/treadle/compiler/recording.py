"""Writes down what the compiler made of a kernel, while the scheduled IR is still at hand."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING

from treadle.abi.summary import Allocation, LoopOutline, Outline, RoleOutline
from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import ACCESSES
from treadle.analysis.trips import max_trips
from treadle.compiler import resources
from treadle.hardware.machine import Machine
from treadle.ir import Decision, Effect, Function, Op, effect_of
from treadle.layout.rules import registers_of
from treadle.lower.accesses import vectors
from treadle.schedule import lookahead, steps
from treadle.schedule.kernel import Plan, Ring
from treadle.schedule.loop import LoopSchedule
from treadle.targets.base import Code

if TYPE_CHECKING:
    from treadle.compiler.drafts import Draft


def outline(draft: Draft, code: Code, machine: Machine, widths: tuple[int, ...], hint: str) -> Outline:
    function, schedule, buffers, shared_bytes = draft.function, draft.schedule, draft.buffers, draft.shared_bytes
    top, position = function.body.ops[0], buffers.position
    computing = top.blocks[0] if top.opcode == "roles" else function.body
    length = position[computing.ops[-1]]
    slots = {buffer: owner.depth for owner, buffer in buffers.of.items() if isinstance(owner, Ring)}
    registers = draft.budget.by_role or (code.registers,) * len(schedule.roles)
    threads = schedule.warps * machine.lanes
    blocks = {"threads": min(resources.blocks_by_memory(machine, 0, threads), machine.blocks_per_sm)}
    if shared_bytes:
        blocks["shared memory"] = resources.blocks_by_memory(machine, shared_bytes, threads)
    if code.registers:
        blocks["registers"] = resources.blocks_by_registers(machine, code.registers, schedule.warps)
    return Outline(
        plan=(*asdict(schedule.plan).items(), *[("hint", hint)] * bool(hint)),
        widths=widths,
        grid=schedule.grid,
        roles=tuple(RoleOutline(r.name, r.warps, count) for r, count in zip(schedule.roles, registers, strict=True)),
        loops=tuple(
            LoopOutline(loop.loop.span, role.name, steps.steps_of(loop))
            for role, loop in schedule.loops
            if steps.has_lasting_names(loop.loop)
        ),
        buffers=tuple(
            Allocation(b.name, b.span, b.offset, b.bytes, slots.get(b, 1), min(b.first, length), min(b.last, length))
            for b in buffers.all()
        ),
        length=length,
        stretches=tuple(
            (op.span, position[op], position[op.blocks[0].ops[-1]])
            for op in computing.walk()
            if op.opcode == "for" and steps.has_lasting_names(op)
        ),
        blocks=tuple(blocks.items()),
    )


def record_loads(function: Function, schedule: LoopSchedule, plan: Plan, ordering: AliasAnalysis) -> None:
    """Say how far ahead of its users each plain load of a tile runs in this schedule, or what holds it back."""
    if not steps.has_lasting_names(schedule.loop):
        return
    stages = dict(schedule.final_order())
    loads = [op for op in schedule.ops if op.opcode == "load" and op.result.shape]
    users_of = defaultdict(list)
    for op in schedule.ops:
        for value in op.inputs():
            users_of[value].append(op)
    for load in loads:
        users = (stages[op] for op in users_of[load.result])
        if lead := min(users, default=stages[load]) - stages[load]:
            function.decide(load, "prefetch", f"{lead} iteration{'s' * (lead > 1)} ahead, in registers")
            continue
        hinted = any(op.opcode == "prefetch" and op.span == load.span for op in schedule.ops)
        choice = "only into the cache, in small launches" if hinted else "none"
        if reason := lookahead.obstacle_to_loading_early(schedule, load, ordering):
            function.decide(load, "prefetch", choice, reason, _how_to_free(load, schedule.loop, ordering))
        else:
            function.decide(load, "prefetch", choice, _why_not_early(load, schedule.loop, plan))


def _why_not_early(load: Op, loop: Op, plan: Plan) -> str:
    if not plan.prefetch:
        return "the plan has no prefetch"
    if (trips := max_trips(loop)) and trips < lookahead.MIN_TRIPS_TO_PREFETCH:
        return f"the loop runs at most {trips} times"
    if lookahead.sweeps_a_row(loop):
        return "the loop sweeps a row, and the programs of other rows hide its wait"
    if load.attrs["access"].realigned:
        return "shifting it into place would wait for it"
    return f"it could, but would hold {registers_of(load.result)} more registers of each thread"


def _how_to_free(load: Op, loop: Op, ordering: AliasAnalysis) -> str:
    blocker = ordering.obstacle(load, ordering.inside(loop))
    if blocker is None or Effect.FENCE in effect_of(load):
        return ""
    if Effect.FENCE in ordering.effects[blocker]:
        return f"move that {blocker.opcode} out of the loop"
    if ordering.roots.get(load) is None or ordering.roots.get(blocker) is None:
        return "pass the pointers as arguments: one that is read from memory may point anywhere"
    return "read and write through different arguments, whose memory does not overlap"


def record_ways(function: Function) -> None:
    """Say by what means each tile moves, now that the rings have taken over some loads and conversions."""
    for op in function.walk():
        if op.opcode == "ring_push":
            depth, means = op.attrs["ring"].depth, "copy engine" if "box" in op.attrs else "asynchronous copies"
            function.decide(op, "way", means, f"into a ring of {depth} slot{'s' * (depth > 1)}")
        elif op.opcode == "copy_out":
            function.decide(op, "way", "copy engine", "from a staging buffer, in the background")
        elif op.opcode in ACCESSES and "access" in op.attrs:
            most, size = op.attrs["access"].vector, op.operands[2].dtype.bytes
            held = len(vectors(op, op.attrs.get("layout"), most)[0])
            narrower = f"{held * size} bytes at a time, since a thread holds no more neighbours in this layout"
            function.decide(op, "way", "plain", narrower if held < most else "")
        elif op.opcode == "convert" and "plan" in op.attrs:
            across = op.operands[0].layout.warps != op.result.layout.warps
            choice = f"{op.result.type} through shared memory, {'across' if across else 'within'} warps"
            maker = op.operands[0].op
            made = f"the {maker.opcode} at line {maker.span.line}" if maker and maker.span else "the last iteration"
            function.decide(op, "conversion", choice, f"{made} leaves it in other threads than need it here")


def too_deep(function: Function, plan: Plan, size: int, machine: Machine) -> Decision:
    choice = f"a depth below {plan.depth}" if plan.frugal else "less scratch memory, and more barriers"
    reason = (
        f"a depth of {plan.depth} would take {size} bytes of shared memory, and there are {machine.shared_per_block}"
    )
    return Decision(function.span, "plan", choice, reason)


def rejected(plan: Plan) -> str:
    mechanisms = [name for name, value in asdict(plan).items() if value is True]
    return f"gave up on depth {plan.depth}{' with ' * bool(mechanisms)}{', '.join(mechanisms)}"


def record_spills(function: Function, code: Code, could_use_more_warps: bool) -> None:
    """Blame the tile that takes the most registers where the most are taken."""
    # Tiles count where they must be whole. Arithmetic goes a piece at a time.
    peak, live = resources.fullest(function.body, "reduce", "scan", "dot", "dot_start", "for", "while", "convert")
    tiles = sorted((value for value in live if value.op), key=lambda v: (v.op.span or (), v.name) if v.op else ())
    worst = max(tiles, key=lambda value: (registers_of(value), bool(value.name)), default=None)
    culprit, reason = Op("kernel", span=function.span), f"a thread has {code.registers} registers"
    if worst and worst.op:
        culprit, name = worst.op, f"`{worst.name}`" if worst.name else "this tile"
        own = registers_of(worst)
        reason += f", and {name} takes {own}{f' of the {peak} that the live tiles need' * (peak > own)}"
    advice = f"use {'more warps (num_warps), or ' * could_use_more_warps}smaller tiles"
    function.decide(culprit, "spills", f"{code.spills} bytes", reason, advice)
