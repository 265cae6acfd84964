"""Which global accesses must keep their order.

Accesses through one parameter may always meet. Those through two may change places if the launch is asked to check
that the two do not overlap, which is a guard. Nothing passes a fence, or an access that may point anywhere.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle.abi.contract import Guard, Guards, disjoint
from treadle.analysis.queries import nesting_in
from treadle.ir import Block, Effect, Op, effect_of

_TOUCHES = Effect.READ | Effect.WRITE | Effect.FENCE


def guards_against_meeting(
    ours: Sequence[int] | None, theirs: Sequence[int] | None, waived: Guards
) -> set[Guard] | None:
    """Under which pointers into these parameters (None: anywhere) cannot meet; None if no guards would do."""
    if ours is None or theirs is None or not set(ours).isdisjoint(theirs):
        return None
    guards = {disjoint(a, b) for a in ours for b in theirs}
    return guards if waived.isdisjoint(guards) else None


class AliasAnalysis:
    def __init__(self, body: Block, waived: Guards = frozenset()) -> None:
        self.waived, self.nesting = waived, nesting_in(body)
        self.effects = {op: effect for op in self.nesting if not op.blocks and (effect := effect_of(op) & _TOUCHES)}
        self._index = {op: index for index, op in enumerate(self.nesting)}
        self._inside: dict[Op, list[Op]] = {}

    def inside(self, op: Op) -> list[Op]:
        if op not in self._inside:
            self._inside[op] = [inner for inner in op.walk() if inner in self.effects]
        return self._inside[op]

    def swap(self, first: Op, second: Op) -> set[Guard] | None:
        """The guards under which two accesses may change places, or None if they cannot."""
        both = self.effects[first] | self.effects[second]
        if both is Effect.READ:
            return set()
        if Effect.FENCE in both:
            return None
        return guards_against_meeting(first.attrs.get("roots"), second.attrs.get("roots"), self.waived)

    def obstacle(self, access: Op, others: Iterable[Op]) -> Op | None:
        return next((other for other in others if other is not access and self.swap(access, other) is None), None)

    def passing(self, access: Op, others: Iterable[Op]) -> set[Guard]:
        return {guard for other in others if other is not access for guard in self.swap(access, other) or ()}

    def _share_a_loop(self, first: Op, second: Op) -> bool:
        return any(op.opcode != "if" and op in self.nesting[second] for op in self.nesting[first])

    def before(self, op: Op) -> list[Op]:
        """The accesses and fences that may run before `op` does."""
        return [o for o in self.effects if self._index[o] < self._index[op] or self._share_a_loop(o, op)]

    def after(self, op: Op) -> list[Op]:
        return [o for o in self.effects if self._index[o] > self._index[op] or self._share_a_loop(o, op)]
