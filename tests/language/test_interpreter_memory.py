"""The interpreter's memory follows the tiles that are live, and not the ops that have run."""

import tracemalloc

import numpy as np
import pytest

import treadle
import treadle.language as tl

SIZE = 2**15
TILE_BYTES = 4 * SIZE


@treadle.jit
def unrolled(x, STEPS: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    v = tl.load(x + at)
    for _ in tl.static_range(STEPS):
        v = tl.where(v > 3, v // 2, v * 3 + 1)
    tl.store(x + at, v)


@treadle.jit
def loops_in_turn(x, STEPS: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    v = tl.load(x + at)
    for _ in tl.static_range(STEPS):
        for trip in range(tl.load(x) + 2):
            if trip > 0:
                v = v * 3 + tl.max(v) + tl.cumsum(v)
    tl.store(x + at, v)


@treadle.jit
def rolled(x, STEPS: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    for _ in range(STEPS):
        tl.store(x + at, tl.load(x + at) * 3 + 1)


@treadle.jit
def chasing(x, STEPS: tl.constexpr, N: tl.constexpr):
    pointers = x + tl.arange(0, N)
    for _ in tl.static_range(STEPS):
        pointers += tl.load(pointers)
    tl.store(pointers, 0)


@treadle.jit
def sorting(x, STEPS: tl.constexpr, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), tl.sort(tl.load(x + tl.arange(0, N))))


def peak_in_tiles(kernel, steps):
    kernel[(1,)](np.zeros(SIZE, np.int32), steps, SIZE)  # traces it
    tracemalloc.start()
    try:
        kernel[(1,)](np.zeros(SIZE, np.int32), steps, SIZE)
        return tracemalloc.get_traced_memory()[1] / TILE_BYTES
    finally:
        tracemalloc.stop()


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "cpu")


@pytest.mark.parametrize("kernel", [unrolled, loops_in_turn, rolled, chasing], ids=lambda kernel: kernel.__name__)
def test_more_steps_take_no_more_tiles(kernel):
    assert peak_in_tiles(kernel, 60) < peak_in_tiles(kernel, 20) + 10  # the steps' own closures take a few


def test_a_sort_keeps_none_of_its_120_rounds():
    assert peak_in_tiles(sorting, 0) < 60


@pytest.mark.parametrize("steps", [0, 30])
def test_an_overflow_is_found_after_its_tiles_have_been_freed(steps):
    @treadle.jit
    def gather(rows, x, stride, STEPS: tl.constexpr):
        at = tl.arange(0, 1024)
        for _ in tl.static_range(STEPS):
            at += tl.load(x + at)
        offsets = tl.load(rows + at) * stride + 1
        tl.store(rows + at, tl.load(x + offsets))

    with pytest.raises(treadle.InterpreterError, match=r"(?s)32-bit offset overflowed.*\* stride"):
        gather[(1,)](np.full(1024, 2**16, np.int32), np.zeros(1024, np.int32), 2**15 + 1, steps)
