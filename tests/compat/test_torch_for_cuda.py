"""Inductor's way for a CUDA device, as far as it goes with fake tensors: every kernel is compiled, and none is run."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, select_algorithm
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from treadle.abi.contract import Contract

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="needs torch for CUDA, and no GPU"),
]


def since(release):
    return pytest.mark.skipif(torch.__version__ < release, reason="this torch needs a real GPU for it, or cannot do it")


H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


def forget_what_torch_found():
    for function in vars(torch.utils._triton).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture
def compile_for_an_h100(monkeypatch):
    """Gives a function that compiles for arguments of given shapes, and returns the kernels."""
    answers = {"is_available": True, "_get_device_properties": H100, "current_device": 0, "device_count": 1}
    answers |= {"_lazy_init": None, "synchronize": None, "_exchange_device": 0, "_maybe_exchange_device": 0}
    answers |= {"get_rng_state": torch.zeros(1), "set_rng_state": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer, raising=False)
    for name in "current_device", "exchange_device", "maybe_exchange_device", "synchronize":
        monkeypatch.setattr(CudaInterface, name, staticmethod(lambda *_: 0))
    monkeypatch.setattr(CudaInterface.Worker, "get_device_properties", staticmethod(lambda *_: H100))
    monkeypatch.setattr("torch._subclasses.fake_tensor.init_gpu_context", lambda *_: None)
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    kernels, precompile = [], CachingAutotuner._precompile_config

    def noting(tuner, configuration):
        result = precompile(tuner, configuration)
        kernels.append(result.kernel)
        return result

    def last_choice(cache, name, choices, *_, **__):
        return choices[-1].output_node(), choices[-1]

    def compile(function, *shapes, dtype=torch.bfloat16, **settings):
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            inputs = [torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes]
            graph = make_fx(lambda *tensors: (function(*tensors),), select_decomp_table())(*inputs)
            with V.set_fake_mode(mode), config.patch(compile_threads=1, fx_graph_cache=False, **settings):
                compile_fx_inner(graph, inputs)
        return kernels

    gives_pair = torch.__version__ >= "2.12"
    monkeypatch.setattr(CachingAutotuner, "_precompile_config", noting)
    monkeypatch.setattr(
        select_algorithm.AlgorithmSelectorCache,
        "__call__",
        last_choice if gives_pair else lambda *a, **k: last_choice(*a, **k)[0],
    )
    forget_what_torch_found()
    yield compile
    forget_what_torch_found()


TEMPLATES = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "max_autotune_conv_backends": "TRITON"}


def layer(x, weight, bias):
    return F.layer_norm(F.gelu(x @ weight + bias), (1024,)).cumsum(1)


@pytest.mark.parametrize("uses_tma", [False, pytest.param(True, marks=since("2.11"))])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_layer_with_a_matmul_from_a_template(compile_for_an_h100, uses_tma, is_saved):
    settings = {"triton.store_cubin": is_saved, "triton.enable_persistent_tma_matmul": uses_tma}
    kernels = compile_for_an_h100(layer, (4096, 1024), (1024, 1024), 1024, **TEMPLATES, **settings)
    (matmul,) = (kernel for kernel in kernels if kernel.name.startswith("triton_tem"))
    assert "wgmma" in matmul.asm["ptx"] and ("make_tensor_descriptor" in matmul.src.fn.src) == uses_tma
    assert all(kernel.binary.contract == Contract() for kernel in kernels) == is_saved
    assert all(kernel.is_pinned == is_saved and kernel.binary.image for kernel in kernels)


@since("2.10")
def test_a_convolution_from_a_template(compile_for_an_h100):
    kernels = compile_for_an_h100(lambda x, w: F.conv2d(x, w).relu(), (8, 64, 32, 32), (64, 64, 3, 3), **TEMPLATES)
    assert any("mma" in kernel.asm["ptx"] for kernel in kernels)


def test_the_static_launcher_stands_aside_even_if_it_is_asked_for(compile_for_an_h100):
    kernels = compile_for_an_h100(torch.tanh, 4096, use_static_cuda_launcher=True)
    assert {type(kernel).__name__ for kernel in kernels} == {"CompiledKernel"}


@pytest.mark.parametrize(
    "setting",
    ["triton.cooperative_reductions", "triton.use_block_ptr", pytest.param("triton.enable_pdl", marks=since("2.11"))],
)
def test_other_ways_to_reduce(compile_for_an_h100, setting):
    assert compile_for_an_h100(lambda x: x.var(1), (4, 1 << 20), **{setting: True})


def test_a_reduction_whose_plan_batches_its_loads_is_not_compiled_again_with_smaller_blocks(compile_for_an_h100):
    (kernel,) = compile_for_an_h100(lambda x: x.var(1), (2048, 50000))
    assert kernel.n_regs > 32 and any(loop.batch > 1 for loop in kernel.binary.summary.plan.loops)
