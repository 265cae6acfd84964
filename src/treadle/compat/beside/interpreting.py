"""Fills three gaps of Triton's interpreter, without which it runs few real kernels. No arithmetic is treadle's own.

- It keeps bf16 and fp8 as unsigned integers, computes on those, and rounds to them wrongly. Each of its operations on
  floats is made to work in f32, and ml_dtypes converts.
- It leaves a float argument a Python float, where the compiler gives it a type.
- It has no libdevice. NumPy has the common functions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import ml_dtypes
import numpy as np

_FORMATS: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
_ARITHMETIC = ("create_f", "create_min", "create_max", "create_clampf")  # how the builder's methods for it start
_NOT_ARITHMETIC = ("create_fp_", "create_fabs")
_NAMED_ALIKE = "ceil copysign cos cosh exp exp2 expm1 floor fmod log log10 log1p log2 rint sin sinh sqrt tan tanh trunc"
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_NAMED_ALIKE.split(), "isnan", "isinf", "signbit")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "erf": np.vectorize(math.erf),
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@cache
def mend() -> None:
    """Must be called `inside` Triton."""
    interpreter = import_module("triton.runtime.interpreter")
    builder, floats = interpreter.interpreter_builder, _Floats(interpreter)
    for name in dir(builder):
        if name.startswith(_ARITHMETIC) and not name.startswith(_NOT_ARITHMETIC):
            setattr(builder, name, partial(floats.compute, getattr(builder, name)))
    builder.create_dot = partial(floats.dot, builder.create_dot)
    builder.cast_impl = partial(floats.cast, builder.cast_impl)
    builder.create_fp_to_fp = partial(floats.cast, builder.create_fp_to_fp)
    builder.get_bf16 = lambda value: floats.narrowed(builder.get_fp32(value), interpreter.tl.bfloat16)
    for module in "triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice":
        functions = {name: partial(_library_call, interpreter, function) for name, function in _LIBDEVICE.items()}
        vars(import_module(module)).update(functions)


def float_argument(triton: Any, value: float, is_double: bool) -> Any:
    builder = triton.runtime.interpreter.interpreter_builder
    handle = builder.get_fp64(value) if is_double else builder.get_fp32(value)
    return triton.language.tensor(handle, handle.dtype)


def _library_call(interpreter: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """In f64, and rounded to the type of the first argument."""
    tl = interpreter.tl
    tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
    if tensors[0].dtype not in (tl.float32, tl.float64):
        raise TypeError(f"libdevice takes no {tensors[0].dtype}")
    data = function(*(tensor.handle.data.astype(np.float64) for tensor in tensors))
    dtype = tl.int1 if data.dtype == np.bool_ else tensors[0].dtype
    handle = interpreter.TensorHandle(data if dtype == tl.int1 else data.astype(tensors[0].handle.data.dtype), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if any(t.shape for t in tensors) else dtype)


class _Floats:
    def __init__(self, interpreter: Any) -> None:
        self.handle, self.single = interpreter.TensorHandle, interpreter.tl.float32

    def _is_narrow(self, value: Any) -> bool:
        return isinstance(value, self.handle) and value.dtype.scalar.name in _FORMATS

    def widened(self, value: Any) -> Any:
        if not self._is_narrow(value):
            return value
        return self.handle(value.data.view(_FORMATS[value.dtype.scalar.name]).astype(np.float32), self.single)

    def narrowed(self, value: Any, dtype: Any) -> Any:
        data, narrow = value.data.astype(np.float32), _FORMATS[dtype.name]
        if dtype.primitive_bitwidth == 8:  # a GPU saturates
            largest = float(ml_dtypes.finfo(narrow).max)  # type: ignore[no-untyped-call]
            data = data.clip(-largest, largest)
        return self.handle(data.astype(narrow).view(f"uint{dtype.primitive_bitwidth}"), dtype)

    def compute(self, plain: Callable[..., Any], first: Any, *rest: Any) -> Any:
        result = plain(*map(self.widened, (first, *rest)))
        is_narrow = self._is_narrow(first) and result.data.dtype != np.bool_
        return self.narrowed(result, first.dtype.scalar) if is_narrow else result

    def dot(self, plain: Callable[..., Any], a: Any, b: Any, *rest: Any) -> Any:
        return plain(self.widened(a), self.widened(b), *rest)

    def cast(self, plain: Callable[..., Any], value: Any, dtype: Any, *rounding: Any) -> Any:
        if any("RTZ" in str(mode) for mode in rounding):
            return plain(value, dtype, *rounding)
        if dtype.scalar.name in _FORMATS:
            return self.narrowed(self.widened(value), dtype.scalar)
        if self._is_narrow(value) and rounding:  # the plain one is for two types of float that differ
            return self.handle(self.widened(value).data.astype(dtype.scalar.name.replace("fp", "float")), dtype.scalar)
        return plain(self.widened(value), dtype, *rounding)
