"""Inline assembly. llvmlite has no parser for AMDGCN, so LLVM never sees the author's text.

Each operand gets a fixed register, and LLVM an empty statement that is bound to those registers. The text, with their
names filled in, then goes between the marks that LLVM prints for that statement.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from treadle.errors import CompilationError
from treadle.ir import DType, Op, Value
from treadle.ir.types import integer, u32, u64
from treadle.language.foreign import elements_per_register, operand_constraints
from treadle.lower.context import thread_type
from treadle.lower.elementwise import define_from_packs, in_packs
from treadle.targets.amd.codegen.context import AmdLowering

_FIRST_FREE = {"v": 0, "s": 36}  # below that, scalar registers may hold the stack and the scratch descriptor
_NAMED = re.compile(r"\b([vs])(?:(\d+)\b|\[\d+:(\d+)\])")
_OPERAND = re.compile(r"\$(?:\$|(\d+)|\{(\d+)(?::\w)?\})")
_MARK = re.compile(r"\t\.loc\t.*discriminator (\d+).*\n(?:(?!\t\.loc\t).*\n)*?\t;;#ASMSTART\n")


def _word_types(dtype: DType, pack: int) -> list[DType]:
    """What `pack` elements fill."""
    sharing = elements_per_register(dtype, pack)
    return [integer(8 * dtype.bytes * sharing)] * (pack // sharing)


def _registers(op: Op, constraints: Sequence[str], types: Sequence[DType], outputs: int) -> list[str]:
    """One for each operand, above any that the author names."""
    free, chosen = _FIRST_FREE.copy(), list[str]()
    for file, single, last in _NAMED.findall(f"{op.attrs['text']} {op.attrs['constraints']}"):
        free[file] = max(free[file], int(single or last) + 1)
    for constraint, dtype in zip(constraints, types, strict=True):
        if constraint in free:
            count = dtype.bits // 32
            first = free[constraint] + -free[constraint] % count
            chosen.append(f"{constraint}[{first}:{first + 1}]" if count == 2 else f"{constraint}{first}")
            free[constraint] = first + count
        elif constraint.isdigit() and int(constraint) < outputs <= len(chosen):
            chosen.append(chosen[int(constraint)])
        elif _NAMED.fullmatch(name := constraint[1:-1]) and constraint == f"{{{name}}}":
            chosen.append(name)
        else:
            raise CompilationError(
                f"on AMD's GPUs the assembly is AMDGCN, and a constraint is v, s, an output's number or a register "
                f"such as {{v4}}, not {constraint!r}",
                op.span,
            )
    return chosen


def lower_inline_assembly(lowering: AmdLowering, op: Op) -> None:
    builder, pack = lowering.builder, op.attrs["pack"]
    given, taken = ([_word_types(thread_type(v.dtype), pack) for v in values] for values in (op.results, op.operands))
    types, outputs = [u64 if word is u64 else u32 for words in given + taken for word in words], sum(map(len, given))
    asked = [each.lstrip("=&") for each in operand_constraints(op.attrs["constraints"])]
    # Safe because LLVM is told of each of these registers, and they lie above all that the text names. What it cannot
    # know, the wait states, `hazards.py` adds.
    registers = _registers(op, asked, types, outputs)
    constraints = [f"{'=' * (at < outputs)}{{{register}}}" for at, register in enumerate(registers)]
    clobbers = re.findall(r"~[^,]*", op.attrs["constraints"]) + ["~{memory}"] * (not op.attrs["pure"])
    text = _OPERAND.sub(lambda found: registers[int(n)] if (n := found[1] or found[2]) else "$", op.attrs["text"])

    def words_of(row: list[Value]) -> list[Value]:
        if row[0].dtype.bits == 64:
            return [builder.bitcast(value, u64) for value in row]
        return [builder.cast(word, u32) for word in builder.to_words(row)]

    def fitted(word: Value, register: str) -> Value:
        """A scalar register takes the first lane's value."""
        return builder.pack([*map(lowering.first_lane, builder.unpack(word, u32))]) if register[0] == "s" else word

    def elements(word: Value, dtype: DType) -> list[Value]:
        return [builder.bitcast(word, dtype)] if dtype.bits == 64 else builder.from_words([word], dtype)

    packs = []
    for offsets, rows in in_packs(lowering, op, pack):
        operands = list(map(fitted, (word for row in rows for word in words_of(row)), registers[outputs:]))
        statement = builder.op(
            "native_read" if op.attrs["pure"] else "native_effect",
            operands,
            [t.scalar for t in types[:outputs]],
            assembly=text,
            operand_registers=tuple(constraints),
            clobbers=tuple(clobbers),
        )
        results = iter(statement.results)
        values = [
            value
            for result, words in zip(op.results, given, strict=True)
            for word in words
            for value in elements(builder.cast(next(results), word), thread_type(result.dtype))
        ]
        packs.append((offsets, values))
    define_from_packs(lowering, op, packs)


def with_texts(assembly: str, statements: Mapping[int, Op]) -> str:
    """`assembly` with the text of each statement, which is known by the discriminator of its source position."""
    missing = dict(statements)

    def fill(mark: re.Match[str]) -> str:
        if (statement := statements.get(number := int(mark[1]))) is None:
            return mark[0]
        missing.pop(number, None)
        lines = statement.attrs["assembly"].replace("${:uid}", str(mark.start())).splitlines()
        place = " ".join(str(statement.span).split())  # an assembler quotes the line that it refuses
        return mark[0] + "".join(f"\t{line.strip()} ; {place}\n" for line in lines if line.strip())

    assembly = _MARK.sub(fill, assembly)
    for statement in missing.values():
        raise CompilationError("LLVM has left no place for this assembly, which may never be reached", statement.span)
    return assembly
