"""Which global accesses must keep their order."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.analysis.queries import Flow, nesting_in
from treadle.ir import Block, Effect, Op, effect_of

Pairs = set[tuple[int, int]]
_TOUCHES = Effect.READ | Effect.WRITE | Effect.FENCE


class AliasAnalysis:
    """With `apart`, different parameters may be taken not to overlap, if the launch is then asked to check that."""

    def __init__(self, body: Block, apart: bool) -> None:
        self.flow, self.apart, self.nesting = Flow(body), apart, nesting_in(body)
        self.effects = {op: effect for op in self.nesting if not op.blocks and (effect := effect_of(op) & _TOUCHES)}
        self.roots = {
            op: self.flow.roots(op.operands[0]) for op in self.effects if Effect.FENCE not in self.effects[op]
        }
        self._index = {op: index for index, op in enumerate(self.nesting)}
        self._inside: dict[Op, list[Op]] = {}

    def inside(self, op: Op) -> list[Op]:
        if op not in self._inside:
            self._inside[op] = [inner for inner in op.walk() if inner in self.effects]
        return self._inside[op]

    def swap(self, first: Op, second: Op) -> Pairs | None:
        """The parameters that must be apart for two accesses to change places, or None if they cannot."""
        both = self.effects[first] | self.effects[second]
        if both is Effect.READ:
            return set()
        ours, theirs = self.roots.get(first), self.roots.get(second)
        if Effect.FENCE in both or not self.apart or ours is None or theirs is None or ours & theirs:
            return None
        return {(min(a, b), max(a, b)) for a in ours for b in theirs}

    def obstacle(self, access: Op, others: Iterable[Op]) -> Op | None:
        return next((other for other in others if other is not access and self.swap(access, other) is None), None)

    def passing(self, access: Op, others: Iterable[Op]) -> Pairs:
        return {pair for other in others if other is not access for pair in self.swap(access, other) or ()}

    def _share_a_loop(self, first: Op, second: Op) -> bool:
        return any(op.opcode != "if" and op in self.nesting[second] for op in self.nesting[first])

    def before(self, op: Op) -> list[Op]:
        """The accesses and fences that may run before `op` does."""
        return [o for o in self.effects if self._index[o] < self._index[op] or self._share_a_loop(o, op)]

    def after(self, op: Op) -> list[Op]:
        return [o for o in self.effects if self._index[o] > self._index[op] or self._share_a_loop(o, op)]
