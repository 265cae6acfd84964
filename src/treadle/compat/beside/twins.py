"""Gives Triton a kernel that was defined under the alias.

A twin has the kernel's text, and in its globals the twin of each thing that the text names:

    tl                       -> Triton's `triton.language`, and so for every object of treadle's, by its name
    a `jit` function         -> one of Triton's, with twins for its globals in turn
    tl.constexpr(tl.float16) -> Triton's constexpr of Triton's type
    a module of the user's   -> a module that makes the twins of its attributes on demand
    a number, an enum, ...   -> itself

All of this must be called `inside` Triton.
"""

from __future__ import annotations
import __future__

import ast
import copy
import dataclasses
import hashlib
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import treadle.language as tl
from treadle.compat.beside import loading, scopes
from treadle.errors import TreadleError
from treadle.frontend import ConstexprFunction, KernelSource
from treadle.language.aggregate import Aggregate

_JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class Twins:
    def __init__(self, triton: Any) -> None:
        self.triton = triton
        self._made: dict[int, tuple[object, Any]] = {}  # by id: the original, kept alive, and its twin
        self._unfilled: list[tuple[dict[str, Any], Mapping[str, Any]]] = []  # globals, and the originals for them
        self._lookups: list[tuple[Callable[[str], Any], str, Any]] = []  # each name that was read, and what it gave

    def is_current(self) -> bool:
        """Whether the names that the twins were made from still mean the same."""
        return all(look_up(name) is value for look_up, name, value in self._lookups)

    def of(self, value: Any) -> Any:
        twin = self._twin(value)
        self._fill()
        return twin

    def kernel(self, source: KernelSource, annotations: Mapping[str, str], **settings: Any) -> Any:
        """A new twin, with other `annotations` and settings of `jit`."""
        twin = self._jit(source, annotations, settings)
        self._fill()
        return twin

    def _fill(self) -> None:
        """Globals come last, so that functions may name each other, and methods their class."""
        while self._unfilled:
            scope, originals = self._unfilled.pop()
            scope.update({name: self._twin(value) for name, value in originals.items()})

    def _twin(self, value: Any) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = value, self._new_twin(value)
        return self._made[id(value)][1]

    def _new_twin(self, value: Any) -> Any:
        language = self.triton.language
        if isinstance(value, tl.constexpr):
            return language.constexpr(self._twin(value.value))
        if isinstance(value, tl.pointer_type):
            return language.pointer_type(self._twin(value.element_ty), const=value.const)
        if isinstance(value, tl.block_type):
            return language.block_type(self._twin(value.element_ty), list(value.shape))
        if isinstance(value, tl.dtype):
            return getattr(language, value.codegen_name())
        if scopes.is_treadles(value):
            return self._namesake(value)
        if isinstance(value, KernelSource):
            return self._jit(value, {}, {})
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        return self._container(value)

    def _namesake(self, value: object) -> Any:
        name, attribute = place_in_triton(value)
        module = sys.modules[name]
        twin = getattr(module, attribute) if attribute else module
        if self.triton.knobs.runtime.interpret and isinstance(twin, FunctionType):
            # The interpreter replaces the language's functions in their modules, for as long as a kernel runs.
            return lambda *args, **kwargs: getattr(module, attribute)(*args, **kwargs)
        return twin

    def _container(self, value: Any) -> Any:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self._twin, value))
        if type(value) in (tuple, list, set, frozenset):
            return type(value)(map(self._twin, value))
        if type(value) is dict:
            return {self._twin(key): self._twin(item) for key, item in value.items()}
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self._twin(value.__func__))
        if isinstance(value, property):
            return property(self._twin(value.fget))
        if dataclasses.is_dataclass(value):
            twin = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(twin, field.name, self._twin(getattr(value, field.name)))  # it may be frozen
            return twin
        return value

    def _jit(self, source: KernelSource, annotations: Mapping[str, str], settings: dict[str, Any]) -> Any:
        plain = inspect.unwrap(source.fn)
        originals = scopes.read_by_source(source)
        self._lookups += [(source.resolve, name, value) for name, value in originals.items()]
        language = self.triton.language  # which the interpreter looks for among the globals
        scope = {"__name__": source.__module__, "_language": language, "_language_core": language.core}
        function = FunctionType(_code_of(source), scope)
        self._complete(function, plain, originals)
        function.__annotations__ = {**self._twin(inspect.get_annotations(plain)), **annotations}
        if isinstance(source, ConstexprFunction):
            return self.triton.constexpr_function(function)
        return self.triton.jit(function, **jit_settings(source) | settings)

    def _function(self, function: FunctionType) -> FunctionType:
        """A plain function is itself, unless its module uses the alias: it may then compare types, or be a builtin."""
        enclosed = scopes.enclosed_by(function)
        if not any(map(scopes.is_treadles, [*function.__globals__.values(), *enclosed])):
            return function
        cells = tuple(CellType() for _ in enclosed)
        twin = FunctionType(function.__code__, {"__name__": function.__module__}, closure=cells)
        self._made[id(function)] = function, twin
        self._complete(twin, function, scopes.read_by_function(function))
        for cell, name, value in zip(cells, function.__code__.co_freevars, enclosed, strict=True):
            cell.cell_contents = value if name == "__class__" else self._twin(value)
        return twin

    def _complete(self, twin: FunctionType, function: Any, originals: Mapping[str, Any]) -> None:
        twin.__qualname__ = function.__qualname__
        twin.__defaults__ = self._twin(function.__defaults__)
        twin.__kwdefaults__ = self._twin(function.__kwdefaults__)
        vars(twin).update(vars(function))
        self._unfilled.append((twin.__globals__, originals))

    def _module(self, module: ModuleType) -> ModuleType:
        def attribute(name: str) -> Any:
            value = getattr(module, name)
            self._lookups.append((vars(module).get, name, vars(module).get(name)))
            return vars(twin).setdefault(name, self.of(value))

        twin = ModuleType(module.__name__)  # Triton takes no subclass
        vars(twin)["__getattr__"] = attribute
        return twin

    def _class(self, kind: type) -> type:
        """An aggregate, or a class that holds `jit` functions. Any other is itself."""
        if issubclass(kind, Aggregate):
            aggregate: type = self.triton.language.core._aggregate(self._copy_of_class(kind.__bases__[0]))
            return aggregate
        members = [getattr(member, "__func__", member) for member in vars(kind).values()]
        if not issubclass(kind, Enum) and any(isinstance(member, KernelSource) for member in members):
            return self._copy_of_class(kind)
        return kind

    def _copy_of_class(self, kind: type) -> type:
        members = {name: member for name, member in vars(kind).items() if name not in ("__dict__", "__weakref__")}
        members["__annotations__"] = inspect.get_annotations(kind, eval_str=True)
        bases = tuple(map(self._twin, kind.__bases__))
        return type(kind.__name__, bases, {name: self._twin(member) for name, member in members.items()})


