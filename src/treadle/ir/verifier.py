"""Checks that a function is well formed. Tests run it after every pass."""

from __future__ import annotations

from treadle.ir.core import Block, Function, Op, Value
from treadle.ir.opcodes import OPCODES
from treadle.ir.types import Type, i1


class InvalidIR(AssertionError):
    """A fault of the compiler, never of the kernel."""


def verify(function: Function) -> None:
    _verify_block(function.body, set())


def _types(values: list[Value]) -> list[Type]:
    return [value.type for value in values]


def _verify_block(block: Block, outer: set[Value]) -> None:
    visible = outer | set(block.args)
    if [op for op in block.ops if op.opcode == "yield"] != block.ops[-1:] or not block.ops:
        raise InvalidIR(f"a block must end in its only yield: {block.ops[-3:]}")
    for op in block.ops:
        if missing := [value for value in op.operands if value not in visible]:
            raise InvalidIR(f"{op} uses {missing}, which is not defined there")
        for inner in op.blocks:
            _verify_block(inner, visible)
        _verify_types(op)
        visible.update(op.results)


def _verify_types(op: Op) -> None:
    rule, results = OPCODES[op.opcode].rule, _types(op.results)
    try:
        expected = results if rule is None else list(rule(_types(op.operands), op.attrs))
    except TypeError as error:
        raise InvalidIR(f"{op}: {error}") from None
    if expected != results or any(value.op is not op for value in op.results):
        raise InvalidIR(f"{op} gives {results}, not {expected}")
    signatures = _block_signatures(op, results)
    actual = [(_types(block.args), _types(block.yielded)) for block in op.blocks]
    if signatures is not None and signatures != actual:
        raise InvalidIR(f"{op} has blocks {actual}, not {signatures}")


def _block_signatures(op: Op, results: list[Type]) -> list[tuple[list[Type], list[Type]]] | None:
    match op.opcode:
        case "for":
            return [([op.operands[0].type, *results], results)]
        case "while":
            return [(results, [i1.scalar]), (results, results)]
        case "if":
            return [([], results)] * 2
        case "reduce" | "scan":
            scalars = [type.dtype.scalar for type in results]
            return [(scalars * 2, scalars)]
    return None
