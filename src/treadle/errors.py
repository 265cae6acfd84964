"""The errors that users see."""

from __future__ import annotations

import ast
import linecache
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle.ir import Span

_CALLS_SHOWN = 12
_issued: dict[str, dict[Any, Any]] = {}  # by file, what `warnings` remembers of a module


def _blank(text: str) -> str:
    """White space that is as wide on a terminal as `text`."""
    return "".join(c if c == "\t" else "  " if unicodedata.east_asian_width(c) in "WF" else " " for c in text)


def _excerpt(span: Span) -> Iterator[str]:
    line = linecache.getline(span.file, span.line).rstrip()
    indent = len(line) - len(line.lstrip())
    if line:
        start = max(span.column, indent)
        marked = line[start : span.end_column] or line[start:]
        yield f"    {line[indent:]}"
        yield f"    {_blank(line[indent:start])}{'^' * max(len(_blank(marked)), 1)}"


def render(message: str, span: Span | None) -> str:
    """`message`, then the source line with a caret, and the same for each call that led there."""
    chain = []
    while span is not None:
        chain.append(span)
        span = span.caller
    lines = [message]
    for depth, span in enumerate(chain):
        if depth < _CALLS_SHOWN or depth == len(chain) - 1:
            inside = f", in {span.function}" if span.function else ""
            lines += [f"  {'called from' if depth else 'at'} {span}:{span.column + 1}{inside}", *_excerpt(span)]
        elif depth == _CALLS_SHOWN:
            lines.append(f"  ... {len(chain) - 1 - depth} more calls")
    return "\n".join(lines)


class TreadleError(Exception):
    """The base of every error that is about the user's kernel or launch, and not a fault of the compiler."""


TritonError = TreadleError


class SourceError(TreadleError):
    """An error about what stands at `span`."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message, span)
        self.message, self.span = message, span

    @property
    def error_message(self) -> str:
        return self.message

    def __str__(self) -> str:
        return render(self.message, self.span)


class CompilationError(SourceError):
    """A kernel cannot be compiled.

    The front end adds the text of the function in which the error stands, and the node of its syntax tree.
    """

    src: str | None = None
    node: ast.AST | None = None


class CompileTimeAssertionFailure(CompilationError):
    """A `static_assert` does not hold."""


class UnsupportedLanguageConstruct(CompilationError):
    """A kernel uses Python that is no part of the tile language."""


class AssemblerRefusal(CompilationError):
    """ptxas or LLVM does not take a kernel's code."""


class InterpreterError(SourceError):
    """A kernel cannot be run on the CPU."""


class KernelFault(InterpreterError, RuntimeError):
    """A running kernel failed an assertion, or made an access that a GPU would trap or get wrong."""


class KernelWarning(UserWarning):
    """A run on the CPU has found what is probably a mistake in a kernel."""


class RaceWarning(KernelWarning):
    """Two programs touch one element, one of them changes it, and nothing orders the two."""


class NaNWarning(KernelWarning):
    """A kernel stores a NaN that its own arithmetic has made."""


class ConfigWarning(KernelWarning):
    """The configurations of an autotuned kernel give different results."""


class Finding(NamedTuple):
    """A warning, and the line that it is about."""

    warning: KernelWarning
    span: Span | None

    def issue(self) -> None:
        """As Python does, show each text once for its line, unless a filter says otherwise."""
        file, line = self.span[:2] if self.span else ("<kernel>", 0)
        warnings.warn_explicit(self.warning, type(self.warning), file, line, registry=_issued.setdefault(file, {}))


class PTXASError(TreadleError):
    """The assembler refused a kernel."""


class AutotunerError(TreadleError):
    """No configuration can be chosen."""


class OutOfResources(TreadleError):
    """A kernel needs more of `name` than the chip has. `users` lists (what, how much, where)."""

    def __init__(
        self, required: int, limit: int, name: str, users: Sequence[tuple[str, int, Span | None]] = ()
    ) -> None:
        super().__init__(required, limit, name, users)
        self.required, self.limit, self.name, self.users = required, limit, name, users

    def __str__(self) -> str:
        unit = " bytes" if "memory" in self.name else ""
        lines = [
            f"out of resource: {self.name}. The kernel needs {self.required}{unit}, and the limit is {self.limit}."
        ]
        for what, amount, span in sorted(self.users, key=lambda user: -user[1]):
            where = f" at {span}: {linecache.getline(span.file, span.line).strip()}" if span else ""
            lines.append(f"  {amount:>7}{unit}  {what}{where}")
        return "\n".join([*lines, "Lower num_warps." if self.name == "threads" else "Smaller tiles need less."])
