"""What one program asks of the chip, whatever its plan. The cost model sees nothing else of a kernel."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from treadle.abi.scale import TRIPS
from treadle.analysis.instructions import instructions_of
from treadle.analysis.liveness import fullest
from treadle.analysis.queries import ACCESSES, holds_dot
from treadle.analysis.trips import fixed_trips, loops_set_by_the_launch, max_trips
from treadle.analysis.variety import varieties
from treadle.ir import OPCODES, Op, Value
from treadle.ir.layouts import axis_bits
from treadle.ir.opcodes import LOOPS
from treadle.layout.movement import stays_in_thread
from treadle.layout.reduction import plan_of
from treadle.planner.loops.loads import batchable, hinted_to_cache, prefetched, registers_of_a_trip
from treadle.planner.registers import registers_at_dots
from treadle.planner.rings import loads_for_rings
from treadle.schedule.facts import KernelFacts, Obstacle
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.rings import obstacle_to_ring, slot_bytes

_USUAL_TRIPS, _USUAL_TRIPS_WITHOUT_DOTS = TRIPS[-1], 6  # of a loop whose bounds no launch can tell

_SHARED_BY_INDICES, _USUAL_VECTOR = ("add", "sub", "mul", "cast", "and", "or"), 4
_WAIT_FOR_THE_CACHE = 0.25  # beside one for memory
_SECTOR, _LINE, _BARRIER = 32, 128, 3


class Stretch(NamedTuple):
    """One trip of a loop, without the loops in it; or all that is outside loops."""

    runs: float  # in one program
    trips: float = 1  # each time that the loop is entered
    steps: float = 0  # instructions that each thread runs, however few elements it holds
    operations: float = 0  # and instructions for single elements, over all threads
    products: float = 0  # multiply-adds on tensor cores, counted as if of 16-bit floats
    asynchronous: int = 0  # dots
    chained: int = 0  # dots whose result is worked on in the same trip
    ring_bytes: int = 0  # of the loads that rings could take
    copies: int = 0  # the vectors of those
    box_copies: int = 0  # the vectors of those that TMA could copy instead
    boxes: int = 0  # how many loads those are
    edges: int = 0  # those of them for which each trip tests whether the tile is whole
    box_rows: int = 0  # of up to 128 bytes, which TMA takes one at a time
    other_bytes: int = 0  # of the accesses that no ring could take, and that go to memory
    cached_bytes: int = 0  # of the loads of what every program reads, or this one has read before
    short_rows: int = 0  # of adjacent elements, in accesses where those do not fill a sector
    short_bytes: int = 0  # in those rows
    exchanges: int = 0  # between threads, one after the other: a shuffle counts once, and a barrier three times
    waits: float = 0  # for such loads, one after the other
    early_waits: float = 0  # those of them that a batch of trips would share
    early_bytes: int = 0  # of the registers, in all threads, that the loads behind those take
    prefetched: int = 0  # whether those loads start a trip early, where there are no batches


class Workload(NamedTuple):
    warps: int
    tile_registers: int  # the most that a thread's live tiles take
    stretches: tuple[Stretch, ...]  # the first is outside loops
    guessed: tuple[int, ...] = ()  # the positions of the loops whose trips a launch tells
    needs_rings: bool = False  # whether threads would otherwise load some operand in small pieces

    def code_size(self, packed: int, threads: int) -> float:
        """In instructions, if so many threads run so many programs side by side."""
        for_elements = sum(stretch.operations for stretch in self.stretches)
        return sum(stretch.steps for stretch in self.stretches) + for_elements * packed / threads

    def with_trips(self, trips: float) -> tuple[Stretch, ...]:
        """In place of the guesses, where that is fewer."""
        stretches = list(self.stretches)
        for position in self.guessed:
            loop = stretches[position]
            if trips < loop.trips:
                stretches[position] = loop._replace(runs=loop.runs * trips / loop.trips, trips=trips)
        return tuple(stretches)


def workload_of(facts: KernelFacts, runs: Mapping[Op, float] | None = None) -> Workload:
    """`runs` has each loop's trips in one program, over all its entries, where they are known."""

    def around(op: Op) -> Op | None:
        return next((outer for outer in reversed(facts.nesting[op]) if outer.opcode in LOOPS), None)

    members: dict[Op | None, list[Op]] = defaultdict(list, {None: []})
    for op, nest in facts.nesting.items():
        if all(outer.opcode in (*LOOPS, "if") for outer in nest):
            members[around(op)].append(op)
    ringed = {load for load in loads_for_rings(facts) if not obstacle_to_ring(load, facts)}
    cached = {op for op in facts.nesting if op.opcode == "load" and _is_cached(op, facts)}
    variety = varieties(facts.function)
    by_launch = loops_set_by_the_launch(facts.function)

    def runs_of(loop: Op | None) -> float:
        if loop is None:
            return 1
        return runs[loop] if runs else runs_of(around(loop)) * _usual_trips(loop, loop in by_launch)

    stretches = []
    for loop, ops in members.items():
        totals: Counter[str] = Counter(chained=_chained(ops, facts))
        for op in ops:
            totals.update(_of_a_ringed_load(op, facts) if op in ringed else _demands(op, cached, variety, facts))
        totals.update(_of_waiting(loop, ops, ringed, cached, facts))
        entries = runs_of(around(loop)) if loop else 1
        stretches.append(Stretch(runs_of(loop), runs_of(loop) / (entries or 1), **totals))
    body = facts.function.body
    registers = registers_at_dots(body) or fullest(body, "load", "reduce", "scan", "convert", *LOOPS)[0]
    guessed = tuple(position for position, loop in enumerate(members) if loop in by_launch)
    needs_rings = any(map(_is_held_in_pieces, ringed))
    return Workload(facts.warps, registers, tuple(stretches), guessed, needs_rings)


