"""`tl.dot_scaled` takes gfx950's block-scaled MFMAs, and gives what decoding in software does."""

import re

import pytest
import torch

import treadle
import treadle.language as tl
from treadle.targets.amd.listing.loops import innermost_loops

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@treadle.jit
def rows_of(data, ROWS: tl.constexpr, STEP: tl.constexpr, trip, trips):
    return tl.load(data + tl.arange(0, ROWS)[:, None] * (trips * STEP) + trip * STEP + tl.arange(0, STEP))


@treadle.jit
def product(a, a_scales, b, b_scales, out, trips, A: tl.constexpr, B: tl.constexpr, SHAPE: tl.constexpr):
    M: tl.constexpr = SHAPE[0]
    N: tl.constexpr = SHAPE[1]
    K: tl.constexpr = SHAPE[2]
    total = tl.zeros((M, N), tl.float32)
    for trip in range(trips):
        x = rows_of(a, M, K // 2 if A == "e2m1" else K, trip, trips)
        y = rows_of(b, N, K // 2 if B == "e2m1" else K, trip, trips)
        x_scales = None if a_scales is None else rows_of(a_scales, M, K // 32, trip, trips)
        total = tl.dot_scaled(x, x_scales, A, y.T, rows_of(b_scales, N, K // 32, trip, trips), B, total)
    tl.store(out + tl.arange(0, M)[:, None] * N + tl.arange(0, N), total)


def operand(format, rows, depth):
    """Its bytes, its exponents, and its numbers before scaling."""
    codes = torch.randint(16, (rows, depth), dtype=torch.uint8)
    numbers = E2M1[codes.long()]
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if format == "e2m1" else numbers.to(FP8[format])
    return stored, torch.randint(125, 129, (rows, depth // 32), dtype=torch.uint8), numbers


def scaled(numbers, exponents):
    factors = torch.where(exponents == 255, torch.nan, 2 ** (exponents.double() - 127))
    return numbers * factors.repeat_interleave(32, 1)


def check(left, right, shape, trips=3, change=lambda exponents: exponents, **options):
    torch.manual_seed(0)
    (m, n, k), out = shape, torch.zeros(shape[:2])
    (a, a_scales, x), (b, b_scales, y) = operand(left, m, k * trips), operand(right, n, k * trips)
    a_scales = change(a_scales)
    kernel = product[(1,)](a, a_scales, b, b_scales, out, trips, left, right, shape, **options)
    expected = (x if a_scales is None else scaled(x, a_scales)) @ scaled(y, b_scales).T
    torch.testing.assert_close(out, expected.float(), rtol=0, atol=0, equal_nan=True)
    return set(re.findall(r"v_mfma\w+", kernel.asm["amdgcn"]))


@pytest.fixture(autouse=True)
def gfx950(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx950")


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize("formats", ["e2m1 e2m1", "e4m3 e5m2", "e5m2 e2m1", "e2m1 e4m3"])
def test_each_format_takes_the_scaled_mfma(formats, side):
    used = check(*formats.split(), (64, 32, 256), matrix_instr_nonkdim=side)
    assert used == {f"v_mfma_scale_f32_{side}x{side}x{2048 // side}_f8f6f4"}


@pytest.mark.parametrize("hint", ["none", "local-prefetch", "small-gemm"])
@pytest.mark.parametrize("shape", [(4, 16, 128), (128, 64, 512)])
def test_small_and_large_tiles_under_each_hint(shape, hint):
    assert check("e2m1", "e2m1", shape, trips=2, schedule_hint=hint) == {"v_mfma_scale_f32_16x16x128_f8f6f4"}


def test_a_tile_that_fills_the_accumulator_file_stays_there_and_its_scales_stay_packed():
    a, scales = torch.zeros(256, 512, dtype=torch.uint8), torch.zeros(256, 32, dtype=torch.uint8)
    arguments = a, scales, a, scales, torch.zeros(256, 256), 4, "e2m1", "e2m1", (256, 256, 256)
    kernel = product.warmup(*arguments, grid=(1,), matrix_instr_nonkdim=32, waves_per_eu=1)
    (loop,) = innermost_loops(kernel.asm["amdgcn"])
    assert kernel.n_spills == 0 and not any(text.startswith("v_accvgpr") for text in loop.instructions)
    assert sum("op_sel:[1,1,0] op_sel_hi:[1,1,0]" in text for text in loop.instructions) == 16


@pytest.mark.parametrize("left, right, numbers", [("e4m3", "e2m1", "cbsz:4"), ("e2m1", "e5m2", "cbsz:1 blgp:4")])
def test_fp4_beside_fp8_is_not_widened(left, right, numbers):
    data = torch.zeros(128, 1024, dtype=torch.uint8)
    arguments = data, data, data, data, torch.zeros(128, 128), 4, left, right, (128, 128, 256)
    (loop,) = innermost_loops(product.warmup(*arguments, grid=(1,)).asm["amdgcn"])
    mfmas = [text for text in loop.instructions if text.startswith("v_mfma")]
    assert len(mfmas) == 32 and all(text.endswith(numbers) for text in mfmas)
    assert sum(text.startswith("v_") for text in loop.instructions) < 3 * len(mfmas)


@pytest.mark.parametrize("left", ["e2m1", "e4m3"])
def test_fp4_may_be_packed_along_n(left):
    @treadle.jit
    def across(a, scales, b, out, A: tl.constexpr):
        x, exponents = rows_of(a, 32, 64 if A == "e2m1" else 128, 0, 1), rows_of(scales, 32, 4, 0, 1)
        total = tl.dot_scaled(x, exponents, A, rows_of(b, 128, 16, 0, 1), exponents, "e2m1", rhs_k_pack=False)
        tl.store(out + tl.arange(0, 1024).reshape(32, 32), total)

    (a, scales, x), (b, _, y), out = operand(left, 32, 128), operand("e2m1", 128, 32), torch.zeros(32, 32)
    assert "cbsz:4" in across[(1,)](a, scales, b, out, left).asm["amdgcn"]
    assert torch.equal(out, (scaled(x, scales) @ scaled(y.T, scales).T).float())


def test_a_short_k_is_decoded_in_software():
    assert check("e2m1", "e4m3", (32, 32, 64)) == {"v_mfma_f32_16x16x32_bf16"}


def with_a_nan(exponents):
    exponents[3, 5] = 255
    return exponents


@pytest.mark.parametrize("change", [lambda exponents: None, with_a_nan], ids=["none", "NaN"])
def test_a_scale_may_be_missing_or_no_number(change):
    assert check("e4m3", "e2m1", (16, 16, 128), change=change) == {"v_mfma_scale_f32_16x16x128_f8f6f4"}


def test_a_constant_scale_of_zero_is_the_least_and_not_none():
    @treadle.jit
    def least(out):
        ones, zeros = tl.full((16, 64), 0x22, tl.uint8), tl.zeros((16, 4), tl.uint8)
        total = tl.dot_scaled(ones, zeros, "e2m1", ones.T, zeros + 254, "e2m1")
        total += tl.dot_scaled(ones, zeros, "e2m1", ones.T, zeros, "e2m1")
        tl.store(out + tl.arange(0, 256).reshape(16, 16), total)

    out = torch.zeros(256)
    least[(1,)](out)
    assert (out == 128).all()


def test_two_widths_on_one_accumulator_wait_for_each_other():
    @treadle.jit
    def mixed(data, out):
        x, y = rows_of(data, 16, 128, 0, 1), rows_of(data, 16, 64, 0, 1)
        total = tl.dot_scaled(x, None, "e4m3", x.T, None, "e4m3")
        tl.store(out + tl.arange(0, 256).reshape(16, 16), tl.dot_scaled(y, None, "e2m1", y.T, None, "e2m1", total))

    out = torch.zeros(256)
    assembly = mixed[(1,)](torch.full((2048,), 0x38, dtype=torch.uint8), out, num_warps=1).asm["amdgcn"]
    assert (out == 128 + 64 * 1.5**2).all()
    between = re.search(r"(?s)v_mfma.*v_mfma", assembly)[0]
    assert sum(int(count) + 1 for count in re.findall(r"s_nop (\d+)", between)) >= 10
