"""The Python state that a kernel's code may depend on, and a quick test that none of it has changed.

For a kernel that says `helper(x) * settings.SCALE`, the test is generated as

    def is_unchanged():
        return s0[k0] is v0 and s1[k1] is v1 and ...

over the globals `helper` and `settings`, the module's attribute `SCALE`, the text of `helper`, and then whatever that
names in its turn. Functions are searched without being run, so too much may be watched: that only costs a new trace.
"""

from __future__ import annotations

import dis
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import lru_cache, partial
from inspect import unwrap
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import treadle.language as tl
from treadle.language.source import MISSING, KernelSource
from treadle.runtime.generated import define, getenv

_MAX_ITEMS = 256  # of a dict, list or set whose content is watched: each launch compares them all
_GLOBAL_READS = {dis.opmap[name] for name in ("LOAD_GLOBAL", "LOAD_NAME")}
_LANGUAGE = ("treadle", "triton")


class Dependencies:
    def __init__(self, functions: Iterable[KernelSource], constants: Iterable[object]) -> None:
        """Of a kernel with the functions that it has inlined, and of its constant arguments."""
        found = _Search([*functions, *_beyond_the_key(constants)])
        self._bindings, self._cells, self._contents = found.bindings, found.cells, found.contents
        self._variables = found.variables
        scope: dict[str, Any] = {"getenv": getenv}
        tests = []
        for at, (namespace, key, value) in enumerate(self._bindings.values()):
            scope |= {f"s{at}": namespace, f"k{at}": key, f"v{at}": value}
            tests.append(f"k{at} not in s{at}" if value is MISSING else f"s{at}[k{at}] is v{at}")
        for at, (cell, value) in enumerate(self._cells):
            scope |= {f"c{at}": cell, f"w{at}": value}
            tests.append(f"c{at}.cell_contents is w{at}")
        for at, (container, copy) in enumerate(self._contents):
            scope |= {f"now{at}": container, f"then{at}": copy}
            tests.append(f"now{at} == then{at}")
        tests += [f"getenv({name!r}) == {text!r}" for name, text in self._variables.items()]
        body = [f"try: return {' and '.join(tests) or True}", "except Exception: return False"]
        self.is_unchanged: Callable[[], bool] = define("is_unchanged", [], body, scope)

    def is_equivalent(self) -> bool:
        """Whether at most some constants have been given their own values again."""
        if any(getenv(name) != text for name, text in self._variables.items()):
            return False
        with suppress(Exception):  # an emptied cell, or items that refuse to be compared
            pairs = [(namespace.get(key, MISSING), value) for namespace, key, value in self._bindings.values()]
            pairs += [(cell.cell_contents, value) for cell, value in self._cells]
            return all(_is_alike(*pair) for pair in pairs) and all(now == then for now, then in self._contents)
        return False


def _beyond_the_key(constants: Iterable[object]) -> Iterator[object]:
    """A specialisation's key has the content of a container or a dataclass, but only the identity of other objects."""
    for value in constants:
        if isinstance(value, tuple | list | dict):
            yield from _beyond_the_key(value.values() if isinstance(value, dict) else value)
        elif is_dataclass(value) and not isinstance(value, type) and type(value).__eq__ is not object.__eq__:
            yield from _beyond_the_key(getattr(value, field.name, None) for field in fields(value))
        else:
            yield value


def _is_alike(now: object, then: object) -> bool:
    if isinstance(now, tl.constexpr) and isinstance(then, tl.constexpr):
        return _is_alike(now.value, then.value)
    if now is then:
        return True
    is_plain = type(now) is type(then) and type(now) in (int, float, str, bytes)
    return is_plain and repr(now) == repr(then)  # which tells 0.0 from -0.0, and takes a NaN for itself


class _Names(NamedTuple):
    of_globals: set[str]
    attributes: set[str]
    texts: set[str]  # which may be names too, for `getattr` or `os.getenv`


@lru_cache(4096)
def _names_in(code: CodeType) -> _Names:
    of_globals = {op.argval for op in dis.get_instructions(code) if op.opcode in _GLOBAL_READS}
    texts = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    names = _Names(of_globals, set(code.co_names), texts)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for own, theirs in zip(names, _names_in(inner), strict=True):
                own.update(theirs)
    return names


