"""Liger's and FLA's kernels, unpatched, forward and backward against torch: interpreted, simulated and on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from treadle.runtime import knobs


@pytest.fixture(params=["cpu", "sm90", pytest.param("", marks=pytest.mark.gpu, id="gpu")])
def device(request, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", request.param)
    torch.manual_seed(0)
    return "cpu" if request.param else "cuda"


def check(ours, reference, tensors, device, tolerance):
    """Compare the result and every gradient, by the norm of the difference. `reference` runs in float64."""
    results, launches = [], []
    with knobs.runtime.scope():
        knobs.runtime.launch_exit_hook = launches.append
        for function, convert in (ours, lambda t: t.to(device, copy=True)), (reference, torch.Tensor.double):
            inputs = [convert(tensor).requires_grad_() for tensor in tensors]
            output = function(*inputs)
            seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
            results.append([output.clone(), *torch.autograd.grad(output, inputs, seed)])
    assert launches
    for found, expected in zip(*results, strict=True):
        assert (found.cpu() - expected).norm() <= tolerance * expected.norm()


LABELS = torch.tensor([3, -100, 0, 199, 41, 7])
LIGER = {
    "RMSNorm": ([(6, 200), (200,)], [1e-6], lambda x, w: F.rms_norm(x, (200,), w, 1e-6)),
    "LayerNorm": ([(6, 200), (200,), (200,)], [1e-6], lambda x, w, b: F.layer_norm(x, (200,), w, b, 1e-6)),
    "SiLUMul": ([(3, 300)] * 2, [], lambda a, b: F.silu(a) * b),
    "GELUMul": ([(3, 300)] * 2, [], lambda a, b: F.gelu(a, approximate="tanh") * b),
    "CrossEntropy": ([(6, 200)], [LABELS, None], lambda x: F.cross_entropy(x, LABELS)),
}


@pytest.mark.parametrize("name", LIGER)
def test_liger(name, device):
    function = getattr(pytest.importorskip("liger_kernel.ops"), f"Liger{name}Function")
    shapes, settings, reference = LIGER[name]

    def ours(*tensors):
        result = function.apply(*tensors, *(s.to(device) if torch.is_tensor(s) else s for s in settings))
        return result[0] if isinstance(result, tuple) else result

    check(ours, reference, [torch.randn(shape) for shape in shapes], device, 1e-5)


def gated_delta_rule(q, k, v, g, beta):
    state, outputs = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3]), []
    for qt, kt, vt, gt, bt in zip(*(tensor.unbind(1) for tensor in (q, k, v, g, beta)), strict=True):
        state = state * gt.exp()[..., None, None]
        update = bt[..., None] * (vt - torch.einsum("bhk,bhkv->bhv", kt, state))
        state = state + kt[..., None] * update[..., None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", qt, state) / q.shape[3] ** 0.5)
    return torch.stack(outputs, 1)


def test_fla_gated_delta_rule(device):
    chunked = pytest.importorskip("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    q, k, v = torch.randn(3, 1, 80, 1, 32)
    g, beta = F.logsigmoid(torch.randn(1, 80, 1)) / 8, torch.randn(1, 80, 1).sigmoid()
    tensors = [F.normalize(q, dim=-1).half(), F.normalize(k, dim=-1).half(), v.half(), g, beta.half()]
    check(lambda *tensors: chunked(*tensors)[0], gated_delta_rule, tensors, device, 5e-3)


def test_fla_recurrent_hgrn(device):
    recurrent = pytest.importorskip("fla.ops.hgrn").fused_recurrent_hgrn

    def reference(x, g):
        total = g.cumsum(1)
        return (x * (-total).exp()).cumsum(1) * total.exp()

    check(lambda x, g: recurrent(x, g)[0], reference, [torch.randn(2, 9, 40), -torch.rand(2, 9, 40)], device, 1e-5)
