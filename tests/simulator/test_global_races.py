"""Races on global memory, in small PTX kernels: each is found whatever the seed, and its repair passes."""

from typing import NamedTuple

import numpy as np
import pytest
from memory_families import wait
from probes import Probe, recipe, vector

from treadle.simulator import SimulationError

SEEDS = range(6)
# %rd0 is the thread's own word of `x`, %rd1 that of a thread in the other warp, and %rd2 that of the next lane.
# %rd3 is its own 16 bytes, and %r0 the same of shared memory. %p0 is thread 0, %p1 warp 0, and %p2 block 0.
START = (
    "mad.wide.u32 %rd0, %t, 4, %x; xor.b32 %r1, %t, 32; mad.wide.u32 %rd1, %r1, 4, %x; xor.b32 %r1, %t, 1;"
    "mad.wide.u32 %rd2, %r1, 4, %x; mad.wide.u32 %rd3, %t, 16, %x; mad.lo.u32 %r0, %t, 16, %s;"
    "setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %w, 0; setp.eq.u32 %p2, %ctaid.x, 0;"
    "@%p0 mbarrier.init.shared.b64 [%s+2048], 1; st.shared.v4.b32 [%r0], {%t, 1, 2, 3};"
    "fence.proxy.async.shared::cta; bar.sync 0;"
)
STORE, LOAD = "st.global.b32 [%rd0], %t;", "ld.global.b32 %r2, [%rd1];"
COPY = "cp.async.cg.shared.global [%r0], [%rd3], 16; cp.async.commit_group;"
TMA_LOAD = (
    "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], 512; @%p0 cp.async.bulk.tensor.1d.shared::cluster.global"
    ".mbarrier::complete_tx::bytes [%s+1024], [%map0, {0}], [%s+2048];"
)
LOADED = wait("%s+2048", 0)
TMA_STORE = (
    "@%p0 cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%map0, {0}], [%s]; cp.async.bulk.commit_group;"
    "cp.async.bulk.wait_group.read 0;"
)
STORED = "cp.async.bulk.wait_group 0;"
RELEASE = "@%p0 red.release.gpu.global.add.u32 [%flag], 1;"


def spin(load, until=1):
    """For thread 0 to wait until the flag has been raised so often."""
    return f"{{ @!%p0 bra out; again: {load}; setp.lt.u32 %p3, %r3, {until}; @%p3 bra again; out: }}"


ACQUIRE = spin("ld.acquire.gpu.global.u32 %r3, [%flag]")
POLL = spin("ld.volatile.global.u32 %r3, [%flag]")


class Case(NamedTuple):
    """A line is either text, or a pair: what the faulty kernel has, and what its repair has. `START` is line 1."""

    lines: list
    blamed: set
    kind: str = "race"
    threads: int = 64
    blocks: int = 1

    def probe(self, repaired):
        lines = [line if isinstance(line, str) else line[repaired] for line in self.lines]
        arrays = {"x": np.arange(5000, 6024, dtype=np.uint32), "flag": np.zeros(64, np.uint32)}
        maps = (recipe(0, 4, [1024], [], [128]),)
        return Probe("\n".join([START, *lines]), arrays, self.threads, self.blocks, maps=maps)


def missing(text):
    return "", text


