"""A value that must be uniform stops the simulator where threads disagree about it."""

import re

import numpy as np
import pytest
from probes import Probe, vector

import treadle
import treadle.language as tl
from treadle.lower import reductions
from treadle.simulator import SimulationError

SEEDS = range(3)


def disagreement(body, threads, **settings):
    with pytest.raises(SimulationError) as caught:
        Probe(body, threads=threads).simulate(**settings)
    assert caught.value.kind == "not uniform"
    return caught.value


@pytest.mark.parametrize("copies", [1, 16, 31, 32, 64, 96, 127])
def test_only_the_threads_that_hold_copies_must_agree(copies):
    def body(kept):
        return f"and.b32 %r0, %t, {kept};\n// treadle: uniform reduction {copies} i32 %r0"

    for seed in SEEDS:
        Probe(body(127 & ~copies), threads=128).simulate(seed=seed)
        error = disagreement(body(copies & -copies), 128, seed=seed)
        first, second = map(int, re.findall(r"thread (\d+) has", error.message))
        assert (first ^ second) & copies & -copies and not (first ^ second) & ~copies


def test_warps_are_compared_trip_by_trip():
    def body(last_trip):
        return f"""mov.b32 %r0, 0; trip: setp.eq.u32 %p0, %r0, 39; selp.b32 %r1, {last_trip}, %r0, %p0;
// treadle: uniform bound 63 u32 %r1
            add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 40; @%p0 bra trip;"""

    for seed in SEEDS:
        Probe(body(0), threads=64).simulate(seed=seed)
        assert "a bound of a loop" in disagreement(body("%w"), 64, seed=seed).message


@pytest.mark.parametrize(
    ("type", "alike", "unlike"), [("f32", 0x7FC00000, 0x3F800000), ("i8", 0xFF, 0), ("f16", 0xFFFF, 0x3C00)]
)
def test_the_payload_of_a_nan_and_unused_bits_do_not_count(type, alike, unlike):
    def body(bits):
        return f"mad.lo.u32 %r0, %t, 257, 0; or.b32 %r0, %r0, {bits};\n// treadle: uniform operand 31 {type} %r0"

    Probe(body(alike)).simulate()
    assert "accesses memory for all" in disagreement(body(unlike), 32).message


def test_a_branch_that_is_declared_uniform():
    body = "setp.lt.u32 %p0, %t, {}; @%p0 bra.uni end; end:"
    Probe(body.format(32), threads=64).simulate()
    assert "thread 40 has False, and thread 32 has True" in disagreement(body.format(40), 64).message
    Probe(body.format(40), threads=64).simulate(checks=False)


@pytest.mark.parametrize("varying", ["%w", "%laneid"])
def test_the_descriptors_of_a_warpgroup(varying):
    body = """mad.lo.u32 %r0, %t, 16, %s; st.shared.v4.b32 [%r0], {{0, 0, 0, 0}}; fence.proxy.async; bar.sync 0;
        shr.u32 %r1, %s, 4; add.u32 %r1, %r1, {}; cvt.u64.u32 %rd1, %r1; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {}, %rd1, %rd1, 0, 1, 1, 0, 0;"""
    Probe(body.format(1, vector(8, 4)), threads=128).simulate()
    assert "the descriptor of B" in disagreement(body.format(varying, vector(8, 4)), 128).message


def spread(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.argmax(tl.load(x + i), 0, tie_break_left=False))


@pytest.mark.parametrize("target", ["sm90", "gfx90a", "gfx942"])
@pytest.mark.parametrize("warps", [1, 8])
def test_a_reduction_whose_lanes_combine_in_different_orders_is_stopped(monkeypatch, tmp_path, target, warps):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x, out = np.ones(1024, np.float32), np.zeros(1024, np.int32)
    treadle.jit(spread)[(1,)](x, out, 1024, num_warps=warps)
    assert len(set(out)) == 1
    monkeypatch.setattr(reductions, "_commutes", lambda block: True)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    with pytest.raises(SimulationError, match=r"not uniform: .* the result of a reduction(.|\n)*tl\.argmax"):
        treadle.jit(spread)[(1,)](x, out, 1024, num_warps=warps)


@treadle.jit
def by_own_thread(out):
    thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
    for trip in range(thread % 3):
        if thread == 0 or trip == 0:
            tl.store(out, 5)
    if thread < 7:
        tl.store(out + 1, 6)


def test_threads_may_part_where_assembly_tells_them_apart(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    out = np.zeros(2, np.int32)
    by_own_thread[(1,)](out)
    assert out[1] == 6
