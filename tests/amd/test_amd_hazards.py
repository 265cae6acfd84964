"""The wait states that LLVM leaves out: between different MFMAs, and around inline assembly."""

import re

import ml_dtypes
import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.targets.amd.codegen.hazards import reads_sums_too_soon, with_waits_around_statements
from treadle.targets.amd.listing.loops import innermost_loops
from treadle.targets.amd.timing import CDNA4

LONG = "v_mfma_f32_16x16x32_f16 v[0:3], v[4:7], v[8:11], v[0:3]"
SHORT = "v_mfma_f32_16x16x16_f16 v[0:3], v[12:13], v[14:15], v[0:3]"


@pytest.mark.parametrize(
    ("lines", "too_soon"),
    [
        ([LONG, SHORT], True),
        ([LONG, "s_nop 3", "v_mov_b32 v20, 0", SHORT], True),
        ([LONG, "s_nop 4", "v_mov_b32 v20, 0", SHORT], False),
        ([LONG, LONG, "s_nop 7", SHORT, SHORT], False),
        ([LONG, SHORT.replace("v[0:3]", "v[20:23]")], False),
        ([".LBB0_1:", LONG, "s_nop 7", SHORT, "s_cbranch_scc1 .LBB0_1"], True),
        ([LONG, "s_cbranch_scc1 .LBB0_1", "s_nop 7", ".LBB0_1:", SHORT], True),
        ([LONG, ";;#ASMSTART", "v_mfma_f32_4x4x4_16b_f16 v[0:3], v[4:5], v[8:9], v[0:3]", ";;#ASMEND"], False),
        ([LONG, SHORT.removesuffix("v[0:3]") + "0", SHORT], False),
        ([LONG, "s_endpgm", ".LBB0_1:", SHORT], False),
    ],
)
def test_every_path_is_searched(lines, too_soon):
    assert reads_sums_too_soon("\n".join(lines), CDNA4) == too_soon


@treadle.jit
def two_products(a, b, out, trips, SIDE: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr):
    rows = tl.arange(0, SIDE)
    x = tl.load(a + rows[:, None] * FIRST + tl.arange(0, FIRST)[None, :])
    y = tl.load(b + rows[:, None] * SECOND + tl.arange(0, SECOND)[None, :])
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for _ in range(trips):
        total = tl.dot(y, y.T, tl.dot(x, x.T, total))
    tl.store(out + rows[:, None] * SIDE + rows[None, :], total)


def least_distance(assembly):
    """In wait states, between different MFMAs on one accumulator, over two trips of the loop."""
    (loop,) = innermost_loops(assembly)
    now, written, distances = 0, {}, []
    for instruction in 2 * loop.instructions:
        opcode, *operands = instruction.replace(",", "").split()
        if opcode.startswith("v_mfma"):
            writer, then = written.get(operands[3], (opcode, 0))
            if writer != opcode:
                distances.append(now - then)
            written[operands[0]] = opcode, now + 1
        now += int(operands[0]) + 1 if opcode == "s_nop" else 1
    return min(distances)


@pytest.mark.parametrize(
    ("chip", "side", "second", "k", "needed"),
    [
        ("gfx950", 16, np.float16, 16, 5),
        ("gfx950", 32, np.float16, 8, 9),
        ("gfx942", 16, ml_dtypes.bfloat16, 16, 5),
        ("gfx942", 32, np.float32, 4, 9),
        ("gfx90a", 16, ml_dtypes.bfloat16, 16, 8),
        ("gfx90a", 32, ml_dtypes.bfloat16, 8, 16),
    ],
)
def test_dots_of_two_kinds_on_one_accumulator(chip, side, second, k, needed, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    generator, out = np.random.default_rng(0), np.zeros((side, side), np.float32)
    a, b = generator.integers(-3, 4, (side, 32)), generator.integers(-3, 4, (side, k))
    arguments = a.astype(np.float16), b.astype(second), out, 3, side, 32, k
    kernel = two_products[(1,)](*arguments, num_warps=1, matrix_instr_nonkdim=side)
    np.testing.assert_array_equal(out, 3 * (a @ a.T + b @ b.T))
    assert least_distance(kernel.asm["amdgcn"]) >= needed


@pytest.mark.parametrize(
    ("before", "statement", "after", "expected"),
    [
        (LONG, "v_add_f32 v30, v2, v2", "", [7, 7, 3]),
        (f"{LONG}\ns_nop 7\ns_nop 7", "v_mov_b32 v3, 0\nv_mov_b32 v2, 0", "", [7, 7, 3]),
        (LONG, "v_add_f32 v30, v4, v31", "", []),
        ("", "v_mov_b32 v5, 0", LONG, [1]),
        ("", "v_mov_b32 v5, 0", "v_add_f32 v6, v5, v5", []),
        ("v_mov_b32 v1, v9", "v_mov_b32 v0, v1 quad_perm:[1,0,3,2]", "", [1]),
        ("", f"{LONG}\n{LONG}", "", []),  # that is the author's business
    ],
)
def test_inline_assembly_waits_for_its_neighbours_and_they_for_it(before, statement, after, expected):
    padded = with_waits_around_statements("\n".join([before, ";;#ASMSTART", statement, ";;#ASMEND", after]))
    assert [int(operand) for operand in re.findall(r"s_nop (\d+)", padded)] == expected


def test_inline_assembly_on_a_fresh_product(monkeypatch):
    @treadle.jit
    def doubled(a, out):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        x = tl.load(a + at)
        text: tl.constexpr = "v_add_f32 $0, $0, $0\nv_add_f32 $1, $1, $1\nv_add_f32 $2, $2, $2\nv_add_f32 $3, $3, $3"
        tl.store(out + at, tl.inline_asm_elementwise(text, "=v,=v,=v,=v,0,1,2,3", [tl.dot(x, x)], tl.float32, True, 4))

    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    out = np.zeros(256, np.float32)
    assembly = doubled[(1,)](np.ones(256, np.float16), out, num_warps=1).asm["amdgcn"]
    between = re.search(r"(?s)v_mfma(.*?)v_add_f32", assembly)[1]
    assert (out == 32).all() and sum(int(operand) + 1 for operand in re.findall(r"s_nop (\d+)", between)) >= 7
