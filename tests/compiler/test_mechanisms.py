"""Roles, the copy engine, the persistent grid and their kin apply where they are exact, and change no bit."""

import re

import numpy as np
import pytest
import torch
from building import Built, aligned, choices, normal
from yardstick_cases import CASES, kernels

import treadle
import treadle.language as tl
from treadle.abi.options import MECHANISMS
from treadle.targets.nvidia import assembler


@treadle.jit
def product(a, b, c, M, K, shift, ROWS: tl.constexpr, STORE_ALL: tl.constexpr):
    rows, cols, ks = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, 32)
    taken, wanted = rows, rows >= 0
    if ROWS == "wrapped":
        taken = rows % M
    elif ROWS == "clamped":
        taken = tl.minimum(rows, M - 1)
    elif ROWS == "masked":
        wanted = rows < M
    elif ROWS == "masked by program":
        wanted = rows < M - M // (tl.program_id(0) + 2)
    elif ROWS == "shifted":
        taken, wanted = rows - shift, (rows - shift >= 0) & (rows - shift < M)
    elif ROWS == "overflowing":  # the offsets wrap round 32 bits, back into the array
        taken, wanted = rows + shift * 2**24, rows < M
    else:
        taken = (rows * 7) % M
    acc = tl.zeros((64, 64), tl.float32)
    for k0 in range(0, K, 32):
        left = tl.load(a + taken[:, None] * K + (k0 + ks)[None, :], wanted[:, None] & (k0 + ks < K)[None, :], 0.0)
        acc += tl.dot(left, tl.load(b + (k0 + ks)[:, None] * 64 + cols[None, :], (k0 + ks < K)[:, None], 0.0))
    tl.store(c + rows[:, None] * 64 + cols[None, :], acc.to(tl.float16), mask=(rows[:, None] < M) | STORE_ALL)


@pytest.mark.parametrize("store_all", [False, True])
@pytest.mark.parametrize(
    "rows", ["wrapped", "clamped", "masked", "masked by program", "shifted", "overflowing", "strided"]
)
def test_boxes_give_what_pointers_give(rows, store_all):
    a, b = (
        aligned(np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16)) for shape in ((150, 72), (72, 64))
    )
    built = Built(product, a, b, normal(192, 64), 150, 72, 32, ROWS=rows, STORE_ALL=store_all)
    binary = built.binary()
    assert len(binary.contract.tensor_maps) >= 2 + (rows != "strided")
    if rows == "overflowing":  # which the interpreter would point out
        expected = Built(product, *built.arguments, ROWS="masked", STORE_ALL=store_all)
        assert built.run(binary, (3, 1, 1)) == expected.run(expected.program.function, (3, 1, 1))
    else:
        assert built.run(binary, (3, 1, 1), multiprocessors=1) == built.run(built.program.function, (3, 1, 1))


@pytest.mark.parametrize("store_all", [False, True])
def test_wrapped_rows_need_no_slow_copy_if_no_store_shows_them(store_all):
    x = normal(8)
    binary = Built(product, x, x, x, 150, 72, 0, ROWS="wrapped", STORE_ALL=store_all).binary()
    assert ("cp.async.mbarrier.arrive" in binary.assembly) == store_all


