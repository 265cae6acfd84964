"""The machine table, and the cycle model on loops whose cycles can be worked out by hand."""

import pytest

from treadle.targets.amd.cycles import model_loops, model_trip
from treadle.targets.amd.loops import innermost_loops
from treadle.targets.amd.timing import CDNA2, CDNA3, CDNA4

MFMA = "v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]"
ADD, EXP = "v_add_f32_e32 v4, v4, v5", "v_exp_f32_e32 v4, v4"
READ, LOAD = "ds_read_b128 v[8:11], v6", "buffer_load_dwordx4 v[8:11], v6, s[0:3], 0 offen"


def cycles(instructions, waves=4, chip="gfx942"):
    return model_trip(instructions, chip, waves)[0]


@pytest.mark.parametrize(
    ("timing", "name", "expected"),
    [
        (CDNA2, "v_mfma_f32_32x32x8f16", 64),
        (CDNA2, "llvm.amdgcn.mfma.f32.16x16x16bf16.1k", 32),
        (CDNA3, "v_mfma_f32_32x32x8_f16", 32),
        (CDNA3, "llvm.amdgcn.mfma.f32.16x16x32.bf8.fp8", 16),
        (CDNA3, "v_mfma_f32_32x32x4_xf32", 32),
        (CDNA3, "v_mfma_f32_32x32x2_f32", 64),
        (CDNA4, "v_mfma_i32_16x16x64_i8", 16),
        (CDNA4, "v_mfma_f64_16x16x4_f64", 64),
    ],
)
def test_mfma_cycles_by_either_name(timing, name, expected):
    assert timing.mfma_cycles(name) == expected


def test_reads_that_one_mfma_hides():
    assert CDNA3.reads_per_mfma("v_mfma_f32_16x16x16_f16", 16) == 1
    assert CDNA2.reads_per_mfma("v_mfma_f32_32x32x8f16", 8) == 8


def test_vector_instructions_hide_behind_mfmas_only_when_interleaved():
    assert cycles([MFMA] * 8) == cycles([MFMA, ADD, ADD, ADD] * 8) == 8 * 16
    assert cycles([MFMA] * 8 + [ADD] * 24) == 7 * 16 + 4 + 24 * 4
    assert cycles([MFMA, EXP] * 8) == 8 * 20
    assert cycles(["v_mfma_f32_16x16x4_f32 a[0:3], v0, v1, a[0:3]", ADD]) == 32 + 4


def test_a_wait_costs_the_latency_that_nothing_hides():
    work = [MFMA] * 32
    assert cycles([LOAD, *work, "s_waitcnt vmcnt(0)"]) == 32 * 16
    assert cycles([LOAD, "s_waitcnt vmcnt(1)", *work]) == 32 * 16
    total, matrix, stalls = model_trip([LOAD, "s_waitcnt vmcnt(0)", *work], "gfx942")
    assert (total, matrix, stalls["vmcnt"]) == (64 + 320 + 4 + 31 * 16 + 4, 32 * 16, 64 + 320 - 4)
    assert cycles(["s_nop 7", ADD]) == 36


def test_four_simds_share_the_lds():
    reads = [READ] * 64
    assert [cycles(reads, 1), cycles(reads, 4), cycles(reads, 4, "gfx950")] == [64 * 8, 64 * 32, 64 * 16]


def test_a_second_wave_fills_the_gaps_unless_a_barrier_keeps_them_in_step():
    waiting, working = [READ, "s_waitcnt lgkmcnt(0)"], [MFMA] * 16
    assert cycles(waiting + working, 8) < 2 * cycles(waiting + working, 4)
    assert cycles([*waiting, "s_barrier", *working, "s_barrier"], 8) >= 2 * 16 * 16 + 64


NESTED = """
kernel:
    s_branch .LBB0_1
.LBB0_1:  ; the outer loop
    s_branch .LBB0_3
.LBB0_2:  ; the inner loop's latch, laid out before its header
    s_add_i32 s0, s0, 1
.LBB0_3:
    .loc 1 2 3
.Ltmp1:
    s_cbranch_scc0 .LBB0_5
    v_mov_b32 v0, 0
    s_branch .LBB0_6
.LBB0_5:
    v_mov_b32 v0, 1
    v_mov_b32 v1, 1
    v_mov_b32 v2, 1
.LBB0_6:
    s_cbranch_vccnz .LBB0_2
    s_cbranch_scc1 .LBB0_1
    s_branch .LBB0_8
.LBB0_7:
    s_endpgm
.LBB0_8:  ; a jump backwards that closes no loop
    s_branch .LBB0_7
"""


def test_loops_are_found_by_control_flow_and_take_their_longest_way():
    (loop,) = innermost_loops(NESTED)
    assert (loop.label, loop.line) == (".LBB0_3", 8)
    opcodes = [text.split()[0] for text in loop.instructions]
    assert opcodes == ["s_cbranch_scc0", *["v_mov_b32"] * 3, "s_cbranch_vccnz", "s_add_i32"]
    assert [model.cycles for model in model_loops(NESTED, "gfx90a")] == [24]
