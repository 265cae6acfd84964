"""Chooses the plan for one variant of a kernel: that of a schedule file's lock, or else the winner of a contest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from treadle.abi.plan import GridPlan, Plan
from treadle.abi.scale import SCALES, Scale
from treadle.abi.wishes import Settings
from treadle.analysis.queries import is_coarsened
from treadle.ir import Decision, OpId
from treadle.planner.attempts import HARMLESS_SPILL_BYTES
from treadle.planner.contest import Contender, Contest
from treadle.planner.draft import with_loops
from treadle.planner.lock import plan_of_lock
from treadle.planner.problem import Notes, Problem
from treadle.planner.rivals import Candidate
from treadle.planner.spills import note_spills
from treadle.planner.strategy import Strategy, allowed, as_wished, refuse_impossible_wishes
from treadle.schedule.facts import IllegalPlan

_RUNNERS_UP = 5


class Choice(NamedTuple):
    plan: Plan[OpId]
    settings: Settings  # the wishes that would give it
    notes: list[Decision]
    runners_up: tuple[Settings, ...] = ()  # the model's next best
    scales: tuple[Scale, ...] = SCALES  # of the launches that it suits


def choose_plan(problem: Problem) -> Choice:
    refuse_impossible_wishes(problem)
    if lock := problem.wishes.lock:
        return _choice(problem, _locked(problem, lock.plan.grid.share))
    contest = Contest(problem)
    winner = contest.winner()
    assert winner.result is not None
    choice, others = _choice(problem, winner.result), list(_runners_up(contest, winner))
    notes = [*choice.notes, *winner.notes, *(_weighed(problem, *other) for other in others)]
    runners_up = tuple(_settings(problem, other.strategy, other.share) for other, _ in others)
    return choice._replace(notes=notes, runners_up=runners_up, scales=contest.scales_suited_by(winner))


def _choice(problem: Problem, candidate: Candidate) -> Choice:
    (draft, build), notes = candidate, Notes(candidate.draft.notes)
    if build.code.spills > HARMLESS_SPILL_BYTES:
        note_spills(problem, draft.function, build.code, notes)
    depth = max([draft.strategy.depth, *(ring.slots for ring in draft.plan.rings)])
    return Choice(build.plan, _settings(problem, draft.strategy, build.plan.grid, depth), notes)


def _settings(problem: Problem, strategy: Strategy, grid: GridPlan, depth: int = 0) -> Settings:
    settings = dict(strategy.settings(with_hint=problem.facts.machine.stages_operands))
    settings["depth"] = depth or strategy.depth
    if grid.packed > 1:
        settings |= {"pack": grid.packed, "along": grid.along}
    if grid.in_turn > 1:
        settings |= {"in_turn": grid.in_turn, "along": grid.along}
    if is_coarsened(problem.facts.function.body):
        settings["coarsen"] = True
    return tuple(settings.items())


def _locked(problem: Problem, share: GridPlan) -> Candidate:
    try:
        shared = problem.with_share(share)
        draft = with_loops(shared, as_wished(shared, allowed(shared)), plan_of_lock(shared), Notes())
        return Candidate(draft, shared.compiler.build(draft.plan))
    except IllegalPlan as error:
        message = f"{error.message}. Delete the [kernel.lock] table, and save the schedule again"
        raise problem.refusal(message, error.span) from None


def _runners_up(contest: Contest, winner: Contender) -> Iterator[tuple[Contender, float]]:
    """Each with its modelled time over the winner's. Of those that came to the same outline, only the first."""
    times = contest.times(contest.problem.scale)
    own, seen = times[contest.contenders.index(winner)], {winner.outline}
    for position in times.argsort(kind="stable"):
        other = contest.contenders[position]
        if other.outline not in seen and len(seen) <= _RUNNERS_UP:
            seen.add(other.outline)
            yield other, times[position] / own


def _weighed(problem: Problem, contender: Contender, ratio: float) -> Decision:
    outline = contender.outline
    parts = {
        str(contender.share): contender.share.is_a_parameter,
        "one program": not (contender.share.is_a_parameter or outline.slots),
        "a producer" if outline.producers else "no producer": outline.slots,
        f"{outline.slots} slots": outline.slots,
        f"batches of {outline.batch} trips": outline.batch > 1,
        "no overlap": not outline.overlap,
        "no prefetch": not outline.prefetch,
        "frugal": contender.strategy.minimal_scratch,
        "any registers": contender.strategy.max_blocks == 1,
    }
    blocks = f"{'' if contender.result else 'about '}{outline.blocks} on an SM"
    choice = ", ".join(part for part, applies in parts.items() if applies)
    return Decision(problem.facts.function.span, "weighed", choice, f"{ratio:.2f} times as long, with {blocks}")