@pytest.mark.parametrize(
    "name", ["matmul-ragged", "matmul-int4", "attention-d64-causal", "softmax-odd-width", "log-sum-exp"]
)
def test_switching_the_mechanisms_off_changes_no_bit(name, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    case = CASES[name]("cpu")
    with_all = case.check().asm["ptx"]
    results = [output.clone() for output in case.outputs]
    assert case.check(without=MECHANISMS).asm["ptx"] != with_all
    assert all(map(torch.equal, results, case.outputs))


@treadle.jit
def running_product(a, b, out, n):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    right = tl.load(b + tile)
    for i in range(n):
        tl.store(out + i * 4096 + tile, tl.dot(tl.load(a + i * 4096 + tile), right).to(tl.float16))


def test_overlapping_arguments_get_a_variant_that_keeps_the_order(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    chain, double = torch.ones(5, 64, 64, dtype=torch.float16), 2 * torch.eye(64, dtype=torch.float16)
    apart = running_product[(1,)](chain, double, torch.empty_like(chain), 4)
    assert (0, 2) in apart.binary.contract.disjoint
    running_product[(1,)](chain, double, chain[1:], 4)  # each iteration reads what the last one wrote
    assert chain[:, 5, 7].tolist() == [1, 2, 4, 8, 16]


def test_programs_with_unequal_work_are_not_dealt_in_turn():
    half, single = normal(8), normal(8, dtype=np.float32)
    grids = [
        choices(
            Built(kernels.attention, *[half] * 4, single, 256, 1, D=64, CAUSAL=causal, BM=64, BN=64).binary(), "grid"
        )
        for causal in (False, True)
    ]
    assert grids == [["persistent"], ["heaviest first"]]


@treadle.jit
def copy_rows(x, out, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + cols, mask=cols < n, other=-1)
    tl.store(out + tl.program_id(0) * BLOCK + cols, row)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize("n", [3, 1025, 2047])
def test_rows_at_every_misalignment_load_whole_vectors(dtype, n):
    x = aligned(np.random.default_rng(n).integers(0, 100, (17, n)).astype(dtype))
    built = Built(copy_rows, x, np.zeros((17, 2048), dtype), n, BLOCK=2048)
    binary = built.binary()
    assert binary.assembly.count("ld.global") == binary.assembly.count("ld.global.v4") > 0
    assert built.run(binary, (17, 1, 1))[1] == np.pad(x, ((0, 0), (0, 2048 - n)), constant_values=-1).tobytes()


def test_registers_that_the_mask_always_drops_are_not_loaded(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    loads = {}
    for n in (16, 4096, 4112, 5120, 5136, 8192, 8208):
        x, out = torch.arange(n, dtype=torch.float32), torch.zeros(8192)
        loads[n] = copy_rows[(1,)](x, out, n, 8192).asm["ptx"].count("ld.global")
        assert torch.equal(out, torch.cat([x, torch.full((8192,), -1.0)])[:8192])
    assert loads == {16: 8, 4096: 8, 4112: 10, 5120: 10, 5136: 12, 8192: 16, 8208: 16}


def test_attention_over_every_length_takes_no_more_variants_than_tritons_three():
    half, single = normal(8), normal(8, dtype=np.float32)
    program = Built(kernels.attention, *[half] * 4, single, 256, 1, D=128, CAUSAL=True, BM=128, BN=64).program
    variants = {program.variants("sm90", [16] * 5 + [min(s & -s, 16), 1]).choose() for s in range(2, 34)}
    assert len(variants) + 1 <= 3  # a length of 1 is a constexpr


@pytest.mark.skipif(not assembler.available(), reason="needs ptxas")
def test_large_dots_neither_spill_nor_serialise():
    half, single = normal(8), normal(8, dtype=np.float32)
    for built in (
        Built(kernels.swiglu, *[half] * 4, 4096, 4096, 4096, BM=128, BN=128, BK=64, num_warps=8, num_stages=4),
        Built(kernels.attention, *[half] * 4, single, 4096, 1, D=128, CAUSAL=True, BM=128, BN=128, num_warps=8),
        Built(
            kernels.attention_dkdv, *[half] * 4, single, single, half, half, 4096, 1, D=128, BM=64, BN=128, num_warps=8
        ),
    ):
        binary = built.binary()
        log = assembler.assemble(binary.assembly, "sm_90a").log
        assert "wgmma" in binary.assembly and "setmaxnreg" in binary.assembly
        assert binary.spills == 0 and "Performance Loss" not in log
        assert not [d for d in binary.decisions if d.topic == "plan" and re.search("spills|serialized", d.reason)]


def test_tiles_too_large_for_their_warps_get_twice_as_many():
    half, single = normal(8), normal(8, dtype=np.float32)
    built = Built(kernels.attention_dkdv, *[half] * 4, single, single, half, half, 4096, 1, D=128, BM=32, BN=128)
    assert choices(built.binary(), "warps") == ["8 computing warps"]


@treadle.jit
def largest_negation(x, out):
    tl.store(out, tl.max(-tl.load(x + tl.arange(0, 512))))


def test_patterns_that_ptxas_gets_wrong_are_avoided():
    x = aligned(np.arange(-9, 503, dtype=np.int32))
    negation = Built(largest_negation, x, x[:1], num_warps=8)
    binary = negation.binary()
    negated = set(re.findall(r"sub.s32 (%r\d+), 0,", binary.assembly))
    assert negated and not negated & set(re.findall(r"%r\d+", "".join(re.findall(r"max.s32.*", binary.assembly))))
    assert negation.run(binary)[1] == np.int32(9).tobytes()
    text = Built(copy_rows, x, x, 127, BLOCK=1024).binary().assembly
    for registers in re.findall(r"@%p\d+ ld.global.v4.b32 \{(.*?)\}", text):  # none may be left undefined
        assert all(f"mov.b32 {register}," in text for register in registers.split(", "))


def test_a_producer_s_odd_warp_is_counted_as_the_hardware_does(only_strategies):
    only_strategies(producer=True)
    x = normal(8)
    binary = Built(kernels.swiglu, x, x, x, x, 256, 256, 256, BM=32, BN=32, BK=32, num_warps=16).binary()
    assert binary.threads == 544 and binary.registers * 640 <= 65536


@treadle.jit
def growing(a, out, turn, WAITS: tl.constexpr):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(tl.program_id(0) + 1):
        acc += tl.dot(tl.load(a + i * 4096 + tile), tl.load(a + i * 4096 + tile).T)
    if WAITS:
        while tl.atomic_add(turn, 0) != tl.program_id(0):
            pass
    tl.store(out + tile, acc)
    tl.atomic_add(turn, 1)


@pytest.mark.parametrize("waits, grid", [(False, "heaviest first"), (True, "plain")])
def test_programs_that_wait_for_earlier_ones_keep_their_order(waits, grid):
    built = Built(growing, normal(8), normal(8, dtype=np.float32), np.zeros(1, np.int32), WAITS=waits)
    assert choices(built.binary(), "grid") == [grid]


@treadle.jit
def loads_at_two_levels(a, b, out, n):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        left, j = tl.load(a + i * 4096 + tile), 0
        while j < n:
            acc += tl.dot(left, tl.load(b + j * 4096 + tile))
            j += 1
        if i % 2 == 0:
            acc += tl.dot(tl.load(b + tile), left)
    tl.store(out + tile, acc)


def test_a_producer_keeps_its_pushes_in_order_with_inner_loops_and_branches():
    a, b = (aligned(np.random.default_rng(seed).integers(-3, 4, (3, 64, 64)).astype(np.float16)) for seed in (0, 1))
    built = Built(loads_at_two_levels, a, b, normal(64, 64, dtype=np.float32), 3)
    binary = built.binary()
    assert binary.threads > 128 and built.run(binary) == built.run(built.source)
