"""Each check stops a faulty kernel at the right lines, and lets its repaired twin through, whatever the seed."""

import numpy as np
import pytest
from memory_families import noise, wait
from probes import Probe, recipe, vector

from treadle.errors import TreadleError
from treadle.simulator import SimulationError

SEEDS = range(6)
OWN_WORD = "mad.lo.u32 %r0, %t, 4, %s; xor.b32 %r1, %r0, 128; setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %w, 0;"
OWN_CHUNK = "mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %rd0, %t, 16, %x; setp.eq.u32 %p0, %t, 0;"
DESCRIPTOR = f"cvt.u64.u32 %rd1, %s; shr.u64 %rd1, %rd1, 4; add.u64 %rd1, %rd1, {16 << 32 | 8 << 16};"
WGMMA = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {vector(8, 4)}, %rd1, %rd1, 0, 1, 1, 0, 0;"
FENCE, COMMIT, WAIT = (
    f"wgmma.{name}.sync.aligned{rest};" for name, rest in (("fence", ""), ("commit_group", ""), ("wait_group", " 0"))
)
FILL = f"{OWN_CHUNK} {DESCRIPTOR} st.shared.v4.b32 [%r0], {{0, 0, 0, 0}};"
TMA_LOAD = "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%map0, {0}], [%s+2048];"
TMA_STORE = "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%map0, {0}], [%s]; cp.async.bulk.commit_group;"
INIT = "@%p0 mbarrier.init.shared.b64 [%s+2048], {};"
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], {};"

