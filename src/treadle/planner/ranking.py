"""Ranks plans by the cost model. The plainer of two wins unless the other gains more than the model can be out by."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.hardware.rates import Card
from treadle.planner.cost import Costs, Numbers, Outline, cycles
from treadle.planner.workload import Stretch

# What each departure from the plain plan must gain. With less, `benchmarks/plans/fit.py` shows worse picks.
_FOR_SHARING_A_BLOCK, _FOR_TWICE_THE_PROGRAMS = 0.04, 0.01
_FOR_TWICE_THE_BATCH = 0.01
_FOR_A_SPILLED_BYTE = 0.001  # of a block with several programs or trips, whose spills are where it spends its time
_FOR_PACKING_THAT_SPILLS = 0.08  # however little: the assembler has then also put loads off, to save registers
_FOR_A_PRODUCERS_WARP, _FOR_A_SLOT_WITH_NONE = 0.006, 0.01


def handicap(plan: Outline) -> Numbers:
    programs = plan.packed * plan.in_turn
    sharing = _FOR_SHARING_A_BLOCK * (programs > 1) + _FOR_TWICE_THE_PROGRAMS * np.log2(programs)
    further_slots = np.maximum(plan.slots - 2, 0) * (plan.producers == 0)
    rings = _FOR_A_PRODUCERS_WARP * plan.producers + _FOR_A_SLOT_WITH_NONE * further_slots
    spills = _FOR_A_SPILLED_BYTE * plan.spills * (plan.packed * plan.batch > 1)
    spills = spills + _FOR_PACKING_THAT_SPILLS * (plan.spills > 0) * (plan.packed > 1)
    return 1 + sharing + rings + spills + _FOR_TWICE_THE_BATCH * np.log2(plan.batch)


def times(stretches: Sequence[Stretch], plans: Sequence[Outline], crowds: Sequence[int], card: Card) -> Numbers:
    """Of each plan, with its handicap: the geometric mean over launches with so many programs for each SM."""
    work = Stretch(*np.array(stretches, float).T[:, :, None, None])
    plan = Outline(*np.array(plans, float).T[:, :, None])
    each = cycles(work, plan, np.array(crowds) * card.processors, card, Costs()) * handicap(plan)
    return np.exp(np.log(each).mean(axis=1))
