"""A kernel's source in one spelling, so that comments, blank lines and formatting make no difference to it."""

from __future__ import annotations

import ast
import copy
import linecache
import re
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from treadle.ir import Function, Span


class Definition(NamedTuple):
    """A function of the user's."""

    name: str
    file: str
    first: int  # the line of its `def`
    last: int
    text: str
    statements: dict[int, str]  # by line; of a compound statement, only the head


def spelled(code: str) -> str:
    """A function, a statement or the head of one, as `Definition` spells it. Anything else stays as it is."""
    for whole in code.strip(), f"{code.strip().removesuffix(':')}: pass":
        if statements := _parsed(whole):
            only = statements[0]
            return _function_text(only) if isinstance(only, ast.FunctionDef) else _head(only)
    return code


def name_defined_in(text: str) -> str | None:
    """The name of the function, if `text` is one as `Definition` spells it."""
    found = re.match(r"def (\w+)", text)
    return found[1] if found else None


def _parsed(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two are the parser's limits
        return []


def _head(statement: ast.stmt) -> str:
    return ast.unparse(statement).partition("\n")[0].removesuffix(":")


def _function_text(function: ast.FunctionDef) -> str:
    bare = copy.copy(function)
    bare.decorator_list = []
    if ast.get_docstring(function) is not None:
        bare.body = function.body[1:] or [ast.Pass()]
    return ast.unparse(bare)


@lru_cache(32)
def _functions_in(text: str) -> list[ast.FunctionDef]:
    return [node for top in _parsed(text) for node in ast.walk(top) if isinstance(node, ast.FunctionDef)]


def _definition_at(span: Span) -> Definition | None:
    functions = _functions_in("".join(linecache.getlines(span.file)))
    around = [node for node in functions if node.lineno <= span.line <= (node.end_lineno or 0)]
    if not around:
        return None
    function, statements = around[-1], {}
    for node in (node for top in function.body for node in ast.walk(top) if isinstance(node, ast.stmt)):
        statements.update(dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), _head(node)))  # inner ones last
    last = function.end_lineno or function.lineno
    return Definition(span.function, span.file, function.lineno, last, _function_text(function), statements)


def definitions_of(function: Function) -> list[Definition]:
    """The kernel, and then each function that it has ops from."""
    found: list[Definition] = []
    for span in dict.fromkeys((function.span, *(op.span for op in function.walk()))):
        while span is not None:
            known = any(d.file == span.file and d.first <= span.line <= d.last for d in found)
            if not known and (definition := _definition_at(span)):
                found.append(definition)
            span = span.caller
    return found


def statements_of(definitions: Iterable[Definition]) -> dict[tuple[str, int], str]:
    return {(d.file, line): text for d in definitions for line, text in d.statements.items()}


def texts_of(definitions: Iterable[Definition]) -> dict[str, str]:
    """By name. Functions of different modules that share one are told apart by a number."""
    texts: dict[str, str] = {}
    for definition in definitions:
        texts[f"{definition.name} {len(texts)}" if definition.name in texts else definition.name] = definition.text
    return texts
