"""Which of a kernel's parameters it reads through, and which it writes through."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from treadle.ir import Function, Op, Value
from treadle.ir.opcodes import LOOPS

READS, WRITES = ("load", "atomic"), ("store", "atomic")


def accessed(function: Function, *opcodes: str) -> set[int]:
    """The positions of the parameters from which the address of an op with one of these opcodes may come."""
    origins = _Origins(function)
    return {at for at in origins.positions(origins.of_addresses(opcodes)) if function.params[at].dtype.pointee}


def read(function: Function) -> set[int]:
    return accessed(function, *READS)


def written(function: Function) -> set[int]:
    return accessed(function, *WRITES)


def accessed_indirectly(function: Function, *opcodes: str) -> set[int]:
    """The positions of the parameters that hold such an op's address as data: tables of pointers, and integers."""
    origins = _Origins(function)
    direct = origins.of_addresses(opcodes)
    holders = {value for value in direct if value.op is None and _is_wide_integer(value)}
    loaded = [value for value in direct if value.made_by(*READS) and (value.dtype.pointee or _is_wide_integer(value))]
    while loaded:  # a table's own address may come from another table
        further = origins.of(value.op.operands[0] for value in loaded if value.op) - holders
        holders |= further
        loaded = [value for value in further if value.made_by(*READS)]
    return origins.positions(holders)


def _is_wide_integer(value: Value) -> bool:
    return value.dtype.bits == 64 and not (value.dtype.is_float or value.dtype.pointee)


class _Origins:
    """Follows addresses back to all the values from which they may come."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.sources: dict[Value, list[Value]] = {}
        for op in function.walk():
            for value, inputs in _flows(op):
                self.sources.setdefault(value, []).extend(inputs)

    def of(self, values: Iterable[Value]) -> set[Value]:
        pending, reached = list(values), set()
        while pending:
            if (value := pending.pop()) not in reached:
                reached.add(value)
                pending += self.sources.get(value, ())
        return reached

    def of_addresses(self, opcodes: Sequence[str]) -> set[Value]:
        addresses = []
        for op in self.function.walk():
            if op.opcode in opcodes:
                addresses.append(op.operands[0])
            elif op.attrs.get("pure") is False:  # such assembly may do anything with an address
                addresses += op.operands
        return self.of(addresses)

    def positions(self, values: set[Value]) -> set[int]:
        return {at for at, parameter in enumerate(self.function.params) if parameter in values}


def _flows(op: Op) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that `op` defines, with those from which it may take an address."""
    if op.opcode in LOOPS:
        # The carried values come last, among the operands, the blocks' arguments and what is yielded.
        for at, result in enumerate(op.results, start=-len(op.results)):
            for value in result, *(block.args[at] for block in op.blocks):
                yield value, [op.operands[at], op.blocks[-1].yielded[at]]
    elif op.opcode == "if":
        for at, result in enumerate(op.results):
            yield result, [block.yielded[at] for block in op.blocks]
    elif op.opcode not in READS:
        inputs = _address_inputs(op)
        block_arguments = [argument for block in op.blocks for argument in block.args]
        for value in *op.results, *block_arguments:
            yield value, inputs


def _address_inputs(op: Op) -> list[Value]:
    """Neither an offset nor a condition carries an address."""
    if op.opcode == "addptr":
        return op.operands[:1]
    if op.opcode == "select":
        return op.operands[1:]
    return op.inputs()
