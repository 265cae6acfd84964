"""MFMA, against layouts written out one by one. benchmarks/amd_matrix_layouts.py holds all to AMD's calculator."""

import pytest
from mfma_probe import multiplies

RESULTS = {
    (32, 4): lambda i, j: (32 * (i // 4 % 2) + j, 4 * (i // 8) + i % 4),
    (16, 4): lambda i, j: (16 * (i // 4) + j, i % 4),
    (16, 8): lambda i, j: (16 * (i % 4) + j, i // 4),
}


@pytest.mark.parametrize(
    ("chip", "opcode", "types", "side", "depth", "run"),
    [
        ("gfx90a", "v_mfma_f32_32x32x8f16", "f16 f16 f32", 32, 8, 4),
        ("gfx90a", "v_mfma_f32_16x16x16bf16_1k", "bf16 bf16 f32", 16, 16, 4),
        ("gfx90a", "v_mfma_i32_16x16x16i8", "i8 i8 i32", 16, 16, 4),
        ("gfx90a", "v_mfma_f64_16x16x4f64", "f64 f64 f64", 16, 4, 1),
        ("gfx942", "v_mfma_f32_32x32x2_f32", "f32 f32 f32", 32, 2, 1),
        ("gfx942", "v_mfma_f32_16x16x8_xf32", "xf32 xf32 f32", 16, 8, 2),
        ("gfx942", "v_mfma_i32_32x32x16_i8", "i8 i8 i32", 32, 16, 8),
        ("gfx942", "v_mfma_f32_16x16x32_fp8_bf8", "fp8 bf8 f32", 16, 32, 8),
        ("gfx950", "v_mfma_f32_32x32x16_bf8_fp8", "bf8 fp8 f32", 32, 16, 8),
        ("gfx950", "v_mfma_f32_16x16x32_f16", "f16 f16 f32", 16, 32, 8),
    ],
)
def test_a_product(chip, opcode, types, side, depth, run):
    def place(matrix, _, row, column):
        if matrix in "cd":
            return RESULTS[side, 8 if "f64" in types else 4](row, column)
        across, k = (row, column) if matrix == "a" else (column, row)
        return side * (k // run) + across, k % run

    def transposed(matrix, block, row, column):
        return place(matrix, block, *((column, row) if matrix in "cd" else (row, column)))

    assert multiplies(chip, opcode, types.split(), (1, side, depth), place)
    assert not multiplies(chip, opcode, types.split(), (1, side, depth), transposed)
