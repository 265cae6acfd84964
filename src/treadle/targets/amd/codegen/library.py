"""The device library: in a few instructions where that can be, and otherwise by a call into ROCm's `ocml.bc`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from treadle.abi.options import ExternLibrary
from treadle.errors import CompilationError
from treadle.ir import DType, Function, Value
from treadle.ir.types import f32, f64, i32, i64, integer, u32, u64
from treadle.language.extra.symbols import NAMES, ROUNDINGS
from treadle.targets.amd.codegen import elementary
from treadle.targets.amd.codegen.builder import AmdBuilder
from treadle.targets.amd.codegen.elementary import Number
from treadle.targets.amd.codegen.instructions import type_of
from treadle.targets.amd.object.assembler import rocm_path

Expansion = Callable[..., Number]
_OCML_PREFIX = "@__ocml_"
_SAME_IN_OCML = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "cospi", "erf", "erfc",
    "erfcinv", "erfcx", "erfinv", "exp10", "hypot", "ilogb", "j0", "j1", "lgamma", "logb", "nextafter", "pow", "rcbrt",
    "remainder", "rhypot", "sin", "sinh", "sinpi", "tan", "tanh", "tgamma", "y0", "y1",
)  # fmt: skip
_IN_OCML = {
    **{name: name for name in _SAME_IN_OCML},
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
    "normcdf": "ncdf",
    "normcdfinv": "ncdfinv",
    "norm3d": "len3",
    "norm4d": "len4",
    "rnorm3d": "rlen3",
    "rnorm4d": "rlen4",
}
_TO_WHOLE = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}  # by rounding mode
_ISA_VERSIONS = {"gfx90a": 9010, "gfx942": 9402, "gfx950": 9500}


def _intrinsic(name: str) -> Expansion:
    return lambda x, *others: x.call(name, *others)


def _opcode(name: str) -> Expansion:
    return lambda x, *others: x.do(name, *others)


def _in_f64(function: Expansion) -> Expansion:
    return lambda x: function(x.to(f64))


def _flag(x: Number, intrinsic: str) -> Number:
    """Of the intrinsics that count zeros, and are told that 0 is a valid operand."""
    return x.call(intrinsic, Number(x.builder, x.builder.const(0, integer(1))))


def _wide(x: Number) -> Number:
    return x.to(integer(64, x.value.dtype.kind == "int"))


def _multiply_high(x: Number, y: Number) -> Number:
    """The op is unsigned. For signed numbers, each negative one takes the other away."""
    high = x.do("mulhi", y)
    if x.value.dtype.kind != "int":
        return high
    top = x.value.dtype.bits - 1
    return high - ((x >> top) & y) - ((y >> top) & x)


def _byte_perm(x: Number, y: Number, picks: Number) -> Number:
    selectors = picks & 7
    for byte in (1, 2, 3):
        selectors |= ((picks >> (4 * byte)) & 7) << (8 * byte)
    return y.call("amdgcn.perm", x, selectors)


_ANY_TYPE: dict[str, Expansion] = {
    **{name: _intrinsic(name) for name in ("trunc", "rint", "round", "copysign", "ldexp")},
    **{name: _opcode(name) for name in ("abs", "ceil", "floor", "fma", "div_rn", "sqrt_rn")},
    **{f"{name}_rn": _opcode(name) for name in ("add", "sub", "mul", "fma")},
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), _in_f64(lambda x: 1 / x.do("sqrt_rn"))),
    "nearbyint": _intrinsic("rint"),
    "scalbn": _intrinsic("ldexp"),
    "sqrt": _opcode("sqrt_rn"),
    "fmod": _opcode("rem"),
    "llrint": lambda x: x.call("rint").call("fptosi.sat", gives=i64),
    "llround": lambda x: x.call("round").call("fptosi.sat", gives=i64),
    "signbit": lambda x: x.view(integer(x.value.dtype.bits)) >> (x.value.dtype.bits - 1),
    "fdim": lambda x, y: (x - y).unless(x.do("le", y), 0),
    "rcp_rn": lambda x: 1 / x,
    "saturatef": lambda x: x.do("max", 0).do("min", 1),
    "fast_dividef": lambda x, y: x * y.call("amdgcn.rcp"),
    "fast_expf": lambda x: elementary.in_octaves(x).do("exp2"),
    "expm1": _in_f64(elementary.expm1),
    "log1p": _in_f64(elementary.log1p),
    "clz": partial(_flag, intrinsic="ctlz"),
    "popc": _intrinsic("ctpop"),
    "brev": _intrinsic("bitreverse"),
    "ffs": lambda x: (_flag(x, "cttz") + 1).unless(x.do("eq", 0), 0),
    "mulhi": _multiply_high,
    "byte_perm": _byte_perm,
    "mul24": lambda x, y: (x << 8 >> 8) * (y << 8 >> 8),
    "hadd": lambda x, y: (_wide(x) + _wide(y)) >> 1,
    "rhadd": lambda x, y: (_wide(x) + _wide(y) + 1) >> 1,
    "sad": lambda x, y, z: (x.do("max", y) - x.do("min", y)).view(u32) + z,
    "double2hiint": lambda x: x.view(u64) >> 32,
    "double2loint": lambda x: x.view(u64),
    "hiloint2double": lambda high, low: (high.to(u64) << 32 | low.view(u32).to(u64)).view(f64),
    "rcp64h": lambda x: ((1 / x).view(u64) & -(2**32)).view(f64),
}
_BY_TYPE: dict[DType, dict[str, Expansion]] = {
    f32: {
        **{name: _intrinsic(name) for name in ("exp", "exp10", "log", "log2", "log10")},
        "exp2": elementary.exp2_with_subnormals,
        "rsqrt": elementary.rsqrt_with_subnormals,
        "erf": elementary.erf,
        "tanh": elementary.tanh,
        "pow": elementary.power,
        "sin": elementary.sine,
        "cos": partial(elementary.sine, quarters=1),
        "tan": lambda x: elementary.sine(x) / elementary.sine(x, 1),
        "sinh": _in_f64(lambda x: (elementary.expm1(x) - elementary.expm1(x * -1)) * 0.5),
        "cosh": _in_f64(lambda x: (elementary.exp(x) + elementary.exp(x * -1)) * 0.5),
    },
    f64: {
        "exp": elementary.exp,
        "exp2": elementary.exp2,
        "log": elementary.log,
        "log2": elementary.log2,
        "log10": partial(elementary.log, unit=math.log10(math.e), per_octave=math.log10(2)),
    },
}


# Where Triton calls `ocml.bc`, these tables may have a formula. Safe because each formula is held to 3 ulps of the
# interpreter, at infinities, NaN and zeros too (test_common_functions_need_no_rocm).
def extern(builder: AmdBuilder, symbol: str, operands: Sequence[Value], dtype: DType) -> Value:
    name = NAMES.get(symbol, symbol)
    if name.startswith("fast_") and name not in _ANY_TYPE:  # fast_logf is log
        name = name.removeprefix("fast_").removesuffix("f")
    numbers = [Number(builder, value) for value in operands]
    source = operands[0].dtype if operands else dtype
    stem, _, mode = name.rpartition("_")
    if expansion := _BY_TYPE.get(source, {}).get(name) or _ANY_TYPE.get(name):
        return expansion(*numbers).to(dtype).value
    if "_as_" in name:
        return builder.bitcast(operands[0], dtype)
    if mode in ROUNDINGS and dtype.is_integer:
        whole = numbers[0].call(_TO_WHOLE[mode])
        is_unsigned = "2u" in stem  # as in float2uint_rn
        return whole.call("fptoui.sat" if is_unsigned else "fptosi.sat", gives=dtype).value
    if mode == "rn":
        return builder.cast(operands[0], dtype)
    if name not in _IN_OCML:
        raise CompilationError(f"libdevice's {name} does not exist for AMD's GPUs", builder.span)
    if not builder.ocml.is_file():
        raise CompilationError(
            f"on AMD's GPUs, {name} of {source} comes from ROCm's device library, and {builder.ocml} does not exist: "
            "install ROCm, or set HIP_DEVICE_LIB_PATH to a folder that holds ocml.bc",
            builder.span,
        )
    function = "pown" if operands[-1].dtype is i32 else _IN_OCML[name]
    return numbers[0].call(f"{function}_{source}", *numbers[1:], gives=dtype, prefix=_OCML_PREFIX).value


def ocml_path(extern_libs: Sequence[ExternLibrary] = ()) -> Path:
    """The one that the launch names, or else where clang looks for it too."""
    for library in extern_libs:
        if library.name == "ocml":
            return Path(library.path)
    return Path(os.environ.get("HIP_DEVICE_LIB_PATH") or rocm_path() / "amdgcn/bitcode") / "ocml.bc"


def declarations(threads: Function, chip: str) -> list[str]:
    """What a module must hold to be linked with `ocml.bc`; nothing if it calls none of it."""
    found: dict[str, None] = {}
    for op in threads.walk():
        text = op.attrs.get("text", "")
        if _OCML_PREFIX in text:
            head = text.removeprefix("call ").partition("(")[0]
            parameters = ", ".join(type_of(value.dtype) for value in op.operands)
            found[f"declare {head}({parameters})"] = None
    if not found:
        return []
    settings = {
        "unsafe_math_opt": "i8 0",
        "finite_only_opt": "i8 0",
        "daz_opt": "i8 0",
        "correctly_rounded_sqrt32": "i8 1",
        "ISA_version": f"i32 {_ISA_VERSIONS[chip]}",
    }
    constants = [f"@__oclc_{name} = addrspace(4) constant {value}" for name, value in settings.items()]
    return [*found, *constants]
