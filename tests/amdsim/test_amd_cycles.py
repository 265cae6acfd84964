"""The machine table, and the cycle model on loops whose cycles can be worked out by hand."""

import pytest

from treadle.targets.amd.cycles import model_loops, model_trip
from treadle.targets.amd.listing.loops import innermost_loops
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
    assert (cycles([MFMA, ADD, ADD, ADD] * 2), cycles([MFMA] * 2 + [ADD] * 6)) == (32, 44)  # the module's example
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


def test_another_block_fills_the_gaps_at_a_barrier():
    loop = [READ, "s_waitcnt lgkmcnt(0)", "s_barrier", *[MFMA] * 16, "s_barrier"]
    alone, shared = (model_trip(loop, "gfx942", blocks=blocks)[:2] for blocks in (1, 2))
    assert alone[0] > 16 * 16 + 64 and shared[1] == 16 * 16 <= shared[0] < alone[0] - 32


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


def test_a_branch_too_far_for_an_offset_closes_a_loop():
    far = ["s_getpc_b64 s[0:1]", ".Lpost_getpc0:", "s_add_u32 s0, s0, (.LBB0_1-.Lpost_getpc0)&4294967295"]
    (loop,) = innermost_loops("\n".join([".LBB0_1:", ADD, "s_cbranch_scc0 .LBB0_2", *far, "s_setpc_b64 s[0:1]"]))
    assert (loop.label, len(loop.instructions)) == (".LBB0_1", 5)


BY_MASK = "s_movk_i32 s0, 0xff; v_cmp_lt_u32_e64 s[0:1], s0, v0; s_and_saveexec_b64 s[2:3], s[0:1]; s_cbranch_execz"
BY_SCALAR = "v_readfirstlane_b32 s0, v0; s_lshr_b32 s0, s0, 8; s_cmp_eq_u32 s0, 0; s_cbranch_scc1"
BY_BIT = "v_readfirstlane_b32 s0, v0; s_bitcmp1_b32 s0, 8; s_cselect_b64 s[0:1], -1, 0; s_and_b64 vcc, exec, s[0:1]; "
BY_ARGUMENT = "s_cmp_eq_u32 s9, 0; s_cbranch_scc1"


@pytest.mark.parametrize(
    ("skips", "overlaps"),
    [
        ([BY_MASK], True),
        ([BY_SCALAR], True),
        ([f"{BY_BIT}s_cbranch_vccnz"], True),
        ([BY_ARGUMENT, BY_SCALAR], True),
        ([], False),
        ([BY_ARGUMENT], False),  # all waves pass it, or none
        ([BY_MASK, f"{BY_BIT}s_cbranch_vccnz"], False),  # each half passes one
        ([BY_SCALAR.replace("s0, 8", "s0, 9")], False),
    ],
)
def test_waves_that_pass_one_more_barrier_multiply_while_the_others_read(skips, overlaps):
    lines = []
    for number, skip in enumerate(skips):
        lines += [*f"{skip} .LBB1_{number}".split("; "), "s_barrier", f".LBB1_{number}:", "s_mov_b64 exec, -1"]
    lines += [".LBB0_1:", *[READ] * 4, "s_waitcnt lgkmcnt(0)", "s_barrier", *[MFMA] * 24, "s_barrier"]
    (loop,) = model_loops("\n".join([*lines, "s_cbranch_scc1 .LBB0_1", "s_endpgm"]), "gfx942", 8)
    if overlaps:
        assert loop.cycles == loop.matrix_cycles == 2 * 24 * 16
    else:
        assert loop.cycles > loop.matrix_cycles + 2 * 4 * 32  # the LDS serves the reads of all eight waves
