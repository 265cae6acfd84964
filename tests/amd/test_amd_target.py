"""Dots of every type, the options, the directives, buffer accesses, and what goes wrong."""

import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import treadle
import treadle.language as tl
from treadle.errors import CompilationError, OutOfResources, TreadleError
from treadle.ir.parser import parse_function
from treadle.simulator import SimulationError
from treadle.support.workers import Pool
from treadle.targets.amd.codegen import llvm
from treadle.targets.amd.listing.loops import innermost_loops

bf16, e4m3, e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
e4m3fnuz, e5m2fnuz = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
f16, f32, f64, i8, i32 = np.float16, np.float32, np.float64, np.int8, np.int32


@pytest.fixture(autouse=True)
def on_gfx942(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")


@treadle.jit
def product(a, b, c, trips, M: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr, DIRECT: tl.constexpr):
    rows, ks = tl.arange(0, M), tl.arange(0, K)
    total = tl.zeros((M, M), c.dtype.element_ty)
    for trip in range(trips):
        x = tl.load(a + (trip * M + rows[:, None]) * K + ks[None, :])
        y = tl.load(b + (trip * M + rows[None, :]) * K + ks[:, None])
        total = tl.dot(x, y, total, PRECISION, out_dtype=total.dtype)
        if DIRECT is not None:
            DIRECT()
    tl.store(c + rows[:, None] * M + rows[None, :], total)


def multiplied(left=f16, right=None, result=f32, m=32, k=32, precision="ieee", direct=None, warps=1, **options):
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-4, 5, (3, m, k)).astype(kind) for kind in (left, right or left))
    c = np.zeros((m, m), result)
    kernel = product[(1,)](a, b, c, 3, m, k, precision, direct, num_warps=warps, **options)
    np.testing.assert_array_equal(c, np.einsum("tmk,tnk->mn", a.astype(f64), b.astype(f64)))
    return kernel


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(
    ("chip", "left", "right", "result", "k", "ending"),
    [
        ("gfx90a", f16, f16, f32, 16, "f16"), ("gfx90a", bf16, bf16, f32, 16, "bf16_1k"),
        ("gfx90a", i8, i8, i32, 16, "i8"), ("gfx90a", f32, f32, f32, 4, "f32"),
        ("gfx90a", f64, f64, f64, 4, "f64"), ("gfx90a", e4m3, e5m2, f32, 16, "f16"),
        ("gfx942", f16, f16, f32, 16, "_f16"), ("gfx942", bf16, bf16, f32, 16, "_bf16"),
        ("gfx942", i8, i8, i32, 32, "_i8"), ("gfx942", e4m3fnuz, e5m2fnuz, f32, 32, "_bf8_fp8"),
        ("gfx942", e4m3, e4m3, f32, 16, "_f16"), ("gfx942", f32, f32, f32, 4, "_f32"),
        ("gfx942", f32, f32, f32, 8, "_xf32"), ("gfx942", f64, f64, f64, 4, "_f64"),
        ("gfx950", f16, f16, f32, 32, "_f16"), ("gfx950", bf16, bf16, f32, 32, "_bf16"),
        ("gfx950", i8, i8, i32, 64, "_i8"), ("gfx950", e5m2, e4m3, f32, 32, "_fp8_bf8"),
        ("gfx950", e4m3fnuz, e4m3fnuz, f32, 32, "_f16"), ("gfx950", e5m2, e4m3, f32, 128, "_f8f6f4"),
    ],
)  # fmt: skip
def test_each_type_has_its_mfma(chip, left, right, result, k, ending, side, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    precision, used = "tf32" if ending == "_xf32" else "ieee", 16 if left is f64 else side
    depth = k if ending == "_fp8_bf8" else 2 * k  # twice that would fit the wide MFMA with a side of 32
    kernel = multiplied(left, right, result, k=depth, precision=precision, matrix_instr_nonkdim=side)
    assert set(re.findall(r"v_mfma_\w\d+_(\w+)", kernel.asm["amdgcn"])) == {f"{used}x{used}x{k * 16 // used}{ending}"}


@pytest.mark.parametrize(
    ("chip", "kind", "result", "k", "instruction"),
    [
        ("gfx90a", f16, f32, 8, "v_dot2c?_f32_f16"), ("gfx942", f16, f32, 2, "v_dot2c?_f32_f16"),
        ("gfx950", bf16, f32, 8, "v_dot2c?_f32_bf16"), ("gfx942", bf16, f32, 8, "v_fma"),
        ("gfx942", f16, f32, 1, "v_fma"), ("gfx942", i8, i32, 16, "v_dot4c?_i32_i8"),
        ("gfx942", i8, i32, 2, "v_(mad|mul|dot4)"), ("gfx942", f32, f32, 2, "v_fma"),
        ("gfx90a", f64, f64, 1, "v_fmac?_f64"),
    ],
)  # fmt: skip
def test_dots_too_short_for_an_mfma(chip, kind, result, k, instruction, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    texts = multiplied(kind, result=result, m=16, k=k).asm
    assert re.search(instruction, texts["amdgcn"]) and "v_mfma" not in texts["amdgcn"]
    assert bool(re.search(r"amdgcn\.[fs]dot", texts["llir"])) == instruction.startswith("v_dot")


@treadle.jit
def by_rows(a, b, out, trips, STAGES: tl.constexpr):
    at, total = tl.arange(0, 4096).reshape(64, 64), tl.zeros((64, 64), out.dtype.element_ty)
    for trip in tl.range(trips, num_stages=STAGES):
        total += tl.dot(tl.load(a + trip * 4096 + at), tl.load(b + trip * 4096 + at))
    tl.store(out + at, total)


def test_a_loop_of_one_stage_shares_its_tiles_through_the_lds():
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 3, 64, 64)).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    kernel = by_rows[(1,)](a, b, out, 3, 1)
    assert set(letters(kernel)) == set("LwrM") and letters(kernel).startswith("L")
    np.testing.assert_array_equal(out, (a.astype(np.float32) @ b).sum(0))


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(("kind", "result", "read"), [(f16, f32, "tr_b16"), (e4m3, f32, "tr_b8"), (i8, i32, "tr_b8")])
def test_gfx950_transposes_as_it_reads_the_lds(kind, result, read, side, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx950")
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 3, 64, 64)).astype(kind)
    out = np.zeros((64, 64), result)
    (loop,) = innermost_loops(by_rows[(1,)](a, b, out, 3, 2, matrix_instr_nonkdim=side).asm["amdgcn"])
    np.testing.assert_array_equal(out, (a.astype(f64) @ b.astype(f64)).sum(0))
    opcodes = {text.split()[0] for text in loop.instructions}
    assert f"ds_read_b64_{read}" in opcodes and "v_perm_b32" not in opcodes


