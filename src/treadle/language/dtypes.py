"""The language's types. They are interned, and know a little more than the IR's: `const`, and fp8e4b15."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import Any, ClassVar, Self

from treadle import ir
from treadle.errors import CompilationError
from treadle.ir import types

_FLOATS = {  # name: the IR's type, bits of fraction, exponent bias
    "fp8e4b15": (types.u8, 3, 15),
    "fp8e4nv": (types.e4m3, 3, 7),
    "fp8e4b8": (types.e4m3fnuz, 3, 8),
    "fp8e5": (types.e5m2, 2, 15),
    "fp8e5b16": (types.e5m2fnuz, 2, 16),
    "fp16": (types.f16, 10, 15),
    "bf16": (types.bf16, 7, 127),
    "fp32": (types.f32, 23, 127),
    "fp64": (types.f64, 52, 1023),
}
_INTERNED: dict[str, Any] = {}


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)


class dtype:
    """The type of an element. Each has a test of its own name: `is_fp16()`, `is_int64()` and so on."""

    SINT_TYPES: ClassVar = ["int8", "int16", "int32", "int64"]
    UINT_TYPES: ClassVar = ["int1", "uint8", "uint16", "uint32", "uint64"]
    FP_TYPES: ClassVar = list(_FLOATS)
    STANDARD_FP_TYPES: ClassVar = ["fp16", "bf16", "fp32", "fp64"]
    OTHER_TYPES: ClassVar = ["void"]
    SIGNEDNESS = Enum("SIGNEDNESS", ["SIGNED", "UNSIGNED"], start=0)
    KIND = Enum("KIND", ["BOOLEAN", "INTEGRAL", "FLOATING"], start=0)

    name: str
    ir: ir.DType
    primitive_bitwidth: int
    itemsize: int
    int_bitwidth: int
    int_signedness: Enum
    fp_mantissa_width: int
    exponent_bias: int

    def __new__(cls, name: str) -> Self:
        name = _plain(name)
        if name not in _INTERNED:
            if not cls.is_dtype(name):
                raise ValueError(f"no type is named {name!r}")
            self = _INTERNED[name] = super().__new__(cls)
            self.name = name
            if name in _FLOATS:
                self.ir, self.fp_mantissa_width, self.exponent_bias = _FLOATS[name]
            elif name != "void":
                self.int_bitwidth = int(name.lstrip("uint"))
                self.int_signedness = cls.SIGNEDNESS["UNSIGNED" if name in cls.UINT_TYPES else "SIGNED"]
                self.ir = types.integer(self.int_bitwidth, name in cls.SINT_TYPES)
            self.primitive_bitwidth = 0 if name == "void" else self.ir.bits
            self.itemsize = self.primitive_bitwidth // 8
        return _INTERNED[name]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return dtype, (self.name,)

    @classmethod
    def is_dtype(cls, name: str) -> bool:
        return name in cls.SINT_TYPES + cls.UINT_TYPES + cls.FP_TYPES + cls.OTHER_TYPES

    def is_floating(self) -> bool:
        return self.name in _FLOATS

    def is_standard_floating(self) -> bool:
        return self.name in self.STANDARD_FP_TYPES

    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    def is_int(self) -> bool:
        return self.name.startswith(("int", "uint"))

    def is_int_signed(self) -> bool:
        return self.name in self.SINT_TYPES

    def is_int_unsigned(self) -> bool:
        return self.name in self.UINT_TYPES

    def is_bool(self) -> bool:
        return self.name == "int1"

    def is_block(self) -> bool:
        return isinstance(self, block_type)

    def is_ptr(self) -> bool:
        return isinstance(self, pointer_type)

    def is_const(self) -> bool:
        return isinstance(self, pointer_type) and self.const

    def kind(self) -> Enum:
        if self.is_bool():
            return self.KIND["BOOLEAN"]
        return self.KIND["INTEGRAL" if self.is_int() else "FLOATING"]

    def get_int_min_value(self) -> int:
        return self.ir.limits[0]

    def get_int_max_value(self) -> int:
        return self.ir.limits[1]

    @property
    def scalar(self) -> dtype:
        return self

    @property
    def cache_key_part(self) -> str:
        return self.name

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return element_ty

    def codegen_name(self) -> str:
        return self.name.replace("bf", "bfloat").replace("fp", "float")

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        """Source text for this type in Triton's spelling: Inductor writes it into the kernels that it makes."""
        return f"triton.language.{self.codegen_name()}" if type(self) is dtype else self.name


