"""Valid kernels at the edges of what the passes assume. The operands are small integers, so every result is exact."""

import re

import numpy as np
import pytest
from building import Built, aligned

import treadle
import treadle.language as tl


def whole_numbers(*shape, seed=0):
    return aligned(np.random.default_rng([seed, *shape]).integers(-1, 2, shape).astype(np.float16))


def assert_gives(built, position, expected, grid=(1, 1, 1), targets=("sm90", "sm80")):
    expected = np.asarray(expected).astype(built.arguments[position].dtype).tobytes()
    assert built.run(built.program.function, grid)[position] == expected
    for target in targets:
        binary = built.binary(target)
        assert all(built.run(binary, grid, seed=seed)[position] == expected for seed in range(2))


@treadle.jit
def attention(q, k, v, out, flag, n, M: tl.constexpr, QUIRK: tl.constexpr):
    rows, cols = tl.arange(0, M), tl.arange(0, 32)
    queries = tl.load(q + rows[:, None] * 32 + cols[None, :])
    total = tl.zeros((M, 32), tl.float32)
    for step in range(n):
        at = (step * 32 + cols[:, None]) * 32 + cols[None, :]
        if QUIRK == "values first":
            values = tl.load(v + at)
        keys = tl.load(k + at)
        scores = tl.dot(queries, tl.trans(keys))
        if QUIRK == "assertions":
            tl.device_assert(scores < 1e9)
        elif QUIRK == "guarded store":
            scores += tl.load(flag)
        elif QUIRK == "whole reduction":
            total += tl.max(total)
        if QUIRK != "values first":
            values = keys if QUIRK == "one tile" else tl.load(v + at)
        total = tl.dot(scores.to(tl.float16), values, total)
        if QUIRK == "assertions":
            tl.device_assert(total < 1e9)
        elif QUIRK == "guarded store" and step == n - 1:
            tl.store(flag + 1, tl.max(total))
    tl.store(out + rows[:, None] * 32 + cols[None, :], total)


@pytest.mark.parametrize("quirk", ["values first", "one tile", "assertions", "guarded store", "whole reduction"])
@pytest.mark.parametrize("warps", [4, 8])
def test_chained_dots_get_as_much_overlap_as_is_legal(quirk, warps, only_strategies):
    only_strategies(producer=True, depth=2)  # as when larger tiles leave no room
    q, k, v = whole_numbers(16 * warps, 32), whole_numbers(3, 32, 32), whole_numbers(3, 32, 32, seed=1)
    total = np.zeros(q.shape, np.float32)
    options = {"num_warps": warps, "num_stages": 2, "debug": quirk == "assertions"}
    built = Built(attention, q, k, v, total, np.zeros(2, np.float32), 3, M=len(q), QUIRK=quirk, **options)
    for keys, values in zip(k, k if quirk == "one tile" else v, strict=True):
        total = total + total.max() * (quirk == "whole reduction") + (q @ keys.T).astype(np.float32) @ values
    assert_gives(built, 3, total, targets=["sm90"])


@treadle.jit
def shifted_product(a, b, c, M, K, limit, SHIFT: tl.constexpr):
    rows, cols = tl.program_id(0) * 64 + tl.arange(0, 64) - SHIFT, tl.arange(0, 64)
    inside = ((rows >= 0) & (rows < M))[:, None]
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        x = tl.load(a + rows[:, None] * K + k + cols[None, :], inside & (k < limit), 0.0)
        total += tl.dot(x, tl.load(b + (k + cols[:, None]) * 64 + cols[None, :]))
    tl.store(c + rows[:, None] * 64 + cols[None, :], total.to(tl.float16), inside)


@pytest.mark.parametrize("shift", [0, 8])
def test_boxes_with_a_scalar_in_the_mask_or_a_corner_before_the_array(shift):
    a, b = whole_numbers(100, 192), whole_numbers(192, 64)
    built = Built(shifted_product, a, b, whole_numbers(100, 64), 100, 192, 128, SHIFT=shift)
    assert "copy_out" in built.binary().listings["scheduled"]
    assert_gives(built, 2, a[:, :128] @ b[:128], (2, 1, 1), ["sm90"])


@treadle.jit
def padded(x, loaded, stored, n, TYPE: tl.constexpr):
    at = tl.arange(0, 1024)
    inside = (at - 3).to(tl.uint32).to(TYPE) < n
    tl.store(loaded + at, tl.load(x + (at - 3), inside, -1))
    tl.store(stored + at, 1, inside)


@pytest.mark.parametrize("compared_as", [tl.uint32, tl.int64])
def test_one_unsigned_comparison_tests_both_ends_of_a_range(compared_as):
    x, blank = aligned(np.arange(1000, dtype=np.int32)), aligned(np.zeros(1024, np.int32))
    built = Built(padded, x, blank, blank, 1000, TYPE=compared_as)
    assert_gives(built, 1, np.pad(x, (3, 21), constant_values=-1))
    assert_gives(built, 2, np.pad(x * 0 + 1, (3, 21)))


