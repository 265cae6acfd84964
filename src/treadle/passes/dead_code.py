"""Removes the ops and the carried values that nothing needs. It serves both levels of the IR."""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir import OPCODES, Block, Effect, Op, Value, effect_of
from treadle.ir.opcodes import CONTROL

_SILENT = (Effect.NONE, Effect.READ)
_ALWAYS_KEPT = frozenset(name for name, row in OPCODES.items() if row.effect not in _SILENT)
_SOMETIMES_KEPT = frozenset(("load", "load_global", "inline_asm"))


def has_effect(op: Op) -> bool:
    """Whether `op` itself, apart from the ops inside it, must run even if its results are unused."""
    return op.opcode in _ALWAYS_KEPT or (op.opcode in _SOMETIMES_KEPT and effect_of(op) not in _SILENT)


def carried_values(op: Op, index: int) -> tuple[list[Value], list[Value]]:
    """For one result of a control-flow op: the values that stand for it, and the values that flow into those."""
    result = op.results[index]
    if op.opcode == "if":
        return [result], [block.yielded[index] for block in op.blocks]
    back = index - len(op.results)
    return [result, *(block.args[back] for block in op.blocks)], [op.operands[back], op.blocks[-1].yielded[index]]


def remove_dead_code(body: Block, is_root: Callable[[Op], bool] = has_effect) -> None:
    """Keep the roots, the ops around them, and whatever those need."""
    parents: dict[Op, Op] = {}
    slots: dict[Value, tuple[Op, int]] = {}
    live_ops: set[Op] = set()
    live: set[Value] = set()
    work: list[Value] = []
    roots: list[Op] = []

    def survey(block: Block, parent: Op | None) -> None:
        for op in block.ops:
            if parent is not None:
                parents[op] = parent
            if op.blocks:
                for inner in op.blocks:
                    survey(inner, op)
                if op.opcode in CONTROL:
                    for index in range(len(op.results)):
                        slots.update(dict.fromkeys(carried_values(op, index)[0], (op, index)))
            elif is_root(op):
                roots.append(op)

    def keep(op: Op | None) -> None:
        while op is not None and op not in live_ops:
            live_ops.add(op)
            if op.opcode == "while":
                work.extend(op.blocks[0].yielded)
            elif op.opcode == "for":
                work.extend(op.operands[:3])
            else:
                work.extend(op.operands)
                if op.opcode != "if":
                    for block in op.blocks:
                        work.extend(block.yielded)
            op = parents.get(op)

    def sweep(block: Block) -> None:
        block.ops = [op for op in block.ops if op in live_ops or op.opcode == "yield"]
        for op in block.ops:
            if op.blocks:
                if op.opcode in CONTROL:
                    _keep_results(op, [value in live for value in op.results])
                for inner in op.blocks:
                    sweep(inner)

    survey(body, None)
    for root in roots:
        keep(root)
    while work:
        value = work.pop()
        if value in live:
            continue
        live.add(value)
        if value in slots:
            owner, index = slots[value]
            same, sources = carried_values(owner, index)
            live.update(same)
            work.extend(sources)
            keep(owner)
        else:
            keep(value.op)
    sweep(body)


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
