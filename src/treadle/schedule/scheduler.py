"""Applies a plan to a kernel: chooses its rings, roles and grid, then schedules, checks and expands each loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import blocks_in, holds_dot, index_tiles, users_in
from treadle.analysis.threads import counts_warps
from treadle.analysis.trips import max_trips
from treadle.hardware.machine import Machine
from treadle.ir import Block, Effect, Function, Op, effect_of
from treadle.ir.box import Box
from treadle.passes.dead_code import remove_dead_code
from treadle.schedule import grid, lookahead, overlap, policy
from treadle.schedule.asynchronous import split_dots
from treadle.schedule.boxes import Boxes
from treadle.schedule.checker import check
from treadle.schedule.expander import expand, name_carried_values
from treadle.schedule.kernel import KernelSchedule, Plan, Role
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.rings import copies_asynchronously, make_rings
from treadle.schedule.roles import producible, split_roles

LoopPolicy = Callable[[Op, Plan, AliasAnalysis], LoopSchedule]
_SMALLEST_TILE = 64  # bytes
MIN_TRIPS_FOR_ROLES = 8
_BYTES_IN_FLIGHT, _MAX_SLOTS = 48 * 1024, 8


class Scheduler:
    """With `cautious`, the schedule asks nothing of a launch's arguments."""

    def __init__(self, function: Function, machine: Machine, warps: int, plan: Plan, cautious: bool) -> None:
        self.function, self.machine, self.plan, self.cautious = function, machine, plan, cautious
        self.schedule = KernelSchedule(plan, [Role("compute", 0, warps, warps)])

    def run(self, propose: LoopPolicy = policy.propose) -> KernelSchedule:
        function, plan, schedule = self.function, self.plan, self.schedule
        split_dots(function.body)
        ordering = AliasAnalysis(function.body, apart=not self.cautious)
        produced = self._loads_for_producer(ordering) if plan.roles else {}
        loads = produced or self._loads_to_start_early(ordering)
        boxes = Boxes(function) if plan.tma and loads and not self.cautious else None
        by_engine = boxes.of_loads(loads, bool(produced)) if boxes else {}
        fillers = {load: (depth, by_engine.get(load)) for load, depth in loads.items()}
        if boxes:
            schedule.disjoint |= boxes.send_out_stores(ordering)
        schedule.rings = make_rings(function, fillers, plan.frugal)
        remove_dead_code(function.body)
        if produced:
            self._schedule_grid()
        bodies = [function.body]
        if produced:
            schedule.roles.append(self._producer([box for _, box in fillers.values()]))
            bodies = split_roles(function, self.machine, *schedule.roles)
        for role, body in zip(schedule.roles, bodies, strict=True):
            self._schedule_loops(role, body, propose)
        remove_dead_code(function.body)
        return schedule

    def _ring_depths(self, ordering: AliasAnalysis) -> dict[Op, int]:
        """The loads that are worth a ring, with its depth: those in loops with dots, and the dots' operands."""
        users, depths = users_in(self.function.body), {}

        @cache
        def is_innermost_with_dots(loop: Op) -> bool:
            return holds_dot(loop) and not any(op.opcode == "for" and holds_dot(op) for op in loop.blocks[-1].walk())

        for op, around in ordering.nesting.items():
            if op.opcode != "load" or op.result.type.bytes < _SMALLEST_TILE:
                continue
            loop = next((outer for outer in reversed(around) if outer.opcode != "if"), None)
            depth = min(self.plan.depth, loop.attrs.get("num_stages") or self.plan.depth) if loop else 0
            if loop and is_innermost_with_dots(loop):
                trips = max_trips(loop) if loop.opcode == "for" else None
                if trips is not None and trips < MIN_TRIPS_FOR_ROLES:  # more resident blocks hide more than depth
                    depth = min(depth, 2)
            elif all(user.opcode == "to_shared" for user in users[op.result]):
                depth = 1
            else:
                continue
            if effect_of(op) is not Effect.READ or not depth:
                continue
            if copies_asynchronously(op):
                depths[op] = depth
            else:
                reason = "an asynchronous copy takes aligned words, and fills with zeros"
                self.function.decide(op, "prefetch", "no ring", reason, "align the rows to 4 bytes, and use other=0")
        return self._deepened(depths) if self.machine.rings and self.plan.depth > 1 else {}

    def _deepened(self, depths: dict[Op, int]) -> dict[Op, int]:
        """Small tiles need more slots than large ones to keep enough bytes on their way from memory."""
        full = [load for load, depth in depths.items() if depth == self.plan.depth]
        step = sum(load.result.type.bytes for load in full)
        if self.plan.roles and self.plan.depth > 2 and full and not self.plan.frugal:
            return depths | dict.fromkeys(full, max(self.plan.depth, min(_BYTES_IN_FLIGHT // step, _MAX_SLOTS)))
        return depths

    def _loads_for_producer(self, ordering: AliasAnalysis) -> dict[Op, int]:
        if assembly := counts_warps(self.function):
            self.function.decide(assembly, "plan", "no producer", "this assembly would see the producer's warps")
            return {}
        depths, pairs, repeated = {}, set(), set()
        for load, depth in self._ring_depths(ordering).items():
            outcome = producible(load, ordering)
            if isinstance(outcome, str):
                self.function.decide(load, "prefetch", "not by the producer", outcome)
            else:
                depths[load] = depth
                pairs |= outcome[0]
                repeated |= outcome[1]
        depths = {load: depth for load, depth in depths.items() if load not in repeated}
        loops = {
            op for load, depth in depths.items() if depth > 1 for op in ordering.nesting[load] if op.opcode != "if"
        }
        if all(op.opcode == "for" and (max_trips(op) or MIN_TRIPS_FOR_ROLES) < MIN_TRIPS_FOR_ROLES for op in loops):
            return {}
        self.schedule.disjoint |= pairs
        return depths

    def _loads_to_start_early(self, ordering: AliasAnalysis) -> dict[Op, int]:
        depths, addresses = {}, set()
        for load, depth in self._ring_depths(ordering).items():
            loop = ordering.nesting[load][-1:]
            if depth > 1 and loop and loop[0].opcode == "for":
                empty = LoopSchedule(loop[0])
                if reason := lookahead.obstacle_to_loading_early(empty, load, ordering):
                    self.function.decide(load, "prefetch", "none", reason)
                else:
                    depths[load] = depth
                    addresses.update(empty.upstream(load, through_carried=True))
        return {load: depth for load, depth in depths.items() if load not in addresses}

    def _producer(self, boxes: list[Box | None]) -> Role:
        """One warp can feed the copy engine. Copies by threads need more."""
        computing = self.schedule.roles[0].warps
        reserved = min(computing, self.machine.warpgroup)
        warps = 1 if all(box and not box.has_edges for box in boxes) else reserved
        hands_over = any(op.opcode == "dot_start" for op in self.function.walk())
        return Role("produce", computing, warps, reserved if hands_over else warps)

    def _schedule_grid(self) -> None:
        function, reason = self.function, "it was switched off, or the launch is cooperative or dependent"
        if self.plan.persistent and not any(op.opcode == "dot_start" for op in function.walk()):
            reason = "its tiles are small, so other resident blocks hide each one's start and end"
        elif self.plan.persistent and not (reason := grid.obstacle_to_reordering(function)):
            if not (reason := grid.unequal_work(function)):
                grid.make_persistent(function)
                self.schedule.grid = "persistent"
            elif grid.start_heaviest_first(function):
                self.schedule.grid = "heaviest first"
        function.decide(Op("roles", span=function.span), "grid", self.schedule.grid, reason)

    def _schedule_loops(self, role: Role, body: Block, propose: LoopPolicy) -> None:
        function = self.function
        for block in list(blocks_in(body)):
            for loop in [op for op in block.ops if op.opcode == "for" and not grid.is_over_programs(op)]:
                several = role.warps > self.machine.warpgroup and len(self.schedule.roles) > 1
                if self.plan.overlap and self.plan.turns and several:
                    overlap.add_turns(loop)
                ordering = AliasAnalysis(function.body, apart=not self.cautious)
                if self.plan.prefetch and self.machine.cache_hints:
                    lookahead.add_cache_hints(loop, ordering)
                name_carried_values(loop)
                proposed = propose(loop, self.plan, ordering)
                self.schedule.disjoint |= check(proposed, ordering)
                self.schedule.turns |= any(op.opcode == "turn_take" for op in proposed.ops)
                self.schedule.loops.append((role, proposed))
                if proposed.stages > 1 or any(op.opcode == "ring_wait" for op in proposed.ops):
                    function.decide(loop, "pipeline", f"{proposed.stages} stages in the role {role.name}")
                ops, results = expand(proposed, index_tiles(function.body))
                position = block.ops.index(loop)
                block.ops[position : position + 1] = ops
                block.substitute(dict(zip(loop.results, results, strict=True)))
