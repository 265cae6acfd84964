"""Which of a kernel's parameters it reads through, and which it writes through."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.ir import Function, Op, Value
from treadle.ir.opcodes import LOOPS


def accessed(function: Function, *opcodes: str) -> set[int]:
    """The positions of the parameters from which the address of an op with one of these opcodes may come."""
    sources: dict[Value, list[Value]] = {}
    for op in function.walk():
        for value, inputs in _flows(op):
            sources.setdefault(value, []).extend(inputs)
    pending = [op.operands[0] for op in function.walk() if op.opcode in opcodes]
    # Assembly may do anything with an address, unless it is declared pure.
    pending += [v for op in function.walk() if op.attrs.get("pure") is False for v in op.operands]
    reached = set()
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            pending += sources.get(value, ())
    return {at for at, parameter in enumerate(function.params) if parameter in reached and parameter.dtype.pointee}


def written(function: Function) -> set[int]:
    return accessed(function, "store", "atomic")


def _flows(op: Op) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that `op` defines, with those from which it may take an address."""
    if op.opcode in LOOPS:
        count = len(op.results)
        for at, result in enumerate(op.results, start=-count):
            for value in result, *(block.args[at] for block in op.blocks):
                yield value, [op.operands[at], op.blocks[-1].yielded[at]]
    elif op.opcode == "if":
        for at, result in enumerate(op.results):
            yield result, [block.yielded[at] for block in op.blocks]
    elif op.opcode not in ("load", "atomic"):
        inputs = {"addptr": op.operands[:1], "select": op.operands[1:]}.get(op.opcode) or op.inputs()
        for value in *op.results, *(argument for block in op.blocks for argument in block.args):
            yield value, inputs
