"""A pytest plugin with which SGLang's tests run without its native libraries.

A test that calls one of their CUDA kernels, or builds one, fails under either compiler.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from pretence import HAS_GPU, pretend_cuda
from transformers import AutoConfig

ABSENT = ("sgl_kernel", "flashinfer", "datasets")  # its helpers for tests import the last, and do not use it here


class Absent(ModuleType):
    """Any name can be imported from it or be a base class, and none can be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __mro_entries__(self, _):
        return ()

    def __call__(self, *_, **__):
        raise NotImplementedError(f"{self.__name__} is a CUDA kernel")


class NativeLibraryFinder:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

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
AutoConfig.register = partial(AutoConfig.register, exist_ok=True)  # later releases of transformers know its models
if not HAS_GPU:
    pretend_cuda("sglang")
    register_operators_for_the_cpu()
import_module("sglang.kernels.jit.utils").load_jit = Absent("load_jit")
