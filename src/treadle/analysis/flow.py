"""Follows values backward, through loops and branches too."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.analysis.queries import carried_values, deciders_of
from treadle.ir import Block, Effect, Value, effect_of
from treadle.ir.opcodes import CONTROL


class Flow:
    def __init__(self, body: Block) -> None:
        self.params = body.args
        self._sources: dict[Value, list[Value]] = {}
        self._deciders: dict[Value, list[Value]] = {}
        for op in body.walk():
            if op.opcode in CONTROL:
                deciders = deciders_of(op)
                if op.opcode == "for":
                    self._sources[op.blocks[0].args[0]] = deciders
                for index in range(len(op.results)):
                    same, sources = carried_values(op, index)
                    self._sources.update(dict.fromkeys(same, sources))
                    self._deciders[op.results[index]] = deciders

    def sources(self, value: Value) -> list[Value]:
        return self._sources.get(value) or (value.op.inputs() if value.op else [])

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that they depend on."""
        seen, work = set(), list(values)
        while work:
            value = work.pop()
            if value not in seen:
                seen.add(value)
                work += self.sources(value)
                work += self._deciders.get(value, ())
        return seen

    def roots(self, pointer: Value) -> frozenset[int] | None:
        """The positions of the parameters that `pointer` may point into, or None if it could be anywhere."""
        found, seen, work = set(), set(), [pointer]
        while work:
            value = work.pop()
            if value in seen:
                continue
            seen.add(value)
            sources = [source for source in self.sources(value) if source.dtype.kind == "ptr"]
            if value in self.params:
                found.add(self.params.index(value))
            elif not sources or (value.op and not value.op.blocks and effect_of(value.op) is not Effect.NONE):
                return None
            work += sources
        return frozenset(found)
