"""The vector ALU's moves, integer arithmetic and bit operations."""

from __future__ import annotations

from functools import partial

import numpy as np

from treadle.simulator.amdgcn.decoding import Decoding, family
from treadle.simulator.amdgcn.registers import LANE, spread
from treadle.simulator.amdgcn.scalars import RELATIONS
from treadle.simulator.amdgcn.vectors import define, dtype_of, join, lanewise, operation
from treadle.simulator.code import Array, Lanewise
from treadle.simulator.decoding import by_truth_table
from treadle.simulator.warp import Run

_LANES_BELOW = (np.uint64(1) << LANE.astype(np.uint64)) - np.uint64(1)


def _wide(x: Array) -> Array:
    return x.astype(np.int64)


def _bit_rows(x: Array) -> Array:
    rows: Array = x[:, None] >> np.arange(32, dtype=np.uint32) & 1
    return rows


def _ones(x: Array) -> Array:
    counts: Array = _bit_rows(x).sum(axis=1)
    return counts


def _leading_zeros(x: Array) -> Array:
    return np.where(x == 0, -1, 32 - np.frexp(x.astype(np.float64))[1])


def _low_24(x: Array) -> Array:
    return _wide(x << 8 >> 8)


def _field(x: Array, offset: Array, width: Array) -> Array:
    spare = 64 - _wide(width & 31)
    field = (_wide(x) >> (offset & 31) << spare % 64).view(f"{x.dtype.kind}8")
    return np.where(spare == 64, 0, field >> (spare % 64).astype(field.dtype))


