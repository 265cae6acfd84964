"""Kernels that try to break what the AMD target relies on, against NumPy. Its comments "Safe because" name them."""

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.targets.amd.codegen.builder import BUFFER_REACH

AT = np.arange(64)


@pytest.fixture(autouse=True)
def on_gfx942(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")


def uses_only_buffers(kernel):
    return "global_load" not in kernel.asm["amdgcn"] and "global_store" not in kernel.asm["amdgcn"]


@treadle.jit
def take(source, out, start, step):
    at = source + start + step * tl.arange(0, 64)
    tl.store(out + tl.arange(0, 64), tl.load(at))
    tl.store(at, -1)


@pytest.mark.parametrize("spare", [0, 1])
def test_buffers_reach_from_either_end_of_a_storage_to_the_other(spare):
    storage = np.zeros(BUFFER_REACH // 4 + spare, np.int32)  # only a few of its pages are ever touched
    last = len(storage) - 1
    for origin, start, step in (0, last, -1), (last, -last, 1), (last, 0, -(last // 63)), (0, 0, last // 63):
        places, out = origin + start + step * AT, np.zeros(64, np.int32)
        storage[places] = AT
        kernel = take[(1,)](storage[origin:], out, start, step)
        assert uses_only_buffers(kernel) == (not spare)
        assert (out == AT).all() and (storage[places] == -1).all()


def test_a_reversed_view_points_below_itself():
    storage, out = np.arange(256, dtype=np.int32), np.zeros(64, np.int32)
    assert uses_only_buffers(take[(1,)](storage[::-3], out, 0, -3))
    np.testing.assert_array_equal(out, 255 - 3 * AT)


@pytest.mark.parametrize(
    ("dtype", "first", "stride", "expected"),
    [
        (tl.int8, 100, 1, (AT + 105).astype(np.int8)),
        (tl.uint8, 200, 3, ((AT + 205) * 3).astype(np.uint8)),
        (tl.int32, 2**31 - 8, 2, 2 * (AT - 3)),  # both the sum and the product wrap
        (tl.int64, -60, -2, -2 * (AT - 55)),
    ],
)
def test_offsets_wrap_in_their_own_type(dtype, first, stride, expected):
    @treadle.jit
    def kernel(source, out, first, stride, DTYPE: tl.constexpr):
        rows = tl.arange(0, 64).to(DTYPE) + tl.cast(first, DTYPE) + tl.cast(5, DTYPE)
        tl.store(out + tl.arange(0, 64), tl.load(source + rows * tl.cast(stride, DTYPE)))

    storage, out = np.arange(-256, 256, dtype=np.int32), np.zeros(64, np.int32)
    assert uses_only_buffers(kernel[(1,)](storage[256:], out, first, stride, dtype))
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.int64])
def test_masked_lanes_touch_nothing_wherever_they_point(dtype):
    @treadle.jit
    def kernel(data, rows, out):
        row, columns = tl.load(rows + tl.arange(0, 8))[:, None], tl.arange(0, 16)[None, :]
        at, wanted = data + row * 16 + columns, row == 1
        tl.store(out + tl.arange(0, 8)[:, None] * 16 + columns, tl.load(at, wanted, 9))
        tl.store(at, 5, wanted)

    data, out = np.arange(48).astype(dtype), np.zeros((8, 16), dtype)
    assert uses_only_buffers(kernel[(1,)](data, np.int64([1, 0, 2, -1, 2**27 - 1, 2**28, -(2**27), 2**40]), out))
    np.testing.assert_array_equal(out, [range(16, 32), *[[9] * 16] * 7])
    np.testing.assert_array_equal(data, [*range(16), *[5] * 16, *range(32, 48)])


def test_a_pointer_made_of_integers_reaches_other_memory():
    @treadle.jit
    def kernel(near, distance):
        far = (near.to(tl.int64) + tl.load(distance)).to(near.dtype) + tl.arange(0, 64)
        tl.store(far, tl.load(far) + tl.load(near + tl.arange(0, 64)))

    near, other = np.arange(64, dtype=np.int32), np.zeros(2**30 + 128, np.int32)
    far = max(other[:64], other[-64:], key=lambda end: abs(end.ctypes.data - near.ctypes.data))
    far[:] = 100
    kernel[(1,)](near, np.int64([far.ctypes.data - near.ctypes.data]))
    np.testing.assert_array_equal(far, 100 + AT)


def test_a_scalar_is_loaded_afresh_after_a_store_or_an_atomic():
    @treadle.jit
    def kernel(data, flag, out, AFTER: tl.constexpr):
        before = tl.load(data + 3)
        if AFTER == "store":
            tl.store(data + tl.arange(0, 64), 7)
        else:
            before += tl.atomic_xchg(flag, 1)
        tl.store(out, before + 10 * tl.load(data + 3))

    for after, expected in ("store", 73), ("atomic", 33):
        out = np.zeros(1, np.int32)
        assembly = kernel[(1,)](np.arange(64, dtype=np.int32), np.zeros(1, np.int32), out, after).asm["amdgcn"]
        assert out[0] == expected
        assert assembly.count("global_load_dword") == 1, "the scalar cache would not see what others wrote"


def test_zero_minus_zero_is_positive_in_pairs_of_halves():
    @treadle.jit
    def kernel(a, b, out):
        at = tl.arange(0, 512)
        tl.store(out + at, (0 - tl.load(a + at)) * tl.load(b + at))

    out = np.ones(512, np.float16)
    assembly = kernel[(1,)](np.zeros(512, np.float16), np.ones(512, np.float16), out, num_warps=1).asm["amdgcn"]
    assert "v_pk_mul_f16" in assembly and not out.view(np.uint16).any()


def tile_numbers(*shape):
    return np.random.default_rng(0).integers(-2, 3, (*shape, 32, 32)).astype(np.float16)


@pytest.mark.parametrize("hint", ["none", "local-prefetch", "attention"])
def test_trips_that_a_loop_lacks_leave_no_trace(hint):
    """Each row of `pages` is full, so to look further ahead would read outside it, or take a page of NaN."""

    @treadle.jit
    def kernel(tiles, pages, counts, out):
        at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        for row in range(4):
            count = tl.load(counts + row)
            total = tl.zeros((32, 32), tl.float32)
            for trip in range(count):
                page = tl.load(pages + 4 * row + 4 - count + trip)
                x, y = tl.load(tiles + 1024 * page + at), tl.load(tiles + 1024 * (3 // (count - trip)) + at)
                total = tl.dot(tl.dot(x, y).to(tl.float16), x, total)
            tl.store(out + 1024 * row + at, total)

    tiles, counts, out = tile_numbers(5), np.int32([1, 0, 4, 2]), np.zeros((4, 32, 32), np.float32)
    tiles[4] = np.nan
    pages = np.int32([[4, 4, 4, 2], [4, 4, 4, 4], [3, 0, 1, 2], [4, 4, 1, 0]])
    kernel[(1,)](tiles, pages, counts, out, num_warps=2, schedule_hint=hint)
    exact, expected = tiles.astype(np.float64), np.zeros_like(out)
    for row, count in enumerate(counts):
        for trip, page in enumerate(pages[row, 4 - count :]):
            expected[row] += exact[page] @ exact[3 // (count - trip)] @ exact[page]
    np.testing.assert_array_equal(out, expected)


@treadle.jit
def recurrence(source, destination, trips, FIRST: tl.constexpr, SECOND: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    if destination is None:
        destination = source + 1024
    for trip in range(trips):
        x = tl.load(source + 1024 * trip + at)
        tl.store(destination + 1024 * trip + at, (tl.dot(x, x).to(tl.int32) & 3) - 1)
        tl.store(source + 1024 * trip + at, tl.load(destination + 1024 * trip + at) + x)
        if FIRST:
            tl.extra.hip.sched_group_barrier(FIRST, 16, 0)
            tl.extra.hip.sched_group_barrier(SECOND, 16, 0)


@pytest.mark.parametrize("as_a_view", [False, True])
@pytest.mark.parametrize(
    ("hint", "first", "second"),
    [("auto", 0, 0), ("small-gemm", 0, 0), ("auto", 0x20, 0x40), ("auto", 0x40, 0x20), ("auto", 0x100, 0x200)],
)
def test_no_order_moves_a_load_past_the_store_that_feeds_it(hint, first, second, as_a_view):
    tiles = tile_numbers(5)
    expected = tiles.astype(np.int64)
    for trip in range(4):
        expected[trip + 1] = (expected[trip] @ expected[trip] & 3) - 1
        expected[trip] += expected[trip + 1]
    recurrence[(1,)](tiles, tiles[1:] if as_a_view else None, 4, first, second, num_warps=2, schedule_hint=hint)
    np.testing.assert_array_equal(tiles, expected)


def test_added_warps_count_once():
    @treadle.jit
    def kernel(source, out, counter):
        at = tl.arange(0, 2**15)
        tl.store(out + at, tl.load(source + at) + tl.extra.hip.num_warps())
        tl.atomic_add(counter, 1)

    source, out, counter = np.arange(2**15), np.zeros(2**15, int), np.zeros(1, np.int32)
    assert kernel[(1,)](source, out, counter, num_warps=1).binary.threads == 2 * 64
    assert (out == source + 1).all() and counter[0] == 1
