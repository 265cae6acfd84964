"""The functions of the device library, under libdevice's names on every target. `symbols` lists them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from treadle.language import checks
from treadle.language.arithmetic import compare
from treadle.language.conversion import as_tensor, convert
from treadle.language.dtypes import float32
from treadle.language.extra.symbols import FUNCTIONS
from treadle.language.foreign import extern_elementwise
from treadle.language.math import abs as _abs
from treadle.language.trace import current, operation
from treadle.language.values import tensor

# The IR's own ops, which passes understand, where they are at least as exact.
_OPCODES = {
    **{f"__nv_{name}{f}": name for name in ("ceil", "erf", "floor", "fma") for f in ("f", "")},
    **dict.fromkeys(("__nv_abs", "__nv_llabs", "__nv_fabsf", "__nv_fabs"), "abs"),
    **dict.fromkeys(("__nv_sqrtf", "__nv_fsqrt_rn"), "sqrt_rn"),
    **dict.fromkeys(("__nv_fmaf_rn", "__nv_fma_rn"), "fma"),
    **dict.fromkeys(("__nv_umulhi", "__nv_umul64hi"), "mulhi"),
    **dict.fromkeys(("__nv_int_as_float", "__nv_uint_as_float", "__nv_longlong_as_double"), "bitcast"),
    **dict.fromkeys(("__nv_float_as_int", "__nv_float_as_uint", "__nv_double_as_longlong"), "bitcast"),
    "__nv_exp2f": "exp2",
    "__nv_rsqrtf": "rsqrt",
    "__nv_fdiv_rn": "div_rn",
    "__nv_fast_expf": "exp",
    "__nv_fast_fdividef": "div",
}
# These keep the symbol, since it may round, or treat subnormal numbers, otherwise.
_APPROXIMATE = ("exp", "exp2", "rsqrt", "sqrt_rn", "div", "div_rn")


def _function(name: str) -> Callable[..., tensor]:
    def function(*args: Any) -> tensor:
        result = extern_elementwise("", "", args, FUNCTIONS[name])
        op = current().block.ops[-1]
        if opcode := _OPCODES.get(op.attrs["symbol"]):
            op.opcode = opcode
            if opcode not in _APPROXIMATE:
                op.attrs = {}
        return result

    function.__name__ = function.__qualname__ = name
    return operation(function)


globals().update({name: _function(name) for name in FUNCTIONS})


def _magnitude(value: Any) -> tensor:
    x = as_tensor(value)
    if not x.dtype.is_floating():
        raise checks.expected("the argument", "a float", x)
    return _abs(convert(x, float32) if x.dtype.is_fp8() else x)


@operation
def isnan(x: Any) -> tensor:
    size = _magnitude(x)
    return compare("ne", size, size)


@operation
def isinf(x: Any) -> tensor:
    return compare("eq", _magnitude(x), math.inf)


@operation
def finitef(x: Any) -> tensor:
    return _magnitude(x) < math.inf


isfinited = finitef

__all__ = ["finitef", "isfinited", "isinf", "isnan", *FUNCTIONS]