for _name in dtype.SINT_TYPES + dtype.UINT_TYPES + dtype.FP_TYPES + dtype.OTHER_TYPES:
    setattr(dtype, f"is_{_name}", lambda self, _name=_name: self.name == _name)


class pointer_type(dtype):
    element_ty: dtype
    address_space = 1
    const: bool
    primitive_bitwidth, itemsize = 64, 8

    def __new__(cls, element_ty: dtype, address_space: object = 1, const: bool = False) -> Self:
        element_ty = _plain(element_ty)
        if not isinstance(element_ty, dtype) or element_ty is void:
            raise TypeError(f"a pointer needs an element type, not {element_ty}")
        name = f"{'const_' if const else ''}pointer<{element_ty}>"
        if name not in _INTERNED:
            self = object.__new__(cls)
            self.name, self.element_ty, self.const = name, element_ty, bool(const)
            self.ir = types.pointer_to(in_memory(element_ty.scalar).ir)
            _INTERNED.setdefault(name, self)
        return _INTERNED[name]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return pointer_type, (self.element_ty, 1, self.const)


class block_type(dtype):
    element_ty: dtype
    shape: tuple[int, ...]
    numel: int

    def __new__(cls, element_ty: dtype, shape: Sequence[int]) -> Self:
        element_ty, shape = _plain(element_ty), tuple(map(_plain, shape))
        name = f"{element_ty}{list(shape)}"
        if name not in _INTERNED:
            self = object.__new__(cls)
            self.name, self.element_ty, self.shape, self.numel = name, element_ty, shape, math.prod(shape)
            _INTERNED.setdefault(name, self)
        return _INTERNED[name]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return block_type, (self.element_ty, self.shape)

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    @property
    def nbytes(self) -> int:
        return self.numel * self.element_ty.itemsize

    def get_block_shapes(self) -> tuple[int, ...]:
        return self.shape

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return block_type(element_ty, self.shape)


class const:
    """The annotation of a pointer parameter through which the kernel may not store."""


def in_memory(element: dtype) -> dtype:
    """The type that holds `element` in memory, where a boolean is a byte."""
    return int8 if element is int1 else element


void = dtype("void")
int1, uint8, uint16, uint32, uint64 = map(dtype, dtype.UINT_TYPES)
int8, int16, int32, int64 = map(dtype, dtype.SINT_TYPES)
float8e4b15, float8e4nv, float8e4b8, float8e5, float8e5b16, float16, bfloat16, float32, float64 = map(dtype, _FLOATS)
pi32_t = pointer_type(int32)


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    if bitwidth not in (1, 8, 16, 32, 64):
        raise CompilationError(f"no integer type has {bitwidth} bits")
    return from_ir(types.integer(_plain(bitwidth), bool(signed)))


@cache
def from_ir(type: ir.DType) -> dtype:
    if type.pointee is not None:
        return pointer_type(from_ir(type.pointee))
    return next(match for match in map(dtype, dtype.SINT_TYPES + dtype.UINT_TYPES + dtype.FP_TYPES) if match.ir is type)


def str_to_ty(name: str, _constant: object = None) -> dtype:
    """The type that a signature spells as "fp16", "i32", "*bf16" or "*ki8" (a const pointer)."""
    if name.startswith("*k"):
        return pointer_type(str_to_ty(name.removeprefix("*k")), const=True)
    if name.startswith("*"):
        return pointer_type(str_to_ty(name.removeprefix("*")))
    if name in ("u1", "B"):
        return int1
    return dtype(name) if dtype.is_dtype(name) else from_ir(types.dtype_named(name))
