"""The scalar ALU, on Python's integers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.simulator.amdgcn.decoding import DECODERS, Decoding, ScalarReader, family
from treadle.simulator.amdgcn.registers import SCC, WORD, signed
from treadle.simulator.code import Mask
from treadle.simulator.warp import Run, Warp

Condition = Callable[..., object]
"""From the exact result and the sources, to SCC."""

RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "lg": operator.ne,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_LOGIC: dict[str, Callable[[int, int], int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "andn1": lambda a, b: ~a & b,
    "orn1": lambda a, b: ~a | b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def _source(d: Decoding, text: str, type: str) -> ScalarReader:
    bits = int(type[1:])
    read, ones = d.scalar(text, max(bits // 32, 1)), (1 << bits) - 1
    if type[0] == "i":
        return lambda registers: signed(read(registers), bits)
    return read if bits >= 32 else lambda registers: read(registers) & ones


def _operation(types: list[str], function: Callable[..., int], condition: Condition | None, d: Decoding) -> Run:
    """`types` starts with the result's. Of the sources, "scc" and "=" with a type (the destination) are not written."""
    texts = iter(d.expect(sum(type != "scc" and type[0] != "=" for type in types)))
    destination = next(texts)
    readers = []
    for type in types[1:]:
        if type == "scc":
            readers.append(d.scalar("src_scc"))
        elif type.startswith("="):
            readers.append(_source(d, destination, type.removeprefix("=")))
        else:
            readers.append(_source(d, next(texts), type))
    write = d.scalar_target(destination, int(types[0][1:]) // 32)

    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        values = [read(registers) for read in readers]
        result = function(*values)
        write(registers, result)
        if condition is not None:
            registers[SCC] = 1 if condition(result, *values) else 0

    return run


def _define(name: str, types: str, function: Callable[..., int], condition: Condition | None = None) -> None:
    DECODERS[f"s_{name}"] = partial(_operation, types.split(), function, condition)


def _carries(result: int, *_: int) -> int:
    return result >> 32


def _overflows(result: int, *_: int) -> bool:
    return result != signed(result, 32)


def _not_zero(result: int, *_: int) -> int:
    return result


def _field(bits: int, is_signed: bool, value: int, place: int) -> int:
    width = place >> 16 & 0x7F
    field = value >> place % bits & (1 << width) - 1
    return signed(field, width) if is_signed and width else field


def _define_for_width(bits: int) -> None:
    u, i, ones = f"u{bits}", f"i{bits}", (1 << bits) - 1

    def not_zero(result: int, *_: int) -> int:
        return result & ones

    for name, function in _LOGIC.items():
        _define(f"{name}_b{bits}", f"{u} {u} {u}", function, not_zero)
    _define(f"mov_b{bits}", f"{u} {u}", int)
    _define(f"not_b{bits}", f"{u} {u}", operator.invert, not_zero)
    _define(f"cselect_b{bits}", f"{u} {u} {u} scc", lambda a, b, scc: a if scc else b)
    _define(f"cmov_b{bits}", f"{u} {u} ={u} scc", lambda a, b, scc: a if scc else b)
    _define(f"lshl_b{bits}", f"{u} {u} u32", lambda a, by: a << by % bits, not_zero)
    _define(f"lshr_b{bits}", f"{u} {u} u32", lambda a, by: a >> by % bits, not_zero)
    _define(f"ashr_{i}", f"{u} {i} u32", lambda a, by: a >> by % bits, not_zero)
    _define(f"bfe_{u}", f"{u} {u} u32", partial(_field, bits, False), not_zero)
    _define(f"bfe_{i}", f"{u} {i} u32", partial(_field, bits, True), not_zero)
    _define(f"bfm_b{bits}", f"{u} u32 u32", lambda width, at: (1 << width % bits) - 1 << at % bits)
    _define(f"brev_b{bits}", f"{u} {u}", lambda a: int(f"{a:0{bits}b}"[::-1], 2))
    _define(f"bitset0_b{bits}", f"{u} ={u} u32", lambda a, at: a & ~(1 << at % bits))
    _define(f"bitset1_b{bits}", f"{u} ={u} u32", lambda a, at: a | 1 << at % bits)
    _define(f"bcnt1_i32_b{bits}", f"u32 {u}", int.bit_count, not_zero)
    _define(f"bcnt0_i32_b{bits}", f"u32 {u}", lambda a: bits - a.bit_count(), not_zero)
    _define(f"ff1_i32_b{bits}", f"u32 {u}", lambda a: (a & -a).bit_length() - 1)
    _define(f"flbit_i32_b{bits}", f"u32 {u}", lambda a: bits - a.bit_length() if a else -1)
    leading_signs = "flbit_i32" if bits == 32 else "flbit_i32_i64"
    _define(leading_signs, f"u32 {i}", lambda a: bits - max(a, ~a).bit_length() if max(a, ~a) else -1)


_define_for_width(32)
_define_for_width(64)
_define("add_u32", "u32 u32 u32", operator.add, _carries)
_define("sub_u32", "u32 u32 u32", operator.sub, _carries)
_define("addc_u32", "u32 u32 u32 scc", lambda a, b, carry: a + b + carry, _carries)
_define("subb_u32", "u32 u32 u32 scc", lambda a, b, borrow: a - b - borrow, _carries)
_define("add_i32", "u32 i32 i32", operator.add, _overflows)
_define("sub_i32", "u32 i32 i32", operator.sub, _overflows)
_define("addk_i32", "u32 =i32 i16", operator.add, _overflows)
_define("mul_i32", "u32 i32 i32", operator.mul)
_define("mulk_i32", "u32 =i32 i16", operator.mul)
_define("movk_i32", "u32 i16", int)
_define("cmovk_i32", "u32 i16 =u32 scc", lambda a, b, scc: a if scc else b)
_define("sext_i32_i8", "u32 i8", int)
_define("sext_i32_i16", "u32 i16", int)
_define("abs_i32", "u32 i32", abs, _not_zero)
_define("absdiff_i32", "u32 i32 i32", lambda a, b: abs(signed(a - b, 32)), _not_zero)
_define("pack_ll_b32_b16", "u32 u16 u16", lambda low, high: low | high << 16)
_define("pack_lh_b32_b16", "u32 u16 u32", lambda low, high: low | high & 0xFFFF0000)
_define("pack_hh_b32_b16", "u32 u32 u32", lambda low, high: low >> 16 | high & 0xFFFF0000)
_define("getpc_b64", "u64", int)
for _type in ("u32", "i32"):
    _define(f"mul_hi_{_type}", f"u32 {_type} {_type}", lambda a, b: a * b >> 32)
    _define(f"min_{_type}", f"u32 {_type} {_type}", min, lambda _, a, b: a < b)
    _define(f"max_{_type}", f"u32 {_type} {_type}", max, lambda _, a, b: a > b)
for _by in range(1, 5):
    _define(f"lshl{_by}_add_u32", "u32 u32 u32", partial(lambda by, a, b: (a << by) + b, _by), _carries)


def _test(test: Callable[[int, int], object], left: ScalarReader, right: ScalarReader) -> Run:
    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        registers[SCC] = 1 if test(left(registers), right(registers)) else 0

    return run


@family(r"s_cmp(k?)_(eq|lg|lt|le|gt|ge)_([iu]32|u64)")
def _compare(d: Decoding, short: str, relation: str, type: str) -> Run:
    left, right = d.expect(2)
    return _test(RELATIONS[relation], _source(d, left, type), _source(d, right, f"{type[0]}16" if short else type))


@family(r"s_bitcmp([01])_b(32|64)")
def _compare_bit(d: Decoding, wanted: str, bits: str) -> Run:
    value, place = d.expect(2)
    readers = _source(d, value, f"u{bits}"), d.scalar(place)
    return _test(lambda value, place: value >> place % int(bits) & 1 == int(wanted), *readers)


@family(rf"s_({'|'.join(_LOGIC)})_(save|wr)exec_b64")
def _change_exec(d: Decoding, logic: str, keeps: str) -> Run:
    destination, source = d.expect(2)
    read, read_exec, function = d.scalar(source, 2), d.scalar("exec", 2), _LOGIC[logic]
    write, write_exec = d.scalar_target(destination, 2), d.scalar_target("exec", 2)

    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        old = read_exec(registers)
        new = function(read(registers), old) & (WORD << 32 | WORD)
        write(registers, old if keeps == "save" else new)
        write_exec(registers, new)
        registers[SCC] = 1 if new else 0

    return run
