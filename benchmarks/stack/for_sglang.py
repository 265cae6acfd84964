"""A pytest plugin with which SGLang's tests run without `sgl_kernel`, its native library.

A test that calls one of its CUDA kernels fails, under either compiler.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from pretence import HAS_GPU, pretend_cuda


class Absent(ModuleType):
    """Any name can be imported from it, and none can be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *_, **__):
        raise NotImplementedError(f"{self.__name__} is a CUDA kernel")


class NativeLibraryFinder:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "sgl_kernel" else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def register_operators_for_the_cpu():
    implement = torch.library.Library.impl

    def implement_for_the_cpu(library, name, function, dispatch_key="", **options):
        if library.ns == "sglang" and dispatch_key == "CUDA":
            dispatch_key = "CPU"
        implement(library, name, function, dispatch_key, **options)

    torch.library.Library.impl = implement_for_the_cpu


sys.meta_path.append(NativeLibraryFinder())
if not HAS_GPU:
    pretend_cuda("sglang")
    register_operators_for_the_cpu()