@treadle.jit
def quarters(x, out, THROUGH: tl.constexpr):
    at = tl.arange(0, 512)
    index = (at.to(tl.uint32) - 32).to(tl.int32) if THROUGH == "a cast" else (tl.program_id(0) - 4) // 2 * 16 + at
    tl.store(out + at, tl.load(x + 64 + index // 4))


@pytest.mark.parametrize("through", ["a cast", "a quotient"])
def test_a_negative_index_rounds_toward_zero_however_it_was_made(through):
    x = aligned(np.arange(512, dtype=np.int32))
    assert_gives(Built(quarters, x, x, THROUGH=through), 1, 64 + np.trunc((x - 32) / 4))


@treadle.jit
def promised_rows(x, out, first, n, stride):
    rows, cols = tl.multiple_of((tl.load(first) * 16 + tl.arange(0, 16)) % n, 16), tl.arange(0, 64)
    tl.store(out + tl.arange(0, 16)[:, None] * 64 + cols[None, :], tl.load(x + rows[:, None] * stride + cols[None, :]))


def test_a_promise_about_the_starts_of_runs_is_not_taken_for_every_element():
    x = aligned(np.arange(64 * 65, dtype=np.float32).reshape(64, 65))
    built = Built(promised_rows, x, aligned(x[:16, :64]), np.ones(1, np.int32), 64, 65)
    assert_gives(built, 1, x[16:32, :64])


@treadle.jit
def identity(out):
    at = tl.arange(0, 64)
    tile = out + at[:, None] * 64 + at[None, :]
    tl.store(tile, 0.0)
    tl.store(tile, 1.0, at[:, None] == at[None, :])


def test_a_later_store_wins_though_other_threads_make_it():
    assert_gives(Built(identity, aligned(np.full((64, 64), 5, np.float32))), 0, np.eye(64))


@treadle.jit
def sliding(x, n):
    for step in range(n):
        window = x + step * 128 + tl.arange(0, 512)
        tl.store(window, tl.load(window) * 3 + step)


def test_a_trip_sees_what_other_threads_stored_in_the_last():
    expected = np.zeros(2048, np.int32)
    built = Built(sliding, aligned(expected), 8)
    for step in range(8):
        expected[128 * step :][:512] = expected[128 * step :][:512] * 3 + step
    assert_gives(built, 0, expected)


@treadle.jit
def long_step(out, n, seed):
    total = 0
    for _ in range(n):
        step = seed
        for _ in tl.static_range(600):
            step = step * 3 + 1
        total += step
        for inner in range(n):
            tl.store(out + 1, inner)
    tl.store(out, total)


def test_a_step_may_be_a_longer_chain_than_python_can_recurse_over():
    step = 5 * 3**600 + (3**600 - 1) // 2
    assert_gives(Built(long_step, np.zeros(2, np.int32), 3, 5), 0, [3 * step % 2**32, 2], targets=["sm90"])


@treadle.jit
def masked_conversion(x, out, HOW: tl.constexpr):
    at = tl.arange(0, 1024)
    half = tl.load(x + at).to(tl.float16)
    bits = half.to(tl.uint16, bitcast=True)
    kept = tl.abs(half) if HOW == "abs" else bits & 0x3FF if HOW == "and" else bits.to(tl.uint8).to(tl.uint16)
    tl.store(out + at, kept.to(tl.float16, bitcast=True))


@pytest.mark.parametrize(("how", "mask"), [("abs", 0x7FFF), ("and", 0x3FF), ("narrowing", 0xFF)])
def test_masked_halves_are_not_joined_by_the_move_that_ptxas_gets_wrong(how, mask):
    x = aligned(np.linspace(-9, 9, 1024, dtype=np.float32))
    built = Built(masked_conversion, x, whole_numbers(1024), HOW=how)
    assert not re.search(r"mov\.b32 %r\d+, \{%h", built.binary().assembly)
    assert_gives(built, 1, (x.astype(np.float16).view(np.uint16) & mask).view(np.float16))


@treadle.jit
def uniform_halves(out, n):
    tile = tl.full((16, 256), 1, tl.uint16)
    for _ in range(n):
        tile += (tile + tile) % 10921
    tl.store(out + tl.arange(0, 16), tl.argmin(tile.to(tl.float16, bitcast=True), 1))


def test_carried_halves_are_not_split_by_the_move_that_ptxas_gets_wrong():
    built = Built(uniform_halves, aligned(np.ones(16, np.float16)), 3)
    assembly = built.binary().assembly
    carried = set(re.findall(rf"mov\.b32 (%r\d+), {0x10001};", assembly))
    assert carried and carried.isdisjoint(re.findall(r"mov\.b32 \{.*\}, (%r\d+);", assembly))
    assert_gives(built, 0, np.zeros(16))


@treadle.jit
def assertion_in_one_arm(x, out, n):
    for step in range(n):
        if step % 2:
            tl.store(out + step, step)
        else:
            tl.device_assert(tl.load(x + tl.arange(0, 128)) < 2)


def test_warps_are_joined_at_the_end_of_a_branch_that_may_stop_a_thread():
    built = Built(assertion_in_one_arm, whole_numbers(128), aligned(np.zeros(4, np.int32)), 4, debug=True)
    assert re.search(r"st\.global.*\n(\.loc.*\n)*bar\.warp\.sync", built.binary().assembly)
    assert_gives(built, 1, [0, 1, 0, 3])
