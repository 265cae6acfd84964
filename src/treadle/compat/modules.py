"""Triton's tree of modules, each made of treadle's objects."""

from __future__ import annotations

import base64
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import treadle
from treadle import errors, runtime
from treadle.compat import corners
from treadle.runtime import aot, compiled, knobs, targets


def tree(version: str) -> dict[str, ModuleType]:
    """By Triton's names. Each is an attribute of its parent, unless that has one of the same name."""
    compiler = {
        "ASTSource": aot.ASTSource,
        "CompiledKernel": compiled.CompiledKernel,
        "compile": aot.compile,
        "make_backend": corners.BaseBackend,
        "CompilationError": errors.CompilationError,
    }
    cache = {
        "triton_key": corners.triton_key,
        "FileCacheManager": corners.FileCacheManager,
        "knobs": knobs,
        "_base32": lambda key: base64.b32encode(bytes.fromhex(key)).decode().rstrip("="),
    }
    backend = {"BaseBackend": corners.BaseBackend, "GPUTarget": targets.GPUTarget}
    members: dict[str, dict[str, Any] | ModuleType] = {
        "": {name: getattr(treadle, name) for name in treadle.__all__} | {"__version__": version},
        ".errors": errors,
        ".knobs": knobs,
        ".language": treadle.language,
        ".testing": treadle.testing,
        ".tools": treadle.tools,
        ".compiler": compiler,
        ".compiler.compiler": compiler | cache | backend,
        ".compiler.errors": errors,
        ".backends": backend | {"backends": corners.backends, "DriverBase": type(runtime.driver.default)},
        ".backends.compiler": backend,
        ".runtime": runtime,
        ".runtime.autotuner": sys.modules["treadle.runtime.autotuner"],
        ".runtime.jit": sys.modules["treadle.runtime.jit"],
        ".runtime.errors": sys.modules["treadle.runtime.errors"],
        ".runtime.driver": {"driver": runtime.driver},
        ".runtime.cache": cache,
        ".runtime.interpreter": {"InterpretedFunction": corners.InterpretedFunction},
    }
    modules: dict[str, ModuleType] = {}
    for suffix, module in members.items():
        name = f"triton{suffix}"
        if isinstance(module, dict):
            contents, module = module, ModuleType(name, treadle.__doc__)
            module.__spec__ = ModuleSpec(name, None, origin=__file__, is_package=True)
            vars(module).update(contents, __path__=[], __file__=__file__, __package__=name)
        modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            vars(modules[parent]).setdefault(child, module)
    return modules
