"""Ops in which each element comes from elements that the thread already holds."""

from __future__ import annotations

from treadle.analysis.queries import source_bits
from treadle.ir import OPCODES, Op, Value
from treadle.ir.layouts import apply
from treadle.ir.types import bf16, f16, f32
from treadle.layout.rules import operand_layout
from treadle.lower.context import Handler, Lowering, Reader, thread_type


def _arithmetic(lowering: Lowering, op: Op) -> None:
    if op.result.type.in_memory:  # a view that is passed on, or chosen between
        lowering.scalars[op.result] = lowering.arithmetic(op, [lowering.scalars[v] for v in op.operands])
        return
    readers = [lowering.reader(value, op.result.held) for value in op.operands]
    if _widens_a_result_of_16_bits(op):
        readers = [_in_pairs(lowering, readers[0], op.result.register_layout.registers[0])]
    lowering.define(op.result, lambda offset: lowering.arithmetic(op, [read(offset) for read in readers]))


def _widens_a_result_of_16_bits(op: Op) -> bool:
    if op.opcode != "cast" or op.result.dtype is not f32 or not (op.result.held and op.result.held.registers):
        return False
    return op.operands[0].dtype in (f16, bf16) and bool(op.operands[0].made_by("add", "sub", "mul", "fma"))


def _in_pairs(lowering: Lowering, read: Reader, bit: int) -> Reader:
    """The same elements, each out of a word with its neighbour, which a target may compute with one instruction."""

    def half(offset: int) -> Value:
        pair = read(offset & ~bit), read(offset | bit)
        return lowering.builder.unpack(lowering.builder.pack(pair), pair[0].dtype)[bool(offset & bit)]

    return half


def _const(lowering: Lowering, op: Op) -> None:
    if op.result.type.in_memory:
        lowering.scalars[op.result] = lowering.shared
    else:
        lowering.define(op.result, lambda _: lowering.builder.const(op.attrs["value"], thread_type(op.result.dtype)))


def _position(lowering: Lowering, op: Op) -> None:
    lowering.scalars[op.result] = lowering.builder.emit(op.opcode, **op.attrs)


def _rearranged(lowering: Lowering, op: Op) -> None:
    result, source = op.result, op.operands[0]
    if result.type.in_memory:
        lowering.scalars[result] = lowering.scalars[source]
        return
    read = lowering.reader(
        source, operand_layout(op, result.register_layout) if result.shape else op.attrs.get("layout")
    )
    columns = source_bits(op)
    lowering.define(result, lambda offset: read(apply(columns, offset)))


def _join(lowering: Lowering, op: Op) -> None:
    layout = op.result.register_layout
    first, second = (lowering.reader(value, operand_layout(op, layout)) for value in op.operands)
    if 1 in layout.registers:
        lowering.define(op.result, lambda offset: (second if offset & 1 else first)(offset >> 1))
    else:
        odd = lowering.thread_bit(layout.threads.index(1))
        lowering.define(op.result, lambda at: lowering.builder.emit("select", odd, second(at >> 1), first(at >> 1)))


def _split(lowering: Lowering, op: Op) -> None:
    read = lowering.reader(op.operands[0], op.attrs["layout"])
    for side, result in enumerate(op.results):
        offsets = result.register_layout.offsets if result.shape else (0,)
        lowering.define(result, {offset: read(offset << 1 | side) for offset in offsets}.__getitem__)


def in_packs(lowering: Lowering, op: Op, count: int) -> list[tuple[tuple[int, ...], list[list[Value]]]]:
    """The offsets of `count` elements at a time, with each operand's values. The last pack repeats to fill up."""
    layout = op.results[0].held if op.results else op.attrs.get("layout")
    offsets = tuple(sorted(layout.offsets)) if layout else (0,)
    readers: list[Reader] = [lowering.reader(value, layout) for value in op.operands]
    packs = [(offsets[start : start + count] * count)[:count] for start in range(0, len(offsets), count)]
    return [(pack, [[read(offset) for offset in pack] for read in readers]) for pack in packs]


def all_hold(lowering: Lowering, op: Op) -> Value:
    """Whether the condition of an assertion holds for all of this thread's elements."""
    holds = lowering.builder.true
    for _, ((element,),) in in_packs(lowering, op, 1):
        holds = lowering.builder.emit("and", holds, element)
    return holds


def define_from_packs(lowering: Lowering, op: Op, packs: list[tuple[tuple[int, ...], list[Value]]]) -> None:
    """Each pack has its offsets, and the values of one result after another."""
    for index, result in enumerate(op.results):
        tile = {at: values[index * len(pack) + pack.index(at)] for pack, values in packs for at in pack}
        lowering.define(result, tile.__getitem__)


def _map(lowering: Lowering, op: Op) -> None:
    packs = in_packs(lowering, op, op.attrs["pack"])
    define_from_packs(
        lowering, op, [(at, lowering.call(op.blocks[0], [v for row in rows for v in row])) for at, rows in packs]
    )


HANDLERS: dict[str, Handler] = {
    **{name: _arithmetic for name, row in OPCODES.items() if row.elementwise},
    **dict.fromkeys(("program_id", "num_programs", "block_id", "num_blocks"), _position),
    **dict.fromkeys(("broadcast", "reshape", "permute"), _rearranged),
    "const": _const,
    "join": _join,
    "split": _split,
    "map": _map,
}
