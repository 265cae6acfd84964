"""The frame of a vector ALU instruction: modifiers, SDWA, DPP, packed halves and EXEC, around a lanewise function."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from treadle.simulator.amdgcn.decoding import DECODERS, Decoding, Reader, family
from treadle.simulator.amdgcn.lanes import data_parallel
from treadle.simulator.amdgcn.registers import MODE, WORD, Registers, bits_of, executing, lanes_of, spread
from treadle.simulator.code import Array, Lanewise, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.warp import Run, Warp

Writer = Callable[[Registers, Array, Mask], None]

_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{n}": (8 * n, 8) for n in range(4)}
_MODIFIED = re.compile(r"(-(?!\d)|neg\()?(\||abs\()?(sext\()?(.+?)[|)]*")


class Operation(NamedTuple):
    """A type is such as "u16" or "f64", or "mask" for a bit of each lane in scalar registers.

    Some sources are not written in the assembly: "=" before a type is the destination's old value, "vcc" is that mask,
    and "mode" is the MODE register. The function may return a wider type than the result's, which is then narrowed.
    """

    results: list[str]
    sources: list[str]
    function: Lanewise


OPERATIONS: dict[str, Operation] = {}


def operation(signature: str, function: Lanewise) -> Operation:
    results, sources = signature.split(":")
    return Operation(results.split(), sources.split(), function)


def define(name: str, signature: str, function: Lanewise) -> None:
    """`signature` is the results' types, a colon, and the sources' types."""
    OPERATIONS[name] = defined = operation(signature, function)
    DECODERS[f"v_{name}"] = partial(lanewise, operation=defined)


@cache
def dtype_of(type: str) -> np.dtype[Any]:
    return np.dtype(f"{type[0]}{int(type[1:]) // 8}")


def _then(read: Reader, step: Callable[[Array], Array]) -> Reader:
    return lambda registers: step(read(registers))


def source(d: Decoding, text: str, type: str, field: str = "DWORD") -> Reader:
    """An operand with its modifiers, as values of `type` that are taken from this field of its bits."""
    if type == "mask":
        read_mask = d.scalar(text, 2)
        return lambda registers: lanes_of(read_mask(registers))
    found = _MODIFIED.fullmatch(text)
    if found is None:
        raise Unknown("an operand is missing")
    negated, absolute, extended, name = found.groups()
    dtype, (shift, width) = dtype_of(type), _FIELDS[field]
    read = d.vector(text if text.startswith("lit(") else name, dtype)
    if width < 32:
        view = np.int32 if extended else np.uint32
        read = _then(read, lambda bits: ((bits << 32 - shift - width).view(view) >> 32 - width).view(np.uint32))
    if dtype.itemsize == 2:
        read = _then(read, lambda bits: bits.astype(np.uint16))
    if negated or absolute:
        sign = np.dtype(f"u{dtype.itemsize}").type(1 << 8 * dtype.itemsize - 1)
        read = _then(read, lambda bits: (bits & ~sign if absolute else bits) ^ (sign if negated else sign ^ sign))
    return read if dtype.kind == "u" else lambda registers: read(registers).view(dtype)


def target(d: Decoding, text: str, type: str, field: str = "DWORD", unused: str = "UNUSED_PAD") -> Writer:
    if type == "mask":
        write_mask = d.scalar_target(text, 2)
        return lambda registers, lanes, mask: write_mask(registers, bits_of(lanes if mask is None else lanes & mask))
    dtype, (shift, width) = dtype_of(type), _FIELDS[field]
    write, unsigned = d.vector_target(text, max(dtype.itemsize // 4, 1)), np.dtype(f"u{dtype.itemsize}")
    if width == 32 and dtype.itemsize > 2:
        return lambda registers, values, mask: write(registers, values.astype(dtype, copy=False).view(unsigned), mask)
    old = d.vector(text) if unused == "UNUSED_PRESERVE" else lambda registers: spread(0)
    view, others = np.int32 if unused == "UNUSED_SEXT" else np.uint32, WORD ^ (1 << width) - 1 << shift

    def write_field(registers: Registers, values: Array, mask: Mask) -> None:
        bits = values.astype(dtype, copy=False).view(unsigned).astype(np.uint32)
        bits = ((bits << 32 - width).view(view) >> 32 - width - shift).view(np.uint32)
        write(registers, bits | old(registers) & others, mask)

    return write_field


def clamped(d: Decoding, operation: Operation) -> Lanewise:
    """With `clamp`, a float result is held to [0, 1], and an integer result saturates."""
    function = operation.function
    if not d.flag("clamp"):
        return function
    if len(operation.results) > 1 or operation.results[0] == "mask":
        raise Unknown("the simulator does not know it with clamp")
    dtype = dtype_of(operation.results[0])
    if dtype.kind == "f":
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    limits = np.iinfo(dtype)
    return lambda *values: function(*[value.astype(np.int64) for value in values]).clip(limits.min, limits.max)


def lanewise(d: Decoding, operation: Operation) -> Run:
    results, types, _ = operation
    spelled = [type for type in types if type[0] != "=" and type not in ("vcc", "mode")]
    texts, high = d.expect(len(results) + len(spelled)), d.numbers("op_sel")
    operands, readers = enumerate(texts[len(results) :]), list[Callable[[Registers], Any]]()
    for type in types:
        if type == "mode":
            readers.append(lambda registers: registers[MODE])
        elif type == "vcc" or type[0] == "=":
            readers.append(source(d, "vcc", "mask") if type == "vcc" else source(d, texts[0], type[1:]))
        else:
            position, text = next(operands)
            field = d.modifiers.pop(f"src{position}_sel", "WORD_1" if high[position] else "DWORD")
            readers.append(source(d, text, type, field))
    # A 16-bit result clears the other half, but for the instructions that can choose their half, which keep it.
    chooses = len(spelled) == 3 or d.opcode in ("v_add_i16", "v_sub_i16")
    if results[0].endswith("16") and chooses and not re.search("legacy|mad[am]k", d.opcode):
        place = f"WORD_{high[len(spelled)]}", "UNUSED_PRESERVE"
    else:
        place = d.modifiers.pop("dst_sel", "DWORD"), d.modifiers.pop("dst_unused", "UNUSED_PAD")
    function = clamped(d, operation)
    active: Callable[[Registers], Mask] = executing
    writers = [target(d, text, type, *place) for text, type in zip(texts, results, strict=False)]
    if d.encoding == "dpp":
        readers[0], active = data_parallel(d, readers[0])
    if len(writers) == 1:
        return running(function, readers, writers[0], active)

    def write_all(registers: Registers, values: Array, mask: Mask) -> None:
        for write, value in zip(writers, values, strict=True):
            write(registers, value, mask)

    return running(function, readers, write_all, active)


def running(
    function: Lanewise, readers: list[Reader], write: Writer, active: Callable[[Registers], Mask] = executing
) -> Run:
    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        write(registers, function(*[read(registers) for read in readers]), active(registers))

    return run


def join(low: Array, high: Array) -> Array:
    """Two arrays of one type, as the halves of unsigned integers."""
    return np.stack([low, high], axis=1).view(f"u{2 * low.itemsize}")[:, 0]


@family(r"v_pk_(\w+_[fiub]16|\w+_[fb]32)")
def _packed(d: Decoding, name: str) -> Run:
    """Each half of the result is the plain instruction on the halves of the sources that `op_sel` chooses."""
    moves = name == "mov_b32"
    plain = operation("u32: u32 u32", np.add) if moves else OPERATIONS.get(name)
    if plain is None:
        raise Unknown("the simulator has no such opcode")
    destination, *texts = d.expect(1 + sum(type[0] != "=" for type in plain.sources))
    texts += [destination] * (len(plain.sources) - len(texts))
    dtypes, result = [dtype_of(type.lstrip("=")) for type in plain.sources], dtype_of(plain.results[0])
    readers = [_both_halves(d, text, dtype) for text, dtype in zip(texts, dtypes, strict=True)]
    for_low = d.numbers("op_sel"), d.numbers("neg_lo")
    for_high = d.numbers("op_sel_hi", 1), d.numbers("neg_hi")
    function = clamped(d, plain)

    def both(*values: Array) -> Array:
        low, high = _chosen_halves(values, *for_low), _chosen_halves(values, *for_high)
        return join(*low) if moves else join(function(*low).astype(result), function(*high).astype(result))

    return running(both, readers, d.vector_target(destination, result.itemsize // 2))


def _chosen_halves(values: tuple[Array, ...], halves: list[int], negations: list[int]) -> list[Array]:
    chosen = []
    for value, half, is_negated in zip(values, halves, negations, strict=False):
        part = value[half::2]
        chosen.append(-part if is_negated else part)
    return chosen


def _both_halves(d: Decoding, text: str, dtype: np.dtype[Any]) -> Reader:
    """The halves of each lane, next to each other. A float constant fills only the low one."""
    if dtype.itemsize == 4 and "." in text:
        text = str(d.constant(text, dtype))
    read = d.vector(text, dtype if dtype.itemsize == 2 else np.uint64)
    return lambda registers: np.ascontiguousarray(read(registers)).view(dtype)
