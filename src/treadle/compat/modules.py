"""Triton's tree of modules, each made of treadle's objects."""

from __future__ import annotations

import base64
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import treadle
from treadle import errors, runtime
from treadle.compat import backends, binder, corners, gluon
from treadle.runtime import aot, compiled, knobs, targets
from treadle.runtime.active import ActiveDriver


def add_internals() -> None:
    """To the modules and classes that are treadle's own, the names that only Triton's libraries know."""
    helpers = "compute_cache_key", "find_paths_if", "get_iterable_path", "serialize_specialization_data"
    vars(sys.modules["treadle.runtime.jit"]).update(_members(binder, *helpers))
    vars(treadle.testing).update(_summarize_statistics=corners.summarize_statistics)
    binder.extend_kernels()
    sys.meta_path.insert(0, gluon.Finder())


def _members(module: ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def tree(version: str) -> dict[str, ModuleType]:
    """By Triton's names. Each is an attribute of its parent, unless that has one of the same name."""
    compiler = {
        "ASTSource": aot.ASTSource,
        "CompiledKernel": compiled.CompiledKernel,
        "compile": aot.compile,
        "make_backend": backends.BaseBackend,
        "CompilationError": errors.CompilationError,
    }
    cache = {
        "triton_key": corners.triton_key,
        "FileCacheManager": corners.FileCacheManager,
        "knobs": knobs,
        "_base32": lambda key: base64.b32encode(bytes.fromhex(key)).decode().rstrip("="),
    }
    backend = {"BaseBackend": backends.BaseBackend, "GPUTarget": targets.GPUTarget}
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
        ".backends": backend | {"backends": backends.backends, "DriverBase": ActiveDriver},
        ".backends.compiler": backend,
        ".backends.driver": {"DriverBase": ActiveDriver, "GPUDriver": ActiveDriver},
        ".backends.nvidia": {},
        ".backends.nvidia.compiler": backend | _members(backends, "get_ptxas", "min_dot_size", "ptx_get_version"),
        ".backends.nvidia.driver": _members(backends, "CudaDriver"),
        ".backends.amd": {},
        ".backends.amd.compiler": backend | {"get_min_dot_size": backends.min_dot_size},
        ".backends.amd.driver": _members(backends, "HIPDriver"),
        ".experimental": {},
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
