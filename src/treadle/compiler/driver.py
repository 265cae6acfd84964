"""Takes one variant of a kernel from its specialised IR to a binary: layouts, a plan, and the build of that plan."""

from __future__ import annotations

from contextlib import suppress

from treadle.abi.binary import Binary
from treadle.abi.contract import OWN_LAUNCHER, Guard, Guards, is_about_overlap
from treadle.abi.options import Options
from treadle.abi.scale import USUAL_SCALE, Scale
from treadle.abi.wishes import Wishes
from treadle.compiler import pipeline
from treadle.compiler.building import Built, PlanBuilder
from treadle.compiler.entries import entry_for, guards_that_lead_to
from treadle.compiler.recording import binary_of
from treadle.ir import Decision, Function
from treadle.passes.manager import run_passes
from treadle.planner.choice import Choice, choose_plan
from treadle.planner.problem import NO_WISHES, Problem, ScheduleRefused
from treadle.planner.warps import choose_warps
from treadle.schedule.facts import IllegalPlan, KernelFacts
from treadle.targets.base import Target


class Compilation:
    def __init__(self, function: Function, target: Target, options: Options, scale: Scale = USUAL_SCALE) -> None:
        """`function` has its accesses' widths."""
        self.specialised, self.target, self.options = function, target.configured(options), options
        self.scale = scale

    def laid_out(self, warps: int) -> Function:
        function = self.specialised.clone()
        run_passes(function, pipeline.layouts(self.target.machine, self.options, warps))
        return function

    def builder(self, waived: Guards = frozenset()) -> PlanBuilder:
        """What builds any plan for this variant."""
        may_change = OWN_LAUNCHER not in waived
        function, warps = choose_warps(self.target.machine, self.options, self.laid_out, may_change)
        run_passes(function, pipeline.numbering())
        facts = KernelFacts(function, self.target.machine, warps, waived)
        return PlanBuilder(facts, self.target, self.options, self.specialised)

    def _planned(self, waived: Guards, wishes: Wishes = NO_WISHES) -> tuple[Built, Choice]:
        builder = self.builder(waived)
        choice = choose_plan(Problem(builder.facts, self.options, builder, wishes, self.scale))
        return builder.with_share(choice.plan.grid.share).build(choice.plan), choice

    def binary(self, failed: Guards = frozenset()) -> Binary:
        """For the launches that fail these guards."""
        if planned := self._from_file(failed):
            return binary_of(*planned)
        (built, choice), entries = self._planned(failed), self.options.schedule
        more_guards: set[Guard] = set()
        if entries:
            reason = f"{entries[0].origin} is for launches with other alignments, strides or overlaps"
            advice = "save or tune a schedule with arguments like these"
            choice.notes.append(Decision(self.specialised.span, "schedule", "the default", reason, advice))
            more_guards = guards_that_lead_to(entries, self.builder(failed).facts.function) - failed
        return binary_of(built, choice, more_guards)

    def _from_file(self, failed: Guards) -> tuple[Built, Choice] | None:
        entry = entry_for(self.specialised, self.options.schedule, failed)
        if entry is None:
            return self._usual_entry_despite(failed) if failed and all(map(is_about_overlap, failed)) else None
        try:
            built, choice = self._planned(entry.waived, entry.wishes)
        except ScheduleRefused:
            if entry.is_exact:
                raise
            return None
        choice.notes.append(Decision(self.specialised.span, "schedule", f"from {entry.wishes.origin}"))
        return built, choice

    def _usual_entry_despite(self, overlaps: Guards) -> tuple[Built, Choice] | None:
        """The plan of the entry for ordinary launches, if overlapping arguments only add barriers to it."""
        if usual := self._from_file(frozenset()):
            _, choice = usual
            with suppress(IllegalPlan):
                return self.builder(overlaps).with_share(choice.plan.grid.share).build(choice.plan), choice
        return None
