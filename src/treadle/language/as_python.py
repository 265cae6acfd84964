"""Python's own `print`, `assert` and `breakpoint`, which a kernel has on the interpreter with TRITON_INTERPRET=1.

Each is one `print` op that no thread runs. Its operands are the tensors among the values, and its prefix is JSON that
says how `interpreter/python.py` is to put those together again. `(x, 4)` is `{"tuple": [{"operand": 0}, 4]}`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.conversion import as_tensor, convert
from treadle.language.dtypes import float16, int1
from treadle.language.trace import current
from treadle.language.values import Composite, describe, tensor

HOW_TO_DEBUG = "set TRITON_INTERPRET=1, pass CPU tensors, and name no GPU as the target"


class Field(NamedTuple):
    """What stands in the braces of an f-string."""

    value: Any
    conversion: str  # "r", "s", "a", or empty
    specification: str


class RunTimeText:
    """An f-string that shows a tensor, and so is made when the kernel runs."""

    def __init__(self, parts: list[str | Field]) -> None:
        self.parts = parts

    def __str__(self) -> str:
        return "".join(part if isinstance(part, str) else describe(part.value) for part in self.parts)


def python_print(*values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False) -> None:
    if file not in (None, sys.stdout, sys.stderr):
        raise CompilationError("a kernel can print only to sys.stdout or sys.stderr")
    sep, end = (None if text is None else checks.text(text, "`sep` or `end`") for text in (sep, end))
    _emit("print", (values, sep, end, "stderr" if file is sys.stderr else "stdout", bool(flush)))


def python_assert(condition: Any, message: Any) -> None:
    is_number = isinstance(condition, tensor | int | float)
    _emit("assert", (convert(as_tensor(condition if is_number else bool(condition)), int1), message))


def python_breakpoint(variables: Mapping[str, Any]) -> None:
    if not current().backend.as_python:
        raise CompilationError(f"a kernel can stop in the debugger only on the interpreter: {HOW_TO_DEBUG}")
    _emit("breakpoint", (tuple(variables.items()),))


def _emit(kind: str, arguments: tuple[Any, ...]) -> None:
    operands: list[tensor] = []
    recipe = [_recipe(argument, operands) for argument in arguments]
    current().op("print", [x.handle for x in operands], prefix=json.dumps([kind, *recipe]), hex=False, threads=0)


def _recipe(value: Any, operands: list[tensor]) -> Any:
    """Appends the tensors in `value` to `operands`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tensor):
        operands.append(convert(value, float16) if value.dtype.is_fp8() else value)  # some are held as bytes
        return {"operand": len(operands) - 1}
    if isinstance(value, RunTimeText):
        return {"text": [_recipe(part, operands) for part in value.parts]}
    if isinstance(value, Composite):
        return {"object": [_recipe(pair, operands) for pair in zip(value.fields, value.parts(), strict=True)]}
    if isinstance(value, tuple | list):
        return {"field" if isinstance(value, Field) else "tuple": [_recipe(part, operands) for part in value]}
    return {"constant": str(value)}
