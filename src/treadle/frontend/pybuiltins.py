"""Python's built-in functions and attributes, as kernels have them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import reduce
from types import FunctionType, MethodType
from typing import Any

from treadle.errors import CompilationError
from treadle.language import checks, hints
from treadle.language.arithmetic import maximum, minimum
from treadle.language.as_python import HOW_TO_DEBUG, python_print
from treadle.language.conversion import as_tensor
from treadle.language.debug import device_print
from treadle.language.trace import current, operation
from treadle.language.values import Composite, List, constexpr, describe, tensor, tensors_in, type_of


def attribute(owner: Any, name: str) -> Any:
    """`owner.name`. Constants also have `value` and `type`, since Triton wraps them in `constexpr`s that do."""
    if isinstance(owner, int | float) and not hasattr(owner, name) and name != "type" and hasattr(tensor, name):
        owner = as_tensor(owner)  # an argument that equals 1 is a constexpr, and must still have `.to`
    try:
        return getattr(owner, name)
    except AttributeError:
        if not isinstance(owner, tensor | Composite):
            if name == "value" or (name == "values" and isinstance(owner, tuple)):
                return owner
            if name == "type":
                return type_of(owner)
        advice = "; a list has `append` and `extend`, as statements" if isinstance(owner, tuple) else ""
        raise CompilationError(f"{describe(owner)} has no attribute `{name}`{advice}") from None


def _extreme(python: Callable[..., Any], elementwise: Callable[..., tensor]) -> Callable[..., Any]:
    """`min` or `max`: Python's of constants, and the language's where there is a tensor."""

    @operation
    def function(*args: Any, **options: Any) -> Any:
        values = checks.sequence(args[0]) if len(args) == 1 else args
        if tensors_in(values):
            if len(values) < 2:
                raise CompilationError(f"{python.__name__} compares several values; tl.{python.__name__} reduces one")
            return reduce(lambda a, b: elementwise(a, b, **options), values)
        if any(isinstance(x, float) and (math.isnan(x) or str(x) == "-0.0") for x in values):
            raise CompilationError(f"{python.__name__} of a constant NaN or -0.0 would depend on the order")
        return python(values, **options)

    return function


@operation
def _isinstance(value: Any, kinds: Any) -> bool:
    kinds = tuple(tuple if kind is List else kind for kind in checks.sequence(kinds))  # Triton has only tuples
    return isinstance(value, kinds) or (constexpr in kinds and not tensors_in(value))


@operation
def _getattr(owner: Any, name: str, *default: Any) -> Any:
    return getattr(owner, name, *default) if default else attribute(owner, checks.text(name, "the name"))


@operation
def _range(*bounds: Any) -> hints.range:
    if not 1 <= len(bounds) <= 3:
        raise CompilationError(f"range takes 1 to 3 arguments, but got {len(bounds)}")
    return hints.range(*bounds)


@operation
def _print(*values: Any, **options: Any) -> None:
    """Python's where the interpreter is asked for that, and else the device's."""
    if current().backend.as_python and "hex" not in options:
        python_print(*values, **options)
    elif values and not isinstance(values[0], str):
        raise CompilationError(
            f"the first argument of a print must be a string, but is {describe(values[0])}. "
            f"For Python's `print`, {HOW_TO_DEBUG}"
        )
    else:
        device_print(*values, **options)


def opens_debugger(function: Any) -> bool:
    """Whether it is `breakpoint`, or the `set_trace` of pdb or of one of its kin."""
    is_python = isinstance(function, FunctionType | MethodType)
    return function is builtins.breakpoint or (is_python and function.__name__ == "set_trace")


BUILTINS: dict[str, Any] = {
    **{
        name: getattr(builtins, name)
        for name in ("bool", "breakpoint", "float", "hasattr", "int", "len", "str", "tuple")
    },
    "getattr": _getattr,
    "isinstance": _isinstance,
    "list": List,
    "max": _extreme(max, maximum),
    "min": _extreme(min, minimum),
    "print": _print,
    "range": _range,
}