def _code_of(source: KernelSource) -> CodeType:
    """Of the text that treadle compiles, on the same lines. Triton reads it back, so it goes into `linecache`."""
    text = "\n" * (source.starting_line_number - 1) + source.src
    file = f"{source.file}#{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    module = compile(ast.parse(text), file, "exec", flags=__future__.annotations.compiler_flag, dont_inherit=True)
    codes = [constant for constant in module.co_consts if isinstance(constant, CodeType)]
    return next(code for code in codes if code.co_name == source.definition.name)


def jit_settings(source: KernelSource) -> dict[str, Any]:
    return {name: getattr(source, name, None) for name in _JIT_SETTINGS}


def _places(value: object) -> Iterator[tuple[str, str]]:
    """Where Triton may have this part of treadle, likeliest first."""
    modules = loading.alias_modules()
    for name, module in sys.modules.copy().items():
        if name.startswith(("treadle.language", "treadle.tools")):
            modules.setdefault(f"triton{name.removeprefix('treadle')}", module)
    home = f"triton{scopes.home_of(value).removeprefix('treadle').removeprefix('triton')}"
    if isinstance(value, ModuleType):
        yield home, ""
    for name in sorted(modules, key=lambda name: (name != home, len(name))):
        if modules[name] is value:
            yield name, ""
        for attribute, member in vars(modules[name]).items():
            if member is value:
                yield name, attribute


def place_in_triton(value: object) -> tuple[str, str]:
    """Of a part of treadle: a module of Triton's, and a name in it, or "" for the module itself."""
    for name, attribute in _places(value):
        with suppress(ImportError):
            module = import_module(name)
            if not attribute or hasattr(module, attribute):
                return name, attribute
    raise TreadleError(f"Triton has nothing that stands for {value!r}")
