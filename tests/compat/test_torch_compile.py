"""`torch.compile` on treadle: on the CPU through Inductor's Triton back end, and on a GPU if there is one."""

import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton import cdiv
from triton.language import float32, load
from triton.language.extra.libdevice import tanh

from treadle.compat.inductor.user_kernels import accessed_tensors

SCALE: tl.constexpr = tl.constexpr(3.0)


def block(x, weight, index):
    hidden = F.gelu(F.layer_norm(x, x.shape[-1:], weight))
    return F.cross_entropy(hidden.cumsum(1), index) + hidden[index].amax()


@pytest.mark.parametrize("dynamic", [False, True])
def test_generated_kernels_forward_and_backward(device, launched, dynamic):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((12, 40), 40))
    index = torch.randperm(12, device=device)
    results = []
    for function in block, torch.compile(block, dynamic=dynamic, fullgraph=True):
        loss = function(x, weight, index)
        results.append((loss, *torch.autograd.grad(loss, (x, weight))))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert len(launched) >= 3 and all(name.startswith("triton_") for name in launched)


@triton.jit
def squashed(x):
    return tanh(x.to(float32)) * SCALE


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], ["n"])
@triton.jit
def squash(x, unused, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, cdiv(BLOCK, 1))
    tl.store(out + at, squashed(load(x + at, at < n)), at < n)


def test_a_users_kernel(device, launched, caplog):
    def function(x):
        out = torch.empty_like(x)
        squash[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x + 1, out, x.numel())
        return out + 1

    x = torch.randn(50, device=device)
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    try:
        torch.testing.assert_close(torch.compile(function, fullgraph=True)(x), x.tanh() * 3 + 1)
    finally:
        logger.removeHandler(caplog.handler)
    assert "squash" in launched and not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert x._version == 0


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], [])
@triton.jit
def count_in_place(x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


def test_inductors_tuning_changes_a_tensor_once(device, launched):
    def function(x):
        count_in_place[(1,)](x, x.numel())
        return x * 2

    x = torch.zeros(10, device=device)
    assert torch.compile(function, fullgraph=True)(x).tolist() == [2] * 10
    assert x.tolist() == [1] * 10 and launched.count("count_in_place") > 2


def test_metadata_has_what_torch_2_9_reads():
    metadata = count_in_place[(1,)](torch.zeros(1), 1).metadata
    assert (metadata.num_ctas, metadata.cluster_dims) == (1, (1, 1, 1))


def test_only_what_is_stored_to_counts_as_written():
    @triton.jit
    def kernel(index, a, b, c, d, e, n, FLAG: tl.constexpr):
        source, target = a, b + tl.load(index)
        for _ in range(n):
            tl.store(target, tl.load(source))
            source, target = source + 1, tl.where(n > 2, target, c)
        if FLAG:
            tl.atomic_add(d, 1.0)
        tl.load(e)

    values = {"index": torch.zeros(1, dtype=torch.int32), **dict.fromkeys("abcde", torch.zeros(1)), "n": 4}
    assert accessed_tensors(kernel, {**values, "FLAG": False}, {}) == (["index", "a", "e"], ["b", "c"])
    assert accessed_tensors(kernel, {**values, "FLAG": True}, {})[1] == ["b", "c", "d"]


def test_a_compiled_kernel_survives_the_trip_from_a_worker(device, monkeypatch):
    """As in Inductor's pool: the kernel loses its function, and is pickled with its compiled variants."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    precompile, sent = CachingAutotuner._precompile_worker, []

    def round_trip(tuner):
        precompile(tuner)
        kept = tuner.prepare_for_pickle()
        sent.append(pickle.loads(pickle.dumps(tuner)))
        tuner.restore_after_unpickle(kept)
        tuner.compile_results = sent[-1].compile_results

    monkeypatch.setattr(CachingAutotuner, "_precompile_worker", round_trip)
    x = torch.randn(7, 33, device=device)
    torch.testing.assert_close(torch.compile(lambda x: x.softmax(1), dynamic=True)(x), x.softmax(1))
    assert sent
