"""Proposes the schedule of a loop with dots: global memory to registers, on to the LDS, and back to registers.

Each operand has one buffer in registers and one in the LDS, so a load follows the write of the tile before it, and
a write follows the last read of the tile before it. The barriers between them come from the usual dataflow.
"""

from __future__ import annotations

from treadle.analysis.aliasing import AliasAnalysis
from treadle.ir import Effect, Op, effect_of
from treadle.layout.rules import registers_of
from treadle.schedule.checker import IllegalSchedule, check
from treadle.schedule.lookahead import obstacle_to_loading_early
from treadle.schedule.loop import Cluster, LoopSchedule

_DOTS = 4  # their stage; what stays empty before it is cut off
_MAX_PREFETCHED_REGISTERS = 32  # for loads that do not pass through the LDS


def propose(loop: Op, ordering: AliasAnalysis, overlap: bool) -> LoopSchedule:
    if loop.attrs["recipe"] != "attention":
        return _Proposal(loop, ordering).one_half()
    if overlap and (skewed := _Proposal(loop, ordering)).can_skew():
        # Safe because the loop has no effect but loads, and `check` proves that every value is ready in time.
        schedule = skewed.two_halves(skew=True)
        try:
            check(schedule, ordering)
        except IllegalSchedule:  # the first dot needs what the iteration before it gives last
            pass
        else:
            return schedule
    return _Proposal(loop, ordering).two_halves(skew=False)


class _Proposal:
    def __init__(self, loop: Op, ordering: AliasAnalysis) -> None:
        self.schedule = schedule = LoopSchedule(loop)
        self.dots = [op for op in schedule.ops if op.opcode == "dot"]
        loads = [op for op in schedule.ops if op.opcode == "load" and loop.attrs["pipelined"]]
        # Safe because an obstacle is any store, atomic or volatile access of the loop that the load might meet. Other
        # parameters are taken to be apart only if the launch checks that, and `check` proves the whole schedule again
        # (test_no_order_moves_a_load_past_the_store_that_feeds_it). For a trip that the loop lacks, it is masked off.
        self.early = [load for load in loads if not obstacle_to_loading_early(schedule, load, ordering)]
        writes = (op for op in schedule.ops if "buffer" in op.attrs)
        self.writes = {op: load for op in writes if (load := op.operands[0].op) and load in self.early}

    def _place_operand(
        self, write: Op, stage: int, cluster: Cluster, reads: tuple[int, Cluster], ahead: Cluster
    ) -> None:
        """Prefetching reads go with the write, into the cluster `ahead`."""
        # The write and its reads run for trips that the loop lacks too. Safe because the buffer is this write's alone,
        # the checker puts each write after the reads of the trip before, and the expander passes on nothing that such
        # a trip computes (test_trips_that_a_loop_lacks_leave_no_trace).
        self.schedule.insert(write, stage, cluster)
        write.attrs["speculative"] = True
        for read in self.schedule.ops:
            if read.opcode == "from_shared" and read.operands[0] is write.result:
                self.schedule.insert(read, *((stage, ahead) if read.attrs.get("prefetch") else reads))
                read.attrs["speculative"] = True

    def _place_load(self, load: Op, stage: int, cluster: Cluster) -> None:
        self.schedule.insert_minimum(load, stage, cluster)
        self.schedule.insert_dependencies(load, stage, cluster, through_carried=True, if_earlier=True)

    def _finish(self, stage: int, main: Cluster) -> LoopSchedule:
        schedule, budget = self.schedule, _MAX_PREFETCHED_REGISTERS
        for op in schedule.ops:
            schedule.insert_if_absent(op, stage, main)
        schedule.insert_all_dependencies()
        staged, loads = set(self.writes.values()), schedule.cluster_at_front()
        for load in reversed(self.early):
            if load not in staged and registers_of(load.result) <= budget and schedule.places[load].stage:
                budget -= registers_of(load.result)
                self._place_load(load, schedule.places[load].stage - 1, loads)
        schedule.shrink_to_fit()
        return schedule

    def one_half(self) -> LoopSchedule:
        """Read, write the next tiles, load the ones after, prefetch. Without a recipe, the dots stay by the reads."""
        reads, before, *refills, after, ahead = (self.schedule.cluster_at_back() for _ in range(8))
        # Tiles that this trip has read are written first, so that their barrier stands before all the writes.
        just_read = {op.operands[0] for op in self.schedule.ops if "rest" in op.attrs}
        for write, load in self.writes.items():
            writes, loads = refills[write.result not in just_read :: 2]
            self._place_operand(write, _DOTS - 1, writes, (_DOTS, reads), ahead)
            self._place_load(load, _DOTS - 2, loads)
        for op in self.schedule.ops[self.schedule.ops.index(self.dots[-1]) :]:
            if op.attrs.get("kind") == "sched_group_barrier":  # it draws from above, where its author put the loads
                self.schedule.insert(op, _DOTS, ahead)
        return self._finish(_DOTS, after if self.schedule.loop.attrs["recipe"] == "local-prefetch" else before)

    def can_skew(self) -> bool:
        schedule = self.schedule
        if len(self.dots) != 2 or any(effect_of(op) not in (Effect.NONE, Effect.READ) for op in schedule.ops):
            return False
        return not set(self.dots) & set(schedule.upstream(self.dots[0], through_carried=True))

    def two_halves(self, skew: bool) -> LoopSchedule:
        """While the first dots read their operands, those of the later dots are written; and the other way round.

        With `skew`, the first dot works one iteration ahead, beside the exponentials that feed the second. What leads
        up to those, such as a row's maximum, then runs beside the second dot.
        """
        schedule, late = self.schedule, _DOTS + skew
        first, second = ([schedule.cluster_at_back() for _ in range(3)] for _ in range(2))
        main, ahead = schedule.cluster_at_back(), schedule.cluster_at_back()
        later = {write.operands[0] for write in self.writes if write.attrs["level"]}
        for write, load in self.writes.items():
            if write.attrs["level"]:
                self._place_operand(write, late, first[0], (late, second[2]), ahead)
                self._place_load(load, late - 1, first[1])
            else:
                self._place_operand(write, _DOTS - 1, second[0], (_DOTS, first[2]), ahead)
                self._place_load(load, *((_DOTS - 1, first[1]) if load.result in later else (_DOTS - 2, second[1])))
        if skew:
            schedule.insert(self.dots[0], _DOTS, first[2])
            schedule.insert_dependencies(self.dots[0], _DOTS, first[2], through_carried=True)
            for op in schedule.ops:
                sources = schedule.upstream(op) if op.opcode in ("exp", "exp2") else []
                if self.dots[0] in sources and not any(o is self.dots[1] or o.opcode == op.opcode for o in sources):
                    schedule.insert_dependencies(op, _DOTS, ahead)
        return self._finish(late, main)
