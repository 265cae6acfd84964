"""Computes a load's addresses and mask anew, in the layout that a plan wants for that load.

In `load(k + load(pages + rows)[:, None] * 128 + columns)`, each thread then reads the page numbers of its own rows.
That is one more small load, where converting them would take shared memory and barriers in every trip.
"""

from __future__ import annotations

from treadle.analysis.queries import behind, blocks_in, is_arithmetic
from treadle.ir import Effect, Function, Op, Value, effect_of
from treadle.ir.layouts import Layout
from treadle.layout.rules import operand_layout

_Wanted = tuple[Value, Layout]


def can_load_in(load: Op, layout: Layout) -> bool:
    """Whether its operands follow from index tiles and from loads of vectors, by arithmetic alone."""
    work = [(value, layout) for value in load.operands]
    seen = set(work)
    for value, wanted in work:
        if _is_at_hand(value, wanted):
            continue
        sources = _sources(value, wanted)
        if sources is None:
            return False
        work += [source for source in sources if source not in seen]
        seen.update(sources)
    return True


def _is_at_hand(value: Value, layout: Layout) -> bool:
    return value.held is None or (value.held.holds_like(layout) and not _converts_a_load(value))


def _converts_a_load(value: Value) -> bool:
    """Whether `value` follows from loaded vectors alone, and changes its layout on the way."""
    ops, work = [], [value]
    for op in (each.op for each in work):
        if op is None or not (is_arithmetic(op) or op.opcode == "convert" or _is_repeatable(op)):
            return False
        ops.append(op.opcode)
        work += [source for source in op.operands if source.held and source not in work]
    return "convert" in ops


def _is_repeatable(op: Op) -> bool:
    return op.opcode == "load" and op.result.type.size in op.result.shape and effect_of(op) is Effect.READ


def _sources(value: Value, layout: Layout) -> list[_Wanted] | None:
    """What the op behind `value` would need to give it in `layout`; None if that op cannot be repeated."""
    op = value.op
    if op is None:
        return None
    if op.opcode == "load":
        return [(source, layout) for source in op.operands] if _is_repeatable(op) else None
    needed = operand_layout(op, layout) if is_arithmetic(op) or op.opcode == "convert" else None
    return [(source, needed) for source in op.operands] if needed else None


class Relayer:
    """Each repeated op stands right after its original. So a repeated load passes no store, and reads the same."""

    def __init__(self, function: Function) -> None:
        self.homes = {op: block for block in blocks_in(function.body) for op in block.ops}
        self.made: dict[_Wanted, Value] = {}

    def lay_out(self, load: Op, layout: Layout) -> None:
        """Only where `can_load_in` allows it. What nothing needs afterwards is left for the removal of dead code."""
        load.operands = [self._in(value, layout) for value in load.operands]
        load.attrs["layout"] = layout

    def _in(self, value: Value, layout: Layout) -> Value:
        if _is_at_hand(value, layout):
            return value
        if value.made_by("convert"):
            return self._in(behind(value, "convert"), layout)
        if (value, layout) not in self.made:
            self.made[value, layout] = self._repeated(value, layout)
        return self.made[value, layout]

    def _repeated(self, value: Value, layout: Layout) -> Value:
        original, sources = value.op, _sources(value, layout)
        assert original is not None and sources is not None
        twin = original.clone({source: self._in(source, needed) for source, needed in sources})
        twin.result.layout = layout
        if twin.opcode == "load":
            twin.attrs["layout"], twin.attrs["repeated"] = layout, True
        home = self.homes[twin] = self.homes[original]
        home.ops.insert(home.ops.index(original) + 1, twin)
        return twin.result
