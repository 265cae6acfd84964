"""The default plan spends registers and memory only where they pay, and its economies change no result."""

import numpy as np
import pytest
from building import Built, aligned, choices, normal

import treadle
import treadle.language as tl
from treadle.abi.contract import disjoint
from treadle.analysis.trips import max_trips
from treadle.planner.registers import next_step_down
from treadle.targets import target_named
from treadle.targets.nvidia import assembler

needs_ptxas = pytest.mark.skipif(not assembler.available(), reason="only ptxas knows of registers")


def plan_of(binary):
    return dict(binary.summary.settings)


def whole_numbers(*shape, dtype=np.float32):
    return aligned(np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype))


@treadle.jit
def product(a, b, c, n, BOUND: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, cols, ks = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    first, last = 0, n
    if BOUND == "remainder":
        last = tl.program_id(0) % 4
    elif BOUND == "least":
        first, last = tl.program_id(0) % 4 + 1, min(4, n)
    total = tl.zeros((M, N), tl.float32)
    for step in range(first, last):
        x = tl.load(a + step * M * K + rows[:, None] * K + ks[None, :])
        y = tl.load(b + step * K * N + ks[:, None] * N + cols[None, :])
        total = tl.dot(x, y, total, input_precision="ieee")
    tl.store(c + rows[:, None] * N + cols[None, :], total.to(c.dtype.element_ty))


@pytest.mark.parametrize(("bound", "trips"), [("none", 2**31 - 1), ("remainder", 3), ("least", 3)])
def test_a_loop_that_is_bounded_to_a_few_trips_gets_no_producer(bound, trips):
    x = normal(8)
    built = Built(product, x, x, x, 9, BOUND=bound, M=64, N=64, K=64)
    (loop,) = (op for op in built.program.function.walk() if op.opcode == "for")
    assert max_trips(loop) == trips
    assert len(built.binary().summary.roles) == 1 + (bound == "none")


@pytest.mark.parametrize(("n", "k", "depth"), [(256, 64, 4), (256, 128, 2), (128, 64, 3)])
def test_rings_take_only_memory_that_no_other_block_could_use(n, k, depth):
    x = normal(8)
    binary = Built(product, x, x, x, 9, BOUND="none", M=128, N=n, K=k, num_warps=8 if n == 256 else 4).binary()
    assert plan_of(binary)["depth"] == depth


@needs_ptxas
@pytest.mark.parametrize("target", ["sm90", "sm80"])
def test_multiply_adds_read_their_operands_as_they_go(target):
    a, b = whole_numbers(2, 64, 32), whole_numbers(2, 32, 64)
    built = Built(product, a, b, whole_numbers(64, 64), 2, BOUND="none", M=64, N=64, K=32)
    binary = built.binary(target)
    assert not binary.spills and not choices(binary, "warps")
    assert built.run(binary)[2] == (a @ b).sum(0).tobytes()


@treadle.jit
def cube(a, c, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    square = tl.dot(tl.load(a + tile), tl.load(a + N * N + tile), input_precision="tf32")
    tl.store(c + tile, tl.dot(square, tl.load(a + 2 * N * N + tile), input_precision="tf32"))


@pytest.mark.parametrize("n", [16, 32])
def test_a_tf32_product_feeds_the_next_from_its_own_registers(n):
    a = whole_numbers(3, n, n)
    built = Built(cube, a, whole_numbers(n, n), N=n, num_warps=1)
    converted = [op.operands[0] for op in built.builder().facts.function.walk() if op.opcode == "convert"]
    assert not any(value.name == "square" for value in converted)
    assert built.run(built.binary())[1] == (a[0] @ a[1] @ a[2]).tobytes()


@treadle.jit
def rows(x, out, n, STEP: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, n, STEP):
        at = start * (BLOCK // STEP) + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at) * 2)


@pytest.mark.parametrize(("step", "choice"), [(1, "1 iteration ahead, in registers"), (512, "none")])
def test_a_sweep_along_a_row_loads_nothing_a_trip_early(step, choice, only_strategies):
    only_strategies(prefetch=True, batch=1)
    x = whole_numbers(3, 512)
    built = Built(rows, x, x, 3 * step, STEP=step, BLOCK=512)
    binary = built.binary()
    assert choices(binary, "prefetch") == [choice]
    assert built.run(binary)[1] == (x * 2).tobytes()


@treadle.jit
def weighted_rows(x, weights, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for row in range(n):
        tl.store(out + row * BLOCK + at, tl.load(x + row * BLOCK + at) * tl.load(weights + at))


@pytest.mark.parametrize("block", [1024, 2048])
def test_a_load_from_one_place_is_neither_prefetched_nor_hinted(block, only_strategies):
    only_strategies(prefetch=True, batch=1)
    x, weights = whole_numbers(3, block), whole_numbers(block)
    built = Built(weighted_rows, x, weights, x, 3, BLOCK=block)
    binary = built.binary()
    assert sorted(choices(binary, "prefetch")) == ["1 iteration ahead, in registers", "none"]
    assert built.run(binary)[2] == (x * weights).tobytes()


@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_tiles_are_loaded_as_their_stores_want_them(stored):
    x, out = whole_numbers(1, 1024, dtype=np.float16), whole_numbers(1, 1024, dtype=stored)
    built = Built(rows, x, out, 1, STEP=1, BLOCK=1024)
    binary = built.binary()
    assert ("ld.global.v4" in binary.assembly) == (stored is np.float16) and "st.global.v4" in binary.assembly
    assert not choices(binary, "conversion") and built.run(binary)[1] == (x * 2).astype(stored).tobytes()


@treadle.jit
def odd_rows(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, tl.arange(0, BLOCK) < n) * 2, tl.arange(0, BLOCK) < n)


@pytest.mark.parametrize(("block", "is_shifted"), [(256, False), (2048, True)])
def test_only_a_long_row_is_shifted_when_it_is_stored_unaligned(block, is_shifted):
    x = whole_numbers(block - 1, dtype=np.float16)
    built = Built(odd_rows, x, x, block - 1, BLOCK=block)
    binary = built.binary()
    assert any("shifted" in choice for choice in choices(binary, "width")) == is_shifted
    assert built.run(binary)[1] == (x * 2).tobytes()


def test_a_load_that_is_too_large_for_registers_is_hinted_unless_the_loop_may_write_there(only_strategies):
    only_strategies(prefetch=True, batch=1)
    x = whole_numbers(3, 4096)
    built = Built(rows, x, x, 3, STEP=1, BLOCK=4096)
    fallback = built.program.compile("sm90", built.widths, frozenset([disjoint(0, 1)]))
    assert "prefetch.global.L2" in built.binary().assembly and "prefetch.global.L2" not in fallback.assembly
    assert built.run(fallback)[1] == (x * 2).tobytes()


@treadle.jit
def centre(x, out, BLOCK: tl.constexpr):
    row = tl.load(x + tl.arange(0, BLOCK))
    tl.store(out + tl.arange(0, BLOCK), row - tl.max(row, 0))


@pytest.mark.parametrize(("block", "warps"), [(8192, 2), (16384, 4), (32768, 8)])
def test_warps_double_until_what_is_loaded_fits(block, warps):
    x = whole_numbers(block)
    built = Built(centre, x, x, BLOCK=block, num_warps=2)
    binary = built.binary()
    assert (binary.threads, binary.spills) == (32 * warps, 0)
    assert built.run(binary)[1] == (x - 2).tobytes()


@pytest.mark.parametrize(
    ("registers", "warps", "max_blocks", "limit"),
    [
        (79, 8, 8, 64),
        (174, 4, 3, 168),
        (174, 4, 2, 0),
        (128, 16, 4, 0),
        (64, 8, 8, 0),
        (53, 16, 4, 40),
        (140, 1, 32, 128),
    ],
)
def test_registers_are_cut_only_by_a_little_and_only_for_another_block(registers, warps, max_blocks, limit):
    assert next_step_down(target_named("sm90").machine, registers, warps, max_blocks) == limit


@treadle.jit
def at_most_100(a, b):
    tl.device_assert(a + b <= 100)
    return a + b


@treadle.jit
def running(x, out, AXIS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    tile = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + tile, tl.associative_scan(tl.load(x + tile), AXIS, at_most_100))


@pytest.mark.parametrize(("axis", "shape"), [(1, (1, 4096)), (0, (64, 64)), (0, (16, 512))])
def test_a_scan_exchanges_few_totals_and_combines_only_real_ones(axis, shape):
    x = aligned(np.zeros(shape, np.int32))
    x[0, 0] = 100
    built = Built(running, x, x, AXIS=axis, M=shape[0], N=shape[1], debug=True)
    binary = built.binary()
    assert binary.shared_bytes == {1: 16, 64: 1024, 16: 0}[shape[0]]
    assert built.run(binary)[1] == x.cumsum(axis, np.int32).tobytes()


@treadle.jit
def either(a, b, c, n):
    long, short = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    if tl.program_id(0) == 0:
        kept = tl.load(a + long[:, None] * 32 + short[None, :])
        for step in range(n):
            total += tl.dot(kept, tl.load(b + step * 2048 + short[:, None] * 64 + long[None, :]))
    else:
        kept_b = tl.load(b + short[:, None] * 64 + long[None, :])
        for step in range(n):
            total += tl.dot(tl.load(a + step * 2048 + long[:, None] * 32 + short[None, :]), kept_b)
    tl.store(c + tl.program_id(0) * 4096 + long[:, None] * 64 + long[None, :], total)


def test_the_arms_of_a_branch_share_rings_among_tiles_of_one_size():
    a, b = whole_numbers(9, 64, 32, dtype=np.float16), whole_numbers(9, 32, 64, dtype=np.float16)
    built = Built(either, a, b, whole_numbers(2, 64, 64), 9)
    binary = built.binary()
    assert sum(buffer.name.startswith("ring") for buffer in binary.summary.buffers) == 2
    expected = np.stack([a[0].astype(np.float32) @ b.sum(0), a.sum(0) @ b[0].astype(np.float32)])
    assert built.run(binary, (2, 1, 1))[2] == expected.tobytes()


@treadle.jit
def divide(x, out, BY: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.load(x + at) // BY)


@pytest.mark.parametrize("by", [3, 7, 56, 641, 2**31 - 1])
def test_signed_division_by_a_constant_takes_one_multiplication(by):
    x = aligned(np.resize(np.array([-(2**31), 2**31 - 1, 0, -1, by, -by, by - 1, 1 - by, -12345], np.int32), 128))
    built = Built(divide, x, x, BY=by)
    binary = built.binary()
    assert "mul.hi.s32" in binary.assembly
    assert built.run(binary)[1] == (np.abs(x.astype(np.int64)) // by * np.sign(x)).astype(np.int32).tobytes()


@treadle.jit
def gradient(q, k, out, n, SUMS: tl.constexpr):
    rows, cols = tl.arange(0, 128), tl.arange(0, 32)
    own = tl.load(q + rows[:, None] * 32 + cols[None, :])
    total = tl.zeros((128, 32), tl.float32)
    for step in range(n):
        keys = tl.load(k + (step * 32 + cols[:, None]) * 32 + cols[None, :])
        scores = tl.dot(own, keys) * tl.dot(own, tl.trans(keys))
        if SUMS:
            scores -= tl.max(scores, 0)[None, :]
        total += tl.dot(scores.to(tl.float16), keys)
    tl.store(out + rows[:, None] * 32 + cols[None, :], total)


@pytest.mark.parametrize("sums", [False, True])
def test_groups_take_turns_at_the_later_of_three_dots(sums, only_strategies):
    only_strategies(producer=True)
    q, k = whole_numbers(128, 32, dtype=np.float16), whole_numbers(3, 32, 32, dtype=np.float16)
    built = Built(gradient, q, k, whole_numbers(128, 32), 3, SUMS=sums, num_warps=8)
    binary = built.binary()
    assert "bar.arrive" in binary.assembly
    assert built.run(binary) == built.run(built.program.function)
