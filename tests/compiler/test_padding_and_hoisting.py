"""Work that is left out because it is padding, and loads that start before their turn."""

import re

import pytest
import torch
from building import choices
from snippets import kernel

import treadle
import treadle.language as tl
from treadle.errors import TreadleError


def numbers(*shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).half()


@treadle.jit
def two_dots(q, k, v, out, Q: tl.constexpr, K: tl.constexpr, STORED: tl.constexpr, SUMS: tl.constexpr = False):
    dims = tl.arange(0, 128)[None, :]
    tile = tl.arange(0, 64)[:, None] * 128 + dims
    scores = tl.dot(tl.load(q + tile, dims < Q, 0.0), tl.load(k + tile, dims < K, 0.0).T)
    result = tl.dot(scores.to(tl.float16), tl.load(v + tile))
    if SUMS:
        result += tl.sum(result, 1)[:, None]
    tl.store(out + tile, result, dims < STORED)


@pytest.mark.parametrize(
    "target, instruction", [("sm90", "wgmma.mma_async"), ("sm80", "mma.sync"), ("gfx942", "v_mfma")]
)
@pytest.mark.parametrize("head", [80, 96])
def test_a_padded_head_takes_fewer_instructions(head, target, instruction, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    q, k, v = numbers(3, 64, 128)
    out, counts = torch.full((64, 128), 7.0), []
    for length in 128, head:
        out.fill_(7)
        counts.append(two_dots[(1,)](q, k, v, out, length, length, length).binary.assembly.count(instruction))
    expected = q[:, :head].float() @ k[:, :head].float().T @ v[:, :head].float()
    assert counts[1] < counts[0] and torch.equal(out[:, :head], expected) and (out[:, head:] == 7).all()


ATTENTION = """
rows, dims = tl.arange(0, 64), tl.arange(0, {width})[None, :]
queries, acc = tl.load(q + rows[:, None] * 96 + dims{mask}), tl.zeros((64, {width}), tl.float32)
total, peak = tl.zeros((64,), tl.float32), tl.full((64,), -1e30, tl.float32)
for first in range(0, n, 64):
    keys = (first + rows)[:, None] * 96 + dims
    scores = tl.dot(queries, tl.load(k + keys{mask}).T) * 0.1
    top = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp(scores - top[:, None]), tl.exp(peak - top)
    total, peak = total * fade + tl.sum(weights, 1), top
    acc = tl.dot(weights.to(tl.float16), tl.load(v + keys{mask}), acc * fade[:, None])
tl.store(out + rows[:, None] * 96 + dims, acc / total[:, None]{mask})
"""


@pytest.mark.parametrize("target", ["sm90", "sm80", "gfx942"])
def test_a_head_of_96_has_the_instructions_of_its_masked_twin(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    (q, k, v), instructions = numbers(3, 128, 96), []
    expected = (q[:64].float() @ k.float().T * 0.1).softmax(1) @ v.float()
    for width, mask in (96, ""), (128, ", dims < 96"):
        attention = kernel(["q", "k", "v", "out", "n"], ATTENTION.format(width=width, mask=mask))
        out = torch.zeros(64, 96)
        assembly = attention[(1,)](q, k, v, out, 128).binary.assembly
        instructions.append(re.findall(r"^\s*([@a-z][^;\n]*)", assembly, re.M))
        torch.testing.assert_close(out, expected, atol=2e-3, rtol=0)
    assert instructions[0] == instructions[1] and len(instructions[0]) > 500


def test_an_infinity_times_padding_is_still_nan(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    (q, k, v), out = numbers(3, 64, 128), torch.zeros(64, 128)
    k[5, 100] = float("inf")
    assert not choices(two_dots[(1,)](q, k, v, out, 96, 128, 128).binary, "padding") and out.isnan().all()


def test_columns_that_are_not_stored_still_count_in_a_sum(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    (q, k, v), out = numbers(3, 64, 128), torch.zeros(64, 128)
    two_dots[(1,)](q, k, v, out, 128, 128, 96, True)
    result = q.float() @ k.float().T @ v.float()
    assert torch.equal(out[:, :96], (result + result.sum(1, keepdim=True))[:, :96])


@treadle.jit
def store_then_load(x, first, y, second, gated):
    at = tl.arange(0, 128)
    tl.store(first + at, tl.load(x + at) + 1)
    if gated > 0:
        tl.store(second + at, tl.load(y + 127 - at))


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_a_load_passes_a_store_only_if_the_launch_keeps_them_apart(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x, y, first, second = (torch.arange(128.0) * factor for factor in (1, 2, 0, 0))
    scheduled = store_then_load[(1,)](x, first, y, second, 2).asm["scheduled"]
    assert scheduled.rindex("= load") < scheduled.index("store %") and torch.equal(second, y.flip(0))
    store_then_load[(1,)](x, y, y, second, 2)
    assert torch.equal(second, (x + 1).flip(0))


def test_a_load_that_leaves_its_branch_reads_nothing_unless_that_is_taken(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    x, first, second = torch.ones(128), torch.zeros(128), torch.zeros(128)
    store_then_load[(1,)](x, first, torch.zeros(4), second, -2)  # the simulator stops at a stray access
    assert (first == 2).all() and not second.any()


@treadle.jit
def checked(indices, table, out, far):
    tl.device_assert(tl.load(indices) > 0, "no index")
    tl.store(out, tl.load(table + far))


def test_a_load_stays_behind_an_assertion(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    with pytest.raises(TreadleError, match="no index"):
        checked[(1,)](torch.zeros(1), torch.zeros(4), torch.zeros(1), 1000, debug=True)
