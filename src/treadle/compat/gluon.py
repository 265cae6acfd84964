"""Lets modules that define Gluon kernels be imported. Gluon is a language of its own, so a launch of one is refused.

Every module under `triton.experimental.gluon` exists, and has every name. Types and constants are the tile language's.
Any other name is a `Name`, with which a module can build its layouts while it is imported, and which computes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import treadle.language as tl
from treadle.errors import CompilationError
from treadle.frontend import constexpr_function
from treadle.runtime.jit import JITFunction

PACKAGE = "triton.experimental.gluon"
_REFUSAL = "is written in Gluon, a language of its own, which treadle does not compile"


class GluonJITFunction(JITFunction):
    def is_gluon(self) -> bool:
        return True

    def specialize(self, *_: Any) -> NoReturn:
        raise CompilationError(f"{self.__name__} {_REFUSAL}", self.span(self.definition))

    def kind_at(self, position: int, value: object) -> NoReturn:
        self.specialize()  # before a complaint about an argument of one of Gluon's types


def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    return GluonJITFunction(fn, **settings) if fn else partial(GluonJITFunction, **settings)


class Name(type):
    """A class, so that it can be derived from, tested for and used in an annotation."""

    def __getattr__(cls, attribute: str) -> Any:
        return _member(cls.__name__, attribute)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _member(cls.__name__, "result")

    def __getitem__(cls, key: object) -> Any:
        return cls


@cache
def _member(owner: str, attribute: str) -> Any:
    if attribute.startswith("__"):
        raise AttributeError(attribute)
    if attribute in _OURS:
        return _OURS[attribute]
    if isinstance(dtype := getattr(tl, attribute, None), tl.dtype):
        return dtype
    return Name(f"{owner}.{attribute}", (), {})


_OURS = {
    "jit": jit,
    "GluonJITFunction": GluonJITFunction,
    "constexpr_function": constexpr_function,
    "constexpr": tl.constexpr,
    "dtype": tl.dtype,
    "pointer_type": tl.pointer_type,
    "tensor": tl.tensor,
}


class Finder(Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(f"{PACKAGE}.") else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_member, module.__name__)