def _is_held_in_pieces(load: Op) -> bool:
    access = load.attrs["access"]
    held = load.result.register_layout.vector(axis_bits(load.result.shape)[access.axis])
    return held < access.vector and held * load.result.dtype.bytes < 4


def _usual_trips(loop: Op, is_set_by_the_launch: bool) -> float:
    usual = _USUAL_TRIPS if is_set_by_the_launch or holds_dot(loop) else _USUAL_TRIPS_WITHOUT_DOTS
    return usual if loop.opcode == "while" else fixed_trips(loop) or min(max_trips(loop), usual)


def _of_waiting(
    loop: Op | None, ops: list[Op], ringed: set[Op], cached: set[Op], facts: KernelFacts
) -> dict[str, float]:
    if loop is None or loop.opcode != "for":
        return {"waits": _waits(ops, ringed, cached)}
    schedule, aliasing = LoopSchedule(loop), facts.aliasing
    if not (loads := batchable(schedule, aliasing)):
        return {"waits": _waits(ops, ringed | set(prefetched(schedule, aliasing)), cached)}
    words = registers_of_a_trip(loads) * facts.warps * facts.machine.lanes
    waits = _waits(ops, set(), cached)
    return {
        "waits": waits,
        "early_waits": waits - _waits(ops, set(loads), cached),
        "early_bytes": 4 * words,
        "prefetched": bool(prefetched(schedule, aliasing) or hinted_to_cache(schedule, aliasing)),
    }


def _waits(ops: list[Op], hidden: set[Op], cached: set[Op]) -> float:
    """The longest chain of loads in which each needs the one before, for its address or for a branch around it."""
    depths: dict[Value | Op, float] = {}
    for op in ops:
        depth = max([depths.get(op, 0), *(depths.get(value, 0) for value in op.operands)])
        if op.opcode == "load" and op not in hidden:
            depth += _WAIT_FOR_THE_CACHE if op in cached else 1
        depths.update(dict.fromkeys([op, *op.results, *(inner for arm in op.blocks for inner in arm.ops)], depth))
    return max(depths.values(), default=0)


def _chained(ops: list[Op], facts: KernelFacts) -> int:
    products = (op.results[0] for op in ops if op.opcode in ("dot", "dot_wait") and op.results)
    return sum(any(user.opcode not in ("yield", "dot", "dot_start") for user in facts.users[p]) for p in products)


