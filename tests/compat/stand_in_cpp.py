"""Has Inductor write, for CPU tensors, the C++ that it writes for a GPU, whose launches then go to the simulator.

Like CUDA's driver, the stand-in knows a kernel only by its image. It reads as many parameters as the entry declares.
"""

import ctypes
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V

from treadle.abi.binary import Binary
from treadle.runtime import knobs
from treadle.simulator import simulate
from treadle.support.regions import writable_memory

DRIVER = """
#include <filesystem>
using CUresult = int; using CUdeviceptr = unsigned long long; using cudaStream_t = void*;
struct Entry { std::string path, name; }; using CUmodule = Entry*; using CUfunction = Entry*;
enum { CUDA_SUCCESS, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES };
static inline int cuGetErrorString(int, const char** text) { *text = "the launch failed"; return 0; }
static inline int cuModuleLoad(CUmodule* module, const char* path) { *module = new Entry{path, ""}; return 0; }
static inline int cuModuleLoadData(CUmodule*, const void*) { return 1; }
static inline int cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    module->name = name; *function = module; return 0;
}
static inline int cuFuncSetAttribute(CUfunction, int, int) { return 0; }
static inline int current_stream(int, void** stream) { *stream = nullptr; return 0; }
static inline int cuLaunchKernel(
    CUfunction entry, int x, int y, int z, int threads, int, int, int shared, void*, void** parameters, void**) {
    auto launch = (int (*)(const char*, const char*, int, int, int, int, int, void**)) CALLBACK;
    return launch(entry->path.c_str(), entry->name.c_str(), x, y, z, threads, shared, parameters);
}
"""
# Newer versions also pass a list of modules, which a model has only in a build for CUDA.
AFTER_THE_DRIVER = """
#define LOAD_FROM(path, name, shared, folder, ...) loadKernel(path, name, shared, folder)
#define loadKernel(...) LOAD_FROM(__VA_ARGS__, std::nullopt, 0)
"""
LAZY_COMPILING = Path(torch.__file__).parent / "include/torch/csrc/inductor/cpp_wrapper/lazy_triton_compile.h"
LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_char_p] * 2, *[ctypes.c_int] * 5, ctypes.POINTER(ctypes.c_void_p))


class Driver:
    def __init__(self):
        self.texts, self.launched, self.failures = {}, [], []  # the PTX of each saved image
        self.callback = LAUNCH(self.launch)

    def launch(self, path, name, x, y, z, threads, shared, parameters):
        try:
            text = self.texts[Path(path.decode()).read_bytes()]
            (declared,) = re.findall(rf"\.entry {name.decode()}\(([^)]*)\)", text)
            sizes = [int(re.fullmatch(r"\s*\.param \.b(\d+) \w+\s*", one)[1]) for one in declared.split(",")]
            raw = [ctypes.string_at(parameters[at], bits // 8) for at, bits in enumerate(sizes)]
            assert f".reqntid {threads}\n" in text
            binary = Binary(name.decode(), "sm90", tuple(f"u{bits}" for bits in sizes), text, b"", threads, shared)
            simulate(binary, (x, y, z), [int.from_bytes(value, "little") for value in raw], writable_memory())
        except Exception as failure:  # it cannot pass through C++
            self.failures.append(failure)
            return 1
        self.launched.append(name.decode())
        return 0


class Wrapper(CppWrapperGpu):
    callback = 0

    # torch's constructors set both.
    device = property(lambda _: "cpu", lambda *_: None)
    device_codegen = property(lambda _: Overrides(), lambda *_: None)

    @staticmethod
    def create(*_, **__):
        return Wrapper()

    def _generate_kernel_call_helper(self, name, call_args, *, device=None, **rest):
        return super()._generate_kernel_call_helper(name, call_args, device=PretendedGpu(), **rest)

    def _define_kernel_helper(self, name, body, metadata=None, gpu=True, cpp_definition=None):
        return super()._define_kernel_helper(name, body, metadata, True, cpp_definition)


class PretendedGpu:
    index = 0
    type = "pretended"


class Overrides(
    type(common.get_device_op_overrides("cuda"))
):  # importing it would keep torch 2.9 from loading the CPU's
    def kernel_driver(self):
        text = DRIVER.replace("CALLBACK", str(Wrapper.callback)) + super().kernel_driver() + AFTER_THE_DRIVER
        if LAZY_COMPILING.exists() and not V.graph.aot_mode:  # a wrapper for CUDA includes it
            text += re.sub(r"#pragma once|#include .*device_internal.*", "", LAZY_COMPILING.read_text())
        return text

    def aoti_get_stream(self):
        return "current_stream"


@contextmanager
def cpp_for_a_gpu():
    driver, save = Driver(), CachingAutotuner.save_gpu_kernel

    def save_with_text(tuner, launcher):
        driver.texts[launcher.bin.asm["cubin"]] = launcher.bin.asm["ptx"]
        save(tuner, 0, launcher)

    common.init_backend_registration()
    patches = [
        config.patch(cpu_backend="triton", compile_threads=1, fx_graph_cache=False),
        mock.patch("torch.utils._triton.has_triton_tensor_descriptor_host_tma", lambda: True),
        knobs.runtime.scope(),
        mock.patch.object(common.get_device_op_overrides("cpu"), "device_guard", lambda _: "torch.no_grad()"),
        mock.patch.object(Wrapper, "callback", ctypes.cast(driver.callback, ctypes.c_void_p).value),
        mock.patch.object(common.device_codegens["cpu"], "cpp_wrapper_codegen", Wrapper),
        mock.patch.object(GraphLowering, "validate_can_generate_cpp_wrapper", lambda _: None),
        mock.patch.object(CachingAutotuner, "save_cpu_kernel", save_with_text, create=True),
        mock.patch.object(
            CachingAutotuner, "save_gpu_kernel", lambda tuner, stream, launcher: save_with_text(tuner, launcher)
        ),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        knobs.runtime.target = "sm90"
        yield driver
    assert not driver.failures
