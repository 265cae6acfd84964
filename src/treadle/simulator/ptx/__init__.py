"""Decodes PTX for the simulator's core. Each module of instructions registers its decoders when it is imported."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache, partial

from treadle.abi.contract import TensorMap
from treadle.simulator.code import Instruction, Kernel, Machine
from treadle.simulator.decoding import Unknown, refusing
from treadle.simulator.faults import SimulationError, Site
from treadle.simulator.ptx import (  # noqa: F401
    accesses,
    atomics,
    barriers,
    bits,
    comparisons,
    control,
    conversions,
    copies,
    floats,
    integers,
    matrices,
    remarks,
    tcgen05,
    warpwide,
    wgmma,
)
from treadle.simulator.ptx.decoding import DECODERS, Decoder, Decoding, is_float, plain
from treadle.simulator.ptx.symbols import LANES, RESERVED_SHARED, Symbols
from treadle.simulator.ptx.syntax import Function, Module, Name, Statement, is_type, parse
from treadle.simulator.ptx.tensor_maps import encode


def decode(text: str, entry_name: str) -> Kernel:
    module = parse(text)
    entry = module.functions.get(entry_name)
    if entry is None or not entry.is_entry:
        raise SimulationError("undefined", f"the PTX has no entry `{entry_name}`")
    symbols, functions = Symbols(module, entry), _called_first(module, entry, ())
    position = 0
    for function in functions:
        last = function.statements[-1] if function.statements else None
        function.statements.append(Statement("ret", (), None, function.scope, "ret", last.line if last else 0, None))
        symbols.starts[function], position = position, position + len(function.statements)
    instructions = [_instruction(statement, f, symbols) for f in functions for statement in f.statements]
    return Kernel(
        entry_name,
        Machine(LANES),
        instructions,
        symbols.starts[entry],
        symbols.registers,
        symbols.start,
        partial(_pack, symbols),
        shared_start=RESERVED_SHARED,
        dynamic_shared_start=symbols.ends["shared"],
        local_bytes=symbols.ends["local"],
        variables=symbols.buffers,
    )


def _called_first(module: Module, function: Function, callers: tuple[Function, ...]) -> list[Function]:
    """`function` after all that it calls: the lowest pc runs first, so lanes finish a call before the rest go on."""
    if function in callers:
        raise SimulationError(
            "unknown instruction", f"`{function.name}` is recursive, which the simulator cannot follow"
        )
    calls = [statement for statement in function.statements if statement.opcode.startswith("call")]
    names = dict.fromkeys(operand.name for call in calls for operand in call.operands if isinstance(operand, Name))
    callees = [module.functions[name] for name in names if name in module.functions and module.functions[name].defined]
    below = [found for callee in callees for found in _called_first(module, callee, (*callers, function))]
    return list(dict.fromkeys([*below, function]))


@cache
def _decoder_for(text: str) -> Decoder | None:
    opcode, *modifiers = text.split(".")
    on_floats = any(is_type(modifier) and is_float(modifier) for modifier in modifiers)
    return DECODERS.get((opcode, None)) or DECODERS.get((opcode, on_floats))


def _instruction(statement: Statement, function: Function, symbols: Symbols) -> Instruction:
    decoding, span = Decoding(statement, function, symbols), symbols.module.span(statement)
    with refusing(f"`{statement.opcode}`", Site("this", span, statement.text, statement.line)):
        decoder = _decoder_for(statement.opcode)
        if decoder is None:
            raise Unknown("the simulator has no such opcode")
        run = decoder(decoding)
        if decoding.modifiers:
            raise Unknown(f"the simulator does not know it with .{decoding.modifiers[0]}")
        guard = statement.guard and decoding.source(statement.guard, "pred")
    reads, writes = frozenset(decoding.reads), frozenset(decoding.writes)
    negated = statement.guard is not None and plain(statement.guard).negated
    number = symbols.module.store_numbers.get(statement.line)
    store = (span or statement.line, number) if decoding.stores_globally else None
    return Instruction(run, statement.text, statement.line, span, reads, writes, guard, negated, store)


def _pack(symbols: Symbols, arguments: Sequence[int | TensorMap]) -> bytes:
    parameters, packed = symbols.entry.parameters, bytearray(symbols.ends["param"])
    if len(arguments) != len(parameters):
        raise SimulationError("undefined", f"the entry takes {len(parameters)} parameters, and got {len(arguments)}")
    for parameter, argument in zip(parameters, arguments, strict=True):
        if isinstance(argument, TensorMap):
            raw = encode(argument)
        else:
            raw = (argument % 256**parameter.size).to_bytes(parameter.size, "little")
        struct.pack_into(f"{parameter.size}s", packed, symbols.places[parameter][1], raw)
    return bytes(packed)
