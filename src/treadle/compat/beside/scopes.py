"""What a function takes from outside itself."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from treadle.compat.beside import loading
from treadle.frontend import KernelSource
from treadle.language.source import MISSING


def home_of(value: object) -> str:
    """The name of a module; or of the one that defines a function, a class, or an object's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    is_definition = isinstance(value, type | FunctionType | KernelSource)
    return str((value if is_definition else type(value)).__module__)


def is_treadles(value: object) -> bool:
    """Whether a value is a part of treadle or of the alias, and not one of the user's."""
    home = home_of(value)
    return home.partition(".")[0] == "treadle" or loading.is_tritons(home)


def read_by_source(source: KernelSource) -> dict[str, Any]:
    """By the text, since compilers also read the annotations that Python skips."""
    plain = inspect.unwrap(source.fn)
    body = [node for statement in source.definition.body for node in ast.walk(statement)]
    names = {node.id for node in body if isinstance(node, ast.Name)} - set(plain.__code__.co_varnames)
    names |= {node.id for node in ast.walk(source.definition.args) if isinstance(node, ast.Name)}
    found = {name: source.resolve(name) for name in sorted(names)}
    return {name: value for name, value in found.items() if value is not MISSING}


def read_by_function(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def enclosed_by(function: FunctionType) -> list[Any]:
    values: list[Any] = []
    for cell in function.__closure__ or ():
        values.append(None)
        with suppress(ValueError):  # it is still empty
            values[-1] = cell.cell_contents
    return values
