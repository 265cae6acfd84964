"""Inline assembly. llvmlite has no parser for AMDGCN, so LLVM never sees the author's text.

Each operand gets a fixed register, and LLVM an empty statement that is bound to those registers. The text, with their
names filled in, then goes between the marks that LLVM prints for that statement:

    the author's   "v_max_f32 $0, $1, $2", "=v,v,v"
    to LLVM        asm "", "={v0},{v1},{v2}"
    at the end     ;;#ASMSTART
                   v_max_f32 v0, v1, v2
                   ;;#ASMEND
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from treadle.errors import CompilationError
from treadle.ir import Attributes, DType, Op, Value
from treadle.ir.types import integer, u32, u64
from treadle.language.foreign import elements_per_register, operand_constraints
from treadle.lower.context import thread_type
from treadle.lower.elementwise import define_from_packs, in_packs
from treadle.targets.amd.codegen.builder import AmdBuilder
from treadle.targets.amd.codegen.context import AmdLowering

_FIRST_FREE = {"v": 0, "s": 36}  # below that, scalar registers may hold the stack and the scratch descriptor
_NAMED = re.compile(r"\b([vs])(?:(\d+)\b|\[\d+:(\d+)\])")
_OPERAND = re.compile(r"\$(?:\$|(\d+)|\{(\d+)(?::\w)?\})")
_MARK = re.compile(r"\t\.loc\t.*discriminator (\d+).*\n(?:(?!\t\.loc\t).*\n)*?\t;;#ASMSTART\n")


def _word_types(dtype: DType, pack: int) -> list[DType]:
    """What `pack` elements fill."""
    sharing = elements_per_register(dtype, pack)
    return [integer(8 * dtype.bytes * sharing)] * (pack // sharing)


def _registers(op: Op, types: Sequence[DType], outputs: int) -> list[str]:
    """One for each operand, above any that the author names."""
    free = _FIRST_FREE.copy()
    for file, single, last in _NAMED.findall(f"{op.attrs['text']} {op.attrs['constraints']}"):
        free[file] = max(free[file], int(single or last) + 1)
    constraints = [each.lstrip("=&") for each in operand_constraints(op.attrs["constraints"])]
    chosen: list[str] = []
    for constraint, dtype in zip(constraints, types, strict=True):
        is_input = len(chosen) >= outputs
        in_braces = constraint[1:-1]
        if constraint in free:
            chosen.append(_allocate(free, constraint, dtype))
        elif is_input and constraint.isdigit() and int(constraint) < outputs:
            chosen.append(chosen[int(constraint)])
        elif constraint == f"{{{in_braces}}}" and _NAMED.fullmatch(in_braces):
            chosen.append(in_braces)
        else:
            raise CompilationError(
                f"on AMD's GPUs the assembly is AMDGCN, and a constraint is v, s, an output's number or a register "
                f"such as {{v4}}, not {constraint!r}",
                op.span,
            )
    return chosen


def _allocate(free: dict[str, int], file: str, dtype: DType) -> str:
    """The next register of a file, or for 64 bits the next even pair."""
    if dtype.bits == 32:
        first = free[file]
        free[file] = first + 1
        return f"{file}{first}"
    first = free[file] + free[file] % 2
    free[file] = first + 2
    return f"{file}[{first}:{first + 1}]"


def _register_types(values: Sequence[Value], pack: int) -> list[DType]:
    """Of the registers that `pack` elements of each tile take."""
    types = []
    for value in values:
        for word in _word_types(thread_type(value.dtype), pack):
            types.append(u64 if word is u64 else u32)
    return types


def _statement(op: Op, outputs: Sequence[str], inputs: Sequence[str]) -> Attributes:
    """The attributes of the thread IR's op, given the operands' registers."""
    registers = [*outputs, *inputs]

    def named(operand: re.Match[str]) -> str:
        number = operand[1] or operand[2]
        return registers[int(number)] if number else "$"

    constraints = [f"={{{register}}}" for register in outputs] + [f"{{{register}}}" for register in inputs]
    clobbers = re.findall(r"~[^,]*", op.attrs["constraints"])
    if not op.attrs["pure"]:
        clobbers.append("~{memory}")
    text = _OPERAND.sub(named, op.attrs["text"])
    return {"assembly": text, "operand_registers": tuple(constraints), "clobbers": tuple(clobbers)}


def lower_inline_assembly(lowering: AmdLowering, op: Op) -> None:
    builder, pack = lowering.builder, op.attrs["pack"]
    output_types = _register_types(op.results, pack)
    count = len(output_types)
    # Safe because LLVM is told of each of these registers, and they lie above all that the text names. What it cannot
    # know, the wait states, `hazards.py` adds.
    registers = _registers(op, output_types + _register_types(op.operands, pack), count)
    outputs, inputs = registers[:count], registers[count:]
    opcode = "native_read" if op.attrs["pure"] else "native_effect"
    attrs = _statement(op, outputs, inputs)
    packs = []
    for offsets, rows in in_packs(lowering, op, pack):
        operands = _input_words(lowering, rows, inputs)
        statement = builder.op(opcode, operands, [type.scalar for type in output_types], **attrs)
        packs.append((offsets, _output_elements(builder, op, statement.results)))
    define_from_packs(lowering, op, packs)


def _input_words(lowering: AmdLowering, rows: Sequence[list[Value]], registers: Sequence[str]) -> list[Value]:
    """What goes into `registers`. Each row has one pack of an operand."""
    builder = lowering.builder
    operands: list[Value] = []
    for row in rows:
        if row[0].dtype.bits == 64:
            words = [builder.bitcast(value, u64) for value in row]
        else:
            words = [builder.cast(word, u32) for word in builder.to_words(row)]
        for word in words:
            if registers[len(operands)].startswith("s"):  # a scalar register takes the first lane's value
                word = builder.pack([lowering.first_lane(part) for part in builder.unpack(word, u32)])
            operands.append(word)
    return operands


def _output_elements(builder: AmdBuilder, op: Op, registers: Sequence[Value]) -> list[Value]:
    """One pack of each of the op's results, from the statement's."""
    remaining = iter(registers)
    elements = []
    for result in op.results:
        dtype = thread_type(result.dtype)
        for word_type in _word_types(dtype, op.attrs["pack"]):
            word = builder.cast(next(remaining), word_type)
            if dtype.bits == 64:
                elements.append(builder.bitcast(word, dtype))
            else:
                elements += builder.from_words([word], dtype)
    return elements


def with_texts(assembly: str, statements: Mapping[int, Op]) -> str:
    """`assembly` with the text of each statement, which is known by the discriminator of its source position."""
    missing = dict(statements)

    def fill(mark: re.Match[str]) -> str:
        number = int(mark[1])
        if number not in statements:
            return mark[0]
        statement = statements[number]
        missing.pop(number, None)
        lines = statement.attrs["assembly"].replace("${:uid}", str(mark.start())).splitlines()
        place = " ".join(str(statement.span).split())  # an assembler quotes the line that it refuses
        return mark[0] + "".join(f"\t{line.strip()} ; {place}\n" for line in lines if line.strip())

    assembly = _MARK.sub(fill, assembly)
    if missing:
        statement = next(iter(missing.values()))
        raise CompilationError("LLVM has left no place for this assembly, which may never be reached", statement.span)
    return assembly
