"""The state of one call of a function in the tile language."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import CompilationError, UnsupportedLanguageConstruct
from treadle.ir import Span
from treadle.language.source import KernelSource
from treadle.language.trace import Trace
from treadle.language.values import List

Scope = dict[str, Any]


@dataclass
class Unbound:
    """Stands in a scope for a name that control flow has left without a value, and says why."""

    reason: str


@dataclass
class Frame:
    trace: Trace  # where ops are appended
    kernel: KernelSource  # the outermost function, which keeps note of the globals that were read
    source: KernelSource  # this function
    caller: Span | None
    scope: Scope
    declared_constant: set[str] = field(default_factory=set)  # by `name: tl.constexpr`, ahead of the assignment
    pinned: list[tuple[List, str]] = field(default_factory=list)  # the lists that must not change, each with why

    def at(self, node: ast.AST) -> None:
        """Attribute the ops and errors that follow to `node`."""
        self.trace.span = self.source.span(node, self.caller)

    def error(self, node: ast.AST, message: str) -> CompilationError:
        return CompilationError(message, self.source.span(node, self.caller))

    def unsupported(self, node: ast.AST, message: str = "") -> CompilationError:
        message = message or f"Python's {type(node).__name__} is not part of the tile language"
        return UnsupportedLanguageConstruct(message, self.source.span(node, self.caller))

    @contextmanager
    def inner_scope(self) -> Iterator[Scope]:
        """Bind names in a copy of the scope, and then go back to the original."""
        outer = self.scope
        self.scope = dict(outer)
        try:
            yield self.scope
        finally:
            self.scope = outer
