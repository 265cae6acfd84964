"""Takes one variant of a kernel from tile IR to a binary, under the best plan that fits."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from treadle.abi.binary import Binary
from treadle.abi.options import Options
from treadle.analysis.queries import is_innermost_loop
from treadle.compiler import plans, recording, resources
from treadle.compiler.drafts import Draft, completed
from treadle.compiler.pinning import Pinning
from treadle.errors import OutOfResources
from treadle.ir import Decision, Function, format_function
from treadle.layout.conversions import assign_layouts
from treadle.layout.dots import plan_dots
from treadle.memory.buffers import Buffers
from treadle.memory.packing import pack
from treadle.passes.dead_code import remove_dead_code
from treadle.schedule.kernel import Plan
from treadle.schedule.scheduler import Scheduler
from treadle.targets.base import Budget, Code, Target

_HARMLESS_SPILL_BYTES = 64  # cheaper than any mechanism that would have to go to avoid them
_HOPELESS_SPILL_BYTES = 1024  # only the last plan is then worth the time to assemble
_SPILL_BYTES_FOR_A_BLOCK = 16
_AMPLE_DEPTH = 6


class Compilation:
    def __init__(self, function: Function, target: Target, options: Options, cautious: bool) -> None:
        """`function` has its accesses' widths, and is ours to change."""
        self.pinning = Pinning(function, options, cautious)
        options = self.pinning.options
        target = target.configured(options, cautious)
        self.target, self.machine, self.options, self.cautious = target, target.machine, options, cautious
        threads = options.num_warps * self.machine.lanes
        if threads > self.machine.max_threads:
            raise OutOfResources(threads, self.machine.max_threads, "threads")
        self.function = self._with_layouts(function)
        while needed := resources.overflow(self.function, self.machine, self.options):
            self.options = replace(self.options, num_warps=2 * self.options.num_warps)
            reason = f"with half as many, the tiles that are live at once need {needed} registers in each thread"
            function.decisions.append(
                Decision(function.span, "warps", f"{self.options.num_warps} computing warps", reason)
            )
            self.function = self._with_layouts(function)

    def _with_layouts(self, plain: Function) -> Function:
        function, warps = plain.clone(), self.options.num_warps
        plan_dots(function, self.machine, warps, self.options.maxnreg)
        self.target.refine_dots(function)
        assign_layouts(function, function.body, self.machine, warps)
        remove_dead_code(function.body)
        return function

    def run(self) -> Binary:
        tried: dict[tuple[str, Budget, bool], tuple[Draft, Code]] = {}
        rejections = []
        candidates = self.pinning.candidates(self.function, plans.allowed(self.machine, self.options))
        held_back = False  # whether the assembler has spilled with registers to spare, to let more blocks in
        while candidates:
            plan = candidates.pop(0)
            draft = self.fitted(plan)
            if draft is not None and not (plan.blocks or self.pinning.plan):
                leaner = self._with_company(draft.schedule.plan) if self._idles_alone(draft) else None
                draft = leaner or self._with_spare_depth(draft)
            if draft is None or (key := (format_function(draft.function), draft.budget, held_back)) in tried:
                continue
            code = self.target.generate(draft.function, draft.schedule, draft.buffers, self.options, draft.budget)
            tried[key] = draft, code
            if code.spills <= _HARMLESS_SPILL_BYTES and not code.complaint:
                break
            reason = code.complaint or f"it spills {code.spills} bytes"
            rejections.append(Decision(self.function.span, "plan", recording.rejected(plan), reason))
            most = self.machine.registers_per_sm // (draft.schedule.warps * self.machine.lanes)
            held_back |= not draft.budget.at_launch and code.registers + 8 < min(most, self.machine.max_registers)
            if code.spills > _HOPELESS_SPILL_BYTES:
                del candidates[:-1]
        if not tried:
            raise self.pinning.refusal("the plan leaves the computing warps too few registers: set `roles = false`")
        draft, code = min(tried.values(), key=lambda pair: (bool(pair[1].complaint), pair[1].spills))
        draft.function.decisions += rejections[: list(tried.values()).index((draft, code))]
        return self.binary(draft, self._with_fewer_registers(draft, code))

    def _with_fewer_registers(self, draft: Draft, code: Code) -> Code:
        """The assembler takes what registers it finds useful, even if a few less would let in another block."""
        if code.spills or not code.registers or draft.budget.at_launch:
            return code
        max_blocks = min(draft.schedule.plan.blocks or draft.blocks, draft.blocks)
        limit = resources.next_step_down(self.machine, code.registers, draft.schedule.warps, max_blocks)
        leaner = limit and self.target.within_registers(code, limit)
        if not leaner or leaner.spills > _SPILL_BYTES_FOR_A_BLOCK or leaner.complaint:
            return code
        reason = f"more blocks then share a processor than with {code.registers}"
        draft.function.decisions.append(Decision(self.function.span, "plan", f"at most {limit} registers", reason))
        return leaner

    def _with_spare_depth(self, draft: Draft) -> Draft:
        """Memory that no further block could use gives a producer more slots."""
        plan = draft.schedule.plan
        step = sum(ring.slot_bytes for ring in draft.schedule.rings if ring.depth >= plan.depth)
        if len(draft.schedule.roles) == 1 or plan.frugal or not step:
            return draft
        spare = resources.memory_of_each(self.machine, draft.blocks) - draft.least_bytes
        if (depth := min(plan.depth + spare // step, _AMPLE_DEPTH)) <= plan.depth:
            return draft
        deeper = self._drafted(replace(plan, depth=depth))
        fits = deeper.shared_bytes <= self.machine.shared_per_block and completed(deeper, self.machine, self.cautious)
        return deeper if fits and (deeper.blocks, deeper.budget) == (draft.blocks, draft.budget) else draft

    def _idles_alone(self, draft: Draft) -> bool:
        """Whether one group of warps is alone on its processor, whose matrix unit then rests during arithmetic."""
        loops = (op for op in draft.function.walk() if op.opcode == "for" and is_innermost_loop(op))
        between_dots = any(inner.opcode == "dot_wait" and inner.results for loop in loops for inner in loop.walk())
        return between_dots and draft.blocks == 1 and self.options.num_warps == self.machine.warpgroup

    def _with_company(self, plan: Plan) -> Draft | None:
        """A leaner draft, of which two blocks fit on a processor."""
        depths = sorted({min(plan.depth, depth) for depth in (2, 3)}, reverse=True)
        for lean in dict.fromkeys((plan, replace(plan, overlap=False), replace(plan, overlap=False, roles=False))):
            for depth in depths:
                draft = self.fitted(replace(lean, depth=depth, frugal=True))
                if draft is not None and draft.blocks > 1:
                    reason = "two blocks then share a processor, and one's dots run during the other's arithmetic"
                    draft.function.decisions.append(Decision(self.function.span, "plan", "a leaner one", reason))
                    return draft
        return None

    def fitted(self, plan: Plan) -> Draft | None:
        """The plan with as much depth as shared memory allows, or None if it plainly has too few registers."""
        shallower = [replace(plan, depth=depth) for depth in range(max(plan.depth, 1), 0, -1)]
        too_deep: list[Decision] = []
        for attempt in self.pinning.applied(p for each in shallower for p in (each, replace(each, frugal=True))):
            draft = self._drafted(attempt)
            if draft.shared_bytes <= self.machine.shared_per_block:
                draft.function.decisions += too_deep[-1:]
                return completed(draft, self.machine, self.cautious)
            too_deep.append(recording.too_deep(draft.function, attempt, draft.shared_bytes, self.machine))
        users = [(buffer.name, buffer.bytes, buffer.span) for buffer in draft.buffers.all()]
        raise OutOfResources(draft.shared_bytes, self.machine.shared_per_block, "shared memory", users)

    def _drafted(self, plan: Plan) -> Draft:
        function = self.function.clone()
        self.target.before_scheduling(function, plan)
        scheduler = Scheduler(function, self.machine, self.options.num_warps, plan, self.cautious)
        schedule = self.pinning.schedule(scheduler, partial(self.target.propose, options=self.options))
        buffers = Buffers(function, self.machine, self.options.num_warps, plan.frugal)
        return Draft(function, schedule, buffers, pack(buffers.all()), Budget(self.options.maxnreg or 0), 0)

    def binary(self, draft: Draft, code: Code) -> Binary:
        schedule, hint = draft.schedule, self.options.schedule_hint * bool(self.target.schedule_hints)
        disjoint = schedule.disjoint | self.pinning.pairs_kept_apart(self.function)
        recording.record_ways(draft.function)
        if code.spills > _HARMLESS_SPILL_BYTES:
            recording.record_spills(draft.function, code, resources.has_room_to_double(self.machine, self.options))
        return Binary(
            name=self.function.name, target=self.machine.name,
            parameters=tuple(value.dtype.name for value in self.function.params), assembly=code.assembly,
            image=code.image, threads=schedule.warps * self.machine.lanes, shared_bytes=draft.shared_bytes,
            registers=code.registers, spills=code.spills, tensor_maps=code.tensor_maps, reach=code.reach,
            disjoint=tuple(sorted(disjoint)), resident_blocks=draft.blocks * (schedule.grid == "persistent"),
            outline=recording.outline(draft, code, self.machine, self.pinning.widths, hint),
            decisions=list(dict.fromkeys(draft.function.decisions)),
            listings={"scheduled": format_function(draft.function), **code.listings},
        )  # fmt: skip
