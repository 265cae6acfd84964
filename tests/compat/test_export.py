"""AOTInductor and `cpp_wrapper`: in the simulator behind a stand-in for CUDA's driver, and on a GPU if there is one."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from stand_in_cpp import cpp_for_a_gpu
from torch._inductor import config
from torch._inductor.codecache import CudaKernelParamCache
from triton.tools.tensor_descriptor import TensorDescriptor

from treadle.abi.contract import Contract
from treadle.runtime import knobs
from treadle.targets.nvidia import assembler

pytestmark = pytest.mark.skipif(not assembler.available(), reason="needs the extra `cuda`")

LOAD_AND_RUN = """
import sys, torch, torch._inductor.codecache
package, saved = sys.argv[1:]
model = torch._inductor.aoti_load_package(package)
for inputs, expected in torch.load(saved):
    torch.testing.assert_close(model(*inputs), expected, atol=2e-2, rtol=2e-2)
assert "treadle" not in sys.modules
"""


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with cpp_for_a_gpu() if request.param == "cpu" else nullcontext() as driver, torch.no_grad():
        yield request.param
    assert driver is None or driver.launched


@triton.autotune([triton.Config({"BLOCK": 4096}, num_warps=warps) for warps in (2, 4)], [])
@triton.jit
def scale_rows(x, nothing, out, step, length, factor, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * length + columns * step
    tl.store(out + at, tl.load(x + at, columns < length) * factor, columns < length)


@triton.jit
def product(a, b, c, K):
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 32):
        total += tl.dot(a.load([tl.program_id(0) * 64, k]), b.load([k, 0]))
    c.store([tl.program_id(0) * 64, 0], total.to(tl.float16))


class Model(torch.nn.Module):
    """It has Inductor's pointwise kernels and reductions, a matmul from its template, and a user's kernel."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(256, 64), torch.nn.LayerNorm(64)

    def forward(self, x, rows):
        scaled = torch.empty_like(rows)
        scale_rows[(rows.shape[0],)](rows, None, scaled, 1, rows.shape[1], 0.5)
        return self.norm(F.gelu(self.linear(x))), scaled.softmax(1) * 100


class Described(torch.nn.Module):
    def forward(self, a, b):
        c = a.new_empty(a.shape[0], 64)
        blocks = (a, [64, 32]), (b, [32, 64]), (c, [64, 64])
        product[(triton.cdiv(a.shape[0], 64),)](*[TensorDescriptor.from_tensor(*block) for block in blocks], a.shape[1])
        return c + 1


def check_exported(model, cases, shapes, folder, **settings):
    """`cases` have inputs and what they should give. On a GPU, the package runs in a process that has no treadle."""
    inputs, _ = cases[0]
    program = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=True)
    path = str(folder / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
    if inputs[0].is_cuda:
        torch.save(cases, folder / "cases.pt")
        plain = {name: value for name, value in os.environ.items() if not name.startswith("TREADLE_")}
        subprocess.run([sys.executable, "-I", "-c", LOAD_AND_RUN, path, folder / "cases.pt"], check=True, env=plain)
        return
    loaded = torch._inductor.aoti_load_package(path)
    for inputs, expected in cases:
        torch.testing.assert_close(loaded(*inputs), expected, atol=2e-2, rtol=2e-2)


def case_of(model, batch, length):
    device = model.linear.weight.device
    x, rows = torch.randn(batch, 256, device=device).half(), torch.randn(3, length, device=device)
    return (x, rows), (model.norm(F.gelu(model.linear(x))), (rows * 0.5).softmax(1) * 100)


@pytest.mark.long
def test_an_exported_model_takes_other_sizes_than_it_was_tuned_on(device, tmp_path, few_templates):
    model = Model().to(device).half()
    cases = [case_of(model, 70, 2100), case_of(model, 129, 4001)]
    shapes = {0: torch.export.Dim("batch", min=2, max=4096)}, {1: torch.export.Dim("length", min=2, max=4096)}
    check_exported(model, cases, shapes, tmp_path, max_autotune_gemm=True, max_autotune_gemm_backends="TRITON")


@pytest.mark.long
def test_an_exported_kernel_takes_host_descriptors(device, tmp_path):
    a, b = (torch.randn(shape, device=device).half() / 4 for shape in ((100, 80), (80, 64)))
    check_exported(Described(), [((a, b), a @ b + 1)], None, tmp_path)


@pytest.mark.long
def test_cpp_wrapper(device):
    model = Model().to(device).half()
    compiled = torch.compile(model, options={"cpp_wrapper": True}, dynamic=True, fullgraph=True)
    for inputs, expected in case_of(model, 70, 2100), case_of(model, 129, 4001):
        torch.testing.assert_close(compiled(*inputs), expected, atol=2e-2, rtol=2e-2)


def test_inductor_saves_the_portable_variant_that_it_ran():
    def function(x, weight):  # on the CPU, Inductor takes only its own buffers to be aligned
        return (x @ weight) * (x[:1] @ weight)

    x, weight, ran = torch.randn(24, 8), torch.randn(8, 256), []
    with cpp_for_a_gpu() as driver, config.patch({"triton.store_cubin": True}):
        knobs.runtime.launch_exit_hook = lambda launch: ran.append(launch.kernel)
        torch.testing.assert_close(torch.compile(function)(x, weight), function(x, weight))
    kernel = ran[-1]
    saved = CudaKernelParamCache.get(kernel.name)
    assert list(driver.texts.values()) == [kernel.asm["ptx"]] and kernel.binary.contract == Contract()
    assert (saved["num_warps"] * 32, saved["shared_mem"]) == (kernel.binary.threads, kernel.binary.shared_bytes)
    assert len(saved["call_args"]) == len(kernel.binary.parameters)
    assert set(kernel.binary.summary.widths) == {16}  # the single row's too, whose index is `xindex % 256`


def test_kernels_that_inductor_does_not_save_get_no_portable_variant(monkeypatch):
    from treadle.compiler import PreparedKernel

    waived, compile = [], PreparedKernel.compile

    def counting(prepared, target, widths, failed):
        waived.append(failed)
        return compile(prepared, target, widths, failed)

    monkeypatch.setattr(PreparedKernel, "compile", counting)
    with cpp_for_a_gpu():
        assert torch.compile(lambda x: x * 1234)(torch.ones(64)).tolist() == [1234] * 64
    assert waived and not any(waived)
