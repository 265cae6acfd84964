"""The table of libdevice: for each function, the symbol and result type that go with each list of argument types."""

from __future__ import annotations

from treadle.ir.types import dtype_named
from treadle.language.dtypes import dtype, from_ir

FUNCTIONS: dict[str, dict[tuple[dtype, ...], tuple[str, dtype]]] = {}
ROUNDINGS = ("rn", "rz", "rd", "ru")


def _row(name: str, symbol: str, types: str) -> None:
    """`types` lists those of the arguments, and last that of the result."""
    *arguments, result = (from_ir(dtype_named(each)) for each in types.split())
    FUNCTIONS.setdefault(name, {})[tuple(arguments)] = f"__nv_{symbol}", result


def _both_widths(names: str, types: str, single: str = "{}f", double: str = "{}") -> None:
    for name in names.split():
        _row(name, single.format(name), types.replace("F", "f32"))
        _row(name, double.format(name), types.replace("F", "f64"))


_both_widths(
    "acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv erfcx "
    "erfinv exp exp10 exp2 expm1 floor j0 j1 lgamma log log10 log1p log2 logb nearbyint normcdf normcdfinv rcbrt rint "
    "round rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc y0 y1",
    "F F",
)
_both_widths("atan2 copysign fdim fmod hypot nextafter pow remainder rhypot", "F F F")
_both_widths("fma norm3d rnorm3d", "F F F F")
_both_widths("norm4d rnorm4d", "F F F F F")
_both_widths("ldexp scalbn", "F i32 F")
_both_widths("pow", "F i32 F", "powif", "powi")
_both_widths("jn yn", "i32 F F")
_both_widths("llrint llround", "F i64")
_both_widths("ilogb", "F i32")
_both_widths("signbit", "F i32", double="{}d")
_both_widths("abs", "F F", "fabsf", "fabs")

_C_TYPES = {"float": "f32", "double": "f64", "int": "i32", "uint": "u32", "ll": "i64", "ull": "u64"}
for _mode in ROUNDINGS:
    _both_widths(" ".join(f"{name}_{_mode}" for name in ("add", "sub", "mul", "div")), "F F F", "f{}", "d{}")
    _both_widths(f"rcp_{_mode} sqrt_{_mode}", "F F", "f{}", "d{}")
    _both_widths(f"fma_{_mode}", "F F F F", f"fmaf_{_mode}")
    _row(f"double2float_{_mode}", f"double2float_{_mode}", "f64 f32")
    for _real in ("float", "double"):
        for _whole in ("int", "uint", "ll", "ull"):
            _name = f"{_real}2{_whole}_{_mode}"  # as in Triton, an unsigned result is labelled signed
            _row(_name, _name, f"{_C_TYPES[_real]} {_C_TYPES[_whole].replace('u', 'i')}")
            if _mode == "rn" or _real == "float" or _whole.endswith("ll"):
                _name = f"{_whole}2{_real}_{_mode}"
                _row(_name, _name, f"{_C_TYPES[_whole]} {_C_TYPES[_real]}")

for _name in ("sin", "cos", "tan", "exp", "exp10", "log", "log2", "log10"):
    _row(f"fast_{_name}f", f"fast_{_name}f", "f32 f32")
for _name in ("clz", "popc", "ffs", "brev"):
    _row(_name, _name, "i32 i32")
    _row(_name, f"{_name}ll", "i64 i64" if _name == "brev" else "i64 i32")
for _name in ("mulhi", "mul24", "hadd", "rhadd"):
    _row(_name, _name, "i32 i32 i32")
    _row(_name, f"u{_name}", "u32 u32 u32")
_IRREGULAR = """
    abs abs i32 i32; abs llabs i64 i64; mulhi mul64hi i64 i64 i64; mulhi umul64hi u64 u64 u64;
    sad sad i32 i32 u32 i32; sad usad u32 u32 u32 u32; byte_perm byte_perm i32 i32 i32 i32;
    fast_dividef fast_fdividef f32 f32 f32; fast_powf fast_powf f32 f32 f32; fast_tanhf tanhf f32 f32;
    saturatef saturatef f32 f32; rsqrt_rn frsqrt_rn f32 f32; rcp64h rcp64h f64 f64;
    hiloint2double hiloint2double i32 i32 f64; double2loint double2loint f64 i32; double2hiint double2hiint f64 i32;
    int_as_float int_as_float i32 f32; float_as_int float_as_int f32 i32;
    uint_as_float uint_as_float u32 f32; float_as_uint float_as_uint f32 i32;
    longlong_as_double longlong_as_double i64 f64; double_as_longlong double_as_longlong f64 i64
"""
for _line in _IRREGULAR.split(";"):
    _row(*_line.split(maxsplit=2))


def _names_by_symbol() -> dict[str, str]:
    """Where two functions share a symbol, the first."""
    names: dict[str, str] = {}
    for name, forms in FUNCTIONS.items():
        for symbol, _ in forms.values():
            names.setdefault(symbol, name)
    return names


NAMES = _names_by_symbol()
