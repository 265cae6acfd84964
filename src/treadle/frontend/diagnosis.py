"""Turns whatever ended the building of a kernel into the error that its author sees."""

from __future__ import annotations

import ast
from types import TracebackType

from treadle.errors import CompilationError, CompileTimeAssertionFailure
from treadle.ir import Span
from treadle.language.source import KernelSource


def located(error: Exception, source: KernelSource, reached: Span) -> CompilationError:
    """`error` at its own place, or else the one that was `reached` in `source`. Users' Python may raise anything."""
    if isinstance(error, CompilationError):
        result = type(error)(error.message, error.span or reached)
    elif isinstance(error, RecursionError):
        result = CompilationError("expressions, branches and calls nest too deeply here", reached)
    else:
        result = CompilationError(f"{type(error).__name__}: {error}", reached)
    result.src = source.src
    result.node = _node_at(source, result.span or reached)
    return result


def _node_at(source: KernelSource, span: Span) -> ast.AST | None:
    if "definition" not in vars(source):  # its text did not parse
        return None
    nodes = [node for node in ast.walk(source.definition) if isinstance(node, ast.expr | ast.stmt | ast.keyword)]
    return next((node for node in reversed(nodes) if source.span(node, span.caller) == span), None)


def cause_of(error: Exception) -> Exception | None:
    """The error's `__cause__`, where programs written for Triton look for what a call raised.

    A mistake in the kernel's own syntax has none. Of the traceback, only the frames of the user's Python are kept.
    """
    if isinstance(error, RecursionError | CompileTimeAssertionFailure):
        return None
    if isinstance(error, CompilationError):
        is_in_kernel = error.span is not None and error.span.caller is None
        return None if is_in_kernel else type(error)(error.message)
    return error.with_traceback(_users_frames(error.__traceback__))


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    """What follows the compiler's last frame."""
    rest = entry
    while entry is not None:
        if str(entry.tb_frame.f_globals.get("__name__")).startswith("treadle."):
            rest = entry.tb_next
        entry = entry.tb_next
    return rest
