"""Writes a kernel, and all that it names, as the text of one module that needs only Triton.

Each thing gets a name of its own at the top level, and the functions' texts are changed to use those:

    tl.store(out, helpers.shifted(x) * SCALE)    ->    tl.store(out, shifted(x) * SCALE)

with `import triton.language as tl`, `def shifted` and `SCALE = triton.language.constexpr(3.0)` above it.
It must be used `inside` Triton, whose names for things it looks up.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import numbers
import sys
import textwrap
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from itertools import count
from types import FunctionType, ModuleType
from typing import Any

import treadle.language as tl
from treadle.compat.beside import scopes, twins
from treadle.errors import TreadleError
from treadle.frontend import ConstexprFunction, KernelSource
from treadle.language.aggregate import Aggregate
from treadle.language.source import MISSING

_EVERYWHERE = {*sys.stdlib_module_names, "torch", "numpy"}


class Module:
    """`reserved` are the names that the rest of the script uses."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.imports = {"import torch", "import triton", "import triton.language"}
        self.definitions: list[str] = []
        self._named: dict[str, object] = dict.fromkeys(["torch", "triton", *reserved], MISSING)

    def kernel(self, source: KernelSource, annotations: Mapping[str, str], settings: Mapping[str, Any]) -> str:
        """Defines it with these `annotations` and `settings` of `jit`, and gives its name."""
        name = self._new_name(source.__name__, (), source)
        self._define_source(name, source, annotations, settings)
        return name

    def spell(self, value: Any) -> str:
        """An expression for it."""
        if isinstance(value, tl.constexpr):
            return f"triton.language.constexpr({self.spell(value.value)})"
        if isinstance(value, tl.pointer_type):
            return f"triton.language.pointer_type({self.spell(value.element_ty)})"
        if isinstance(value, Enum):
            return f"{self.name_of(type(value))}.{value.name}"
        if isinstance(value, numbers.Real) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str, tl.dtype) or repr(type(value)) == _TORCH_DTYPE:
            return repr(value)
        if isinstance(value, numbers.Real):  # NumPy's
            return repr(value.item())  # type: ignore[attr-defined]
        if isinstance(value, KernelSource | FunctionType | type | ModuleType):
            return self.name_of(value)
        return self._spell_container(value)

    def _spell_container(self, value: Any) -> str:
        if isinstance(value, tuple):
            return self.spell_tuple(type(value), [self.spell(item) for item in value])
        if isinstance(value, list):
            return f"[{', '.join(map(self.spell, value))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.spell(key)}: {self.spell(item)}' for key, item in value.items())}}}"
        raise TreadleError(f"it uses an object of the class {type(value).__name__}, which cannot be written as text")

    def spell_tuple(self, kind: Any, items: list[str]) -> str:
        if hasattr(kind, "_fields"):
            return f"{self.name_of(kind)}({', '.join(items)})"
        return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"

    def name_of(self, value: Any, wish: str = "", avoid: Collection[str] = ()) -> str:
        """A name at the top level for it, which is none of `avoid`."""
        wish = wish or value.__name__.rpartition(".")[2]
        if value is sys.modules["torch"] or (isinstance(value, ModuleType) and value.__name__ == "triton"):
            return str(value.__name__)
        for name, named in self._named.items():
            if named is value and name.startswith(wish) and name not in avoid:
                return name
        name = self._new_name(wish, avoid, value)
        self._define(name, value)
        return name

    def _new_name(self, wish: str, avoid: Collection[str], value: object) -> str:
        numbered = (f"{wish}_{number}" if number > 1 else wish for number in count(1))
        name = next(name for name in numbered if name not in self._named and name not in avoid)
        self._named[name] = value
        return name

    def _define(self, name: str, value: Any) -> None:
        if not isinstance(value, KernelSource | FunctionType | type | ModuleType):
            self.definitions.append(f"{name} = {self.spell(value)}")
        elif scopes.is_treadles(value):
            self._import(name, *twins.place_in_triton(value))
        elif isinstance(value, KernelSource):
            self._define_source(name, value, {}, {})
        elif scopes.home_of(value).partition(".")[0] in _EVERYWHERE and not scopes.home_of(value).startswith("torch._"):
            self._import(name, scopes.home_of(value), "" if isinstance(value, ModuleType) else value.__name__)
        elif isinstance(value, ModuleType):
            raise TreadleError(f"it uses the module {value.__name__} as a value")
        elif hasattr(value, "_fields"):
            self.imports.add("import collections")
            self.definitions.append(f"{name} = collections.namedtuple({name!r}, {value._fields!r})")
        elif isinstance(value, type) and issubclass(value, Enum):
            self.imports.add("import enum")
            base = next(base for base in value.__mro__ if base.__module__ == "enum")
            members = {key: member.value for key, member in value.__members__.items()}
            self.definitions.append(f"{name} = enum.{base.__name__}({name!r}, {self.spell(members)})")
        else:
            self._define_plain(name, value)

    def _import(self, name: str, module: str, attribute: str) -> None:
        if "." in module and not attribute and module != "triton.language":
            module, _, attribute = module.rpartition(".")
        statement = f"from {module} import {attribute}" if attribute else f"import {module}"
        self.imports.add(statement if name == (attribute or module) else f"{statement} as {name}")

    def _define_source(
        self, name: str, source: KernelSource, annotations: Mapping[str, str], settings: Mapping[str, Any]
    ) -> None:
        definition = source.parse().body[0]
        assert isinstance(definition, ast.FunctionDef)
        defaults = inspect.unwrap(source.fn).__defaults__ or ()
        definition.args.defaults = []  # their names may have been an enclosing function's
        self._rename(definition, source.resolve)
        definition.args.defaults = [ast.parse(self.spell(value), mode="eval").body for value in defaults]
        for parameter in definition.args.args:
            if annotation := annotations.get(parameter.arg):
                text = f"{self.name_of(tl, 'tl')}.constexpr" if annotation == "constexpr" else repr(annotation)
                parameter.annotation = ast.parse(text, mode="eval").body
        definition.name = name
        given = twins.jit_settings(source) | dict(settings)
        keywords = ", ".join(f"{key}={value!r}" for key, value in given.items() if value)
        decorator = "triton.constexpr_function" if isinstance(source, ConstexprFunction) else "triton.jit"
        self.definitions.append(f"@{decorator}{keywords and f'({keywords})'}\n{ast.unparse(definition)}")

    def _define_plain(self, name: str, value: Any) -> None:
        """A function or a class, with its decorators."""
        written = value.__bases__[0] if isinstance(value, type) and issubclass(value, Aggregate) else value
        scope = getattr(written, "__globals__", None) or vars(sys.modules[written.__module__])
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(written))).body[0]
        except (OSError, TypeError):
            definition = ast.Pass()
        if not isinstance(definition, ast.FunctionDef | ast.ClassDef):
            raise TreadleError(f"it uses {value.__name__}, whose source cannot be read")
        self._rename(definition, lambda name: scope.get(name, MISSING))
        definition.name = name
        self.definitions.append(ast.unparse(definition))

    def _rename(self, definition: ast.AST, resolve: Callable[[str], Any]) -> None:
        _Renamer(self, definition, resolve).visit(definition)


_TORCH_DTYPE = "<class 'torch.dtype'>"


class _Renamer(ast.NodeTransformer):
    def __init__(self, module: Module, definition: ast.AST, resolve: Callable[[str], Any]) -> None:
        self.module, self.resolve = module, resolve
        nodes = list(ast.walk(definition))
        self.locals = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self.locals |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}

    def _value(self, node: ast.AST) -> Any:
        """What a global stands for, or an attribute of one of the user's modules; else MISSING."""
        if isinstance(node, ast.Name) and node.id not in self.locals:
            return self.resolve(node.id)
        if isinstance(node, ast.Attribute) and isinstance(owner := self._value(node.value), ModuleType):
            is_imported = owner.__name__ in _EVERYWHERE or scopes.is_treadles(owner)
            return MISSING if is_imported else getattr(owner, node.attr, MISSING)
        return MISSING

    def _renamed(self, node: ast.expr, wish: str) -> ast.AST:
        value = self._value(node)
        if value is MISSING:
            return self.generic_visit(node)
        # Another function may use Python's own `max` where this one has imported the language's.
        return ast.Name(self.module.name_of(value, wish, self.locals | vars(builtins).keys()))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._renamed(node, node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._renamed(node, node.attr)