@treadle.jit
def two_dots(q, k, v, out, trips, ROWS: tl.constexpr):
    rows, keys, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, 64), tl.arange(0, 128)
    queries, total = tl.load(q + rows * 128 + dims), tl.zeros((ROWS, 128), tl.float32)
    for start in range(0, trips * 64, 64):
        scores = tl.dot(queries, tl.load(k + (start + keys) * 128 + dims[:, None]))
        peak = tl.max(scores, 1)[:, None]
        values = tl.load(v + (start + keys)[:, None] * 128 + dims)
        total = tl.dot(tl.exp2(scores - peak).to(tl.float16), values, total * tl.exp2(-tl.abs(peak)))
    tl.store(out + rows * 128 + dims, total)


@pytest.mark.parametrize(("rows", "asked", "side"), [(128, 0, 32), (64, 0, 16), (128, 16, 16)])
def test_dots_that_feed_each_other_take_the_largest_mfma_that_a_wave_has_rows_for(rows, asked, side, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx950")
    x = np.zeros((128, 128), np.float16)
    kernel = two_dots.warmup(x, x, x, x.astype(np.float32), 2, rows, matrix_instr_nonkdim=asked, grid=(1,))
    assert set(re.findall(r"v_mfma_f32_(\d+)", kernel.asm["amdgcn"])) == {str(side)}
    assert kernel.binary.registers <= 256 and not kernel.binary.spills


def letters(kernel):
    (loop,) = innermost_loops(kernel.asm["amdgcn"])
    names = {"v_mfma": "M", "ds_write": "w", "ds_read": "r", "buffer_load": "L"}
    return "".join(letter for text in loop.instructions for name, letter in names.items() if text.startswith(name))


def order_of(kernel):
    return next(decision for decision in kernel.binary.decisions if decision.topic == "order")


@treadle.jit
def alternate():
    tl.extra.hip.sched_group_barrier(0x100, 3, 0)
    tl.extra.hip.sched_group_barrier(0x8, 2, 0)
    tl.extra.hip.sched_group_barrier(0x100, 1, 0)
    for _ in tl.static_range(4):
        tl.extra.hip.sched_group_barrier(0x200, 1, 0)
        tl.extra.hip.sched_group_barrier(0x8, 1, 0)


@treadle.jit
def impossible():
    tl.extra.hip.sched_group_barrier(0x8, 8, 0)
    tl.extra.hip.sched_group_barrier(0x100, 4, 0)


@treadle.jit
def small_gemm():
    tl.extra.hip.iglp_opt(0)


@treadle.jit
def fenced():
    tl.extra.hip.sched_barrier(0x6)


def test_an_authors_groups_take_effect():
    kernel = multiplied(direct=alternate)
    assert letters(kernel).startswith("rrrMMrwMwMwMwM") and order_of(kernel).choice.endswith("(100%)")


def test_groups_that_cannot_be_met_are_reported():
    order = order_of(multiplied(direct=impossible))
    assert "in the way" in order.advice and not order.choice.endswith("(100%)") and "achieved: read" in order.reason


@pytest.mark.parametrize(
    ("options", "found", "advice"),
    [
        ({"solver_cutoff": 0}, "too many for the exact solver", "solver_cutoff"),
        ({"solver_max_branches": 3}, "the best of 3 branches", "solver_max_branches"),
        ({"solver_max_branches": 3, "solver_cheapest_first": False}, "the best of 3 branches", "solver_max_branches"),
    ],
)
def test_the_solver_gives_both_costs_and_the_limit_that_it_met(options, found, advice):
    kernel = multiplied(direct=impossible, **options)
    order = order_of(kernel)
    assert "the greedy order costs" in order.reason and found in order.reason and advice in order.advice
    assert found in kernel.asm["order"]


def test_the_small_gemm_strategy_is_a_hint_and_a_directive():
    by_hint, by_directive = multiplied(schedule_hint="SMALL_GEMM"), multiplied(direct=small_gemm)
    assert letters(by_hint) == letters(by_directive) == "rrrrMwwMwwMMMMMMLLLL"


def test_a_barrier_keeps_its_mask_and_other_targets_ignore_it(monkeypatch):
    kernel = multiplied(direct=fenced)
    assert "sched_barrier mask(0x00000006)" in kernel.asm["amdgcn"] and letters(kernel).endswith("MwwwwLLLL")
    for target in "cpu", "sm80":
        monkeypatch.setenv("TREADLE_TARGET", target)
        multiplied(direct=fenced, schedule_hint="local-prefetch")


def test_wrong_directives_are_refused_at_their_line():
    @treadle.jit
    def wrong(WHICH: tl.constexpr):
        if WHICH == 0:
            tl.extra.hip.sched_barrier(0x800)
        elif WHICH == 1:
            tl.extra.hip.sched_group_barrier(8, -1, 0)
        elif WHICH == 2:
            tl.extra.hip.iglp_opt(7)
        else:
            tl.extra.hip.sched_barrier(tl.program_id(0))

    for which, message in enumerate(["no class", "size of a group", "only strategy", "the mask"]):
        with pytest.raises(CompilationError, match=rf"{message}(?s:.*)tl\.extra\.hip"):
            wrong[(1,)](which)


def test_hints_by_their_other_names():
    for hint, recipe in ("memory-bound-attention", "none"), ("attention, local-prefetch", "local-prefetch"):
        assert [d.choice for d in multiplied(schedule_hint=hint).binary.decisions if d.topic == "recipe"] == [recipe]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"schedule_hint": "fast"}, "auto, none, local-prefetch, attention, small-gemm"), ({"kpack": 3}, "1, 2, 4"),
     ({"matrix_instr_nonkdim": "16"}, "an integer"), ({"waves_per_eu": -1}, "waves_per_eu"),
     ({"solver_cutoff": -1}, "solver_cutoff")],
)  # fmt: skip
def test_wrong_options_list_the_right_ones(options, message):
    with pytest.raises(TreadleError, match=message):
        multiplied(**options)


