"""What one program asks of the chip, whatever its plan. The cost model sees nothing else of a kernel."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from treadle.analysis.liveness import fullest
from treadle.analysis.queries import ACCESSES, holds_dot
from treadle.analysis.trips import fixed_trips, max_trips
from treadle.ir import OPCODES, Op, Value
from treadle.ir.opcodes import LOOPS
from treadle.layout.movement import stays_in_thread
from treadle.layout.reduction import plan_of
from treadle.planner.registers import registers_at_dots
from treadle.planner.rings import loads_for_rings
from treadle.schedule.facts import KernelFacts, Obstacle
from treadle.schedule.rings import obstacle_to_ring, slot_bytes

_USUAL_TRIPS, _USUAL_FEW_TRIPS = 32, 3  # of a loop with dots whose bounds only the launch knows
_USUAL_TRIPS_WITHOUT_DOTS = 4

# How many of the chip's instructions an op takes for one element, where that is not one.
_INSTRUCTIONS = {
    "bitcast": 0, "abs": 0, "hint": 0, "in_range": 0, "div": 4, "div_rn": 8, "rem": 8, "sqrt": 2, "sqrt_rn": 8,
    "exp": 3, "log": 20, "log2": 20, "sin": 30, "cos": 30, "erf": 25, "extern": 25, "inline_asm": 2,
}  # fmt: skip
_INSTRUCTIONS_OF_A_DIVISION = 20  # of integers, by one that is no constant


class Stretch(NamedTuple):
    """One trip of a loop, without the loops in it; or all that is outside loops."""

    runs: float  # in one program
    steps: float = 0  # instructions that each thread runs, however few elements it holds
    operations: float = 0  # and instructions for single elements, over all threads
    products: float = 0  # multiply-adds on tensor cores, counted as if of 16-bit floats
    asynchronous: int = 0  # dots
    chained: int = 0  # dots whose result is worked on in the same trip
    ring_bytes: int = 0  # of the loads that rings could take
    copies: int = 0  # the vectors of those
    box_copies: int = 0  # the vectors of those that TMA could copy instead
    boxes: int = 0  # how many loads those are
    scattered: int = 0  # elements of other accesses that have no neighbours in their tile
    other_bytes: int = 0  # of all accesses that no ring could take
    waits: int = 0  # for such loads, one after the other


class Workload(NamedTuple):
    warps: int
    tile_registers: int  # the most that a thread's live tiles take
    stretches: tuple[Stretch, ...]  # the first is outside loops
    guessed: tuple[int, ...] = ()  # the positions of the loops with dots whose trips only a launch can tell

    def with_few_trips(self) -> tuple[Stretch, ...]:
        return tuple(
            each._replace(runs=each.runs * _USUAL_FEW_TRIPS / _USUAL_TRIPS) if position in self.guessed else each
            for position, each in enumerate(self.stretches)
        )


def _usual_trips(loop: Op) -> float:
    usual = _USUAL_TRIPS if holds_dot(loop) else _USUAL_TRIPS_WITHOUT_DOTS
    return usual if loop.opcode == "while" else fixed_trips(loop) or min(max_trips(loop), usual)


def workload_of(facts: KernelFacts, runs: Mapping[Op, float] | None = None) -> Workload:
    """`runs` has each loop's trips in one program, over all its entries, where they are known."""
    members: dict[Op | None, list[Op]] = defaultdict(list, {None: []})
    for op, around in facts.nesting.items():
        if all(outer.opcode in (*LOOPS, "if") for outer in around):
            members[next((outer for outer in reversed(around) if outer.opcode in LOOPS), None)].append(op)
    ringed = {load for load in loads_for_rings(facts) if not obstacle_to_ring(load, facts)}
    stretches = []
    for loop, ops in members.items():
        loops = [outer for outer in (*facts.nesting[loop], loop) if outer.opcode in LOOPS] if loop else []
        count = runs[loop] if runs and loop else math.prod(map(_usual_trips, loops))
        totals: Counter[str] = Counter(waits=_waits(ops, ringed), chained=_chained(ops, facts))
        for op in ops:
            totals.update(_of_a_ringed_load(op, facts) if op in ringed else _demands(op))
        stretches.append(Stretch(count, **totals))
    body = facts.function.body
    registers = registers_at_dots(body) or fullest(body, "load", "reduce", "scan", "convert", *LOOPS)[0]
    with_dots = [(at, loop) for at, loop in enumerate(members) if loop and stretches[at].products]
    guessed = tuple(at for at, loop in with_dots if _usual_trips(loop) == _USUAL_TRIPS and not _is_fixed(loop))
    return Workload(facts.warps, registers, tuple(stretches), guessed)


