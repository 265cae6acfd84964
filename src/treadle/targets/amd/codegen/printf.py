"""HIP's buffered `printf`. Threads append records to a buffer, which HIP prints when the kernel has ended.

    buffer     bytes used: u32    capacity: u32    records
    record     4 * its bytes + 2: u32    the format's key: u64    8 bytes for each argument

The code object's metadata has each format under its key.
"""

from __future__ import annotations

import re
from functools import partial

from treadle.ir import Op, Value
from treadle.ir.types import u32, u64
from treadle.lower.printing import lower_print
from treadle.targets.amd.codegen.builder import AmdBuilder
from treadle.targets.amd.codegen.context import AmdLowering
from treadle.targets.amd.codegen.instructions import CONSTANT_POINTER, call, hole

_HIDDEN_ARGUMENT = 72  # the offset of the buffer's address
_HEADER_BYTES = 8
_HAS_KEY = 2  # in a record's first word, where its format does not follow in full


def print_(lowering: AmdLowering, op: Op) -> None:
    lower_print(lowering, op, partial(_printf, lowering))


def _printf(lowering: AmdLowering, form: str, values: list[Value]) -> None:
    builder = lowering.builder
    form, values = _in_plain_ascii(builder, form, values)
    key = lowering.formats.setdefault(form, len(lowering.formats))
    fields = [
        builder.const(key, u64),
        *(value if value.dtype.bits == 64 else builder.cast(value, u64) for value in values),
    ]
    words = [word for field in fields for word in builder.unpack(field, u32)]
    size = 4 * (1 + len(words))
    buffer = _buffer(builder)
    start, fits = _reserve(builder, buffer, size)
    record = builder.emit("add", buffer, builder.cast(start, u64))
    for position, word in enumerate([builder.const(4 * size + _HAS_KEY, u32), *words]):
        builder.op("store_global", [fits, builder.apply("add", record, _HEADER_BYTES + 4 * position), word])


def _in_plain_ascii(builder: AmdBuilder, form: str, values: list[Value]) -> tuple[str, list[Value]]:
    """HIP expands some escapes in a format, and has none for a backslash. So such bytes become arguments."""
    pieces, arguments, given = [], [], iter(values)
    for piece in re.findall(rb"(?s)%%|.", form.encode(errors="replace")):
        if piece == b"%":
            arguments.append(next(given))
        if piece == b"\n":
            pieces.append(r"\n")
        elif piece == b"\\" or not b" " <= piece <= b"~":
            pieces.append("%c")
            arguments.append(builder.const(piece[0], u32))
        else:
            pieces.append(piece.decode())
    return "".join(pieces), arguments


def _buffer(builder: AmdBuilder) -> Value:
    builder.base = None  # the accesses that follow are into no argument
    text = call(CONSTANT_POINTER, "amdgcn.implicitarg.ptr")
    hidden = builder.op("native_read", [], [u64.scalar], gives=CONSTANT_POINTER, text=text).result
    address = builder.apply("add", hidden, _HIDDEN_ARGUMENT)
    return builder.pure("i64", f"load i64, {hole(CONSTANT_POINTER)}, align 8", u64, address)


def _reserve(builder: AmdBuilder, buffer: Value, size: int) -> tuple[Value, Value]:
    """Where a record may start, and whether it fits there. One that does not is dropped."""

    def update(wanted: Value, kind: str, operand: Value) -> Value:
        return builder.op(
            "atomic_global", [wanted, buffer, operand], kind=kind, sem="relaxed", scope="gpu", unused=False
        ).result

    capacity = builder.op("load_global", [builder.true, builder.apply("add", buffer, 4), builder.const(0, u32)]).result
    start = update(builder.true, "add", builder.const(size, u32))
    fits = builder.emit("le", builder.apply("add", start, size), capacity)
    # Safe because the first record that does not fit starts where the others end, and all later ones beyond the
    # capacity. So the count ends at the last whole record (test_a_full_buffer_drops_whole_lines).
    update(builder.negation(fits), "min", start)
    return start, fits
