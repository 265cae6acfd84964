import random

import numpy as np
import pytest
from building import Built, choices, normal
from yardstick_cases import kernels

import treadle
import treadle.language as tl
from treadle.analysis.queries import nesting_in
from treadle.ir.layouts import Layout, axis_bits, coalesced, log2, span, swizzled
from treadle.layout.movement import plan_conversion, plan_transfer
from treadle.layout.reduction import plan_reduction
from treadle.targets import target_named


@pytest.mark.parametrize("lanes", [32, 64])
@pytest.mark.parametrize("shape", [(4,), (1024,), (16, 8), (64, 128), (2, 32, 4)])
def test_a_coalesced_layout_holds_every_element(shape, lanes):
    layout = coalesced(shape, len(shape) - 1, 4, lanes, 4)
    assert set(span(layout.registers + layout.threads)) == set(range(np.prod(shape)))
    assert (len(layout.lanes), len(layout.warps)) == (log2(lanes), 2)


def test_the_swizzle_is_the_hardware_s():
    shared = swizzled((16, 64), 1, 2)
    for row in range(16):
        for column in range(64):
            assert shared.offset(row * 64 + column) == row * 128 + (column // 8 ^ row % 8) * 16 + column % 8 * 2


@pytest.mark.parametrize("members, scratch", [([4], 16), ([4, 4], 32)])
def test_the_plan_of_a_row_s_reduction(members, scratch):
    plan = plan_reduction(coalesced((1024,), 0, 4, 32, 4), axis_bits((1024,))[0], members)
    assert (plan.per_thread, plan.shuffles, plan.partials, plan.scratch_bytes) == (8, 5, 4, scratch)


def test_one_plan_serves_any_axis_and_64_lanes():
    layout, (rows, columns) = coalesced((32, 256), 1, 4, 64, 4), axis_bits((32, 256))
    along, across = plan_reduction(layout, columns, [4]), plan_reduction(layout, rows, [4])
    assert (along.per_thread, along.shuffles, along.scratch_bytes) == (4, 6, 0)
    assert (across.per_thread, across.shuffles, across.partials, across.scratch_bytes) == (8, 0, 4, 4 * 256 * 4)


@pytest.mark.parametrize("seed", range(40))
def test_a_conversion_s_scratch_gives_each_element_its_own_bytes(seed):
    chance = random.Random(seed)
    bits, size = [1 << bit for bit in range(chance.randint(7, 12))], chance.choice([1, 2, 4, 8])
    orders = [chance.sample(bits, len(bits)) for _ in range(2)]
    source, target = (Layout(tuple(o[7:]), tuple(o[:5]), tuple(o[5:7])) for o in orders)
    plan = plan_conversion(source, target, size, target_named("sm90").machine, seed % 2 == 0)
    offsets = span(tuple(plan.shared.offset(bit) for bit in bits if bit not in plan.rounds))
    assert sorted(offsets) == list(range(0, plan.round_bytes, size))


def test_a_matrix_fragment_comes_from_a_swizzled_tile_without_conflicts():
    fragment = Layout((1, 512, 8, 16, 32), (2, 4, 64, 128, 256), ())
    plan = plan_transfer(fragment, swizzled((16, 64), 1, 2), 2, True)
    assert plan.matrix and plan.cost == 4 * (4 + 1)


@pytest.mark.parametrize("rows, cols", [(64, 64), (128, 32)])
def test_a_transpose_has_no_bank_conflicts(rows, cols):
    x = normal(rows, cols)
    built = Built(kernels.transpose, x, normal(cols, rows), rows, cols, BM=rows, BN=cols)
    assert built.run(built.binary())[1] == x.T.tobytes()
    assert built.report.bank_conflicts == 0


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_no_conversion_is_left_in_a_matmul_or_attention_loop(target):
    half, single = normal(8), normal(8, dtype=np.float32)
    tiles = {"BM": 128, "BN": 64, "num_warps": 8}
    for built in (
        Built(kernels.swiglu, *[half] * 4, 256, 256, 256, BK=64, **tiles),
        Built(kernels.attention, *[half] * 4, single, 256, 1, D=64, CAUSAL=True, **tiles),
        Built(kernels.attention_dkdv, *[half] * 4, single, single, half, half, 256, 1, D=64, BM=32, BN=64),
    ):
        function = built.scheduled(target, depth=3).function
        assert not [op for op, around in nesting_in(function.body).items() if op.opcode == "convert" and around]


@treadle.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    left, right = tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + k[:, None] * N + n[None, :])
    tl.store(c + m[:, None] * N + n[None, :], tl.dot(left, right, input_precision=PRECISION))


@pytest.mark.parametrize(
    "target, dtype, m, k, precision, instruction",
    [
        ("sm90", np.float16, 64, 32, "ieee", "wgmma"),
        ("sm90", np.float16, 16, 32, "ieee", "mma.m16n8k16"),
        ("sm90", np.float16, 16, 8, "ieee", "fma"),
        ("sm90", np.float32, 64, 16, "tf32", "wgmma"),
        ("sm90", np.float32, 64, 16, "ieee", "fma"),
        ("sm86", np.int8, 16, 32, "ieee", "mma.m16n8k32"),
        ("sm89", np.int8, 16, 8, "ieee", "dot4"),
        ("sm80", np.int8, 16, 2, "ieee", "fma"),
        ("sm120", np.float16, 64, 32, "ieee", "mma.m16n8k16"),
    ],
)
def test_each_dot_gets_its_instruction_and_the_exact_product(target, dtype, m, k, precision, instruction):
    a, b = (np.random.default_rng(0).integers(-8, 8, shape).astype(dtype) for shape in ((m, k), (k, 32)))
    c = np.zeros((m, 32), np.int32 if dtype is np.int8 else np.float32)
    built = Built(product, a, b, c, M=m, N=32, K=k, PRECISION=precision)
    binary = built.binary(target)
    assert choices(binary, "dot") == [instruction]
    assert built.run(binary)[2] == (a.astype(int) @ b.astype(int)).astype(c.dtype).tobytes()


def test_chips_before_ampere_are_refused():
    with pytest.raises(treadle.errors.TreadleError, match="sm80"):
        target_named("sm75")


@treadle.jit
def product_by_sum(a, b, c):
    m, n = tl.arange(0, 64), tl.arange(0, 16)
    left, right = tl.load(a + m[:, None] * 16 + n[None, :]), tl.load(b + n[:, None] * 16 + n[None, :])
    tl.store(c + m[:, None] * 16 + n[None, :], tl.sum(left[:, :, None] * right[None, :, :], 1))


def test_a_reduction_of_an_outer_product_stays_in_its_threads():
    a, b = (np.random.default_rng(0).integers(-8, 8, shape).astype(np.int32) for shape in ((64, 16), (16, 16)))
    built = Built(product_by_sum, a, b, a)
    binary = built.binary()
    assert choices(binary, "reduction") == ["16 per thread, 0 shuffle steps"]
    assert built.run(binary)[2] == (a @ b).tobytes()


def test_a_frugal_conversion_has_one_scratch_for_warps_that_hold_copies():
    source, target = (Layout((), lanes, (0, 0, 0, 0)) for lanes in ((1, 2, 4, 8, 16), (16, 8, 4, 2, 1)))
    machine = target_named("sm90").machine
    assert [plan_conversion(source, target, 4, machine, frugal).scratch_bytes for frugal in (False, True)] == [
        2048,
        128,
    ]