WITHIN_A_PROGRAM = {
    "read after write": Case([STORE, missing("bar.sync 0;"), LOAD], {2, 4}),
    "write after read": Case([LOAD, missing("bar.sync 0;"), STORE], {2, 4}),
    "write after write": Case([STORE, missing("bar.sync 0;"), "st.global.b8 [%rd1+3], 1;"], {2, 4}),
    "a warp barrier is for one warp": Case([STORE, ("bar.warp.sync -1;", "bar.sync 0;"), LOAD], {2, 4}),
    "lanes trade values": Case([STORE, missing("bar.warp.sync -1;"), "ld.global.b32 %r2, [%rd2];"], {2, 4}, threads=32),
    "all read what one lane then writes": Case(
        ["ld.global.b32 %r2, [%x];", missing("bar.warp.sync -1;"), "@%p0 st.global.b32 [%x], 1;"], {2, 4}, threads=32
    ),
    "a later read does not hide an earlier one": Case(
        [LOAD, "ld.global.b32 %r2, [%rd0];", missing("bar.sync 0;"), STORE], {2, 5}
    ),
    "a read beside atomics": Case(
        ["atom.global.add.u32 %r2, [%x], 1;", missing("bar.sync 0;"), "@%p0 ld.global.b32 %r2, [%x];"], {2, 4}
    ),
    "atomics after a store": Case([STORE, missing("bar.sync 0;"), "red.global.add.u32 [%rd1], 1;"], {2, 4}),
    "atomics after a store that changes nothing": Case(
        ["@%p0 st.global.b32 [%flag], 0;", missing("bar.sync 0;"), "red.global.add.u32 [%flag], 1;"], {2, 4}
    ),
    "either of two equal stores may come first": Case(
        ["@%p0 ld.global.b32 %r2, [%x];", missing("bar.sync 0;"), "st.global.b32 [%x], 7;"], {2, 4}
    ),
    "either of two equal stores may come last": Case(
        ["st.global.b32 [%x], 7; bar.warp.sync -1;", missing("bar.sync 0;"), "@%p0 st.global.b32 [%x], 8;"], {2, 4}
    ),
    "two trips of one store": Case(
        [
            "mov.b32 %r4, 0; mov.b64 %rd4, %rd0; trip:",
            "st.global.b32 [%rd4], %t;",
            missing("bar.sync 0;"),
            "mov.b64 %rd4, %rd1; add.u32 %r4, %r4, 1; setp.lt.u32 %p3, %r4, 2; @%p3 bra trip;",
        ],
        {3},
    ),
    "a partial load wants one of its bytes": Case(
        [STORE, missing("bar.sync 0;"), f"@%p0 ld.global.v4.b32 {vector(4, 4)}, [%x+128]; // partial"], {2, 4}
    ),
    "a copy reads what another warp stores": Case([STORE, missing("bar.sync 0;"), COPY, "cp.async.wait_all;"], {2, 4}),
    "a copy reads until it is waited for": Case(
        [COPY, missing("cp.async.wait_all;"), "bar.sync 0; st.global.b32 [%rd3], 1;"], {2, 4}, "in flight"
    ),
    "a lane waits only for its own copy": Case(
        [COPY + "cp.async.wait_all;", missing("bar.warp.sync -1;"), STORE], {2, 4}, threads=32
    ),
}

BETWEEN_PROXIES = {
    "the writers fence": Case(
        [STORE, missing("fence.proxy.async.global;"), "bar.sync 0;", TMA_LOAD + LOADED], {2, 5}, "proxy fence"
    ),
    "the reader fences": Case(
        [STORE + "bar.sync 0;", missing("@%p0 fence.proxy.async;"), TMA_LOAD + LOADED], {2, 4}, "proxy fence"
    ),
    "a fence for shared memory": Case(
        [STORE, ("fence.proxy.async.shared::cta;", "fence.proxy.async;"), "bar.sync 0;", TMA_LOAD + LOADED],
        {2, 5},
        "proxy fence",
    ),
    "one lane fences before the barrier": Case(
        [STORE, ("@%p0 fence.proxy.async;", "fence.proxy.async;"), "bar.sync 0;", TMA_LOAD + LOADED],
        {2, 5},
        "proxy fence",
        threads=32,
    ),
    "a fence is no barrier": Case([STORE + "fence.proxy.async;", missing("bar.sync 0;"), TMA_LOAD + LOADED], {2, 4}),
    "a bulk store over plain stores": Case(
        [STORE, missing("fence.proxy.async.global;"), "bar.sync 0;", TMA_STORE], {2, 5}, "proxy fence"
    ),
    "a bulk store over plain loads": Case(
        [LOAD, missing("fence.proxy.async.global;"), "bar.sync 0;", TMA_STORE], {2, 5}, "proxy fence"
    ),
    "a store under a bulk load": Case([TMA_LOAD, missing(LOADED), "bar.sync 0;" + STORE], {2, 4}, "in flight"),
    "a load under a bulk store": Case([TMA_STORE, missing(STORED), "bar.sync 0;" + LOAD], {2, 4}, "in flight"),
    "the old bytes over a bulk store": Case(
        [TMA_STORE, missing(STORED), "@%p0 st.global.b32 [%x], 5000;"], {2, 4}, "in flight"
    ),
    "a bulk load under a bulk store": Case([TMA_STORE, missing(STORED), TMA_LOAD + LOADED], {2, 4}, "in flight"),
    "a bulk store under a bulk store": Case(
        [TMA_STORE, missing(STORED), TMA_STORE.replace("[%s]", "[%s+512]")], {2, 4}, "in flight"
    ),
}


