"""Packed weights, and matmuls whose tiles are small, narrow or lie the wrong way."""

import re

import numpy as np
import pytest
import torch
from building import choices

import treadle
import treadle.language as tl
from treadle.explain import explain

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


def numbers(*shape, dtype=torch.float16, most=3):
    return torch.randint(-most, most + 1, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@treadle.jit
def fields(words, zeros, out, BITS: tl.constexpr, SHIFT: tl.constexpr, HOW: tl.constexpr):
    at = tl.arange(0, 1024)
    word, mask = tl.load(words + at), (1 << BITS) - 1
    field = (word >> (SHIFT if SHIFT >= 0 else at // 8 % (32 // BITS) * BITS)) & mask
    if HOW == "number":
        field -= 1 << BITS - 1
    elif HOW == "zero point":
        field -= (tl.load(zeros + at) >> 4) & mask
    elif HOW == "in f32":
        field = field.to(tl.float32) - 3.0
    tl.store(out + at, field.to(out.dtype.element_ty))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("how", ["plain", "number", "zero point", "in f32"])
def test_every_field_of_a_word_converts_exactly(how, dtype):
    """A shift of -1 stands for one that differs between threads."""
    words, zeros = torch.from_numpy(np.random.default_rng(0).integers(-(2**31), 2**31, (2, 1024), np.int32))
    for bits, shift in [(2, 0), (2, 6), (2, -1), (3, 6), (3, 29), (4, 4), (4, 14), (4, 28), (4, -1), (8, 8), (8, -1)]:
        out, mask = torch.zeros(1024, dtype=dtype), (1 << bits) - 1
        ptx = fields[(1,)](words, zeros, out, bits, shift, how).asm["ptx"]
        field = words >> (shift if shift >= 0 else torch.arange(1024) // 8 % (32 // bits) * bits) & mask
        less = {"plain": 0, "number": 1 << bits - 1, "zero point": zeros >> 4 & mask, "in f32": 3}[how]
        assert torch.equal(out.view(torch.int16), (field - less).to(dtype).view(torch.int16)), (bits, shift)
        assert "cvt.rn" not in ptx or (bits, dtype) == (8, torch.bfloat16)


@treadle.jit
def converted(source, out, THROUGH: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(source + at).to(THROUGH).to(out.dtype.element_ty))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("byte, through", [(torch.int8, tl.int8), (torch.uint8, tl.int32), (torch.int8, tl.uint32)])
def test_every_byte_converts_exactly(byte, through, dtype):
    source, out = torch.arange(256).to(byte), torch.zeros(256, dtype=dtype)
    converted[(1,)](source, out, through, num_warps=1)
    assert torch.equal(out, (source.long() % 2**32 if through is tl.uint32 else source).to(dtype))


@treadle.jit
def through_f32(x, y, out, OP: tl.constexpr):
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    a, b = tl.load(x + at).to(tl.float32), tl.load(y + at).to(tl.float32)
    tl.store(out + at, a * b if OP == "mul" else a + b if OP == "add" else a - b)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", ["mul", "add", "sub"])
def test_an_op_in_f32_on_narrow_floats_rounds_as_the_narrow_op(op, dtype):
    """Every bit pattern, each with some other: subnormal numbers, infinities and NaN too."""
    x = torch.arange(65536).to(torch.int16).view(dtype)
    y, out = x[torch.randperm(65536, generator=torch.Generator().manual_seed(0))], torch.empty_like(x)
    assert re.search(rf"{op}\.rn\.b?f16x2", through_f32[(16,)](x, y, out, op).asm["ptx"])
    expected = getattr(torch, op)(x.float(), y.float()).to(dtype)
    assert ((out.view(torch.int16) == expected.view(torch.int16)) | (out.isnan() & expected.isnan())).all()


@treadle.jit
def nibbles(a, packed, scales, out, K, M: tl.constexpr):
    """Two weights to a byte along k, and a scale for each 128."""
    rows, columns, total = tl.arange(0, M), tl.arange(0, 64), tl.zeros((M, 64), tl.float32)
    for trip in range(K // 32):
        ks = trip * 32 + tl.arange(0, 32)
        pairs = tl.load(packed + ks[:, None] // 2 + columns[None, :] * (K // 2))
        scale = tl.load(scales + ks[:, None] // 128 * 64 + columns[None, :]).to(tl.float32)
        weights = ((pairs >> (ks[:, None] % 2 * 4) & 15).to(tl.float32) - 8) * scale
        total = tl.dot(tl.load(a + rows[:, None] * K + ks[None, :]), weights.to(a.dtype.element_ty), total)
    tl.store(out + rows[:, None] * 64 + columns[None, :], total)


def run_nibbles(rows, depth, dtype=torch.bfloat16, real=False, **options):
    a, packed = numbers(rows, depth, dtype=dtype), numbers(64, depth // 2, dtype=torch.int32, most=999).to(torch.uint8)
    scales, out = numbers(-(-depth // 128), 64, dtype=dtype), torch.zeros(rows, 64)
    if real:
        a, scales = a / 7, scales / 11
    compiled = nibbles[(1,)](a, packed, scales, out, depth, rows, **options)
    weights = (torch.stack([packed & 15, packed >> 4], -1).flatten(1).T - 8.0) * scales.repeat_interleave(128, 0)[
        :depth
    ]
    assert real or torch.equal(out, a.float() @ weights)
    return compiled, out


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows, instruction", [(16, "mma.m16n8k16"), (32, "wgmma")])
def test_nibbles_are_loaded_wide_and_unpacked_in_registers(rows, instruction, dtype):
    compiled, _ = run_nibbles(rows, 512, dtype)
    assert choices(compiled.binary, "dot") == [instruction] and set(choices(compiled.binary, "width")) == {"16 bytes"}
    assert not re.search(r"cvt\.rn\.\w+\.[sf]32|st\.shared\.b16", compiled.asm["ptx"])


@pytest.mark.parametrize("depth, merged", [(512, True), (544, False), (256, False)])
def test_trips_are_merged_where_they_divide_and_enough_are_left(depth, merged):
    compiled, _ = run_nibbles(32, depth)
    assert choices(compiled.binary, "coarsen") == (["4 trips in one"] if merged else [])


@pytest.mark.parametrize("rows", [16, 32])
def test_merging_trips_changes_no_bit(rows):
    (merged, first), (plain, second) = (run_nibbles(rows, 512, real=True, without=name) for name in ("", "coarsen"))
    assert choices(merged.binary, "coarsen") and not choices(plain.binary, "coarsen") and torch.equal(first, second)


def test_a_schedule_file_says_whether_trips_are_merged(tmp_path):
    (compiled, _), saved, by_hand = run_nibbles(32, 512), tmp_path / "saved.toml", tmp_path / "by-hand.toml"
    saved.write_text(explain(compiled).schedule())
    assert "coarsen = true" in saved.read_text()
    assert run_nibbles(32, 512, schedule=str(saved))[0].asm["ptx"] == compiled.asm["ptx"]
    assert choices(run_nibbles(32, 544, schedule=str(saved))[0].binary, "schedule") == ["the default"]
    by_hand.write_text('version = 2\n[[kernel]]\nname = "nibbles"\ntarget = "sm90"\n[kernel.plan]\ndepth = 4\n')
    assert not choices(run_nibbles(32, 512, schedule=str(by_hand))[0].binary, "coarsen")


@treadle.jit
def eighths(words, out, N):
    columns = tl.arange(0, 4)
    tl.store(
        out + tl.arange(0, 32)[:, None] * 4 + columns, tl.load(words + tl.arange(0, 32)[:, None] * (N // 8) + columns)
    )


@pytest.mark.parametrize("n, is_aligned", [(64, True), (32, True), (48, False)])
def test_the_launch_says_how_aligned_a_quotient_is(n, is_aligned):
    words, out = numbers(32, n // 8, dtype=torch.int32, most=99), torch.zeros(32, 4, dtype=torch.int32)
    compiled = eighths[(1,)](words, out, n, num_warps=1)
    assert (choices(compiled.binary, "width")[0] == "16 bytes") == is_aligned and torch.equal(out, words[:, :4])


@treadle.jit
def product(a, b, out, am, ak, bk, bn, M: tl.constexpr, TABLE: tl.constexpr = False):
    if TABLE:
        b = tl.load(b).to(a.dtype)
    rows, columns = tl.arange(0, M), tl.arange(0, 64)
    total = tl.zeros((M, 64), out.dtype.element_ty)
    for start in range(0, 192, 64):
        ks = start + tl.arange(0, 64)
        x, y = tl.load(a + rows[:, None] * am + ks * ak), tl.load(b + ks[:, None] * bk + columns * bn)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * 64 + columns, total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("across", ["a", "b"])
def test_an_operand_that_lies_across_k_is_not_written_again(across, dtype, only_strategies):
    only_strategies(depth=2)
    a, b = numbers(64, 192, dtype=dtype, most=1), numbers(192, 64, dtype=dtype)
    if across == "a":
        a, b = a.T.contiguous().T, b.T.contiguous().T
    out = torch.zeros(64, 64, dtype=torch.int32 if dtype is torch.int8 else torch.float32)
    compiled = product[(1,)](a, b, out, *a.stride(), *b.stride(), 64)
    assert choices(compiled.binary, "dot") == ["wgmma"] and "to_shared" not in compiled.asm["scheduled"]
    assert torch.equal(out.float(), a.float() @ b.float())


@pytest.mark.parametrize("rows", [8, 16, 32])
def test_a_few_rows_take_wgmma_as_its_second_operand(rows):
    a, b, out = numbers(rows, 192), numbers(192, 64), torch.zeros(rows, 64)
    assert f"m64n{rows}k16" in product[(1,)](a, b, out, *a.stride(), *b.stride(), rows).asm["ptx"]
    assert torch.equal(out, a.float() @ b.float())


def test_a_few_rows_of_fp8_are_added_in_f32():
    a, b, out = (
        numbers(16, 192, dtype=torch.float8_e4m3fn),
        numbers(192, 64, dtype=torch.float8_e4m3fn),
        torch.zeros(16, 64),
    )
    assert choices(product[(1,)](a, b, out, *a.stride(), *b.stride(), 16).binary, "dot") == ["mma.m16n8k16"]


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_a_pointer_from_memory_is_copied_whole_only_if_it_is_aligned(offset, only_strategies):
    only_strategies(depth=2)
    a, storage, out = numbers(16, 192), numbers(192 * 64 + 8), torch.zeros(16, 64)
    b = storage[offset : offset + 192 * 64].view(192, 64)
    compiled = product[(1,)](a, torch.tensor([b.data_ptr()]), out, *a.stride(), *b.stride(), 16, True)
    assert compiled.asm["scheduled"].count("= ring_wait") == 2 and torch.equal(out, a.float() @ b.float())


def test_rings_that_move_in_step_share_their_barriers():
    a, b, out = numbers(64, 192), numbers(192, 64), torch.zeros(64, 64)
    compiled = product[(1,)](a, b, out, *a.stride(), *b.stride(), 64)
    assert compiled.asm["scheduled"].count("= ring_wait") == 2 and compiled.asm["ptx"].count("mbarrier.init") == 2 * 2


@treadle.jit
def block_scaled(a, b, scales, out, trips, N):
    side, total = tl.arange(0, 128), tl.zeros((128, 128), tl.float32)
    for trip in range(trips):
        x = tl.load(a + trip * 16384 + side[:, None] * 128 + side)
        y = tl.load(b + trip * 16384 + side[:, None] + side * 128)
        total += tl.dot(x, y) * tl.load(scales + side + trip)[:, None] * tl.load(scales + side % N // 64 + trip)
    tl.store(out + side[:, None] * 128 + side, total)


@pytest.mark.parametrize("trips", [0, 2, 3])
def test_a_scaled_product_is_added_while_the_next_dot_runs(trips):
    a, b = (numbers(3, 128, 128, dtype=torch.float8_e4m3fn, most=most) for most in (1, 2))
    scales, out = numbers(132, dtype=torch.float32), torch.ones(128, 128)
    scheduled = block_scaled[(1,)](a, b, scales, out, trips, 128, num_warps=8).asm["scheduled"]
    assert re.search(r"dot_start(?:(?!dot_wait).)*= fma", scheduled, re.DOTALL)
    expected = torch.zeros(128, 128)
    for trip in range(trips):
        of_rows, of_columns = scales[trip : trip + 128, None], scales[trip : trip + 2].repeat_interleave(64)
        expected += a[trip].float() @ b[trip].float().T * of_rows * of_columns
    assert torch.equal(out, expected)
