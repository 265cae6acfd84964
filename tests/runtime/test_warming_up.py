"""After a warm-up with placeholders, no launch compiles anything that Triton would not, and every one is right."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import treadle
import treadle.language as tl
from treadle.runtime import knobs
from treadle.runtime.hooks.deferral import AsyncCompileMode


@pytest.fixture
def compiled(monkeypatch):
    """The keys of the variants that have been made."""
    keys = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda key, **_: keys.append(key))
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    return keys


def double_row(x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = x + tl.program_id(0) * n + at
    tl.store(row, 2 * tl.load(row, mask=at < n), mask=at < n)


def running_copy(source, target, n):
    at = tl.arange(0, 512)
    for step in range(n):
        tl.store(target + step * 512 + at, tl.load(source + step * 512 + at) + 1)


def wrapped_copy(source, target, start, n):
    at = tl.arange(0, 512)
    tl.store(target + at, tl.load(source + 1024 + (start + at) % n))


def test_no_length_compiles_after_one_of_each_class(compiled):
    kernel = treadle.jit(double_row)
    with ThreadPoolExecutor(2) as threads, AsyncCompileMode(threads):
        for n in 1, 2, 16:
            kernel.warmup(torch.float16, n, BLOCK=4096, grid=(1,))
    compiled.clear()
    for n in 1, 3, 4, 8, 48, 1000, 1531, 4096:
        x = torch.ones(2 * 4096 + 1, dtype=torch.float16)
        kernel[(2,)](x, n, BLOCK=4096)
        assert (x[: 2 * n] == 2).all() and (x[2 * n :] == 1).all()
    assert not compiled


def test_a_launch_that_fails_a_guard_compiles_nothing(compiled):
    kernel = treadle.jit(running_copy)
    assert kernel.warmup(torch.float32, torch.float32, 2, grid=(1,)).binary.contract.disjoint
    compiled.clear()
    x = torch.zeros(5, 512)
    kernel[(1,)](x, x[1:], 4)
    assert x[:, 7].tolist() == [0, 1, 2, 3, 4] and not compiled


def test_a_launch_with_unusual_sizes_compiles_nothing(compiled):
    kernel = treadle.jit(wrapped_copy)
    ordinary = kernel.warmup(torch.float32, torch.float32, 16, 16, grid=(1,))
    compiled.clear()
    source, target = torch.arange(2048.0), torch.zeros(512)
    assert kernel[(1,)](source, target, 32, 48) is ordinary
    assert kernel[(1,)](source, target, -96, 48) is not ordinary
    assert torch.equal(target, 1024 + torch.fmod(torch.arange(512.0) - 96, 48)) and not compiled


def test_a_warm_up_with_tensors_makes_only_their_own_variant(compiled):
    kernel, x = treadle.jit(double_row), torch.ones(4096, dtype=torch.float16)
    warm = kernel.warmup(x, 1000, BLOCK=4096, grid=(1,))
    assert kernel[(1,)](x, 1000, BLOCK=4096) is warm and len(compiled) == 1
    assert kernel[(1,)](x, 1001, BLOCK=4096) is not warm
