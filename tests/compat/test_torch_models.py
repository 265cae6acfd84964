"""Whole models, templates and users' kernels under `torch.compile`, on the CPU or on a GPU if there is one.

Each release of torch writes other kernels and asks other things of Triton, so benchmarks/versions.py runs these on all.
"""

import inspect
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention import flex_attention as flex
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.long


def check_step(model, *inputs, tolerance=2e-3, steps=1, **how):
    """The output and all gradients are eager mode's."""
    leaves = [tensor for tensor in (*inputs, *getattr(model, "parameters", list)()) if tensor.requires_grad]

    def step(function):
        output = function(*inputs)
        weights = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
        gradients = torch.autograd.grad((output * weights).sum(), leaves) if leaves else ()
        return [tensor.detach().float().clone() for tensor in (output, *gradients)]

    expected, compiled = step(model), torch.compile(model, fullgraph=True, **how)
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        for found, right in zip(step(compiled), expected, strict=True):
            assert (found - right).norm() <= tolerance * right.norm()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 32), nn.RMSNorm(32)
        self.qkv, self.up, self.down = nn.Linear(32, 96, False), nn.Linear(32, 128), nn.Linear(64, 50)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * torch.linspace(0, 1, 32, device=x.device)
        q = q * angles.cos() + q.roll(16, -1) * angles.sin()
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        x = x + (q @ k.mT / 6).masked_fill(future, -torch.inf).softmax(-1) @ v
        gate, value = self.up(F.layer_norm(x, (32,))).chunk(2, -1)
        return F.cross_entropy(self.down(F.silu(gate) * value).mT, tokens, reduction="none")


def convolutions():
    layers = nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.MaxPool2d(2), nn.GroupNorm(4, 16)
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_decoder(device, launched, dynamic):
    check_step(Decoder().to(device), torch.randint(50, (2, 12), device=device), dynamic=dynamic)
    assert len(set(launched)) > 10


def test_convolutions(device, launched):
    check_step(convolutions().to(device), torch.randn(2, 16, 10, 10, device=device), tolerance=1e-2)
    assert len(set(launched)) > 5


def test_max_autotune(device, launched, few_templates):
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "coordinate_descent_tuning": True}
    check_step(Decoder().to(device), torch.randint(50, (2, 16), device=device), options=options)
    assert any(name.startswith("triton_tem") for name in launched)


def test_eager_numerics(device, launched, monkeypatch):
    """Newer releases then name the toolkit's libdevice, and key their caches by it."""
    monkeypatch.setenv("TRITON_LIBDEVICE_PATH", "")
    monkeypatch.delenv("TRITON_LIBDEVICE_PATH")
    x = torch.rand(300, device=device).bfloat16()
    check_step(lambda x: x.pow(x).tanh() / 3, x, options={"emulate_precision_casts": True})
    assert launched


@pytest.mark.gpu
def test_cuda_graphs():
    check_step(Decoder().cuda(), torch.randint(50, (2, 12), device="cuda"), steps=4, mode="reduce-overhead")
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.fixture
def flex_templates(device, monkeypatch):
    """On the CPU, Inductor lowers FlexAttention to C++, and not at all its gradient. This takes it the GPU's way."""
    if device == "cpu":
        from torch._inductor.lowering import lowerings

        operator = torch.ops.higher_order.flex_attention
        lower = inspect.unwrap(lowerings[operator])
        text = inspect.getsource(lower).replace('.type == "cpu"', '.type == "none"')
        scope = dict(lower.__globals__)
        exec(text[text.index("def ") :], scope)

        def as_on_a_gpu(*arguments):
            *first, options, score_buffers, mask_buffers = arguments
            return scope[lower.__name__](*first, options | {"OUTPUT_LOGSUMEXP": True}, score_buffers, mask_buffers)

        monkeypatch.setitem(lower.__globals__, "lower_cpu", as_on_a_gpu)
        monkeypatch.setattr("torch._inductor.kernel.flex.flex_decoding.get_split_k", lambda *_: 2)
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


