"""Functions whose source text the compiler reads."""

from __future__ import annotations

import ast
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from types import MethodType, ModuleType
from typing import Any

from treadle.errors import CompilationError
from treadle.ir import Span
from treadle.language.definitions import filed, find_definition
from treadle.language.dtypes import dtype
from treadle.language.values import constexpr, unwrap
from treadle.support.signatures import signature_of

MISSING: Any = object()


class KernelSource:
    """A function in the tile language. A call of it from a kernel is inlined."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        plain = inspect.unwrap(fn)
        self.file, lines, start = find_definition(plain)
        self.fn, self.signature = fn, signature_of(fn)
        self.arg_names = list(self.signature.parameters)
        self.starting_line_number = start + 1  # of the `def`
        self._indent = lines[start][: lines[start].index("def")]
        self._file_lines = lines  # finding where the function ends takes a tokeniser, so it waits for the first use
        self.replaced_src: str | None = None  # the text that `_unsafe_update_src` has put in the place of the file's
        self.hash: str | None = None
        self.used_global_vals: dict[tuple[str, int], tuple[Any, dict[str, Any]]] = {}
        self.inlined: set[KernelSource] = set()  # the functions whose globals this kernel has read
        self.__doc__, self.__module__, self.__globals__ = fn.__doc__, fn.__module__, plain.__globals__
        self.__name__, self.__qualname__ = fn.__name__, fn.__qualname__

    @cached_property
    def src(self) -> str:
        """The text from `def` on, moved to the left margin."""
        lines = inspect.getblock(self._file_lines[self.starting_line_number - 1 :])
        return "".join(line.removeprefix(self._indent) for line in lines)

    def _unsafe_update_src(self, new_src: str) -> None:
        """Replace the text. Messages then quote it as a file of its own, since no file holds it."""
        self.file = filed(new_src, self.__name__)
        self.src = self.replaced_src = new_src
        self.hash = None
        self.starting_line_number, self._indent = 1, ""
        vars(self).pop("definition", None)

    def parse(self) -> ast.Module:
        try:
            return ast.parse(self.src)
        except SyntaxError as error:
            where = Span(self.file, self.starting_line_number + (error.lineno or 1) - 1, (error.offset or 1) - 1)
            raise CompilationError(error.msg, where) from None

    @cached_property
    def definition(self) -> ast.FunctionDef:
        """The syntax tree, with columns in characters where Python counts bytes."""
        definition = self.parse().body[0]
        assert isinstance(definition, ast.FunctionDef)
        if not self.src.isascii():
            lines = self.src.encode().split(b"\n")
            for node in ast.walk(definition):
                if isinstance(node, ast.expr | ast.stmt) and node.end_lineno:
                    node.col_offset = len(lines[node.lineno - 1][: node.col_offset].decode(errors="ignore"))
                    node.end_col_offset = len(lines[node.end_lineno - 1][: node.end_col_offset].decode(errors="ignore"))
        return definition

    def span(self, node: Any, caller: Span | None = None) -> Span:
        line, indent = self.starting_line_number + node.lineno - 1, len(self._indent)
        end = node.end_col_offset + indent if node.end_lineno == node.lineno else 0
        return Span(self.file, line, node.col_offset + indent, end, self.__name__, caller)

    def resolve(self, name: str) -> Any:
        """What `name` means in the enclosing functions or the module, or MISSING."""
        plain = inspect.unwrap(self.fn)
        if name in (free := plain.__code__.co_freevars):
            with suppress(ValueError):  # the cell is still empty
                return plain.__closure__[free.index(name)].cell_contents
        return self.__globals__.get(name, MISSING)

    def note_global(self, name: str, value: Any, owner: KernelSource) -> None:
        """Record that this kernel was compiled with `value` for a global of `owner`, if it is a kind that changes."""
        self.inlined.add(owner)
        if isinstance(value, constexpr | dtype | int | float | str) and owner.__globals__.get(name) is value:
            self.used_global_vals.setdefault((name, id(owner.__globals__)), (value, owner.__globals__))

    @property
    def cache_key(self) -> str:
        """A digest of this function's text, and of the functions and constants that it names, however deep."""
        if self.hash is None:
            digest, reached = hashlib.sha256(), [self]
            for source in reached:
                digest.update(f"{source.starting_line_number} {source.src}".encode())
                for name, value in source._references():
                    self.note_global(name, value, source)
                    digest.update(f"{name}={fingerprint(value, reached)}".encode())
            self.hash = digest.hexdigest()
        return self.hash

    def _references(self) -> Iterator[tuple[str, Any]]:
        nodes = [node for statement in self.definition.body for node in ast.walk(statement)]
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local = assigned | set(self.arg_names)

        def value_of(node: ast.AST) -> Any:
            if isinstance(node, ast.Name) and node.id not in local:
                return self.resolve(node.id)
            if isinstance(node, ast.Attribute):
                owner = value_of(node.value)
                if isinstance(owner, ModuleType | type):
                    return getattr(owner, node.attr, MISSING)
            return MISSING

        for node in nodes:
            if (value := value_of(node)) is not MISSING:
                yield getattr(node, "id", ""), value
        for parameter in self.signature.parameters.values():
            yield "", parameter.default


def fingerprint(value: Any, reached: list[KernelSource] | None = None) -> str:
    """A text that is the same in every process for equal compile-time values.

    With `reached`, a function stands for its place in that list, which it joins; that ends recursion.
    """
    value = unwrap(value)
    if isinstance(value, KernelSource):
        if reached is None:
            return value.cache_key
        if value not in reached:
            reached.append(value)
        return f"#{reached.index(value)}"
    if isinstance(value, tuple):
        parts = ", ".join(fingerprint(part, reached) for part in value)
        return f"{getattr(value, '_fields', '')}({parts})"
    if isinstance(value, ModuleType) or callable(value):
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)
        members = fingerprint(getattr(value, "hash_attrs", ()), reached)
        return f"{getattr(value, '__module__', '')}.{name}{members}"
    return repr(value)


class ConstexprFunction(KernelSource):
    """An ordinary Python function that kernels may call, at compile time."""

    def __call__(self, *args: Any, _semantic: object = None, **kwargs: Any) -> Any:
        def plain(value: Any) -> Any:
            return list(unwrap(value)) if isinstance(value, list) else unwrap(value)

        return self.fn(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def constexpr_function(fn: Callable[..., Any]) -> ConstexprFunction:
    return ConstexprFunction(fn)
