"""What each of NVIDIA's chips is compiled for, what it holds, and the hints that its caches get."""

import re

import numpy as np
import pytest
from yardstick_cases import CASES

import treadle
import treadle.language as tl
from treadle.hardware.nvidia import architecture_of, machine_of
from treadle.hardware.occupancy import blocks_by_memory
from treadle.targets.nvidia import assembler

pytestmark = pytest.mark.skipif(not assembler.available(), reason="needs the extra `cuda`")

CUDA_12_8 = {"sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_100a", "sm_101", "sm_120", "sm_120a"}
CUDA_13_0 = CUDA_12_8 - {"sm_101"} | {"sm_88", "sm_100f", "sm_103", "sm_103a", "sm_103f", "sm_120f"}


@pytest.mark.parametrize(
    ("capability", "known", "expected"),
    [
        (86, CUDA_13_0, "sm_86"),
        (120, CUDA_13_0, "sm_120a"),
        (107, CUDA_13_0 | {"sm_107", "sm_107a", "sm_107f"}, "sm_107a"),
        (107, CUDA_13_0, "sm_103f"),
        (107, CUDA_12_8, "sm_100"),
        (88, CUDA_12_8, "sm_86"),
        (110, CUDA_12_8, None),
        (130, CUDA_13_0, None),
    ],
)
def test_a_chip_gets_the_best_architecture_that_it_runs(capability, known, expected):
    assert architecture_of(capability, known) == expected


@treadle.jit
def pack_fp4(x, out):
    text: tl.constexpr = "{ .reg .b8 both; cvt.rn.satfinite.e2m1x2.f32 both, $1, $1; cvt.u32.u8 $0, both; }"
    tl.store(out, tl.inline_asm_elementwise(text, "=r,r", [tl.load(x)], tl.int32, True, 1))


@pytest.mark.parametrize("target", ["sm100", "sm103", "sm107", "sm120"])
def test_inline_ptx_may_use_the_instructions_of_blackwell(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    assert pack_fp4.warmup(np.zeros(1, "f4"), np.zeros(1, "i4"), grid=(1,)).asm["cubin"].startswith(b"\x7fELF")


def test_a_chip_of_an_unknown_family_is_named(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm190")
    with pytest.raises(treadle.TreadleError, match="no architecture that runs on sm190"):
        pack_fp4.warmup(np.zeros(1, "f4"), np.zeros(1, "i4"), grid=(1,))


@pytest.mark.parametrize("capability", [80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121])
def test_resident_threads_and_blocks_are_what_ptxas_allows(capability):
    def fits(blocks, threads):
        header = f".version 9.0\n.target sm_{capability}\n.address_size 64"
        ptx = f"{header}\n.visible .entry k() .maxntid {threads} .minnctapersm {blocks} {{ ret; }}"
        return "warning" not in assembler.assemble(ptx, f"sm_{capability}").log

    machine = machine_of(capability)
    for blocks, threads in (blocks_by_memory(machine, 0, 4), 128), (machine.blocks_per_sm, 32):
        assert fits(blocks, threads) and not fits(blocks + 1, threads)


@treadle.jit
def copy(x, out, CACHE: tl.constexpr, POLICY: tl.constexpr, VOLATILE: tl.constexpr):
    at = tl.arange(0, 128)
    value = tl.load(x + at, cache_modifier=CACHE, eviction_policy=POLICY, volatile=VOLATILE)
    tl.store(out + at, value, cache_modifier=CACHE, eviction_policy=POLICY)


@pytest.mark.parametrize(
    ("cache", "policy", "volatile", "load", "store"),
    [
        ("", "", False, "ld.global", "st.global"),
        (".cs", "", False, "ld.global.cs", "st.global.cs"),
        ("", "evict_first", False, *(f"{op}.global.L1::evict_first.L2::cache_hint" for op in ("ld", "st"))),
        (".cg", "evict_last", False, "ld.global.cg.L2::cache_hint", "st.global.cg.L2::cache_hint"),
        ("", "evict_last", True, "ld.volatile.global", "st.global.L1::evict_last.L2::cache_hint"),
    ],
)
def test_the_hints_of_loads_and_stores(cache, policy, volatile, load, store, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm80")
    x, out = np.arange(128, dtype="f4"), np.zeros(128, "f4")
    ptx = copy[(1,)](x, out, cache, policy, volatile).asm["ptx"]
    assert (out == x).all()
    assert re.findall(r"((?:ld|st)\S*global\S*)\.b32", ptx) == [load, store]
    assert re.findall(r"createpolicy\.fractional\.L2::(\w+)", ptx) == ([policy] if policy else [])


@treadle.jit
def product(a, b, c, n):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for step in range(n):
        left = tl.load(a + step * 4096 + tile, cache_modifier=".ca")
        total = tl.dot(left, tl.load(b + step * 4096 + tile, eviction_policy="evict_last"), total)
    tl.store(c + tile, total.to(tl.float16), eviction_policy="evict_first")


def copies_of_a_product(**options):
    """Each kind of copy between global and shared memory, with its policy."""
    a, c = np.ones((9, 64, 64), "f2"), np.zeros((64, 64), "f2")
    ptx = product[(1,)](a, a, c, 9, **options).asm["ptx"]
    assert (c == 9 * 64).all()
    return set(re.findall(r"cp\.async\.(ca|cg|bulk)\S*global\S* [^;]*?(?:%(evict_\w+))?;", ptx))


def test_the_copy_engine_gets_the_policy(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    assert {("bulk", ""), ("bulk", "evict_last"), ("bulk", "evict_first")} <= copies_of_a_product()


@pytest.mark.parametrize(("release", "policy", "stages"), [((13, 0), "", 2), ((13, 4), "evict_last", 3)])
def test_threads_copy_with_the_policy_where_ptxas_gets_it_right(release, policy, stages, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm80")
    monkeypatch.setattr(assembler, "release", lambda: release)
    monkeypatch.setattr(assembler, "available", lambda: False)
    assert copies_of_a_product(num_stages=stages) == {("ca", ""), ("cg", policy)}


@pytest.mark.parametrize("target", ["sm100", "sm120", "sm121"])
def test_blackwell_gets_roles_that_hopper_can_run_too(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    binary = CASES["matmul"]("cpu").check().binary
    plan = binary.summary.plan
    assert plan.grid.persistent and plan.registers.by_role and all(load.by_tma for load in plan.ring_loads)
    for capability in int(target[2:]), 90:
        assembled = assembler.assemble_for(binary.assembly, capability)
        assert not assembled.spills and "setmaxnreg" not in assembled.log  # where it says that it drops those