def handed_over(before=STORE, send=f"bar.sync 0; {RELEASE}", receive=f"{ACQUIRE} bar.sync 0;", after=LOAD, **keywords):
    """Block 1 does `before` and sends; block 0 receives, and does `after`."""
    return Case(["@%p2 bra receive;", before, send, "exit; receive:", receive, after], {3, 7}, blocks=2, **keywords)


def sent_by(faulty, repaired):
    return handed_over(send=(faulty, repaired))


def received_by(faulty, repaired):
    return handed_over(receive=(faulty, repaired))


RAISE = "@%p0 red.relaxed.gpu.global.add.u32 [%flag], 1;"
LOCK = "{ @!%p0 bra out; again: atom.acquire.gpu.global.cas.b32 %r3, [%flag], 0, 1; setp.ne.u32 %p3, %r3, 0;"
LOCK += "@%p3 bra again; out: } bar.sync 0;"
INCREMENT = "ld.global.b32 %r2, [%rd0]; add.u32 %r2, %r2, 1; st.global.b32 [%rd0], %r2;"
COUNT = "bar.sync 0; @%p0 atom.{}.gpu.global.add.u32 %r3, [%flag], 1; setp.eq.and.u32 %p3, %r3, 3, %p0;"
OWN_PART = "mad.lo.u32 %r4, %ctaid.x, 64, %t; mad.wide.u32 %rd4, %r4, 4, %x; st.global.b32 [%rd4], %t;"

