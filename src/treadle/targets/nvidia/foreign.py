"""What calls outside the language: inline assembly, printing and assertions."""

from __future__ import annotations

import re
from functools import partial

from treadle.errors import CompilationError
from treadle.ir import DType, Op, Value
from treadle.ir.types import i1, integer, u32, u64
from treadle.language.foreign import elements_per_register, operand_constraints
from treadle.lower.context import Handler, thread_type
from treadle.lower.elementwise import all_hold, define_from_packs, in_packs
from treadle.lower.printing import lower_print
from treadle.targets.nvidia.context import PtxLowering

_REGISTER_BITS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}


def _register_types(op: Op, constraints: list[str], outputs: int) -> list[DType]:
    """One for each constraint. A number ties an argument to that result's register."""
    letters = [constraint.lstrip("=&") for constraint in constraints]
    letters = [letters[int(letter)] if letter.isdigit() and int(letter) < outputs else letter for letter in letters]
    if unknown := [letter for letter in letters if letter not in _REGISTER_BITS]:
        wanted = f"one of {' '.join(_REGISTER_BITS)}, or a result's number"
        raise CompilationError(f"the constraint {unknown[0]!r} does not fit PTX, where each is {wanted}", op.span)
    return [integer(_REGISTER_BITS[letter]) for letter in letters]


def _inline_asm(lowering: PtxLowering, op: Op) -> None:
    builder, pack, constraints = lowering.builder, op.attrs["pack"], operand_constraints(op.attrs["constraints"])
    if pack > 1 and any(value.dtype is i1 for value in (*op.operands, *op.results)):
        raise CompilationError("booleans cannot share a register: cast them to int8, or use pack=1", op.span)

    if "symbol" in op.attrs:
        lowering.link(op.attrs["symbol"])

    def sharing(dtype: DType) -> int:
        return elements_per_register(dtype, pack)

    outputs = [thread_type(value.dtype) for value in op.results for _ in range(pack // sharing(value.dtype))]
    registers = _register_types(op, constraints, len(outputs))
    given, taken = registers[: len(outputs)], registers[len(outputs) :]
    ties = [f"mov.b{registers[at].bits} ${tied}, ${at};" for at, tied in enumerate(constraints) if tied.isdigit()]
    text = "\n".join(["{", *ties, re.sub(r"\$\{(\d+)(?::\w)?\}", r"$\1", op.attrs["text"]), "}"])
    opcode = "native_read" if op.attrs["pure"] else "native_effect"

    def resized(word: Value, to: DType) -> Value:
        if to is i1 and word.dtype is not i1:
            return builder.apply("ne", builder.cast(word, u32), 0)
        return lowering.compute("cast", [word], to, {})

    def words_of(row: list[Value]) -> list[Value]:
        step = sharing(row[0].dtype)
        return [builder.pack(row[at : at + step]) for at in range(0, pack, step)]

    def elements_of(word: Value, dtype: DType) -> list[Value]:
        return builder.unpack(resized(word, integer(dtype.bits * sharing(dtype))), dtype)

    packs = []
    for offsets, rows in in_packs(lowering, op, pack):
        operands = list(map(resized, [word for row in rows for word in words_of(row)], taken))
        results = builder.op(opcode, operands, [dtype.scalar for dtype in given], text=text).results
        packs.append((offsets, [value for values in map(elements_of, results, outputs) for value in values]))
    define_from_packs(lowering, op, packs)


def _call(function: str, arguments: list[Value]) -> str:
    """The text of a call whose arguments are the operands."""
    lines = [
        f".param .b{v.dtype.bits} a{at}; st.param.b{v.dtype.bits} [a{at}], ${at};" for at, v in enumerate(arguments)
    ]
    names = ", ".join(f"a{at}" for at in range(len(arguments)))
    return "\n".join([*lines, f"call {function}, ({names});"])


def _printf(lowering: PtxLowering, form: str, values: list[Value]) -> None:
    stores, offset = [], 0
    for index, value in enumerate(values):
        offset += -offset % value.dtype.bytes
        stores.append(f"st.local.b{value.dtype.bits} [arguments+{offset}], ${index + 1};")
        offset += value.dtype.bytes
    text = "\n".join(
        [
            f"{{ .local .align 8 .b8 arguments[{offset}]; .reg .b64 address;",
            *stores,
            "cvta.local.u64 address, arguments;",
            ".param .b64 a0; st.param.b64 [a0], $0; .param .b64 a1; st.param.b64 [a1], address;",
            ".param .b32 status; call (status), vprintf, (a0, a1); }",
        ]
    )
    lowering.builder.effect(text, lowering.string(form), *values)


def _print(lowering: PtxLowering, op: Op) -> None:
    lower_print(lowering, op, partial(_printf, lowering))


def _assert(lowering: PtxLowering, op: Op) -> None:
    builder, span = lowering.builder, op.span

    def fail() -> None:
        file, line, function = (span.file, span.line, span.function) if span else ("", 0, "")
        arguments = [
            lowering.string(op.attrs["message"]),
            lowering.string(file),
            builder.index(line),
            lowering.string(function),
            builder.const(1, u64),
        ]
        builder.effect("{\n" + _call("__assertfail", arguments) + "\ntrap; }", *arguments)

    builder.branch(builder.negation(all_hold(lowering, op)), fail, keeps=(True, False))


DECLARATIONS = {
    "vprintf": ".extern .func (.param .b32 status) vprintf(.param .b64 format, .param .b64 arguments);",
    "__assertfail": ".extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line, "
    ".param .b64 function, .param .b64 character_size) .noreturn;",
}
HANDLERS: dict[str, Handler] = {"inline_asm": _inline_asm, "print": _print, "assert": _assert}
