"""Arithmetic that a kernel spells out, which `debug` checks for overflow. What the language does inside wraps."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from treadle.language import checks
from treadle.language.arithmetic import compare
from treadle.language.conversion import as_tensor, coerce, convert
from treadle.language.debug import device_assert
from treadle.language.dtypes import int64
from treadle.language.trace import current, operation
from treadle.language.values import tensor


def watched(function: Callable[..., Any], meaning: str) -> Callable[..., Any]:
    """`function`, which also asserts that an integer result of 8 to 32 bits is exact, if the options ask for that."""

    def apply(*operands: Any) -> Any:
        result = function(*operands)
        options = current().options
        if options.debug and options.sanitize_overflow and isinstance(result, tensor):
            type = result.dtype
            if type.is_int() and 8 <= type.primitive_bitwidth <= 32:
                wide = [convert(coerce(x, type, result.shape), int64) for x in operands]
                exact = function(*wide)
                device_assert(compare("eq", exact, convert(result, int64)), f"this {meaning} fits in {type}")
        return result

    return apply


def _by_name(function: Callable[[Any, Any], Any], meaning: str) -> Callable[..., tensor]:
    def named(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
        apply = watched(function, meaning) if checks.flag(sanitize_overflow, "`sanitize_overflow`") else function
        if not isinstance(x, tensor) and not isinstance(y, tensor):
            x, y = as_tensor(x), as_tensor(y)
        result: tensor = apply(x, y)
        return result

    named.__name__ = named.__qualname__ = function.__name__
    named.__doc__ = f"The {meaning} of x and y. With `sanitize_overflow=False`, integers wrap under `debug` too."
    return operation(named)


add = _by_name(operator.add, "sum")
sub = _by_name(operator.sub, "difference")
mul = _by_name(operator.mul, "product")
