"""Reads and binds names."""

from __future__ import annotations

import ast
import difflib
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from treadle.frontend.frame import Frame, Unbound
from treadle.frontend.merging import is_number
from treadle.frontend.pybuiltins import BUILTINS
from treadle.language.conversion import as_tensor
from treadle.language.source import MISSING, KernelSource
from treadle.language.values import constexpr, describe, rebuild, tensor, unwrap


def look_up(frame: Frame, node: ast.Name) -> Any:
    """A local variable, or else a global that kernels may read, or else a built-in function."""
    name = node.id
    local = frame.scope.get(name, MISSING)
    if local is not MISSING and not isinstance(local, Unbound):
        return local
    outer = frame.source.resolve(name)
    if outer is not MISSING and _may_be_global(outer):
        frame.kernel.note_global(name, outer, frame.source)
        return unwrap(outer)
    if isinstance(local, Unbound):
        raise frame.error(node, f"`{name}` is not defined here: {local.reason}")
    if name in BUILTINS:
        return BUILTINS[name]
    if outer is not MISSING:
        advice = "decorate it with @jit" if callable(outer) else f"define it as `{name} = tl.constexpr(...)`"
        raise frame.error(node, f"Cannot access global variable `{name}` from a kernel: {advice}")
    known = [*frame.scope, *frame.source.__globals__]
    raise frame.error(node, f"`{name}` is not defined{suggestion(name, known)}")


def _may_be_global(value: Any) -> bool:
    """Whether kernels may read this global. A plain number could change unseen after compiling."""
    return (
        value is None
        or isinstance(value, ModuleType | KernelSource | constexpr)
        or getattr(value, "__triton_builtin__", False)
        or str(getattr(value, "__module__", "")).startswith(("treadle", "triton"))
        or (isinstance(value, type) and issubclass(value, tuple))
        or os.environ.get("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS") == "1"
    )


def suggestion(name: str, known: Sequence[str]) -> str:
    """The end of a message about a name that may be misspelt."""
    close = difflib.get_close_matches(name, known, 1)
    return f"; did you mean `{close[0]}`?" if close else ""


def bind(frame: Frame, target: ast.expr, value: Any) -> None:
    """Give `value`, as it is, to a name or a tuple of names."""
    if isinstance(target, ast.Name):
        frame.scope[target.id] = value
        if isinstance(value, tensor) and not value.handle.name:
            value.handle.name = target.id
    elif isinstance(target, ast.Tuple | ast.List):
        for each, part in unpacked(frame, target, value):
            bind(frame, each, part)
    else:
        raise frame.unsupported(target, "only a name can be assigned to here")


def unpacked(frame: Frame, target: ast.Tuple | ast.List, value: Any) -> list[tuple[ast.expr, Any]]:
    """Each part of `target`, with its part of `value`."""
    if not isinstance(value, tuple) or len(value) != len(target.elts):
        raise frame.error(target, f"expected a tuple of {len(target.elts)} to unpack, but got {describe(value)}")
    return list(zip(target.elts, value, strict=True))


def assign(frame: Frame, node: ast.AST, targets: Sequence[ast.expr], value: Any) -> None:
    """A plain assignment. Numbers become run-time scalars, unless their names were declared `tl.constexpr`."""
    frame.at(node)
    for target in targets:
        bind(frame, target, _assigned_value(frame, target, value))


def _assigned_value(frame: Frame, target: ast.expr, value: Any) -> Any:
    if isinstance(target, ast.Tuple) and isinstance(value, tuple) and len(value) == len(target.elts):
        return tuple(_assigned_value(frame, each, part) for each, part in zip(target.elts, value, strict=True))
    if isinstance(target, ast.Name) and target.id in frame.declared_constant:
        return value
    return _numbers_to_tensors(value)


def _numbers_to_tensors(value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuild(value, map(_numbers_to_tensors, value))
    return as_tensor(value) if is_number(value) else value
