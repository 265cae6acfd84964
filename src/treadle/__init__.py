"""A GPU tile compiler in pure Python that runs unmodified Triton kernels.

The interface is Triton's. Each name is imported on first use, so `import treadle` costs nothing.
"""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from treadle import language, runtime, testing, tools
    from treadle.compat.alias import install
    from treadle.errors import (
        CompilationError,
        InterpreterError,
        KernelWarning,
        OutOfResources,
        TreadleError,
        TritonError,
    )
    from treadle.language.core import _aggregate as aggregate
    from treadle.language.core import must_use_result
    from treadle.runtime import Config, JITFunction, KernelInterface, MockTensor, TensorWrapper, knobs, reinterpret
    from treadle.runtime.aot import ASTSource, compile
    from treadle.runtime.autotuner import autotune, heuristics
    from treadle.runtime.hooks.deferral import AsyncCompileMode
    from treadle.runtime.jit import constexpr_function, jit

__version__ = "0.1.0"
__all__ = [
    "ASTSource",
    "AsyncCompileMode",
    "CompilationError",
    "Config",
    "InterpreterError",
    "JITFunction",
    "KernelInterface",
    "KernelWarning",
    "MockTensor",
    "OutOfResources",
    "TensorWrapper",
    "TreadleError",
    "TritonError",
    "aggregate",
    "autotune",
    "cdiv",
    "compile",
    "constexpr_function",
    "heuristics",
    "install",
    "jit",
    "knobs",
    "language",
    "must_use_result",
    "next_power_of_2",
    "reinterpret",
    "runtime",
    "set_allocator",
    "testing",
    "tools",
]

_SUBMODULES = {
    "errors": "errors",
    "knobs": "runtime.knobs",
    "language": "language",
    "runtime": "runtime",
    "testing": "testing",
    "tools": "tools",
}
_NAMES_BY_MODULE = {
    "compat.alias": ("install",),
    "errors": (
        "CompilationError",
        "InterpreterError",
        "KernelWarning",
        "OutOfResources",
        "TreadleError",
        "TritonError",
    ),
    "language.core": ("must_use_result",),
    "runtime.aot": ("ASTSource", "compile"),
    "runtime.autotuner": ("Config", "autotune", "heuristics"),
    "runtime.hooks.deferral": ("AsyncCompileMode",),
    "runtime.jit": ("JITFunction", "KernelInterface", "constexpr_function", "jit"),
    "runtime.launch.arrays": ("MockTensor", "TensorWrapper", "reinterpret"),
}


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, _imported(name))


def _imported(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"treadle.{_SUBMODULES[name]}")
    if name == "aggregate":
        return import_module("treadle.language.core")._aggregate
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"treadle.{module}"), name)
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def cdiv(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`, but 0 for 0 and below."""
    return 1 << int(n - 1).bit_length() if n > 0 else 0


def set_allocator(allocator: object) -> None:
    """Does nothing. Triton needs scratch memory for descriptors that a kernel makes; treadle needs none."""
