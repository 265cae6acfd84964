"""Which plans to try for a kernel.

A judgement of what pays belongs here and not in the scheduler. A plan then keeps giving the same ops, so stored
schedules stay valid, and a search can overrule the judgement.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from treadle.abi.options import Options
from treadle.analysis.queries import holds_dot
from treadle.analysis.trips import likely_max_trips
from treadle.hardware.machine import Machine
from treadle.ir import Function
from treadle.ir.opcodes import LOOPS
from treadle.schedule.kernel import Plan
from treadle.schedule.scheduler import MIN_TRIPS_FOR_ROLES

_MAX_DEPTH = 16  # slots: each one lengthens the prologue, and more hide no more latency


def allowed(machine: Machine, options: Options) -> Plan:
    """Every mechanism that the chip has, and that the launch's options leave on."""
    off = set(options.without)
    room = (options.num_warps + machine.warpgroup) * machine.lanes <= machine.max_threads
    synchronised = options.launch_cooperative_grid or options.launch_pdl
    return Plan(
        depth=min(options.num_stages, _MAX_DEPTH),
        roles=machine.roles and room and not options.maxnreg and "roles" not in off,
        persistent="persistent" not in off and not synchronised, tma=machine.has_tma and "tma" not in off,
        overlap="overlap" not in off, turns="overlap" not in off, prefetch="prefetch" not in off,
    )  # fmt: skip


def preferred(function: Function, plan: Plan) -> Plan:
    """`plan`, less the mechanisms that would cost this kernel more than they gain."""
    loops = [op for op in function.walk() if op.opcode in LOOPS and holds_dot(op)]
    if plan.roles and loops and all(likely_max_trips(loop) < MIN_TRIPS_FOR_ROLES for loop in loops):
        reason = "the loops are short, and more resident blocks hide more than a producer would"
        function.decide(loops[0], "plan", "no producer", reason)
        return replace(plan, roles=False, depth=min(plan.depth, 2))
    return plan


def with_fallbacks(function: Function, plan: Plan) -> Iterator[Plan]:
    """Best first. Each gives up something that the one before needed registers for."""
    yield plan
    yield replace(plan, blocks=1)
    if any(op.opcode == "dot" for op in function.walk()):
        yield replace(plan, blocks=1, turns=False)
        yield replace(plan, blocks=1, overlap=False, prefetch=False)
    yield replace(plan, blocks=1, roles=False, overlap=False, prefetch=False)