BETWEEN_PROGRAMS = {
    "no atomics": Case([missing("@!%p2 exit;"), INCREMENT], {3}, blocks=2),
    "no barrier before the release": sent_by(RELEASE, f"bar.sync 0; {RELEASE}"),
    "no barrier after the acquire": received_by(ACQUIRE, f"{ACQUIRE} bar.sync 0;"),
    "no warp barrier before the release": handed_over(
        send=(RELEASE, f"bar.warp.sync -1; {RELEASE}"), after="ld.global.b32 %r2, [%rd0];", threads=32
    ),
    "no warp barrier after the acquire": handed_over(
        receive=(ACQUIRE, f"{ACQUIRE} bar.warp.sync -1;"), after="ld.global.b32 %r2, [%rd0];", threads=32
    ),
    "loads are released too": handed_over(LOAD, (RELEASE, f"bar.sync 0; {RELEASE}"), after=STORE),
    "a relaxed write": sent_by(f"bar.sync 0; {RAISE}", f"bar.sync 0; fence.acq_rel.gpu; {RAISE}"),
    "a fence before the barrier": sent_by(f"membar.gl; bar.sync 0; {RAISE}", f"bar.sync 0; membar.gl; {RAISE}"),
    "a fence within the block": sent_by(f"bar.sync 0; fence.sc.cta; {RAISE}", f"bar.sync 0; fence.sc.sys; {RAISE}"),
    "a release within the block": sent_by(
        "bar.sync 0; @%p0 st.release.cta.global.u32 [%flag], 1;",
        "bar.sync 0; @%p0 st.release.gpu.global.u32 [%flag], 1;",
    ),
    "an acquire within the block": received_by(
        f"{ACQUIRE} bar.sync 0;".replace("gpu", "cta"), f"{ACQUIRE} bar.sync 0;"
    ),
    "a volatile read": received_by(f"{POLL} bar.sync 0;", f"{POLL} fence.acq_rel.gpu; bar.sync 0;"),
    "a reduction reads nothing": Case(
        [
            f"@!%p2 bra receive; {STORE} bar.sync 0; {RELEASE} exit; receive:",
            (RAISE, "@%p0 atom.relaxed.gpu.global.add.u32 %r3, [%flag], 1;"),
            f"fence.acq_rel.gpu; bar.sync 0; {LOAD}",
        ],
        {2, 4},
        blocks=2,
    ),
    "another address": received_by(
        f"{POLL} @%p0 ld.acquire.gpu.global.u32 %r3, [%flag+4]; bar.sync 0;", f"{POLL} {ACQUIRE} bar.sync 0;"
    ),
    "updates hand a release on, and stores do not": Case(
        [
            f"@!%p2 bra rest; {STORE} bar.sync 0; {RELEASE} exit; rest: setp.eq.u32 %p4, %ctaid.x, 2; @%p4 bra last;",
            (f"{POLL} @%p0 st.relaxed.gpu.global.u32 [%flag], 2; exit;", f"{POLL} {RAISE} exit;"),
            f"last: {spin('ld.acquire.gpu.global.u32 %r3, [%flag]', 2)} bar.sync 0; {LOAD}",
        ],
        {2, 4},
        blocks=3,
    ),
    "a lock": Case(
        [LOCK, INCREMENT, missing("bar.sync 0;"), "@%p0 atom.release.gpu.global.exch.b32 %r3, [%flag], 0;"],
        {3},
        blocks=4,
    ),
    "the last block sums up, and resets the counter": Case(
        [
            OWN_PART,
            (COUNT.format("release"), COUNT.format("acq_rel")),
            "bar.red.or.pred %p4, 0, %p3; @!%p4 exit;",
            f"ld.global.v4.b32 {vector(4, 4)}, [%rd3]; @%p0 st.global.b32 [%flag], 0;",
        ],
        {2, 5},
        blocks=4,
    ),
    "every reader must have released": Case(
        [
            f"setp.eq.u32 %p4, %ctaid.x, 3; @%p4 bra last; {LOAD} bar.sync 0; setp.eq.u32 %p4, %ctaid.x, 1;",
            (f"@!%p4 bra good; {RAISE} exit; good: {RELEASE} exit;", f"{RELEASE} exit;"),
            f"last: {spin('ld.acquire.gpu.global.u32 %r3, [%flag]', 3)} bar.sync 0; {STORE}",
        ],
        {2, 4},
        blocks=4,
    ),
    "one program clears what all add to": Case(
        [("@%p2 st.global.b32 [%rd0], 0;", ""), "atom.acq_rel.gpu.global.add.u32 %r2, [%rd0], 1;"], {2, 3}, blocks=2
    ),
    "the receiver's proxy fence": handed_over(
        receive=(f"fence.proxy.async; {ACQUIRE}", f"{ACQUIRE} @%p0 fence.proxy.async.global;"),
        after=TMA_LOAD + LOADED,
        kind="proxy fence",
    ),
    "the sender's proxy fence": handed_over(
        send=(f"bar.sync 0; {RELEASE} fence.proxy.async;", f"fence.proxy.async; bar.sync 0; {RELEASE}"),
        after=TMA_LOAD + LOADED,
        kind="proxy fence",
    ),
    "a bulk store is released once it is complete": handed_over(TMA_STORE, (RELEASE, STORED + RELEASE)),
}

