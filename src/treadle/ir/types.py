"""Element types and tile types. Both are interned, so they compare by identity."""

from __future__ import annotations

import math
from enum import Enum
from functools import cache
from typing import Literal

Kind = Literal["bool", "int", "uint", "float", "ptr"]
Shape = tuple[int, ...]


class Space(Enum):
    """Where data lies. Tiles are in registers or on the chip, and pointers lead to global memory."""

    REGISTERS = "registers"
    SHARED = "shared"
    TENSOR = "tensor"  # Blackwell's, beside its tensor cores
    GLOBAL = "global"


class Level(Enum):
    """How far a function has come."""

    TILE = "tile"  # as the front end builds it
    LAID_OUT = "laid out"  # each tile has a layout, and each dot an instruction
    SCHEDULED = "scheduled"  # a plan has been applied
    THREAD = "thread"  # the code of one thread, on scalars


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
    """A tile of elements, in one space. A scalar is a tile of shape ()."""

    __slots__ = ("bytes", "dtype", "in_memory", "shape", "size", "space")

    def __init__(self, dtype: DType, shape: Shape, space: Space) -> None:
        self.dtype, self.shape, self.space = dtype, shape, space
        self.in_memory = space is not Space.REGISTERS  # then a value of this type is a view of a buffer
        self.size = math.prod(shape)
        self.bytes = self.size * dtype.bytes

    def __repr__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]" if self.shape else str(self.dtype)
        return f"{self.space.value} {text}" if self.in_memory else text

    def __reduce__(self) -> tuple[object, tuple[DType, Shape, Space]]:
        return tile, (self.dtype, self.shape, self.space)


_TYPES: dict[tuple[DType, Shape, int], Type] = {}


def tile(dtype: DType, shape: Shape = (), space: Space = Space.REGISTERS) -> Type:
    key = (dtype, shape, id(space))  # an Enum is hashed in Python, and this is called for every op
    return _TYPES.get(key) or _TYPES.setdefault(key, Type(dtype, shape, space))


def is_power_of_two(number: int) -> bool:
    return number > 0 and not number & (number - 1)


def padded(shape: Shape) -> Shape:
    """With each extent rounded up to a power of two."""
    return tuple(1 << (extent - 1).bit_length() for extent in shape)


i1 = DType("i1", "bool", 1)
i8, i16, i32, i64 = (DType(f"i{bits}", "int", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", "uint", bits) for bits in (8, 16, 32, 64))
e4m3, e5m2, e4m3fnuz, e5m2fnuz = (DType(name, "float", 8) for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"))
f16, bf16 = DType("f16", "float", 16), DType("bf16", "float", 16)
f32, f64 = DType("f32", "float", 32), DType("f64", "float", 64)

NUMBERS = (i1, i8, i16, i32, i64, u8, u16, u32, u64, e4m3, e5m2, e4m3fnuz, e5m2fnuz, f16, bf16, f32, f64)
_BY_NAME = {dtype.name: dtype for dtype in NUMBERS}


def pointer_to(pointee: DType) -> DType:
    name = f"*{pointee.name}"
    return _BY_NAME.get(name) or _BY_NAME.setdefault(name, DType(name, "ptr", 64, pointee))


def dtype_named(name: str) -> DType:
    return pointer_to(dtype_named(name[1:])) if name.startswith("*") else _BY_NAME[name]


@cache
def integer(bits: int, signed: bool = False) -> DType:
    return i1 if bits == 1 else _BY_NAME[f"{'i' if signed else 'u'}{bits}"]
