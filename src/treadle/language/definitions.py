"""Finds a function's definition in its file, which may have been edited since Python compiled it."""

from __future__ import annotations

import hashlib
import inspect
import linecache
import os
import re
import time
import warnings
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

_DEF = re.compile(r"([ \t\f]*)def\s")

# Older files are taken on trust: compiling each again would slow the import of a library, and its bytecode may be of
# another build of Python. The margin is for what the process imported before treadle.
_RECENT = time.time() - 600


def find_definition(function: Any) -> tuple[str, list[str], int]:
    """The function's file, its lines, and the index of the `def` among them. Raises ValueError if there is none."""
    try:
        lines, first = inspect.findsource(function)
        file: str = function.__code__.co_filename
    except (OSError, TypeError):
        file, lines, first = _in_magic_cell(function)
    code: CodeType = function.__code__
    if code.co_name == "<lambda>":
        raise ValueError(f"{function!r} must be defined with `def`")
    if _may_have_been_edited(file):
        first = _first_line(function, "".join(lines)) - 1
    start = next((index for index in range(first, len(lines)) if _DEF.match(lines[index])), None)
    if start is None:
        raise ValueError(f"{function!r} must be defined with `def`")
    return file, lines, start


def _in_magic_cell(function: Any) -> tuple[str, list[str], int]:
    """A magic such as `%%time` compiles its cell and files the text nowhere, but it has that while the cell runs."""
    code, frame = getattr(function, "__code__", None), inspect.currentframe()
    while code and frame:
        if str(frame.f_globals.get("__name__")).startswith("IPython.core.magics"):
            for text in filter(None, map(frame.f_locals.get, ("expr", "cell"))):  # as Python, and as it was typed
                starts = (other.co_firstlineno for other in _codes_in(text) if other.co_name == code.co_name)
                # The magic may have dropped blank lines from the top.
                if first := min((start for start in starts if start >= code.co_firstlineno), default=0):
                    file = filed(text, "cell")
                    return file, linecache.getlines(file), first - 1
        frame = frame.f_back
    raise ValueError(f"the source of {function!r} cannot be read: define it in a file or a notebook cell") from None


def filed(text: str, name: str) -> str:
    """A file name under which messages find a text that no file holds."""
    file = f"<{name} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    return file


def _may_have_been_edited(file: str) -> bool:
    match linecache.cache.get(file):
        case (_, None, _, _):  # a notebook's cell or generated code, whose text is kept in memory
            return False
    try:
        return os.stat(file).st_ctime > _RECENT
    except OSError:
        return False


def _first_line(function: Any, text: str) -> int:
    """Where the function now starts in `text`: at the nearest definition that compiles to its code."""
    code: CodeType = function.__code__
    candidates = sorted(_codes_in(text), key=lambda other: abs(other.co_firstlineno - code.co_firstlineno))
    namesakes = [other for other in candidates if other.co_name == code.co_name]
    in_place = [other for other in candidates if other.co_firstlineno == code.co_firstlineno]
    for other in namesakes or in_place:  # a tool may have renamed it
        if _essence(other) == _essence(code):
            return other.co_firstlineno
    # An import hook may have rewritten the code, as pytest's does with each `assert`.
    is_hooked = type(function.__globals__.get("__loader__")) not in (SourceFileLoader, type(None))
    if is_hooked and any(other.co_qualname == code.co_qualname for other in in_place):
        return code.co_firstlineno
    raise ValueError(
        f"the source of {code.co_qualname} is gone: {code.co_filename} has been edited since Python compiled it. "
        "Reload the module, or start the program again"
    )


@lru_cache(8)
def _codes_in(text: str) -> list[CodeType]:
    def nested(code: CodeType) -> Iterator[CodeType]:
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from (inner, *nested(inner))

    try:
        with warnings.catch_warnings(action="ignore"):
            return list(nested(compile(text, "<text>", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _essence(value: object) -> object:
    """Equal for two functions that differ only in their names and in where they stand."""
    if isinstance(value, CodeType):
        constants = [_essence(constant) for constant in value.co_consts]
        return value.co_code, value.co_names, value.co_varnames, value.co_freevars, constants
    return value if isinstance(value, frozenset) else repr(value)