# What follows "FIX" on a line is left out of the faulty kernel. Then: the fault, its lines, and the threads.
CASES = {
    "read after write": (
        [OWN_WORD, "st.shared.b32 [%r0], %t;", "FIX bar.sync 0;", "@%p1 ld.shared.b32 %r2, [%r1];"],
        ("race", "uninitialised"),
        {4},
        64,
    ),
    "write after read": (
        [
            OWN_WORD,
            "st.shared.b32 [%r0], %t; bar.sync 0;",
            "ld.shared.b32 %r2, [%r1];",
            "FIX bar.sync 0;",
            "st.shared.b32 [%r0], 0;",
        ],
        ("race",),
        {3, 5},
        64,
    ),
    "write after write": (
        [OWN_WORD, "st.shared.b32 [%r0], %t;", "FIX bar.sync 0;", "st.shared.b8 [%r1+3], 1;"],
        ("race",),
        {2, 4},
        64,
    ),
    "arriving is not waiting": (
        [
            OWN_WORD,
            "st.shared.b32 [%r0], %t; bar.sync 0;",
            "@!%p1 st.shared.b32 [%r0], 1;",
            "@%p1 bar.arrive 1, 64; @!%p1 bar.sync 1, 64; FIX bar.sync 0;",
            "@%p1 ld.shared.b32 %r2, [%r1];",
        ],
        ("race",),
        {3, 5},
        64,
    ),
    "read beside atomics": (
        [
            OWN_WORD,
            "@%p0 st.shared.b32 [%s], 0; bar.sync 0;",
            "red.shared.add.u32 [%s], 1;",
            "FIX bar.sync 0;",
            "ld.shared.b32 %r2, [%s];",
        ],
        ("race",),
        {3, 5},
        64,
    ),
    "never written": (
        [OWN_WORD, "st.shared.b16 [%r0], 1; FIX st.shared.b16 [%r0+2], 1;", "ld.shared.b32 %r2, [%r0];"],
        ("uninitialised",),
        {3},
        32,
    ),
    "copy not waited for": (
        [
            OWN_CHUNK,
            "cp.async.cg.shared.global [%r0], [%rd0], 16;",
            "cp.async.commit_group; cp.async.wait_group 1; FIX cp.async.wait_group 0;",
            "ld.shared.b32 %r2, [%r0];",
        ],
        ("in flight",),
        {2, 4},
        32,
    ),
    "copy not committed": (
        [
            OWN_CHUNK,
            "cp.async.cg.shared.global [%r0], [%rd0], 16;",
            "FIX cp.async.commit_group;",
            "cp.async.wait_group 0; ld.shared.b32 %r2, [%r0];",
        ],
        ("in flight",),
        {2, 4},
        32,
    ),
    "one lane vouches for the warp's copies": (
        [
            OWN_CHUNK + INIT.format(32),
            "cp.async.cg.shared.global [%r0], [%rd0], 16;",
            "@%p0 cp.async.mbarrier.arrive.shared.b64 [%s+2048];"
            " FIX @!%p0 cp.async.mbarrier.arrive.shared.b64 [%s+2048];",
            f"mbarrier.arrive.shared.b64 _, [%s+2048]; {wait('%s+2048', 0)}",
            "ld.shared.b32 %r2, [%r0];",
        ],
        ("in flight",),
        {2, 5},
        32,
    ),
    "proxy fence by the writers": (
        [FILL, "FIX fence.proxy.async;", f"bar.sync 0; {FENCE}", WGMMA, COMMIT + WAIT],
        ("proxy fence",),
        {1, 4},
        128,
    ),
    "proxy fence by the reader": (
        [f"fence.proxy.async; {FILL}", "bar.sync 0; FIX fence.proxy.async;", FENCE + WGMMA],
        ("proxy fence",),
        {1, 3},
        128,
    ),
    "accumulator in flight": (
        [FILL, f"fence.proxy.async; bar.sync 0; {FENCE}", WGMMA, f"{COMMIT} FIX {WAIT}", "mov.b32 %r2, %r9;"],
        ("in flight",),
        {3, 5},
        128,
    ),
    "operand in flight": (
        [
            FILL,
            f"fence.proxy.async; bar.sync 0; {FENCE}",
            WGMMA,
            f"{COMMIT} FIX {WAIT}",
            "bar.sync 0; st.shared.b32 [%r0], 0;",
        ],
        ("in flight",),
        {3, 5},
        128,
    ),
    "register operand in flight": (
        [
            FILL,
            f"fence.proxy.async; bar.sync 0; {FENCE}",
            WGMMA.replace("%rd1, %rd1, 0, 1, 1, 0", f"{vector(20, 4)}, %rd1, 0, 1, 1"),
            f"{COMMIT} FIX {WAIT}",
            "mov.b32 %r21, 0;",
        ],
        ("in flight",),
        {3, 5},
        128,
    ),
    "register fence": (
        [FILL, f"fence.proxy.async; bar.sync 0; {FENCE}", "mov.b32 %r8, 0;", f"FIX {FENCE}", WGMMA],
        ("race",),
        {3, 5},
        128,
    ),
    "too few bytes expected": (
        [
            OWN_CHUNK + INIT.format(1),
            f"{EXPECT.format(0)} FIX @%p0 mbarrier.init.shared.b64 [%s+2048], 1; {EXPECT.format(512)}",
            f"@%p0 {TMA_LOAD}",
            wait("%s+2048", 0),
            "ld.shared.b32 %r2, [%r0];",
        ],
        ("in flight",),
        {3, 5},
        32,
    ),
    "barrier used before its init": (
        [OWN_CHUNK + INIT.format(64), "FIX bar.sync 0;", "mbarrier.arrive.shared.b64 _, [%s+2048];"],
        ("race", "uninitialised"),
        {3},
        64,
    ),
    "phase overrun": (
        [
            OWN_CHUNK + INIT.format(32),
            "mbarrier.arrive.shared.b64 _, [%s+2048];",
            f"FIX {wait('%s+2048', 0)}",
            "mbarrier.arrive.shared.b64 _, [%s+2048];",
        ],
        ("race",),
        {2, 4},
        32,
    ),
    "a waiter that can be lapped": (
        [
            f"{OWN_WORD} {INIT.format(1)} bar.sync 0; @%p0 mbarrier.arrive.shared.b64 _, [%s+2048];",
            wait("%s+2048", 0),
            "FIX bar.sync 0;",
            "@%p0 mbarrier.arrive.shared.b64 _, [%s+2048];",
        ],
        ("deadlock",),
        {2},
        64,
    ),
    "lanes trade values": (
        [OWN_WORD, "st.shared.b32 [%r0], %t;", "FIX bar.warp.sync -1;", "ld.shared.b32 %r2, [%s];"],
        ("race",),
        {2, 4},
        32,
    ),
    "one lane releases for its warp": (
        [
            f"{OWN_WORD} {INIT.format(2)} bar.sync 0;",
            "st.shared.b32 [%r0], %t;",
            "FIX bar.warp.sync -1;",
            "setp.eq.u32 %p2, %laneid, 0; @%p2 mbarrier.arrive.shared.b64 _, [%s+2048];",
            f"{wait('%s+2048', 0)} ld.shared.b32 %r2, [%r1];",
        ],
        ("race",),
        {2, 5},
        64,
    ),
    "one lane waits for its warp": (
        [
            FILL + "fence.proxy.async; bar.warp.sync -1;",
            f"@%p0 {TMA_STORE}",
            "cp.async.bulk.wait_group.read 0; FIX bar.warp.sync -1;",
            "st.shared.b32 [%r0], 1;",
        ],
        ("race",),
        {2, 4},
        32,
    ),
    "an arrival overtakes other lanes' copies": (
        [
            OWN_CHUNK + INIT.format(1) + "cp.async.cg.shared.global [%r0], [%rd0], 16;",
            "cp.async.mbarrier.arrive.shared.b64 [%s+2048];",
            "FIX bar.warp.sync -1;",
            f"@%p0 mbarrier.arrive.shared.b64 _, [%s+2048]; {wait('%s+2048', 0)}",
        ],
        ("race",),
        {2},
        32,
    ),
    "exit under a bulk store": (
        [
            FILL + "fence.proxy.async; bar.warp.sync -1;",
            f"@%p0 {TMA_STORE}",
            "FIX @%p0 cp.async.bulk.wait_group.read 0;",
        ],
        ("in flight",),
        {2},
        32,
    ),
    "the wrong lane waits": (
        [
            FILL + "fence.proxy.async; bar.warp.sync -1;",
            f"@%p0 {TMA_STORE}",
            "@!%p0 cp.async.bulk.wait_group 0; FIX cp.async.bulk.wait_group 0;",
            "bar.warp.sync -1; st.shared.b32 [%r0], 1;",
        ],
        ("in flight",),
        {2, 4},
        32,
    ),
    "two barriers": (
        [
            OWN_WORD,
            "@%p1 bar.sync 1, 64;",
            "FIX @!%p1 bar.arrive 1, 64; @%p1 bar.arrive 2, 64;",
            "@!%p1 bar.sync 2, 64;",
        ],
        ("deadlock",),
        {2, 4},
        64,
    ),
    "an arrival is missing": (
        [
            OWN_WORD + INIT.format(2),
            "@%p0 mbarrier.arrive.shared.b64 _, [%s+2048]; FIX @%p0 mbarrier.arrive.shared.b64 _, [%s+2048];",
            wait("%s+2048", 0),
        ],
        ("deadlock",),
        {3},
        32,
    ),
    "a shuffle without its lanes": (
        [
            OWN_WORD,
            "@%p0 bra away;",
            "shfl.sync.idx.b32 %r2, %t, 0, 31, -1; bra end;",
            "away: FIX exit;",
            "bar.warp.sync -1; end:",
        ],
        ("deadlock",),
        {3, 5},
        32,
    ),
    "registers that nobody gives up": (
        [
            "setp.lt.u32 %p0, %w, 4;",
            "@%p0 setmaxnreg.dec.sync.aligned.u32 160; FIX @%p0 setmaxnreg.dec.sync.aligned.u32 24;",
            "@!%p0 setmaxnreg.inc.sync.aligned.u32 240;",
        ],
        ("deadlock",),
        {3},
        384,
    ),
    "past an argument": (
        ["mov.u64 %rd0, 4096; FIX mov.u64 %rd0, 4092;", "add.u64 %rd0, %rd0, %x; ld.global.b32 %r0, [%rd0];"],
        ("out of bounds",),
        {2},
        32,
    ),
    "past shared memory": (
        ["add.u32 %r0, %s, 4096; FIX add.u32 %r0, %s, 4092;", "st.shared.b32 [%r0], 0;"],
        ("out of bounds",),
        {2},
        32,
    ),
    "misaligned vector": (
        ["add.u64 %rd0, %x, 8; FIX add.u64 %rd0, %x, 16;", f"st.global.v4.b32 [%rd0], {vector(0, 4)};"],
        ("misaligned",),
        {2},
        32,
    ),
    "misaligned copy": (
        [OWN_CHUNK, "add.u32 %r0, %r0, 8; FIX add.u32 %r0, %r0, 8;", "cp.async.cg.shared.global [%r0], [%rd0], 16;"],
        ("misaligned",),
        {3},
        32,
    ),
}


