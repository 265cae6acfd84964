"""A tile-level function as flat data. The graph itself is too deep for `pickle`, which follows every use."""

from __future__ import annotations

from typing import Any

from treadle.ir.core import Block, Function, Op, Value

Flat = tuple[Any, ...]


def flatten(function: Function) -> Flat:
    """Nested only as deeply as the control flow. Values are numbered in the order of their definitions."""
    numbers: dict[Value, int] = {}

    def define(values: list[Value]) -> Flat:
        for value in values:
            numbers[value] = len(numbers)
        return tuple((value.type, value.name) for value in values)

    def flat_op(op: Op) -> Flat:
        operands = [numbers[value] for value in op.operands]
        return op.opcode, operands, op.attrs, op.span, [flat_block(block) for block in op.blocks], define(op.results)

    def flat_block(block: Block) -> Flat:
        return define(block.args), [flat_op(op) for op in block.ops]

    return function.name, flat_block(function.body), function.span, function.decisions


def rebuild(flat: Flat) -> Function:
    values: list[Value] = []

    def define(typed_names: Flat, op: Op | None = None) -> list[Value]:
        defined = [Value(type, op, name) for type, name in typed_names]
        values.extend(defined)
        return defined

    def rebuild_op(opcode: str, operands: list[int], attrs: Any, span: Any, blocks: Flat, results: Flat) -> Op:
        op = Op(opcode, [values[at] for at in operands], (), dict(attrs), [rebuild_block(*b) for b in blocks], span)
        op.results = define(results, op)
        return op

    def rebuild_block(args: Flat, ops: Flat) -> Block:
        return Block(define(args), [rebuild_op(*op) for op in ops])

    name, body, span, decisions = flat
    function = Function(name, rebuild_block(*body), span)
    function.decisions = list(decisions)
    return function