@pytest.mark.parametrize("options", [{"matrix_instr_nonkdim": 4}, {"waves_per_eu": 10}], ids=str)
def test_a_wish_that_no_chip_can_meet_is_left_to_the_compiler(options):
    assert multiplied(**options).asm["amdgcn"] == multiplied().asm["amdgcn"]


def test_one_stage_is_staged_as_two_are():
    one, two = (multiplied(m=64, warps=4, num_stages=stages).asm["amdgcn"] for stages in (1, 2))
    assert one == two and "ds_write" in one


def test_a_row_that_overflows_the_registers_gets_the_quick_allocator():
    @treadle.jit
    def shares(x):
        at = tl.arange(0, 131072)
        row = tl.load(x + at)
        tl.store(x + at, row - tl.max(row))

    x = np.arange(131072, dtype=f32)
    with mock.patch.object(llvm, "generate", wraps=llvm.generate) as generate:
        kernel = shares[(1,)](x, num_warps=4)
    assert kernel.n_spills and {call.args[-1] for call in generate.call_args_list} == {"basic"}
    np.testing.assert_array_equal(x, np.arange(-131071, 1))


def test_32_warps_run_as_16_waves():
    assert multiplied(m=64, warps=32).metadata.num_warps == 16
    with pytest.raises(OutOfResources, match="threads"):
        multiplied(m=64, warps=64)


