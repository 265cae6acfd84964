"""Compares the values that meet where control flow joins: after an `if`, and at the head of a loop.

A value is a tree. Tuples and composites are its inner nodes, and its leaves are tensors and constants. Two values can
meet if their trees have one shape, and each pair of leaves is one constant or has one run-time type.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.conversion import convert, literal_type, reshaped
from treadle.language.dtypes import dtype, int1
from treadle.language.values import Composite, List, describe, parts_of, rebuild, tensor


class Mismatch(CompilationError):
    """Two values that meet are not of one type."""


def _mismatch(a: Any, b: Any) -> Mismatch:
    return Mismatch(f"{describe(a)} and {describe(b)}")


def truth(value: tensor) -> tensor:
    """`value` as the condition of an `if` or a `while`."""
    if value.numel != 1:
        raise checks.expected("a condition", "a scalar (tl.where chooses by element)", value)
    return convert(reshaped(value, ()), int1)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def same_constant(a: Any, b: Any) -> bool:
    if isinstance(a, tensor) or isinstance(b, tensor):
        return False
    if isinstance(a, float) and isinstance(b, float):  # 0.0 is not -0.0, and a NaN is itself
        return a.hex() == b.hex()
    return a is b or (type(a) is type(b) and bool(a == b))


def zip_leaves(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """`function` of each pair of leaves of two values of one structure, in that structure."""
    left, right = parts_of(a), parts_of(b)
    if left is None and right is None:
        return function(a, b)
    if left is None or right is None or len(left) != len(right):
        raise _mismatch(a, b)
    if isinstance(a, Composite) and type(a) is not type(b):
        raise _mismatch(a, b)
    parts = [zip_leaves(function, x, y) for x, y in zip(left, right, strict=True)]
    origins = frozenset[object]().union(*(each.origins for each in (a, b) if isinstance(each, List)))
    return List(parts, origins) if origins and not hasattr(a, "_fields") else rebuild(a, parts)


def check_alike(a: Any, b: Any) -> None:
    """Raise `Mismatch` unless one IR value can stand for either of two leaves."""
    can_be_tensors = all(isinstance(leaf, tensor) or is_number(leaf) for leaf in (a, b))
    if not can_be_tensors or _run_time_type(a) is not _run_time_type(b):
        raise _mismatch(a, b)


def _run_time_type(value: Any) -> dtype:
    return value.type if isinstance(value, tensor) else literal_type(value)
