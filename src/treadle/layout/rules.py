"""How the layouts of an op's results and operands determine each other."""

from __future__ import annotations

from treadle.analysis.queries import source_bits
from treadle.ir import Op
from treadle.ir.layouts import Layout, axis_bits, deletion, permutation, union


def _with_new_lowest_bit(layout: Layout) -> Layout:
    doubled = layout.mapped(lambda bit: bit << 1)
    return doubled._replace(registers=(1, *doubled.registers))


def _with_lowest_bit_in_registers(layout: Layout) -> Layout:
    """It changes places with a register's bit. Otherwise each split would leave half the threads with copies."""
    if 1 not in layout.threads or not layout.registers:
        return layout
    other = max(layout.registers)
    return layout.mapped(lambda bit: {1: other, other: 1}.get(bit, bit))


def operand_layout(op: Op, result: Layout) -> Layout | None:
    """The layout in which `op` needs its operands, to give `result` without moving data between threads."""
    match op.opcode:
        case "broadcast" | "permute":
            return result.through(source_bits(op))
        case "join":
            return result.through(deletion(op.result.type.size, 1))
        case "split":
            return _with_new_lowest_bit(result)
        case "reduce" | "histogram":
            return None
    return result


def result_layout(op: Op, operand: Layout) -> Layout | None:
    """The layout that `op` gives from operands in that layout, or None if they leave it open."""
    shape, size = op.operands[0].shape, op.operands[0].type.size
    match op.opcode:
        case "permute":
            return operand.through(permutation(shape, op.attrs["order"]))
        case "join":
            return _with_new_lowest_bit(operand)
        case "split":
            return _with_lowest_bit_in_registers(operand).through(deletion(size, 1))
        case "reduce":
            return operand.through(deletion(size, union(axis_bits(shape)[op.attrs["axis"]])))
        case "broadcast" | "histogram":
            return None
    return operand