def _is_fixed(loop: Op) -> bool:
    return loop.opcode == "for" and bool(fixed_trips(loop))


def _waits(ops: list[Op], ringed: set[Op]) -> int:
    """The longest chain of loads in which each needs the one before, for its address or for a branch around it."""
    depths: dict[Value | Op, int] = {}
    for op in ops:
        depth = max([depths.get(op, 0), *(depths.get(value, 0) for value in op.operands)])
        depth += op.opcode == "load" and op not in ringed
        depths.update(dict.fromkeys([op, *op.results, *(inner for arm in op.blocks for inner in arm.ops)], depth))
    return max(depths.values(), default=0)


def _chained(ops: list[Op], facts: KernelFacts) -> int:
    products = (op.results[0] for op in ops if op.opcode in ("dot", "dot_wait") and op.results)
    return sum(any(user.opcode not in ("yield", "dot", "dot_start") for user in facts.users[p]) for p in products)


def _of_a_ringed_load(load: Op, facts: KernelFacts) -> dict[str, int]:
    copies = load.result.type.size // load.attrs["access"].copied
    has_box = not isinstance(facts.box(load), Obstacle)
    return {"ring_bytes": slot_bytes(load), "copies": copies, "box_copies": copies * has_box, "boxes": has_box}


def _demands(op: Op) -> dict[str, float]:
    if op.opcode in ACCESSES:
        return _of_an_access(op)
    if op.opcode in ("dot", "dot_start"):
        return _of_a_dot(op)
    if op.opcode in ("reduce", "scan"):
        plan, each = plan_of(op), len(op.blocks[0].ops) - 1
        steps = (plan.shuffles + len(plan.warps)) * (each + len(op.operands))
        operations = each * op.operands[0].type.size * (2 if op.opcode == "scan" else 1)
        return {"steps": steps, "operations": operations}
    if op.opcode == "convert" and not stays_in_thread(op.operands[0].register_layout, op.result.register_layout):
        return {"steps": 8, "operations": op.result.type.size / 2}
    if op.opcode == "to_shared" and not op.operands[0].made_by("load"):
        return {"steps": 4, "operations": op.result.type.size / 4}
    return _of_arithmetic(op) if OPCODES[op.opcode].elementwise and op.results else {}


def _of_an_access(op: Op) -> dict[str, float]:
    tile, access = op.operands[2].type, op.attrs.get("access")
    vectors = tile.size / (access.vector if access else 1)
    demands = {"other_bytes": tile.bytes, "steps": 2, "operations": 2 * vectors}
    return demands | {"scattered": tile.size} if access is None or access.contiguity == 1 else demands


def _of_a_dot(op: Op) -> dict[str, float]:
    plan, (a, b) = op.attrs["dot"], op.operands[:2]
    products = op.result.type.size * op.attrs.get("live_k", a.shape[-1])
    if plan.scalar:
        return {"operations": products / plan.instruction.k}
    demands = {"products": products * a.dtype.bits / 16}
    if plan.instruction.asynchronous:
        return demands | {"asynchronous": 1, "steps": 4 * a.shape[-1] / plan.instruction.k}
    instruction = plan.instruction
    fragments = sum(len(plan.layout(name).offsets) * value.dtype.bytes / 16 for name, value in (("a", a), ("b", b)))
    return demands | {"steps": fragments, "operations": 32 * products / (instruction.m * instruction.n * instruction.k)}


def _of_arithmetic(op: Op) -> dict[str, float]:
    """An index tile's elements mostly share their arithmetic, so it counts as a scalar does."""
    result = op.results[0]
    divides = op.opcode in ("div", "rem") and result.dtype.is_integer and op.operands[1].constant is None
    each = _INSTRUCTIONS_OF_A_DIVISION if divides else _INSTRUCTIONS.get(op.opcode, 1)
    if result.held is None or result.dtype.pointee:
        return {"steps": each}
    return {"operations": each * result.type.size * max(result.dtype.bits, 16) / 32}
