"""Inline AMDGCN: in the simulator, and through llvm-mc where that is installed."""

import re
import shutil

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.errors import CompilationError, TreadleError
from treadle.simulator import SimulationError
from treadle.targets.amd.object.assembler import assemble

N = 512
A, B = np.arange(N) * 37 % 101, np.arange(N) * 11 % 53


@pytest.fixture(autouse=True)
def on_gfx942(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")


@treadle.jit
def binary(a, b, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    at = tl.arange(0, 512)
    operands = tl.load(a + at), tl.load(b + at)
    tl.store(out + at, tl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, out.dtype.element_ty, True, PACK))


def run(text, constraints="=v,v,v", dtype=np.int32, pack=1):
    out = np.zeros(N, dtype)
    return out, binary[(1,)](A.astype(dtype), B.astype(dtype), out, text, constraints, pack, num_warps=2)


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("text", "constraints", "dtype", "pack", "expected"),
    [
        ("v_sub_u32 $0, $1, ${2} // a comment", "=v,v,v", np.int32, 1, A - B),
        ("v_mul_f64 $0, $1, $2", "=v,v,v", np.float64, 1, A * B),
        ("v_add_f16 $0, $1, $2", "=v,v,v", np.float16, 1, A + B),
        ("v_pk_max_f16 $0, $1, $2", "=v,v,v", np.float16, 2, np.maximum(A, B)),
        ("v_xor_b32 $0, $1, $2", "=v,v,v", np.int8, 4, A ^ B),
        ("v_and_b32 $0, $1, $2", "=v,v,v", np.bool_, 1, (A != 0) & (B != 0)),
        ("v_add_f32 $0, $2, $4\n v_add_f32 $1, $3, $5", "=&v,=&v,v,v,v,v", np.float32, 2, A + B),
        ("v_fmac_f32 $0, $2, $2", "=v,0,v", np.float32, 1, A + B * B),
        ("v_lshlrev_b32 v1, 1, $1\n v_add_u32 $0, v1, v7", "=v,v,{v7},~{v1}", np.int32, 1, 2 * A + B),
        ("s_branch .L${:uid}\n s_trap 2\n .L${:uid}:\n v_or_b32 $0, $1, $2", "=v,v,v", np.int32, 1, A | B),
    ],
)
def test_operands_of_every_kind(text, constraints, dtype, pack, expected, chip, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    np.testing.assert_array_equal(run(text, constraints, dtype, pack)[0], expected)


def test_statements_with_the_same_registers_stay_apart():
    @treadle.jit
    def kernel(x, trips):
        at = tl.program_id(0) * 64 + tl.arange(0, 64)
        value = tl.load(x + at)
        for trip in range(trips):
            if (trip + tl.program_id(0)) % 2:
                value = tl.inline_asm_elementwise("v_add_u32 $0, $2, $1", "=v,v,s", [value, trips], tl.int32, True, 1)
            else:
                value = tl.inline_asm_elementwise(
                    "v_mul_lo_u32 $0, $2, $1", "=v,v,s", [value, trips], tl.int32, True, 1
                )
        low, wide = tl.inline_asm_elementwise(
            "s_mov_b32 $0, 5\ns_mov_b64 $1, -1", "=s,=s", [], (tl.int32, tl.int64), False, 1
        )
        tl.store(x + at, value + low + (wide >> 40).to(tl.int32))

    x = np.arange(128, dtype=np.int32)
    expected = np.concatenate([(x[:64] * 3 + 3) * 3, (x[64:] + 3) * 3 + 3]) + 4
    kernel[(2,)](x, 3, num_warps=1)
    np.testing.assert_array_equal(x, expected)


def test_a_timer_runs_forward():
    @treadle.jit
    def kernel(x):
        for at in tl.static_range(2):
            now = tl.inline_asm_elementwise("s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", [], tl.int64, False, 1)
            tl.store(x + at, now)

    kernel[(1,)](x := np.zeros(2, np.int64))
    assert 0 < x[0] < x[1]


def test_ptx_is_refused_at_its_line():
    with pytest.raises(CompilationError, match=r"is AMDGCN.*not 'r'(?s:.*)tl\.inline_asm_elementwise"):
        run("add.s32 $0, $1, $2;", "=r,r,r")


@pytest.mark.parametrize(
    "text", ["v_wobble $0, $1", "v_add_u32 $0, $1", "ds_read_b32 $0, $1 offset:x", "v_mov_b32_sdwa $0, $1 src0_sel:X"]
)
def test_the_simulator_refuses_bad_text_at_its_line(text):
    with pytest.raises(SimulationError, match=r"unknown instruction(?s:.*)tl\.inline_asm_elementwise"):
        run(text)


def test_without_an_assembler_loading_says_what_to_install(monkeypatch, tmp_path):
    kernel = run("v_sub_u32 $0, $1, $2")[1]
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TreadleError, match="needs llvm-mc"):
        assemble(kernel.asm["amdgcn"], "gfx942")
    assert "hsaco" not in kernel.asm


@pytest.mark.skipif(not shutil.which("llvm-mc-22"), reason="needs LLVM 22's llvm-mc")
def test_llvm_mc_assembles_the_text(monkeypatch, tmp_path):
    (tmp_path / "llvm/bin").mkdir(parents=True)
    (tmp_path / "llvm/bin/llvm-mc").symlink_to(shutil.which("llvm-mc-22"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assembly = run("v_xor_b32 $0, 0x1234abcd, $1")[1].asm["amdgcn"]
    image = assemble(assembly, "gfx942")
    assert image.count(bytes.fromhex("cdab3412")) == N // 128 and b"\0binary.kd\0" in image
    with pytest.raises(CompilationError, match=rf"invalid instruction(?s:.*){re.escape(__file__)}:\d+"):
        assemble(assembly.replace("v_xor_b32 ", "v_wobble "), "gfx942")
