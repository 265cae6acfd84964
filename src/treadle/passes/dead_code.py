"""Removes the ops and the carried values that nothing needs. It serves both levels of the IR."""

from __future__ import annotations

from collections.abc import Callable

from treadle.analysis.queries import carried_values, deciders_of
from treadle.ir import OPCODES, Block, Effect, Function, Op, Value, effect_of
from treadle.ir.opcodes import CONTROL

_SILENT = (Effect.NONE, Effect.READ)
_ALWAYS_KEPT = frozenset(name for name, row in OPCODES.items() if row.effect not in _SILENT)
_SOMETIMES_KEPT = frozenset(("load", "load_global", "inline_asm"))


def has_effect(op: Op) -> bool:
    """Whether `op` itself, apart from the ops inside it, must run even if its results are unused."""
    return op.opcode in _ALWAYS_KEPT or (op.opcode in _SOMETIMES_KEPT and effect_of(op) not in _SILENT)


def remove_dead_code(function: Function) -> None:
    remove_dead_ops(function.body, has_effect)


def remove_dead_ops(body: Block, is_root: Callable[[Op], bool]) -> None:
    """Keep the roots, the ops around them, and whatever those need."""
    liveness = _Liveness(body, is_root)
    liveness.spread()
    liveness.sweep(body)


class _Liveness:
    def __init__(self, body: Block, is_root: Callable[[Op], bool]) -> None:
        self.parents: dict[Op, Op] = {}
        self.slots: dict[Value, tuple[Op, int]] = {}  # for a carried value, its control-flow op and its position
        self.ops: set[Op] = set()
        self.values: set[Value] = set()
        self.work: list[Value] = []
        self._survey(body, None, is_root)

    def _survey(self, block: Block, parent: Op | None, is_root: Callable[[Op], bool]) -> None:
        for op in block.ops:
            if parent is not None:
                self.parents[op] = parent
            if not op.blocks:
                if is_root(op):
                    self._keep(op)
                continue
            for inner in op.blocks:
                self._survey(inner, op, is_root)
            for index in range(len(op.results)) if op.opcode in CONTROL else ():
                self.slots.update(dict.fromkeys(carried_values(op, index)[0], (op, index)))

    def _keep(self, op: Op | None) -> None:
        """A control-flow op needs only its deciders. Each value that it carries is kept on its own."""
        while op is not None and op not in self.ops:
            self.ops.add(op)
            if op.opcode in CONTROL:
                self.work += deciders_of(op)
            else:
                self.work += op.operands
                for block in op.blocks:
                    self.work += block.yielded
            op = self.parents.get(op)

    def spread(self) -> None:
        work, live, slots = self.work, self.values, self.slots
        while work:
            value = work.pop()
            if value in live:
                continue
            live.add(value)
            if value in slots:
                owner, index = slots[value]
                same, sources = carried_values(owner, index)
                live.update(same)
                work += sources
                self._keep(owner)
            else:
                self._keep(value.op)

    def sweep(self, block: Block) -> None:
        live = self.ops
        block.ops = [op for op in block.ops if op in live or op.opcode == "yield"]
        for op in block.ops:
            if op.opcode in CONTROL:
                _keep_results(op, [value in self.values for value in op.results])
            for inner in op.blocks:
                self.sweep(inner)


def _keep_results(op: Op, kept: list[bool]) -> None:
    def trimmed(values: list[Value]) -> list[Value]:
        fixed = len(values) - len(kept)
        return values[:fixed] + [value for value, keep in zip(values[fixed:], kept, strict=True) if keep]

    op.results = trimmed(op.results)
    for block in op.blocks if op.opcode == "if" else op.blocks[-1:]:
        block.ops[-1].operands = trimmed(block.yielded)
    if op.opcode != "if":
        op.operands = trimmed(op.operands)
        for block in op.blocks:
            block.args = trimmed(block.args)