def test_assembly_that_sees_its_thread_keeps_its_warps():
    @treadle.jit
    def lanes(out):
        lane = tl.inline_asm_elementwise("v_mbcnt_lo_u32_b32 $0, -1, 0", "=v", [], tl.int32, True, 1)
        tl.store(out, lane)

    with pytest.raises(OutOfResources, match="threads"):
        lanes[(1,)](np.zeros(1, i32), num_warps=32)


def test_kpack_sets_the_k_that_a_lane_holds_side_by_side():
    functions = [parse_function(multiplied(kpack=n).asm["scheduled"]) for n in (1, 2)]
    reads = [next(op for op in function.walk() if op.opcode == "from_shared") for function in functions]
    layouts = [str(read.result.layout.registers[2]) for read in reads]
    assert layouts == ["16", "4"]


def test_waves_per_eu_bounds_the_registers():
    free, bounded = (multiplied(m=128, k=64, warps=4, waves_per_eu=waves).n_regs for waves in (0, 4))
    assert bounded <= 512 // 4 < free


def test_warps_that_are_doubled_for_a_large_tile_are_launched():
    @treadle.jit
    def kernel(source, out):
        tl.store(out + tl.arange(0, 2**15), tl.load(source + tl.arange(0, 2**15)))

    source, out = np.arange(2**15), np.zeros(2**15, int)
    assert kernel[(1,)](source, out, num_warps=1).binary.threads == 2 * 64
    np.testing.assert_array_equal(out, source)


@treadle.jit
def copy(source, out, start, count):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.load(source + start + at, mask=at < count, other=-1.0))


def test_buffers_reach_backward_and_larger_tensors_get_global_loads():
    data, out = np.arange(256, dtype=f32), np.zeros(64, f32)
    expected = np.where(np.arange(64) < 50, data[28:92], -1)
    kernel = copy[(1,)](data[128:], out, -100, 50)
    assert "buffer_load" in kernel.asm["amdgcn"] and np.array_equal(out, expected)
    huge = np.zeros(2**30 + 128, f32)  # only its last page is ever touched
    huge[-64:] = data[28:92]
    assembly = copy[(1,)](huge, out := np.zeros(64, f32), len(huge) - 64, 50).asm["amdgcn"]
    assert "global_load" in assembly and "buffer_load" not in assembly and np.array_equal(out, expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [("call void @llvm.amdgcn.s.wait.dscnt(i16 0)", "Cannot select"), ("nonsense", "pars")],
)
def test_an_abort_in_llvm_ends_only_its_own_process(body, message):
    module = f'target triple = "amdgcn-amd-amdhsa"\ndefine amdgpu_kernel void @k() {{ {body}\n ret void }}'
    with pytest.raises(llvm.LlvmError, match=message):
        llvm.generate(module, "gfx942")
    assert "s_endpgm" in llvm.generate(module.replace(body, ""), "gfx942")[0]