@pytest.mark.parametrize(("queries", "trains"), [(200, True), (3, False)], ids=["training", "decoding"])
def test_flex_attention(device, launched, flex_templates, queries, trains):
    shapes = (1, 2, queries, 32), (1, 1, 200, 32), (1, 1, 200, 32)
    q, k, v = (torch.randn(shape, device=device, dtype=torch.float16, requires_grad=trains) for shape in shapes)
    slopes = torch.tensor([0.01, 0.02], device=device)
    mask = flex.create_block_mask(lambda b, h, i, j: i + 200 - queries >= j, None, None, queries, 200, device=device)

    def attend(q, k, v):
        if torch.compiler.is_compiling():
            return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * j, mask, enable_gqa=True)
        scores = q.float() @ k.float().mT / 32**0.5 + slopes[:, None, None] * torch.arange(200, device=device)
        is_later = torch.ones(queries, 200, dtype=torch.bool, device=device).triu(201 - queries)
        return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ v.float()

    check_step(attend, q, k, v, tolerance=1e-2)
    assert len({name for name in launched if name.startswith("triton_tem")}) == (2 if trains else 1)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64}, num_warps=2)], ["n"])
@triton.jit
def multiply(x, y, out, n, factor, IS_EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if IS_EVEN else at < n
    tl.store(out + at, tl.load(x + at, mask) * tl.load(y + at, mask) * factor, mask)


@torch.library.triton_op("treadle_tests::product", mutates_args=())
def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    torch.library.wrap_triton(multiply)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n, 2.0, False)
    return out


product.register_autograd(
    lambda context, gradient: tuple(product(gradient.contiguous(), other) for other in context.saved_tensors[::-1]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_triton_op_with_a_gradient(device, launched):
    x, y = (torch.randn(100, device=device, requires_grad=True) for _ in range(2))
    check_step(lambda x, y: product(x.sin(), y).cos(), x, y, dynamic=True)
    assert torch.equal(product(x, y), x * y * 2) and any(name.startswith("triton_") for name in launched)


@triton.jit
def double_block(source, target):
    target.store([tl.program_id(0) * 16, 0], source.load([tl.program_id(0) * 16, 0]) * 2)


def test_host_descriptors_and_launch_options(device, launched, monkeypatch):
    monkeypatch.setattr(torch.utils._triton, "has_triton_tensor_descriptor_host_tma", lambda: True)

    def function(x):
        out = torch.empty_like(x)
        source, target = TensorDescriptor.from_tensor(x + 1, [16, 32]), TensorDescriptor.from_tensor(out, [16, 32])
        double_block[(3,)](source, target, num_warps=2, num_stages=1)
        return out - 2

    x = torch.randn(40, 24, device=device)
    torch.testing.assert_close(torch.compile(function, fullgraph=True)(x), x * 2)
    assert "double_block" in launched


IN_WORKERS = """
import sys, torch, treadle
from torch._dynamo.utils import counters
from torch._inductor import async_compile, config

config.cpu_backend, config.compile_threads = "triton", 2
async_compile.AsyncCompile.warm_pool()
async_compile.AsyncCompile.use_process_pool()
async_compile.AsyncCompile._ready_future.result()
x = torch.randn(9, 70, device=sys.argv[1])
torch.testing.assert_close(torch.compile(lambda x: x.softmax(0).cumsum(1))(x), x.softmax(0).cumsum(1))
print(counters["inductor"]["fxgraph_cache_hit"], "libtriton" in open("/proc/self/maps").read())
"""


def test_inductors_workers_and_then_its_cache(device, tmp_path):
    (script := tmp_path / "script.py").write_text(IN_WORKERS)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for hits in 0, 1:
        command = [sys.executable, "-m", "treadle", "run", script, device]
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert printed.split() == [str(hits), "False"]