def kernel(lines, threads, repaired):
    body = "\n".join(line.replace("FIX", "") if repaired else line.partition("FIX")[0] + " " for line in lines)
    return Probe(body, {"x": noise(4096)}, threads, maps=(recipe(0, 4, [1024], [], [128]),))


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_at_its_lines_and_its_repair_passes(name):
    lines, kinds, blamed, threads = CASES[name]
    for seed in SEEDS:
        kernel(lines, threads, repaired=True).simulate(seed=seed)
        with pytest.raises(SimulationError) as caught:
            kernel(lines, threads, repaired=False).simulate(seed=seed)
        assert caught.value.kind in kinds
        assert blamed <= {site.span.line for site in caught.value.sites}


def test_neighbouring_bytes_and_copies_of_one_value_do_not_race():
    body = """and.b32 %r0, %t, 31; mad.lo.u32 %r1, %r0, 2, %w; add.u32 %r1, %r1, %s; st.shared.b8 [%r1], %t;
        mad.lo.u32 %r1, %r0, 4, %s; st.shared.b32 [%r1+64], %r0; bar.sync 0;
        ld.shared.b32 %r1, [%s+60]; ld.shared.b32 %r2, [%s+72]; st.global.v2.b32 [%out], {%r1, %r2};"""
    out = Probe(body, {"out": np.zeros(8, np.uint8)}, 64).simulate()["out"]
    assert out.tolist() == [30, 62, 31, 63, 2, 0, 0, 0]