@pytest.mark.parametrize(
    ("package", "binding", "message"),
    [
        ("raise ModuleNotFoundError", "", r"^compiling for AMD's GPUs needs llvmlite: pip install 'treadle\[amd\]'"),
        ("", "llvm_version_info = 15, 0, 7", r"^llvmlite 0.44.0 has LLVM 15, .* 22 or newer: pip install"),
        ("", "raise OSError('no library')", r"^llvmlite 0.44.0 cannot be loaded \(no library\): pip install"),
    ],
    ids=["missing", "old", "broken"],
)
def test_an_unfit_llvmlite_is_blamed_and_not_the_kernel(package, binding, message, monkeypatch, tmp_path):
    (tmp_path / "llvmlite").mkdir()
    (tmp_path / "llvmlite/__init__.py").write_text(f"__version__ = '0.44.0'\n{package}")
    (tmp_path / "llvmlite/binding.py").write_text(binding)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(llvm._pools, "greedy", Pool(quiet=True))
    with pytest.raises(TreadleError, match=message):
        multiplied(m=16, k=128)


def test_asserting_traps():
    @treadle.jit
    def kernel(x):
        tl.device_assert(tl.load(x + tl.arange(0, 64)) < 63, "too large")

    kernel[(1,)](np.zeros(64, i32), debug=True)
    with pytest.raises(SimulationError, match="device_assert"):
        kernel[(1,)](np.arange(64, dtype=i32), debug=True)


@pytest.mark.parametrize("tiles, ahead, is_wide", [(12, 0, True), (7, 0, False), (12, -1, False)])
def test_programs_that_are_dealt_out_to_dies_keep_wide_loads_if_no_index_is_negative(tiles, ahead, is_wide):
    @treadle.jit
    def kernel(x, out, tiles, ahead, n):
        die, turn = tl.program_id(0) % 8, tl.program_id(0) // 8
        tile = die * (tiles // 8 + 1) + turn if die < tiles % 8 else die * (tiles // 8) + tiles % 8 + turn
        index = (tiles - 1 - tile + ahead) * 256 + tl.arange(0, 256)
        tl.store(out + tl.program_id(0) * 256 + tl.arange(0, 256), tl.load(x + 512 + index % n))

    x, out = torch.arange(1024, dtype=torch.int32), torch.zeros(12, 256, dtype=torch.int32)
    assembly = kernel[(12,)](x, out, tiles, ahead, 48, num_warps=1).asm["amdgcn"]
    turn, die = np.divmod(np.arange(12), 8)
    tile = die * (tiles // 8) + np.minimum(die, tiles % 8) + turn
    assert (out.numpy() == 512 + np.fmod((tiles - 1 - tile[:, None] + ahead) * 256 + np.arange(256), 48)).all()
    assert ("buffer_load_dwordx4" in assembly) == is_wide


@treadle.jit
def narrowed_product(x, y, out):
    at = tl.arange(0, 64)
    tl.store(out + at, (tl.load(x + at) * tl.load(y + at)).to(out.dtype.element_ty))


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize(("source", "narrow"), [(f32, f16), (f32, bf16), (f16, f16), (f64, f16)])
def test_a_product_of_zero_keeps_its_sign_through_a_cast(source, narrow, chip, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    x, y = np.resize([0.0, -0.0, 2.0, -2.0], 64).astype(source), np.repeat([0.0, -0.0, 3.0, -3.0], 16).astype(source)
    narrowed_product[(1,)](x, y, out := np.ones(64, narrow))
    assert out.tobytes() == (x * y).astype(narrow).tobytes()


@treadle.jit
def narrowed_scalars(out, a, b, n):
    tl.store(out, (a * b).to(tl.float16))
    tl.store(out + 1, (n % 7).to(tl.float32).to(tl.float16))


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950"])
def test_a_float_that_all_lanes_compute_alike_is_cast_to_f16(chip, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    narrowed_scalars[(1,)](out := np.ones(2, f16), 0.0, -3.0, 12)
    assert out.tobytes() == np.array([-0.0, 5.0], f16).tobytes()


def test_a_bit_that_is_tested_both_ways_keeps_both_outcomes(monkeypatch):
    @treadle.jit
    def either(x, y, out, n):
        row, at = tl.program_id(0), tl.arange(0, 256)
        if row % 2 == 0:
            tl.store(out + 1536 + at, 3)
        for i in range(n):
            if row % 2 == 1:  # noqa: SIM108
                value = tl.load(x + (i * 256 + at) // n)
            else:
                value = tl.load(y + at)
            tl.store(out + (row * n + i) * 256 + at, value)

    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    x, y, out = np.ones(256, np.float16), np.full(256, 2, np.float16), np.zeros((3, 3 * 256), np.float16)
    either[(2,)](x, y, out, 3)
    assert (out[0] == 2).all() and (out[1] == 1).all()
