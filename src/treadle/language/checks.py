"""Checks of an operation's arguments. Each returns what it checked, or says what was expected."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any, TypeVar

from treadle.errors import CompilationError
from treadle.ir import Shape
from treadle.ir.types import is_power_of_two, padded
from treadle.language.dtypes import dtype, void
from treadle.language.values import describe, tensor

T = TypeVar("T")

MAX_TILE_ELEMENTS = 1 << 20
MAX_RANK = 32


def expected(what: str, wanted: str, got: Any) -> CompilationError:
    return CompilationError(f"{what} must be {wanted}, but is {describe(got)}")


def integer(value: Any, what: str) -> int:
    if not isinstance(value, Integral):
        error = expected(what, "a constexpr integer", value)
        if isinstance(value, tensor) and value.handle.constant is not None:
            error.message += "; only `name: tl.constexpr = ...` keeps a variable constant"
        raise error
    return int(value)


def flag(value: Any, what: str) -> bool:
    if value is not None and not isinstance(value, Integral):
        raise expected(what, "a constexpr boolean", value)
    return bool(value)


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise expected(what, "a string", value)
    return value


def choice(value: Any, what: str, *allowed: T) -> T:
    """One of `allowed`, of which the first is the default."""
    if isinstance(value, tensor) or (value and value not in allowed):
        raise expected(what, f"one of {', '.join(map(repr, allowed))}", value)
    return value or allowed[0]


def element_type(value: Any, what: str = "the dtype") -> dtype:
    if not isinstance(value, dtype) or value is void:
        raise expected(what, "a type, such as tl.float32", value)
    return value.scalar


def sequence(value: Any) -> tuple[Any, ...]:
    """A tuple as it is, and anything else as a tuple of one."""
    return value if isinstance(value, tuple) else (value,)


def axis(value: Any, rank: int, what: str = "axis") -> int:
    if not -rank <= integer(value, f"the {what}") < rank:
        raise CompilationError(f"invalid {what} {value} for a tile of rank {rank}")
    return int(value) % rank


def shape(value: Any) -> Shape:
    extents = tuple(integer(extent, "each extent of a shape") for extent in sequence(value))
    if any(extent <= 0 for extent in extents):
        raise CompilationError(f"each extent of a tile must be positive, but the shape is {list(extents)}")
    if math.prod(padded(extents)) > MAX_TILE_ELEMENTS or len(extents) > MAX_RANK:
        limit = f"{MAX_TILE_ELEMENTS} elements and {MAX_RANK} axes"
        held = "" if padded(extents) == extents else f", which is held as {list(padded(extents))}"
        raise CompilationError(f"a tile has at most {limit}, but the shape is {list(extents)}{held}")
    return extents


def power_of_two(value: Any, what: str) -> int:
    number = integer(value, what)
    if not is_power_of_two(number):
        raise expected(what, "a power of 2", value)
    return number