class _Search:
    """Follows the names in each function that it reaches. Any attribute's name is tried on every object reached."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.bindings: dict[tuple[int, object], tuple[Mapping[Any, Any], object, object]] = {}
        self.cells: list[tuple[CellType, object]] = []
        self.contents: list[tuple[object, object]] = []
        self.variables: dict[bytes, bytes | None] = {}  # of the environment
        self._pending = list(roots)
        self._reached: dict[int, object] = {}
        self._lookups: list[list[Mapping[str, Any]]] = []  # for each object, where Python looks for its attributes
        self._texts: set[str] = set()
        self._optional: set[str] = set()  # attributes that a function can do without, so their absence counts too
        self._attributes = {"__init__", "__call__", "__getitem__"}  # which code uses without naming them
        self._packages: set[str] = set()  # of the kernels reached
        while self._pending:
            while self._pending:
                self._reach(self._pending.pop())
            for namespaces in self._lookups:
                self._watch_attributes(namespaces)
        if id(os.environ) in self._reached or id(os.getenv) in self._reached:
            self.variables = {name: getenv(name) for name in map(os.fsencode, self._texts)}

    def _watch_attributes(self, namespaces: list[Mapping[str, Any]]) -> None:
        present = {name for namespace in namespaces for name in self._attributes & namespace.keys()}
        for name in present | self._optional:
            for namespace in namespaces:  # one that lacks it may yet hide the next one's
                self._watch(namespace, name)
                if name in namespace:
                    break

    def _watch(self, namespace: Mapping[Any, Any], key: object) -> None:
        if (id(namespace), key) not in self.bindings:
            value = namespace.get(key, MISSING)
            self.bindings[id(namespace), key] = namespace, key, value
            self._pending.append(value)

    def _reach(self, value: Any) -> None:
        if id(value) in self._reached:
            return
        self._reached[id(value)] = value
        if isinstance(value, KernelSource):
            self._reach_source(value)
        elif isinstance(value, FunctionType):
            self._reach_function(value)
        elif isinstance(value, dict | list | set):
            self._reach_container(value)
        elif isinstance(value, ModuleType):
            if _package_of(value) not in _LANGUAGE:
                self._lookups.append([vars(value)])
        elif isinstance(value, type):
            self._lookups.append(self._of_classes(value))
        else:
            self._reach_object(value)

    def _reach_source(self, source: KernelSource) -> None:
        if _package_of(source) in _LANGUAGE and source.file.startswith(os.path.dirname(tl.__file__)):
            return
        self._packages.add(_package_of(source))
        self._watch(vars(source), "replaced_src")
        function = unwrap(source.fn)
        with suppress(SyntaxError):  # which the front end reports, if it comes to this function
            code = compile(source.replaced_src, source.file, "exec") if source.replaced_src else function.__code__
            self._follow(function, code)

    def _reach_function(self, function: FunctionType) -> None:
        self._pending.append(getattr(function, "__wrapped__", None))
        if self._is_users(function):
            self._follow(function, function.__code__)

    def _follow(self, function: FunctionType, code: CodeType) -> None:
        names, namespace = _names_in(code), function.__globals__
        self._attributes |= names.attributes | names.texts
        self._texts |= names.texts
        if names.of_globals & {"getattr", "hasattr"}:
            self._optional |= names.texts
        for name in names.of_globals & namespace.keys():
            if namespace[name] is not tl:  # so that a kernel which names nothing else has next to nothing to test
                self._watch(namespace, name)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                self.cells.append((cell, cell.cell_contents))
                self._pending.append(cell.cell_contents)
        self._pending += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]

    def _reach_container(self, container: Any) -> None:
        if len(container) <= _MAX_ITEMS and len(self.contents) < _MAX_ITEMS:
            self.contents.append((container, container.copy()))
            self._pending += container.values() if isinstance(container, dict) else container

    def _reach_object(self, value: Any) -> None:
        if isinstance(value, tuple):
            self._pending += value
        elif isinstance(value, tl.constexpr):
            self._pending.append(value.value)
        elif isinstance(value, MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, partial):
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif _package_of(type(value)) not in _LANGUAGE:
            with suppress(TypeError):  # it has no attributes of its own
                self._lookups.append([vars(value), *self._of_classes(type(value))])

    def _of_classes(self, kind: type) -> list[Mapping[str, Any]]:
        return [vars(base) for base in kind.__mro__ if self._is_users(base)]

    def _is_users(self, defined: Any) -> bool:
        """The insides of Python's own library, and of an installed one that has none of the kernels, are left out."""
        package = _package_of(defined)
        if package in self._packages:
            return True
        if package in _LANGUAGE or package in sys.stdlib_module_names:
            return False
        return "-packages" not in str(getattr(sys.modules.get(package), "__file__", ""))


def _package_of(defined: Any) -> str:
    name = defined.__name__ if isinstance(defined, ModuleType) else getattr(defined, "__module__", "")
    return str(name).partition(".")[0]