def _permute(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 name a byte, 8 to 11 the sign of an odd byte, 12 zero, and the rest 0xFF."""
    choices = np.empty((len(low), 14), np.uint8)
    choices[:, :8] = np.stack([low, high], axis=1).view(np.uint8)
    choices[:, 8:12], choices[:, 12:] = (choices[:, 1:8:2] >> 7) * 0xFF, (0, 0xFF)
    chosen = np.minimum(np.ascontiguousarray(selectors).view(np.uint8).reshape(-1, 4), 13)
    permuted: Array = choices[LANE[:, None], chosen].view(np.uint32)[:, 0]
    return permuted


def _with_carry(exact: Lanewise) -> Lanewise:
    def both(*values: Array) -> tuple[Array, Array]:
        result = exact(*map(_wide, values))
        return result, result >> 32 != 0

    return both


def _wide_multiply_add(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The second result is bit 64 of the exact sum."""
    product = a.astype(c.dtype) * b.astype(c.dtype)
    total = product + c
    return total, total < c if c.dtype.kind == "u" else np.where((product < 0) == (c < 0), c < 0, total < 0)


def _dot(bits: int, a: Array, b: Array, c: Array) -> Array:
    terms = (_wide(a << shift >> 32 - bits) * _wide(b << shift >> 32 - bits) for shift in range(0, 32, bits))
    return sum(terms, _wide(c))


def _define_arithmetic(t: str) -> None:
    two, three = f"{t}: {t} {t}", f"{t}: {t} {t} {t}"
    define(f"add_{t}", two, np.add)
    define(f"sub_{t}", two, np.subtract)
    define(f"subrev_{t}", two, lambda a, b: b - a)
    define(f"mul_lo_{t}", two, np.multiply)
    define(f"min_{t}", two, np.minimum)
    define(f"max_{t}", two, np.maximum)
    define(f"min3_{t}", three, lambda a, b, c: np.minimum(np.minimum(a, b), c))
    define(f"max3_{t}", three, lambda a, b, c: np.maximum(np.maximum(a, b), c))
    define(f"med3_{t}", three, lambda a, b, c: np.clip(c, np.minimum(a, b), np.maximum(a, b)))


def _define_products(sign: str) -> None:
    short, t, long = f"{sign}16", f"{sign}32", f"{sign}64"
    for name in (f"mad_{short}", f"mad_legacy_{short}"):
        define(name, f"{short}: {short} {short} {short}", lambda a, b, c: a * b + c)
    define(f"mad_{t}_{short}", f"{t}: {short} {short} {t}", lambda a, b, c: _wide(a) * b + c)
    define(f"mul_hi_{t}", f"{t}: {t} {t}", lambda a, b: _wide(a) * b >> 32)
    define(f"mul_{t}_{sign}24", f"{t}: {t} {t}", lambda a, b: _low_24(a) * _low_24(b))
    define(f"mul_hi_{t}_{sign}24", f"{t}: {t} {t}", lambda a, b: _low_24(a) * _low_24(b) >> 32)
    define(f"mad_{t}_{sign}24", f"{t}: {t} {t} {t}", lambda a, b, c: _low_24(a) * _low_24(b) + c)
    define(f"mad_{long}_{t}", f"{long} mask: {t} {t} {long}", _wide_multiply_add)
    define(f"bfe_{t}", f"{t}: {t} u32 u32", _field)
    for bits in (4, 8, 16):
        define(f"dot{32 // bits}_{t}_{sign}{bits}", f"{t}: {t} {t} {t}", partial(_dot, bits))
        define(f"dot{32 // bits}c_{t}_{sign}{bits}", f"{t}: {t} {t} ={t}", partial(_dot, bits))
    limits, byte = np.iinfo(dtype_of(short)), np.iinfo(dtype_of(f"{sign}8"))
    define(
        f"cvt_pk_{short}_{t}",
        f"u32: {t} {t}",
        lambda *halves: join(*(half.clip(limits.min, limits.max).astype(np.uint16) for half in halves)),
    )
    define(
        f"ashr_pk_{sign}8_i32",
        "u16: i32 i32 i32",
        lambda a, b, by: join(*((x >> (by & 31)).clip(byte.min, byte.max).astype(np.uint8) for x in (a, b))),
    )


def _define_shifts(bits: int) -> None:
    count = "u16" if bits == 16 else "u32"
    for name, t, shift in (
        (f"lshlrev_b{bits}", f"u{bits}", np.left_shift),
        (f"lshrrev_b{bits}", f"u{bits}", np.right_shift),
        (f"ashrrev_i{bits}", f"i{bits}", np.right_shift),
    ):
        define(name, f"{t}: {count} {t}", partial(lambda shift, by, x: shift(x, (by % bits).astype(x.dtype)), shift))


for _type in ("u16", "i16", "u32", "i32"):
    _define_arithmetic(_type)
for _sign in "ui":
    _define_products(_sign)
for _bits in (16, 32, 64):
    _define_shifts(_bits)

_ON_WORDS: dict[str, Lanewise] = {
    "mov_b32": lambda a: a,
    "accvgpr_read_b32": lambda a: a,
    "accvgpr_write_b32": lambda a: a,
    "accvgpr_mov_b32": lambda a: a,
    "not_b32": lambda a: ~a,
    "bfrev_b32": lambda a: (_bit_rows(a) << np.arange(31, -1, -1)).sum(axis=1),
    "ffbh_u32": _leading_zeros,
    "ffbh_i32": lambda a: _leading_zeros(np.where(a >> 31, ~a, a)),
    "ffbl_b32": lambda a: np.frexp((a & -a).astype(np.float64))[1] - 1,
    "and_b32": lambda a, b: a & b,
    "or_b32": lambda a, b: a | b,
    "xor_b32": lambda a, b: a ^ b,
    "xnor_b32": lambda a, b: ~(a ^ b),
    "bcnt_u32_b32": lambda a, b: _ones(a) + b,
    "mbcnt_lo_u32_b32": lambda a, b: _ones(a & _LANES_BELOW.astype(np.uint32)) + b,
    "mbcnt_hi_u32_b32": lambda a, b: _ones(a & (_LANES_BELOW >> 32).astype(np.uint32)) + b,
    "bfm_b32": lambda width, at: (spread(1) << (width & 31)) - 1 << (at & 31),
    "add3_u32": lambda a, b, c: a + b + c,
    "or3_b32": lambda a, b, c: a | b | c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "lshl_add_u32": lambda a, by, c: (a << (by & 31)) + c,
    "lshl_or_b32": lambda a, by, c: a << (by & 31) | c,
    "add_lshl_u32": lambda a, b, by: a + b << (by & 31),
    "sad_u32": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    "bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
    "alignbit_b32": lambda high, low, by: join(low, high) >> (by & 31),
    "alignbyte_b32": lambda high, low, by: join(low, high) >> (by & 3) * 8,
    "perm_b32": _permute,
}
for _name, _function in _ON_WORDS.items():
    define(_name, "u32:" + " u32" * _function.__code__.co_argcount, _function)
define("mov_b64", "u64: u64", lambda a: a)
define("cndmask_b32", "u32: u32 u32 mask", lambda a, b, chosen: np.where(chosen, b, a))
define("lshl_add_u64", "u64: u64 u32 u64", lambda a, by, c: (a << (by & 7)) + c)
define("add_co_u32", "u32 mask: u32 u32", _with_carry(np.add))
define("sub_co_u32", "u32 mask: u32 u32", _with_carry(np.subtract))
define("subrev_co_u32", "u32 mask: u32 u32", _with_carry(lambda a, b: b - a))
define("addc_co_u32", "u32 mask: u32 u32 mask", _with_carry(lambda a, b, carry: a + b + carry))
define("subb_co_u32", "u32 mask: u32 u32 mask", _with_carry(lambda a, b, borrow: a - b - borrow))
define("subbrev_co_u32", "u32 mask: u32 u32 mask", _with_carry(lambda a, b, borrow: b - a - borrow))


@family(r"v_cmp_(eq|ne|lt|le|gt|ge)_([iu](?:16|32|64))")
def _compare(d: Decoding, relation: str, type: str) -> Run:
    return lanewise(d, operation(f"mask: {type} {type}", RELATIONS[relation]))


@family(r"v_bitop3_b(16|32)")
def _truth_table(d: Decoding, bits: str) -> Run:
    function = partial(by_truth_table, d.number("bitop3"))
    return lanewise(d, operation(f"u{bits}: u{bits} u{bits} u{bits}", function))
