"""Notes which values several threads must hold alike. The printers pass that on, for the simulator to check."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from treadle.analysis.flow import Flow
from treadle.analysis.queries import deciders_of
from treadle.analysis.threads import may_differ
from treadle.ir import Block, Function, Op, Value
from treadle.ir.opcodes import CONTROL

# What the scalars that each op takes are called in a report.
_SCALAR_USES = {
    "if": "condition",
    "while": "condition",
    "for": "bound",
    "store": "operand",
    "atomic": "operand",
    "ring_push": "operand",
    "copy_out": "operand",
}


class Uniform(NamedTuple):
    role: str
    copies: int  # threads whose numbers differ only in these bits must agree


def uniform_values(function: Function, flow: Flow) -> dict[Op, list[tuple[Value, str]]]:
    """For each op, the values that it relies on being uniform or must make so, and their roles.

    Threads may rightly differ in what comes of a volatile load, or of assembly that can tell them apart.
    """
    sources = {value for op in function.walk() if _is_source(op) for value in op.results}

    def agree(values: list[Value]) -> bool:
        return not sources or sources.isdisjoint(flow.upstream(values))

    def run_together(block: Block) -> Iterator[Op]:
        for op in block.ops:
            if op.opcode in CONTROL and not agree(deciders_of(op)):
                continue
            yield op
            if op.opcode in (*CONTROL, "roles"):
                for inner in op.blocks:
                    yield from run_together(inner)

    found = {}
    for op in run_together(function.body):
        if op.opcode == "reduce" and agree(op.inputs()):
            found[op] = [(value, "reduction") for value in op.results]
        elif role := _SCALAR_USES.get(op.opcode):
            operands = deciders_of(op) if op.opcode in CONTROL else op.operands
            found[op] = [(value, role) for value in operands if not value.shape and agree([value])]
    return found


def _is_source(op: Op) -> bool:
    if op.opcode == "inline_asm":
        return may_differ(op)
    return bool(op.attrs.get("volatile")) or op.attrs.get("cache") == ".cv"
