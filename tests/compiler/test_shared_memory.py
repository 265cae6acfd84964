import random
from itertools import combinations

import numpy as np
import pytest
import torch
from building import Built, normal
from yardstick_cases import kernels

import treadle
import treadle.language as tl
from treadle.ir import Space
from treadle.memory.buffers import Buffer, Buffers, first_fit


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_never_overlap(seed):
    chance = random.Random(seed)
    lives = [sorted(chance.sample(range(20), 2)) for _ in range(12)]
    buffers = [Buffer("", 16 * chance.randint(1, 99), chance.choice([16, 128, 1024]), None, *life) for life in lives]
    assert first_fit(buffers) == max(buffer.offset + buffer.bytes for buffer in buffers)
    assert all(buffer.offset % buffer.alignment == 0 for buffer in buffers)
    assert not any(a.meets(b) and a.overlaps(b) for a, b in combinations(buffers, 2))


@treadle.jit
def transposes(x, out, TIMES: tl.constexpr):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    for i in tl.static_range(TIMES):
        tl.store(out + i * 4096 + tile, tl.load(x + i * 4096 + tile).T)


def test_buffers_with_disjoint_lives_share_bytes_behind_barriers():
    x = normal(3, 64, 64)
    once, thrice = (Built(transposes, x, x, TIMES=times) for times in (1, 3))
    assert once.binary().shared_bytes == thrice.binary().shared_bytes == 64 * 64 * 2
    assert thrice.run(thrice.binary())[1] == x.transpose(0, 2, 1).tobytes()


@treadle.jit
def kept_for_a_loop(x, out, n):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    kept, acc = tl.load(x + tile).T, tl.zeros((64, 64), tl.float32)
    for i in range(n):
        acc = tl.dot(acc.to(tl.float16), kept)
        tl.store(out + i * 4096 + tile, acc.T)


def test_a_buffer_lives_as_long_as_its_transpose_is_used():
    built = Built(kept_for_a_loop, normal(64, 64), normal(2, 64, 64, dtype=np.float32), 2)
    scheduling = built.scheduled()
    buffers = Buffers(scheduling.function, scheduling.plan.roles)
    buffers.pack(Space.SHARED)
    tile, scratch = sorted(buffers.all(), key=lambda buffer: buffer.first)
    assert tile.name == "tile" and tile.meets(scratch) and not tile.overlaps(scratch)


@treadle.jit
def row_sums(x, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.arange(0, ROWS)
    tl.store(x + ROWS * COLS + rows, tl.sum(tl.load(x + rows[:, None] * COLS + tl.arange(0, COLS)[None, :]), 1))


@pytest.mark.parametrize("rows, cols, scratch, barriers", [(8, 128, 0, 0), (1, 1024, 16, 1)])
def test_a_reduction_inside_warps_takes_no_scratch_and_no_barrier(rows, cols, scratch, barriers):
    x = normal(8, dtype=np.float32)
    binary = Built(row_sums, x, ROWS=rows, COLS=cols).binary()
    assert (binary.shared_bytes, binary.assembly.count("bar.sync")) == (scratch, barriers)


@treadle.jit
def reversed_in_place(x):
    at = tl.arange(0, 512)
    tl.store(x + at, tl.load(x + 511 - at))


@pytest.mark.parametrize("seed", range(3))
def test_threads_wait_for_each_others_loads_before_storing_through_the_same_argument(seed):
    x = normal(512)
    built = Built(reversed_in_place, x)
    assert built.run(built.binary(), seed=seed) == [x[::-1].tobytes()]


def test_too_much_shared_memory_lists_each_buffer_and_autotune_skips_it(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    a, c = torch.ones(64, 1024, dtype=torch.float16), torch.zeros(64, 64, dtype=torch.float16)
    given = (a, a, c, 64, 64, 1024, 1024, 1, 1, 1024, 64, 1)
    with pytest.raises(treadle.OutOfResources) as caught:
        kernels.matmul[(1,)](*given, BM=64, BN=64, BK=1024)
    assert caught.value.required >= 2 * 131072 > caught.value.limit
    assert str(caught.value).replace(",", "").count("131072") == 2 and "kernels.py:" in str(caught.value)
    tuned = treadle.autotune([treadle.Config({"BK": k}) for k in (1024, 256)], key=[])(kernels.matmul)
    tuned[(1,)](*given, BM=64, BN=64)
    assert tuned.best_config.kwargs == {"BK": 256} and bool((c == 1024).all())


def test_a_ring_that_does_not_fit_is_made_shallower():
    built = Built(kernels.swiglu, *[normal(8)] * 4, 256, 256, 256, BM=128, BN=128, BK=64, num_warps=8, num_stages=9)
    assert 4 * 3 * 16384 < built.binary().shared_bytes < 5 * 3 * 16384


@treadle.jit
def two_loops(a, b, out, n):
    side, few = tl.arange(0, 64), tl.arange(0, 16)
    small = tl.zeros((16, 16), tl.float32)
    for k in range(0, n, 64):
        tile = few[:, None] * 256 + k + side[None, :]
        small = tl.dot(tl.load(a + tile), tl.load(b + tile).T, small)
    tl.store(out + few[:, None] * 16 + few[None, :], small)
    if n > 64:
        large = tl.zeros((64, 64), tl.float32)
        for k in range(0, n, 64):
            tile = side[:, None] * 256 + k + side[None, :]
            large = tl.dot(tl.load(a + tile), tl.load(b + tile).T, large)
        tl.store(out + 256 + side[:, None] * 64 + side[None, :], large)


def test_tma_fills_a_ring_where_threads_have_read_another_only_after_a_proxy_fence(monkeypatch, only_strategies):
    only_strategies(tma=True, depth=3)
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    a, b, out = np.ones((64, 256), np.float16), np.ones((64, 256), np.float16), np.zeros(256 + 4096, np.float32)
    ptx = two_loops[(1,)](a, b, out, 256, without="roles").asm["ptx"]
    assert "ldmatrix" in ptx and "cp.async.bulk.tensor" in ptx
    assert (out == 256).all()