def test_a_deadlock_says_who_waits_for_what():
    body = f"""{OWN_WORD} {INIT.format(1)} {EXPECT.format(96)} bar.sync 0; @%p1 bra other;
        {wait("%s+2048", 0)}
        other: bar.sync 3;"""
    with pytest.raises(SimulationError) as caught:
        Probe(body, threads=96).simulate()
    assert "warp 0: waiting for barrier 3, which needs 3 warps and has only these: 0, at probe:3" in str(caught.value)
    assert "warps 1, 2: waiting for phase 0 of the mbarrier at 0xc00: 0 of 1 arrivals and 96 bytes" in str(caught.value)


def test_without_checks_a_copy_lands_late_or_early_by_the_seed():
    body = f"""{OWN_CHUNK} st.shared.b32 [%r0], 7; cp.async.cg.shared.global [%r0], [%rd0], 16; {"nanosleep.u32 1;" * 4}
        ld.shared.b32 %r1, [%r0]; cp.async.wait_all; st.global.b32 [%rd0], %r1;"""
    probe = Probe(body, {"x": np.ones(128, np.uint32)})
    assert [probe.simulate(checks=False, seed=seed)["x"][0] for seed in (0, 2)] == [7, 1]


def test_the_seed_draws_the_order_of_the_warps():
    body = "atom.global.add.u32 %r0, [%out], 1; mad.wide.u32 %rd0, %t, 4, %out; st.global.b32 [%rd0+4], %r0;"
    probe = Probe(body, {"out": np.zeros(129, np.uint32)}, 128)
    orders = [probe.simulate(seed=seed)["out"][1:].tolist() for seed in (0, 0, 1, 2, 3)]
    assert orders[0] == orders[1]
    assert len(set(map(tuple, orders))) > 2
    assert all(sorted(order) == list(range(128)) for order in orders)


@pytest.mark.parametrize(
    "line",
    [
        "frobnicate.b32 %r0, %r1;",
        "add.wobbly.s32 %r0, %r0, 1;",
        "add.s32 %r0, %r0;",
        "add.s64 %r0, %r0, 1;",
        "bra nowhere;",
        "mov.b32 %q, 0;",
    ],
)
def test_an_unknown_instruction_is_an_error_even_if_it_never_runs(line):
    with pytest.raises(SimulationError) as caught:
        Probe(f"exit;\n{line}").simulate()
    assert (caught.value.kind, caught.value.sites[0].span.line) == ("unknown instruction", 2)


def test_an_instruction_of_a_later_chip_is_refused():
    with pytest.raises(SimulationError, match="needs sm_90"):
        Probe("elect.sync _|%p0, -1;", target="sm80").simulate()


def test_an_endless_kernel_meets_the_step_limit(monkeypatch):
    monkeypatch.setenv("TREADLE_SIM_STEP_LIMIT", "5000")
    with pytest.raises(SimulationError, match=r"after 5000 instructions.*TREADLE_SIM_STEP_LIMIT") as caught:
        Probe("mov.b32 %r0, 0;\nagain: bra again;").simulate()
    assert caught.value.sites[0].span.line == 2


@pytest.mark.parametrize(("name", "value"), [("SEED", "many"), ("STEP_LIMIT", "0"), ("MULTIPROCESSORS", "-1")])
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"TREADLE_SIM_{name}", value)
    with pytest.raises(TreadleError, match=f"TREADLE_SIM_{name}"):
        Probe("ret;").simulate()
