"""Element types and tile types. Both are interned, so they compare by identity."""

from __future__ import annotations

import math
from functools import cache
from typing import Literal

Kind = Literal["bool", "int", "uint", "float", "ptr"]
Shape = tuple[int, ...]


class DType:
    """The type of one element. Signedness lives here, so `div` or `lt` is one opcode for every type."""

    __slots__ = ("bits", "bytes", "is_float", "is_integer", "kind", "name", "pointee", "scalar")

    def __init__(self, name: str, kind: Kind, bits: int, pointee: DType | None = None) -> None:
        self.name, self.kind, self.bits, self.pointee = name, kind, bits, pointee
        self.bytes = max(bits // 8, 1)
        self.is_float = kind == "float"
        self.is_integer = kind in ("bool", "int", "uint")
        self.scalar = tile(self)

    def wrap(self, value: int) -> int:
        """The integer of this type that has `value`'s low bits."""
        value &= (1 << self.bits) - 1
        return value - (1 << self.bits) if self.kind == "int" and value >> (self.bits - 1) else value

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        low = -(1 << (self.bits - 1)) if self.kind == "int" else 0
        return low, low + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return dtype_named, (self.name,)


class Type:
    """A tile of elements, in registers or in shared memory. A scalar is a tile of shape ()."""

    __slots__ = ("bytes", "dtype", "shape", "shared", "size")

    def __init__(self, dtype: DType, shape: Shape, shared: bool) -> None:
        self.dtype, self.shape, self.shared = dtype, shape, shared
        self.size = math.prod(shape)
        self.bytes = self.size * dtype.bytes

    def __repr__(self) -> str:
        extents = f"[{', '.join(map(str, self.shape))}]" if self.shape else ""
        return f"{'shared ' * self.shared}{self.dtype}{extents}"

    def __reduce__(self) -> tuple[object, tuple[DType, Shape, bool]]:
        return tile, (self.dtype, self.shape, self.shared)


_TYPES: dict[tuple[DType, Shape, bool], Type] = {}


def tile(dtype: DType, shape: Shape = (), shared: bool = False) -> Type:
    key = (dtype, shape, shared)
    return _TYPES.get(key) or _TYPES.setdefault(key, Type(*key))


i1 = DType("i1", "bool", 1)
i8, i16, i32, i64 = (DType(f"i{bits}", "int", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", "uint", bits) for bits in (8, 16, 32, 64))
e4m3, e5m2, e4m3fnuz, e5m2fnuz = (DType(name, "float", 8) for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"))
f16, bf16 = DType("f16", "float", 16), DType("bf16", "float", 16)
f32, f64 = DType("f32", "float", 32), DType("f64", "float", 64)

_NUMBERS = (i1, i8, i16, i32, i64, u8, u16, u32, u64, e4m3, e5m2, e4m3fnuz, e5m2fnuz, f16, bf16, f32, f64)
_BY_NAME = {dtype.name: dtype for dtype in _NUMBERS}


def pointer_to(pointee: DType) -> DType:
    name = f"*{pointee.name}"
    return _BY_NAME.get(name) or _BY_NAME.setdefault(name, DType(name, "ptr", 64, pointee))


def dtype_named(name: str) -> DType:
    return pointer_to(dtype_named(name[1:])) if name.startswith("*") else _BY_NAME[name]


@cache
def integer(bits: int, signed: bool = False) -> DType:
    return i1 if bits == 1 else _BY_NAME[f"{'i' if signed else 'u'}{bits}"]
