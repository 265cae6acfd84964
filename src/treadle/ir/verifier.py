"""Checks that a function is well formed for its level. With TREADLE_VERIFY=1, that is done after every pass."""

from __future__ import annotations

import types
import typing
from collections.abc import Mapping
from functools import cache

from treadle.ir.attributes import Attributes
from treadle.ir.core import Block, Function, Op, Value
from treadle.ir.layouts import Layout, SharedLayout, log2, union
from treadle.ir.opcodes import CONTROL, OPCODES
from treadle.ir.types import Level, Type, i1

_WITH_LAYOUTS = (Level.LAID_OUT, Level.SCHEDULED)


class InvalidIR(AssertionError):
    """A fault of the compiler, never of the kernel."""


def verify(function: Function) -> None:
    _verify_block(function.body, set(), function.level)


def _types(values: list[Value]) -> list[Type]:
    return [value.type for value in values]


def _verify_block(block: Block, outer: set[Value], level: Level) -> None:
    visible = outer | set(block.args)
    if [op for op in block.ops if op.opcode == "yield"] != block.ops[-1:] or not block.ops:
        raise InvalidIR(f"a block must end in its only yield: {block.ops[-3:]}")
    for value in block.args:
        _verify_layout(value, level)
    for op in block.ops:
        if op.opcode not in OPCODES or level not in OPCODES[op.opcode].levels:
            raise InvalidIR(f"{op} does not exist at the level `{level.value}`")
        if missing := [value for value in op.operands if value not in visible]:
            raise InvalidIR(f"{op} uses {missing}, which is not defined there")
        for inner in op.blocks:
            _verify_block(inner, visible, level)
        _verify_attributes(op, level)
        _verify_types(op)
        for value in op.results:
            _verify_layout(value, level)
        if level in _WITH_LAYOUTS:
            _verify_operands_are_in_place(op)
        visible.update(op.results)


def _verify_attributes(op: Op, level: Level) -> None:
    row, given = OPCODES[op.opcode], typing.cast(Mapping[str, object], op.attrs)
    required = set(row.required)
    if level in _WITH_LAYOUTS and any(value.shape for value in op.operands):
        required |= row.once_laid_out
    if missing := required - given.keys():
        raise InvalidIR(f"{op} lacks the attribute `{min(missing)}`")
    for name, value in given.items():
        if name not in row.attributes:
            raise InvalidIR(f"{op} cannot have the attribute `{name}`")
        if not _conforms(value, _declared()[name]):
            raise InvalidIR(f"the attribute `{name}` of {op} is {value!r}, which is no {_declared()[name]}")


@cache
def _declared() -> dict[str, object]:
    return typing.get_type_hints(Attributes)


def _conforms(value: object, annotation: typing.Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, choice) for choice in arguments)
    if origin is not tuple:
        return isinstance(value, annotation)
    if type(value) is not tuple:
        return False
    items = [arguments[0]] * len(value) if arguments[-1] is Ellipsis else arguments
    return len(items) == len(value) and all(map(_conforms, value, items))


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
        case "roles":
            return [([], [])] * len(op.attrs["roles"])
        case "reduce" | "scan":
            scalars = [type.dtype.scalar for type in results]
            return [(scalars * 2, scalars)]
    return None


def _verify_layout(value: Value, level: Level) -> None:
    layout, size = value.layout, value.type.size
    if level is Level.THREAD and value.shape:
        raise InvalidIR(f"{value} is a tile, and a thread has only scalars")
    if level not in _WITH_LAYOUTS or not value.shape:
        is_valid = layout is None
    elif value.type.in_memory:
        is_valid = isinstance(layout, SharedLayout) and len(layout.offsets) == log2(size)
    elif layout is None:  # its users compute it from its coordinates, so it must follow from those
        is_valid = value.op is not None and value.op.opcode not in CONTROL
        is_valid &= value.op is not None and all(operand.layout is None for operand in value.op.operands)
    else:
        is_valid = isinstance(layout, Layout) and union((*layout.registers, *layout.threads)) == size - 1
    if not is_valid:
        raise InvalidIR(f"{value} cannot have the layout {layout!r} at the level `{level.value}`")


def _verify_operands_are_in_place(op: Op) -> None:
    """Arithmetic and accesses move no data between threads."""
    wanted = op.results[0].layout if OPCODES[op.opcode].elementwise and op.results else op.attrs.get("layout")
    if not isinstance(wanted, Layout):
        return
    for value in op.operands:
        if isinstance(value.layout, Layout) and not value.layout.holds_like(wanted):
            raise InvalidIR(f"{op} needs {value} in the layout {wanted}, and not {value.layout}")