CASES = WITHIN_A_PROGRAM | BETWEEN_PROXIES | BETWEEN_PROGRAMS


@pytest.mark.parametrize("name", CASES)
def test_a_race_is_found_at_its_lines_and_its_repair_passes(name):
    case = CASES[name]
    for seed in SEEDS:
        case.probe(repaired=True).simulate(seed=seed)
        with pytest.raises(SimulationError) as caught:
            case.probe(repaired=False).simulate(seed=seed)
        assert caught.value.kind == case.kind
        assert {site.span.line for site in caught.value.sites} == case.blamed
        assert "of `" in caught.value.message


HARMLESS = {
    "a thread's own word": [INCREMENT, INCREMENT, "@!%p2 exit;"],
    "neighbouring bytes": ["cvt.u64.u32 %rd4, %t; add.u64 %rd4, %rd4, %x; st.global.b8 [%rd4], %t;"],
    "equal stores, each read back": ["st.global.b32 [%x], 7;", "ld.global.b32 %r2, [%x];"],
    "a store of what was there": [LOAD, "st.global.b32 [%rd1], %r2;", "ld.global.b32 %r2, [%rd0];"],
    "atomics and volatile accesses": [
        "red.global.add.u32 [%x], 1; ld.volatile.global.u32 %r2, [%x];",
        "st.volatile.global.u32 [%x], %t; atom.cta.global.exch.b32 %r2, [%x], 0;",
    ],
    "the bytes beside a partial load": [
        f"@%p1 ld.global.v4.b32 {vector(4, 4)}, [%rd3]; // partial",
        "@!%p1 st.global.b32 [%rd3-500], 1; @!%p1 st.global.v2.b32 [%rd3-512], {1, 1};",
    ],
    "a prefetch": [STORE, "prefetch.global.L2 [%rd1];"],
    "duplicates within one store": [f"{STORE} st.global.b32 [%rd1], %t; st.global.b32 [%x], %t;"],
    "a relaxed ticket's last holder resets it": [
        "@!%p0 exit; atom.global.add.u32 %r3, [%flag], 1; add.u32 %r3, %r3, 1; setp.eq.u32 %p3, %r3, %nctaid.x;",
        "@%p3 st.global.b32 [%flag], 0;",
    ],
}
IN_ONE_BLOCK = ("a thread's own word", "duplicates within one store")


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_no_race_runs_to_its_end(name):
    case = Case(HARMLESS[name], set(), blocks=1 if name in IN_ONE_BLOCK else 3)
    for seed in SEEDS:
        checked, unchecked = (case.probe(True).simulate(seed=seed, checks=checks) for checks in (True, False))
        assert (checked["x"] == unchecked["x"]).all()


def message_of(case):
    with pytest.raises(SimulationError) as caught:
        case.probe(repaired=False).simulate()
    return caught.value.message


def test_a_report_names_the_threads_the_programs_and_the_element():
    lines = [
        "setp.eq.u32 %p3, %t, 37; @%p3 ld.global.b8 %r2, [%x+9];",
        "bar.warp.sync -1; @%p0 st.global.b8 [%x+9], 0;",
    ]
    assert message_of(Case(lines, set())) in (
        "element 9 of `x` is written by thread 0, with no barrier since it was read by thread 37",
        "element 9 of `x` is read by thread 37, with no barrier since it was written by thread 0",
    )
    assert message_of(Case(["@%p0 st.global.b8 [%flag+2], %ctaid.x;"], set(), blocks=2)) == (
        "element 2 of `flag` is written by thread 0 of block (1, 0, 0), with no release and acquire between the two "
        "since it was written by thread 0 of block (0, 0, 0)"
    )
