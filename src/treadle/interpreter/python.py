"""Runs Python's `print`, `assert` and `breakpoint` on a kernel's values. `language/as_python.py` builds their ops."""

from __future__ import annotations

import ast
import json
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.interpreter.machine import Frame, Step, require
from treadle.ir import Op, Span


class _Constant(str):
    """Stands for a value of the compiler's, such as a type, and is shown without quotes."""

    __repr__ = str.__str__


def _formatted(value: Any, conversion: str, specification: str) -> str:
    """A specification applies to each element of a tile."""
    if conversion:
        return format({"r": repr, "s": str, "a": ascii}[conversion](value), specification)
    if not specification:
        return str(value)
    if isinstance(value, np.ndarray):
        return np.array2string(value, formatter={"all": lambda element: _formatted(element, "", specification)})
    return format(value.item() if isinstance(value, np.generic) else value, specification)


_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "text": "".join,
    "field": lambda parts: _formatted(*parts),
    "object": lambda pairs: SimpleNamespace(**dict(pairs)),
}


def _built(recipe: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(recipe, dict):
        return recipe
    ((kind, content),) = recipe.items()
    if kind == "constant":
        return _Constant(content)
    if kind != "operand":
        return _BUILDERS[kind]([_built(part, operands) for part in content])
    value = operands[content]
    if value.ndim:
        return value.copy()  # tiles share memory, so a debugger must not write to one
    return value.item() if value.dtype.kind in "biu" else value


def _print(op: Op, frame: Frame, values: tuple[Any, ...], sep: str, end: str, stream: str, flush: bool) -> None:
    print(*values, sep=sep, end=end, file=getattr(sys, stream), flush=flush)


def _breakpoint(op: Op, frame: Frame, variables: tuple[tuple[str, Any], ...]) -> None:
    """The debugger stops in a frame that has the kernel's file, line and names."""
    span = op.span or Span("<kernel>", 1)
    call = ast.increment_lineno(ast.parse("breakpoint()"), span.line - 1)
    code = compile(call, span.file, "exec").replace(co_name=span.function)
    exec(code, {"np": np, "program_id": frame.program}, dict(variables))


def step_of(op: Op) -> Step:
    kind, *recipes = json.loads(op.attrs["prefix"])

    def arguments(frame: Frame) -> list[Any]:
        operands = [frame[x] for x in op.operands]
        return [_built(recipe, operands) for recipe in recipes]

    def check(frame: Frame) -> None:
        if not (holds := frame[op.operands[0]]).all():
            _, message = arguments(frame)
            require(holds, f"assertion `{message}`", op, frame)

    if kind == "assert":
        return check
    perform: Callable[..., None] = _print if kind == "print" else _breakpoint
    return lambda frame: perform(op, frame, *arguments(frame))
