"""`install()` after Triton has been imported, as it is once a notebook has made an optimiser.

Modules that only imported Triton are pointed at the alias. Kernels that Triton has defined would stay Triton's, so
they are a reason to refuse.
"""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from treadle.compat.beside import loading
from treadle.errors import TreadleError

_KERNEL_CLASSES = ("JITFunction", "InterpretedFunction")


def set_aside() -> dict[int, list[tuple[str, str]]]:
    """Take Triton out of `sys.modules`. Gives, by id, the (module, name) pairs under which its objects were known."""
    if kernels := _kernels():
        raise TreadleError(
            f"Triton has already defined kernels, such as {min(kernels)}, and would go on compiling them. "
            "Start again and call treadle.install() first, or use `treadle run` or `treadle enable`"
        )
    homes: dict[int, list[tuple[str, str]]] = {}
    for name in sorted(filter(loading.is_tritons, sys.modules), key=len):
        module = sys.modules[name]
        homes.setdefault(id(module), []).append((name, ""))
        for attribute, value in _namespace(module).items():
            if loading.is_tritons(_maker(value)):
                homes.setdefault(id(value), []).append((name, attribute))
    loading.swap()
    return homes


def _kernels() -> list[str]:
    gc.collect()
    kernels = [found for found in gc.get_objects() if _is_kernel_class(type(found))]
    functions = [kernel.fn for kernel in kernels if not loading.is_tritons(kernel.fn.__module__)]
    return [f"{function.__module__}.{function.__name__}" for function in functions]


def _is_kernel_class(kind: type) -> bool:
    return any(base.__name__ in _KERNEL_CLASSES and loading.is_tritons(base.__module__) for base in kind.__mro__)


def _maker(value: object) -> str:
    """The name of the module that defines a value, or its class."""
    is_definition = issubclass(type(value), type | FunctionType)
    return str((value if is_definition else type(value)).__module__)


def _namespace(module: object) -> dict[str, Any]:
    with suppress(AttributeError):
        namespace = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
        if isinstance(namespace, dict):
            return namespace
    return {}


def point_at_alias(homes: dict[int, list[tuple[str, str]]]) -> None:
    """In every module, replace each global that is Triton's by the alias's object of the same name."""
    for module in list(sys.modules.values()):
        namespace = _namespace(module)
        for name, value in list(namespace.items()):
            if (ours := _first_found(homes.get(id(value), []))) is not None:
                namespace[name] = ours
    if dynamo := sys.modules.get("torch._dynamo.utils"):  # it has noted Triton's class
        dynamo.common_constant_types.add(sys.modules["triton.language"].dtype)


def _first_found(places: list[tuple[str, str]]) -> object:
    for name, attribute in places:
        with suppress(ImportError, AttributeError):
            __import__(name)
            module: ModuleType = sys.modules[name]
            return getattr(module, attribute) if attribute else module
    return None
