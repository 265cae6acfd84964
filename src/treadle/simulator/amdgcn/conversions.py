"""The vector ALU's conversions."""

from __future__ import annotations

from functools import partial

import ml_dtypes
import numpy as np

from treadle.simulator.amdgcn.control import FP16_OVERFLOW
from treadle.simulator.amdgcn.decoding import Decoding, family
from treadle.simulator.amdgcn.registers import MODE
from treadle.simulator.amdgcn.vectors import define, dtype_of, join, running, source, target
from treadle.simulator.code import Array
from treadle.simulator.decoding import Unknown
from treadle.simulator.rounding import BF16, E4M3, E5M2, F16, F32, Direction, Format
from treadle.simulator.warp import Run

_DIRECTIONS: tuple[Direction, ...] = ("even", "up", "down", "zero")
_EIGHT_BITS = {
    "gfx942": {"fp8": Format(ml_dtypes.float8_e4m3fnuz), "bf8": Format(ml_dtypes.float8_e5m2fnuz)},
    "gfx950": {"fp8": E4M3, "bf8": E5M2},
}
_WIDER = {"f32": F32, "f16": F16, "bf16": BF16}


def eight_bit_format(chip: str, name: str) -> Format:
    if chip not in _EIGHT_BITS:
        raise Unknown(f"{chip} has no 8-bit floats")
    return _EIGHT_BITS[chip][name]


def _to_integer(type: str, x: Array) -> Array:
    limits = np.iinfo(dtype_of(type))
    return np.nan_to_num(np.trunc(x.astype(np.float64))).clip(limits.min, limits.max)


def _narrow(format: Format, x: Array, mode: int, direction: Direction = "even") -> Array:
    """The overflow bit makes what is finite saturate, in the formats below 32 bits."""
    x = x.astype(np.float64)
    if mode & FP16_OVERFLOW and format is not F32:
        x = np.where(np.isinf(x), x, x.clip(-format.largest, format.largest))
    return format.round(x, direction)


for _float, _integer in (("f16", "16"), ("f32", "32"), ("f64", "32")):
    for _type in (f"i{_integer}", f"u{_integer}"):
        define(f"cvt_{_float}_{_type}", f"{_float}: {_type}", lambda x: x)
        define(f"cvt_{_type}_{_float}", f"{_type}: {_float}", partial(_to_integer, _type))
for _byte in range(4):
    define(f"cvt_f32_ubyte{_byte}", "f32: u32", partial(lambda shift, x: x >> shift & 0xFF, 8 * _byte))
define("cvt_flr_i32_f32", "i32: f32", lambda x: _to_integer("i32", np.floor(x)))
define("cvt_rpi_i32_f32", "i32: f32", lambda x: _to_integer("i32", np.floor(x + 0.5)))
define("cvt_f32_f16", "f32: f16", lambda x: x)
define("cvt_f32_bf16", "u32: u16", lambda x: x.astype(np.uint32) << 16)
define("cvt_f64_f32", "f64: f32", lambda x: x)
define("cvt_f32_f64", "u32: f64 mode", lambda x, mode: _narrow(F32, x, mode, _DIRECTIONS[mode & 3]))
define("cvt_f16_f32", "f16: f32 mode", lambda x, mode: _narrow(F16, x, mode, _DIRECTIONS[mode >> 2 & 3]).view("f2"))
define("cvt_pkrtz_f16_f32", "u32: f32 f32", lambda *pair: join(*(_narrow(F16, x, 0, "zero") for x in pair)))
define("cvt_pk_f16_f32", "u32: f32 f32 mode", lambda a, b, mode: join(_narrow(F16, a, mode), _narrow(F16, b, mode)))
define("cvt_pk_bf16_f32", "u32: f32 f32 mode", lambda a, b, mode: join(_narrow(BF16, a, mode), _narrow(BF16, b, mode)))


def _power_of_two(scale: Array) -> Array:
    """Only the exponent of a scale counts."""
    power: Array = np.ldexp(1.0, (scale.view(np.int32) >> 23 & 0xFF) - 127)
    return power


@family(r"v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8)")
def _from_eight_bits(d: Decoding, scaled: str | None, packed: str | None, wide_type: str, type: str) -> Run:
    destination, bits, scale = (*d.expect(3 if scaled else 2), "1.0")[:3]
    narrow, wide, chosen = eight_bit_format(d.chip, type), _WIDER[wide_type], d.numbers("op_sel")
    field = d.modifiers.pop("src0_sel", f"WORD_{chosen[0]}" if packed else f"BYTE_{chosen[0] + 2 * chosen[1]}")

    def function(bits: Array, scale: Array) -> Array:
        low, high = (wide.round(narrow.widen(x & 0xFF) * _power_of_two(scale)) for x in (bits, bits >> 8))
        return join(low, high) if packed else low

    width = wide.dtype.itemsize * (16 if packed else 8)
    place = (f"WORD_{chosen[2]}", "UNUSED_PRESERVE") if width == 16 else ()
    readers = [source(d, bits, "u32", field), source(d, scale, "f32")]
    return running(function, readers, target(d, destination, f"u{width}", *place))


@family(r"v_cvt_(scalef32_)?pk_(fp8|bf8)_(f32|f16|bf16)")
def _to_eight_bits(d: Decoding, scaled: str | None, type: str, wide_type: str) -> Run:
    count = 2 if wide_type == "f32" else 1
    if scaled:
        destination, *texts, scale = d.expect(count + 2)
    else:
        destination, *texts = d.expect(count + 1)
        scale = "1.0"
    narrow, wide, half = eight_bit_format(d.chip, type), _WIDER[wide_type], max(d.numbers("op_sel")[count:])
    if count == 2:
        readers = [source(d, text, "u32") for text in texts]
    else:
        readers = [source(d, texts[0], "u16", field) for field in ("WORD_0", "WORD_1")]

    def function(low: Array, high: Array, scale: Array, mode: int) -> Array:
        return join(*(_narrow(narrow, wide.widen(x) / _power_of_two(scale), mode) for x in (low, high)))

    readers += [source(d, scale, "f32"), lambda registers: registers[MODE]]
    return running(function, readers, target(d, destination, "u16", f"WORD_{half}", "UNUSED_PRESERVE"))
