"""A pytest plugin with which vLLM's tests run without its native library, and without the conftest that loads models.

A test that compares with one of its CUDA kernels fails, under either compiler.
"""

import sys
from importlib import import_module
from types import ModuleType

import pytest
import torch
from pretence import HAS_GPU, HOPPER, pretend_cuda


def answer_for_the_native_library():
    """Only its questions about the card, and its view of pinned memory. None of its kernels."""
    for name in "vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C":
        sys.modules[name] = ModuleType(name)
    for kind in "fp8", "block_fp8", "fp4":
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda capability: False)
    torch.ops._C.get_cuda_view_from_cpu_tensor = lambda tensor: tensor
    shared_bytes = HOPPER.shared_memory_per_block_optin
    torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = lambda device: shared_bytes


def choose_the_platform():
    platforms = import_module("vllm.platforms")
    platform = import_module("vllm.platforms.cuda").NonNvmlCudaPlatform()
    platforms._current_platform = platform
    if not HAS_GPU:
        platform.dispatch_key = "CPU"
        pretend_cuda(("vllm", "tests"))


@pytest.fixture
def default_vllm_config():
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(config := VllmConfig()):
        yield config


@pytest.fixture
def workspace_init():
    from vllm.v1.worker import workspace

    workspace.init_workspace_manager(torch.device("cuda:0"))
    yield
    workspace.reset_workspace_manager()


@pytest.fixture
def kv_cache_factory():
    return import_module("vllm.utils.torch_utils").create_kv_caches_with_random


@pytest.fixture
def kv_cache_factory_flashinfer():
    return import_module("vllm.utils.torch_utils").create_kv_caches_with_random_flash


@pytest.fixture(autouse=True)
def reset_default_device():
    """Many tests change torch's defaults, and leave them so."""
    yield
    torch.set_default_device(None)
    torch.set_default_dtype(torch.float32)


sys.path.append("tests/v1/determinism")  # whose tests import their neighbour `utils`
answer_for_the_native_library()
choose_the_platform()
