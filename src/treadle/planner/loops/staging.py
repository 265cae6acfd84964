"""The policy for loops whose operands are staged, as on CDNA: into registers, on to shared memory, and back.

Each operand has one buffer in registers and one in shared memory, so a load follows the write of the tile before it,
and a write follows the last read of the tile before it. The barriers between them come from the usual dataflow:

    read(k)      write(k+1)      load(k+2)      dot(k)      read ahead(k+1)

A direct load has several slots in shared memory, and a wait in place of its write. All waits stand together, just
before the next loads, so that one barrier serves a trip.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.abi.hints import parse_hints
from treadle.abi.plan import LoopPlan
from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.liveness import registers_of
from treadle.hardware.machine import Machine
from treadle.ir import Effect, Op, OpId, effect_of
from treadle.planner.loops.loads import place_early, start_a_trip_early, within_budget
from treadle.planner.problem import Notes
from treadle.planner.strategy import MAX_DIRECT_SLOTS, Strategy
from treadle.planner.transfers import loop_depth
from treadle.schedule.checker import is_legal
from treadle.schedule.early_loads import obstacle_to_loading_early
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.placement import Cluster
from treadle.schedule.staging import obstacle_to_ping_pong, staged_reads

_READING_AHEAD = ("local-prefetch", "ping-pong")
_DOTS = MAX_DIRECT_SLOTS + 2  # their stage; what stays empty before it is cut off
_MAX_PREFETCHED_REGISTERS = 32  # for loads that are not staged
_FOR_ADDRESSES = 40  # registers, with those that the fragments of two iterations overlap by


def plan_staged_loop(
    loop: Op, machine: Machine, warps: int, strategy: Strategy, aliasing: AliasAnalysis, notes: Notes
) -> LoopPlan[OpId]:
    """Its recipe, and how far its reads run ahead."""
    schedule, hints = LoopSchedule(loop), parse_hints(strategy.hint)
    if obstacle := obstacle_to_ping_pong(loop, warps, machine):
        hints = tuple(hint for hint in hints if hint != "ping-pong") or ("none",)
    recipe, reason = _recipe(schedule, hints, strategy)
    if obstacle and parse_hints(strategy.hint) == ("ping-pong",):
        reason = obstacle.reason
    early = _early_loads(schedule, strategy, aliasing)
    speculative = tuple(load.attrs["id"] for load in early if "operand" in load.attrs)
    plan = LoopPlan(loop.attrs["id"], recipe=recipe, speculative=speculative)
    if recipe in _READING_AHEAD and strategy.prefetch:
        tiles = [*schedule.body.args, *(op.result for op in (*staged_reads(schedule.body), *schedule.of_kind("load")))]
        is_tight = sum(map(registers_of, tiles)) + _FOR_ADDRESSES > machine.vector_registers
        reads_all = recipe == "local-prefetch" and recipe in hints and not is_tight
        plan = plan._replace(read_ahead="all" if reads_all else "half", is_tight=is_tight)
        reason += f"; {'all' if reads_all else 'the first half'} of the fragments is prefetched"
    notes.add(loop, "recipe", recipe, reason)
    return plan


def _recipe(schedule: LoopSchedule, hints: Sequence[str], strategy: Strategy) -> tuple[str, str]:
    if schedule.of_kind("directive"):
        return "none", "the loop has directives of its own"
    recipe, reason = _hinted_recipe(schedule.of_kind("dot"), hints, strategy)
    if recipe not in _READING_AHEAD:
        return recipe, reason
    if loop_depth(schedule.loop, strategy) < 2:
        return "none", "the loop has only one stage"
    return (recipe, reason) if staged_reads(schedule.body) else ("none", "no operand is staged in the LDS")


def _hinted_recipe(dots: Sequence[Op], hints: Sequence[str], strategy: Strategy) -> tuple[str, str]:
    if all(dot.attrs["dot"].scalar for dot in dots):
        return "none", "the loop has no MFMA"
    chained = any(dot.attrs["level"] for dot in dots)
    for hint in hints:
        if hint == "auto" and chained and (strategy.overlap or strategy.prefetch):
            return "attention", "one dot feeds another"
        if hint == "auto" and strategy.overlap:
            return "local-prefetch", "no dot feeds another"
        if hint == "auto":
            return "none", "overlap is switched off, or there are no registers for it"
        if hint != "attention" or chained:
            return hint, "schedule_hint asks for it"
    return "none", "`attention` is for loops in which one dot feeds another"


def _early_loads(schedule: LoopSchedule, strategy: Strategy, aliasing: AliasAnalysis) -> list[Op]:
    loads = schedule.of_kind("load", "copy_in") if loop_depth(schedule.loop, strategy) > 1 else []
    return [load for load in loads if not obstacle_to_loading_early(schedule, load, aliasing)]


def staged(loop: Op, strategy: Strategy, aliasing: AliasAnalysis) -> LoopSchedule:
    if loop.attrs["recipe"] != "attention":
        return _Proposal(loop, strategy, aliasing).one_half()
    skewed = _Proposal(loop, strategy, aliasing)
    # The checker objects if the first dot needs what the iteration before it gives last.
    may_skew = strategy.overlap and loop_depth(loop, strategy) > 1 and bool(staged_reads(loop.blocks[0]))
    if may_skew and skewed.can_skew() and is_legal(skewed.two_halves(skew=True), aliasing):
        return skewed.schedule
    return _Proposal(loop, strategy, aliasing).two_halves(skew=False)


class _Proposal:
    def __init__(self, loop: Op, strategy: Strategy, aliasing: AliasAnalysis) -> None:
        self.schedule = schedule = LoopSchedule(loop)
        self.depth = loop_depth(loop, strategy)
        self.dots, self.early = schedule.of_kind("dot"), _early_loads(schedule, strategy, aliasing)
        writes = (op for op in schedule.of_kind("to_shared", "copy_wait") if "operand" in op.attrs)
        self.loads = {
            op: load for op in writes if (load := op.operands[0].op) and load in self.early
        }  # by their writes

    def _lead(self, load: Op) -> int:
        """The trips from a load to its write, or to its wait."""
        return min(load.attrs.get("slots", 2), self.depth) - 1

    def _place_operand(
        self, write: Op, stage: int, cluster: Cluster, reads: tuple[int, Cluster], ahead: Cluster
    ) -> None:
        """Reads that run ahead go with the write, into the cluster `ahead`."""
        self.schedule.insert(write, stage, cluster)
        for read in self.schedule.of_kind("from_shared"):
            if read.operands[0] is write.result:
                self.schedule.insert(read, *((stage, ahead) if "read_ahead" in read.attrs else reads))

    def _finish(self, stage: int, main: Cluster, after_waits: Cluster) -> LoopSchedule:
        schedule = self.schedule
        for op in schedule.ops:
            schedule.insert_if_absent(op, stage, main)
        schedule.insert_all_dependencies()
        plain = (load for load in reversed(self.early) if load not in self.loads.values())
        # A wait for copies is for all loads before it, so none should have just begun.
        has_waits = any(write.opcode == "copy_wait" for write in self.loads)
        cluster = after_waits if has_waits else schedule.cluster_at_front()
        start_a_trip_early(schedule, within_budget(plain, _MAX_PREFETCHED_REGISTERS), cluster)
        schedule.shrink_to_fit()
        return schedule

    def one_half(self) -> LoopSchedule:
        """Read, write the next tiles, load the ones after, read ahead. Without a recipe, the dots stay by the reads."""
        schedule = self.schedule
        reads, before = schedule.cluster_at_back(), schedule.cluster_at_back()
        waits, after_waits = schedule.cluster_at_back(), schedule.cluster_at_back()
        # Tiles that this trip has read are written first, so that their barrier stands before all the writes.
        first_writes, other_writes, first_loads, other_loads = (schedule.cluster_at_back() for _ in range(4))
        after, ahead = schedule.cluster_at_back(), schedule.cluster_at_back()
        just_read = {op.operands[0] for op in schedule.ops if "rest" in op.attrs}
        for write, load in self.loads.items():
            writes, loads = (first_writes, first_loads) if write.result in just_read else (other_writes, other_loads)
            if write.opcode == "copy_wait":
                writes, loads = waits, first_loads
            self._place_operand(write, _DOTS - 1, writes, (_DOTS, reads), ahead)
            place_early(schedule, load, _DOTS - 1 - self._lead(load), loads)
        for op in schedule.ops[schedule.position[self.dots[-1]] :]:
            if op.attrs.get("kind") == "sched_group_barrier":  # it draws from above, where its author put the loads
                schedule.insert(op, _DOTS, ahead)
        return self._finish(_DOTS, after if schedule.loop.attrs["recipe"] in _READING_AHEAD else before, after_waits)

    def can_skew(self) -> bool:
        schedule = self.schedule
        if len(self.dots) != 2 or any(effect_of(op) not in (Effect.NONE, Effect.READ) for op in schedule.ops):
            return False
        return set(self.dots).isdisjoint(schedule.upstream(self.dots[0], through_carried=True))

    def two_halves(self, skew: bool) -> LoopSchedule:
        """While the first dots read their operands, those of the later dots are written; and the other way round.

        With `skew`, the first dot works one iteration ahead, beside the exponentials that feed the second. What leads
        up to those, such as a row's maximum, then runs beside the second dot.
        """
        schedule, late = self.schedule, _DOTS + 1 if skew else _DOTS
        waits, after_waits = schedule.cluster_at_back(), schedule.cluster_at_back()
        first_writes, first_loads, first_reads = (schedule.cluster_at_back() for _ in range(3))
        second_writes, second_loads, second_reads = (schedule.cluster_at_back() for _ in range(3))
        main, ahead = schedule.cluster_at_back(), schedule.cluster_at_back()
        for_later_dots = {load for write, load in self.loads.items() if write.attrs["level"]}
        for write, load in self.loads.items():
            if write.opcode == "copy_wait":
                reads = (late, second_reads) if write.attrs["level"] else (_DOTS, first_reads)
                self._place_operand(write, reads[0], waits, reads, ahead)
                place_early(schedule, load, reads[0] - self._lead(load), first_loads)
            elif write.attrs["level"]:
                self._place_operand(write, late, first_writes, (late, second_reads), ahead)
                place_early(schedule, load, late - 1, first_loads)
            else:
                self._place_operand(write, _DOTS - 1, second_writes, (_DOTS, first_reads), ahead)
                stage, cluster = (_DOTS - 1, first_loads) if load in for_later_dots else (_DOTS - 2, second_loads)
                place_early(schedule, load, stage, cluster)
        if skew:
            schedule.insert(self.dots[0], _DOTS, first_reads)
            schedule.insert_dependencies(self.dots[0], _DOTS, first_reads, through_carried=True)
            for exponential in filter(self._follows_first_dot, schedule.of_kind("exp", "exp2")):
                schedule.insert_dependencies(exponential, _DOTS, ahead)
        return self._finish(late, main, after_waits)

    def _follows_first_dot(self, exponential: Op) -> bool:
        """Whether it is the first of its kind on the way from the first dot, and comes before the second."""
        sources = self.schedule.upstream(exponential)
        is_first = not any(op.opcode == exponential.opcode for op in sources)
        return is_first and self.dots[0] in sources and self.dots[1] not in sources
