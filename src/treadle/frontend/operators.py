"""Python's operators, as kernels have them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from treadle.errors import CompilationError
from treadle.language.overflow import watched
from treadle.language.values import tensor, tensors_in

_MAX_CONSTANT_SIZE = 1 << 16  # bits of an integer, or entries of a tuple or a string


def _bounded(function: Callable[[Any, Any], Any], size: Callable[[Any, Any], float]) -> Callable[[Any, Any], Any]:
    """`function`, which refuses to make a constant that would exhaust time or memory."""

    def checked(a: Any, b: Any) -> Any:
        if not isinstance(a, tensor) and not isinstance(b, tensor) and size(a, b) > _MAX_CONSTANT_SIZE:
            raise CompilationError("this constant is too large")
        return function(a, b)

    return checked


def _size(x: Any) -> int:
    if isinstance(x, tuple | str):
        return len(x)
    return x.bit_length() if isinstance(x, int) else 0


def _count(x: Any) -> int:
    return x if isinstance(x, int) else 0


def _sum_size(a: Any, b: Any) -> int:
    return _size(a) + _size(b)


def _product_size(a: Any, b: Any) -> int:
    if isinstance(a, int) and isinstance(b, int):
        return _size(a) + _size(b)
    return max(_size(a) * _count(b), _size(b) * _count(a))


def _power_size(a: Any, b: Any) -> int:
    exponent = max(_count(b), 0)
    return (_size(a) - 1) * exponent


def _shift_size(a: Any, b: Any) -> int:
    return _size(a) + _count(b)


def _power(a: Any, b: Any) -> Any:
    if isinstance(a, tensor) or isinstance(b, tensor):
        raise CompilationError("`**` is for constexprs: multiply, or use libdevice.pow")
    return a**b


def _are_numeric(a: Any, b: Any) -> bool:
    return isinstance(a, tensor | int | float) and isinstance(b, tensor | int | float)


def _equal(a: Any, b: Any) -> Any:
    """A tensor is never None, a string or a type."""
    comparable = _are_numeric(a, b) or not tensors_in((a, b))
    return a == b if comparable else a is b


def _unequal(a: Any, b: Any) -> Any:
    return a != b if _are_numeric(a, b) else not _equal(a, b)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: _bounded(watched(operator.add, "sum"), _sum_size),
    ast.Sub: watched(operator.sub, "difference"),
    ast.Mult: _bounded(watched(operator.mul, "product"), _product_size),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _bounded(_power, _power_size),
    ast.LShift: _bounded(operator.lshift, _shift_size),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: _equal,
    ast.NotEq: _unequal,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
    ast.USub: watched(operator.neg, "negation"),
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}

# The names of the methods by which an aggregate may define an operator.
METHODS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
}  # fmt: skip
