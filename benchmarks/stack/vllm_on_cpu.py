"""A pytest plugin with which vLLM's own tests of its Triton kernels run on CPU tensors.

    PYTHONPATH=benchmarks/stack treadle run -m pytest -p vllm_on_cpu --noconftest --cases 1 vllm/tests/kernels/mamba

vLLM is told of a Hopper, and tensors that are asked for on it are made on the CPU. Its native library is absent, so a
test that compares with one of its CUDA kernels fails.
"""

import sys
from contextlib import nullcontext
from importlib import import_module
from types import ModuleType

import pytest
import torch
from pretence import HOPPER, describe_a_hopper
from torch.overrides import TorchFunctionMode

pytest_plugins = ["pretence"]


def on_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_cuda else value


class CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        keywords = {name: on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(on_cpu, args), **keywords)


def asked_by_vllm(tensor):
    return sys._getframe(1).f_globals["__name__"].startswith(("vllm", "tests"))


def do_nothing(*_, **__):
    pass


def answer_for_the_native_library():
    """Only its questions about the card, and its view of pinned memory. None of its kernels."""
    for kind in "fp8", "block_fp8", "fp4":
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda capability: False)
    torch.ops._C.get_cuda_view_from_cpu_tensor = lambda tensor: tensor
    shared_bytes = HOPPER.shared_memory_per_block_optin
    torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = lambda device: shared_bytes


def pretend():
    import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()  # which wants torch's own functions
    sys.modules["vllm._C_stable_libtorch"] = ModuleType("vllm._C_stable_libtorch")
    platforms = import_module("vllm.platforms")
    describe_a_hopper(torch.cuda)
    platforms._current_platform = import_module("vllm.platforms.cuda").NonNvmlCudaPlatform()
    platforms._current_platform.dispatch_key = "CPU"
    answer_for_the_native_library()
    torch.cuda.is_available = torch.accelerator.is_available = lambda: True
    torch.cuda.device_count = torch.accelerator.device_count = lambda: 1
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.device = torch.accelerator.device_index = nullcontext
    torch.cuda.set_device = torch.accelerator.set_device_index = torch.set_default_device = do_nothing
    torch.accelerator.synchronize = torch.accelerator.empty_cache = do_nothing
    torch.Tensor.is_cuda = property(asked_by_vllm)
    generator = torch.Generator
    torch.Generator = type("Generator", (generator,), {"__new__": lambda cls, device="cpu": generator()})
    CudaIsTheCpu().__enter__()


@pytest.fixture
def default_vllm_config():
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(config := VllmConfig()):
        yield config


pretend()
