"""Finds the plan that the cost model likes best, with few drafts and fewer builds.

A contender starts with a hopeful guess at its outline. The one that leads is drafted, which tells its shared memory. If
it still leads, it is built, which tells its registers. It wins if it leads even then. After the first build, others
must promise a clear gain to get one; the plain plan need not.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from treadle.abi.plan import GridPlan
from treadle.abi.scale import CROWDS, MANY_TRIPS, SCALES, TRIPS, Scale
from treadle.errors import OutOfResources
from treadle.hardware.rates import card_for
from treadle.planner import contenders, outlines, ranking
from treadle.planner.attempts import Attempts
from treadle.planner.cost import Numbers, Outline
from treadle.planner.problem import Notes, Problem
from treadle.planner.rivals import Candidate
from treadle.planner.strategy import Strategy
from treadle.planner.workload import workload_of

_MAX_DRAFTS, _MAX_BUILDS = 8, 3
_FOR_FRUGALITY = 1.03  # its barriers, which the model does not count
_FOR_ANOTHER_DRAFT, _FOR_ANOTHER_BUILD = 1.002, 1.05  # a guess that gains less is not worth the time
_FOR_A_LARGER_LAUNCH, _FOR_A_SMALLER_LAUNCH = 1.07, 1.15  # the same for a variant of its own


@dataclass(eq=False)
class Contender:
    share: GridPlan
    strategy: Strategy
    outline: Outline
    attempts: Attempts | None = None  # once it is drafted
    result: Candidate | None = None  # once it is built
    notes: Notes = field(default_factory=Notes)


class Contest:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.machine, self.card = problem, problem.facts.machine, card_for(problem.facts.machine.name)
        self.work = workload_of(problem.facts)
        self.guesser = outlines.Guesser(self.work, self.machine)
        self.contenders: list[Contender] = []
        strategies = contenders.strategies(problem, self.work)
        for number, share in enumerate(contenders.shares(problem, self.work)):
            for strategy in strategies:
                if not number or contenders.suits_a_share(strategy, share, self.work, self.machine):
                    self._enter(share, strategy)
        self.plain = self.contenders[0]  # which is nearest to what the author asked for

    def _enter(self, share: GridPlan, strategy: Strategy) -> None:
        if not any((other.share, other.strategy) == (share, strategy) for other in self.contenders):
            self.contenders.append(Contender(share, strategy, self.guesser.guessed(strategy, share)))

    def times(self, scale: Scale) -> Numbers:
        """Of each contender, in the model's cycles."""
        stretches = self.work.with_trips(TRIPS[scale.trips])
        times = ranking.times(stretches, [each.outline for each in self.contenders], CROWDS[scale.crowd], self.card)
        return times * [_FOR_FRUGALITY if each.strategy.minimal_scratch else 1 for each in self.contenders]

    def winner(self) -> Contender:
        while (leader := self._leader()).result is None:
            if leader.attempts:
                self._build(leader, leader.attempts)
            else:
                self._draft(leader)
            for other in self.contenders:
                if not other.attempts:
                    other.outline = self.guesser.guessed(other.strategy, other.share)
        return leader

    def _leader(self) -> Contender:
        drafts = sum(each.attempts is not None for each in self.contenders)
        builds = sum(each.result is not None for each in self.contenders)

        def burden(contender: Contender) -> float:
            if contender.result or (contender is self.plain and builds):
                return 1
            if builds >= _MAX_BUILDS or (drafts >= _MAX_DRAFTS + builds and not contender.attempts):
                return np.inf
            return _FOR_ANOTHER_BUILD**builds * (1 if contender.attempts else _FOR_ANOTHER_DRAFT)

        return self.contenders[np.argmin(self.times(self.problem.scale) * list(map(burden, self.contenders)))]

    def _draft(self, contender: Contender) -> None:
        hoped, attempts = contender.outline, Attempts(self.problem.with_share(contender.share), contender.strategy)
        try:
            draft = attempts.first_draft()
        except OutOfResources:
            if not contender.share.is_a_parameter or len(self.contenders) == 1:  # one program does not fit
                raise
            self.contenders.remove(contender)
            return
        contender.attempts = attempts
        contender.outline = self.guesser.drafted(contender.strategy, draft)
        if contender.strategy.producer and not contender.outline.producers:
            # No depth would change that, and each would go through the same fallbacks to find it out.
            self.contenders = [each for each in self.contenders if each.attempts or not each.strategy.producer]
            return
        if contender.outline.blocks < hoped.blocks or contender.outline.slots < hoped.slots:
            for strategy in contenders.leaner(self.problem, contender.strategy, draft):
                self._enter(contender.share, strategy)

    def _build(self, contender: Contender, attempts: Attempts) -> None:
        useful_blocks = CROWDS[self.problem.scale.crowd][-1]
        hoped = contender.outline
        draft, build = contender.result = attempts.best(useful_blocks, contender.notes)
        contender.outline = outlines.built(self.machine, build.plan, draft.strategy, build.code, build.shared_bytes)
        self.guesser.learn(contender.strategy, hoped, contender.outline, build.code.registers)
        if contender.outline.blocks < hoped.blocks and not self.plain.attempts and self.plain in self.contenders:
            self._draft(self.plain)  # its guess may be as far out, the other way

    def scales_suited_by(self, winner: Contender) -> tuple[Scale, ...]:
        """Those in which no other contender gains enough for a build. Launches of these need no further variant."""
        position, suits = self.contenders.index(winner), {}
        times_in = cache(self.times)
        for scale in SCALES:
            if not scale.long_axis:
                times = times_in(scale if self.work.guessed else scale._replace(trips=MANY_TRIPS))
                is_larger = scale.crowd > self.problem.scale.crowd
                margin = _FOR_A_LARGER_LAUNCH if is_larger else _FOR_A_SMALLER_LAUNCH
                suits[scale[:2]] = scale[:2] == self.problem.scale[:2] or times[position] <= times.min() * margin
        is_bound = winner.share.is_a_parameter and len(self.contenders) > 1
        fitting = (scale for scale in SCALES if not is_bound or scale.long_axis == winner.share.along)
        return tuple(scale for scale in fitting if suits[scale[:2]])