def _of_a_ringed_load(load: Op, facts: KernelFacts) -> dict[str, int]:
    copies = load.result.type.size // load.attrs["access"].copied
    demands, found = {"ring_bytes": slot_bytes(load), "copies": copies}, facts.box(load)
    if isinstance(found, Obstacle):
        return demands
    return demands | {"box_copies": copies, "boxes": 1, "edges": found.box.has_edges, "box_rows": _rows(load, _LINE)}


def _demands(op: Op, cached: set[Op], variety: dict[Value, int], facts: KernelFacts) -> dict[str, float]:
    if op.opcode in ACCESSES:
        return _of_an_access(op, op in cached, variety.get(op.operands[0], op.operands[0].type.size))
    if op.opcode in ("dot", "dot_start"):
        return _of_a_dot(op)
    if op.opcode in ("reduce", "scan"):
        plan, each = plan_of(op), len(op.blocks[0].ops) - 1
        steps = (plan.shuffles + len(plan.warps)) * (each + len(op.results))
        operations = each * op.operands[0].type.size * (2 if op.opcode == "scan" else 1)
        return {"steps": steps, "operations": operations, "exchanges": plan.shuffles + _BARRIER * bool(plan.warps)}
    if op.opcode == "convert" and not stays_in_thread(op.operands[0].register_layout, op.result.register_layout):
        return {"steps": 8, "operations": op.result.type.size / 2, "exchanges": _BARRIER}
    if op.opcode == "to_shared" and not op.operands[0].made_by("load"):
        return {"steps": 4, "operations": op.result.type.size / 4}
    return _of_arithmetic(op, facts) if OPCODES[op.opcode].elementwise and op.results else {}


def _rows(op: Op, longest: int) -> int:
    """The runs of adjacent elements in an access, each of at most so many bytes."""
    tile, access = op.operands[2].type, op.attrs.get("access")
    adjacent = tile.shape[access.axis] if access and access.contiguity > 1 else 1
    return tile.bytes // min(adjacent * tile.dtype.bytes, longest)


def _of_an_access(op: Op, is_cached: bool, addresses: int) -> dict[str, float]:
    """Elements that repeat an address find it in the cache."""
    tile, access = op.operands[2].type, op.attrs.get("access")
    own_bytes = 0 if is_cached else min(addresses * tile.dtype.bytes, tile.bytes)
    operations = 2 * tile.size / (access.vector if access else 1)
    demands = {"steps": 2, "operations": operations, "cached_bytes": tile.bytes - own_bytes}
    if (rows := _rows(op, _SECTOR)) * _SECTOR > tile.bytes:
        return demands | {"short_rows": rows * own_bytes // tile.bytes, "short_bytes": own_bytes}
    return demands | {"other_bytes": own_bytes}


def _is_cached(load: Op, facts: KernelFacts) -> bool:
    if not any(value.made_by("program_id") for value in facts.flow.upstream(load.operands[:1])):
        return True
    around = [op for op in facts.nesting[load] if op.opcode in LOOPS]
    earlier = (op for op in facts.aliasing.before(load) if op.opcode == "load")
    in_other_loops = (op for op in earlier if around and around[-1] not in facts.nesting[op] and facts.nesting[op])
    return any(op.attrs.get("roots") == load.attrs.get("roots") for op in in_other_loops)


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


def _of_arithmetic(op: Op, facts: KernelFacts) -> dict[str, float]:
    """A thread's elements of an index tile share their sums, and those of one vector most else."""
    result = op.results[0]
    each = instructions_of(op)
    is_index = result.held is None and not any(value.dtype.is_float for value in (result, *op.operands))
    if result.dtype.pointee or not result.shape or (is_index and op.opcode in _SHARED_BY_INDICES):
        return {"steps": each}
    elements = result.type.size * (1 / _USUAL_VECTOR if is_index else max(result.dtype.bits, 16) / 32)
    idle = max(1 - elements / (facts.warps * facts.machine.lanes), 0)  # threads that repeat others' work
    return {"steps": each * idle, "operations": each * elements}
