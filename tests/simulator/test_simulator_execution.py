"""Divergence, calls, grids, printing and counters."""

import math
from dataclasses import replace

import numpy as np
import pytest
from memory_families import wait
from probes import Probe, vector

from treadle.abi.binary import Binary
from treadle.abi.contract import Contract
from treadle.simulator import SimulationError, simulate
from treadle.simulator.ptx.snippet import run_inline_ptx
from treadle.support.regions import Region
from treadle.targets.nvidia import assembler, libdevice

STORE = "mad.wide.u32 %rd0, %t, 4, %out; st.global.b32 [%rd0], %r0;"


def words(count):
    return {"out": np.zeros(count, np.uint32)}


def test_lanes_that_loop_for_different_times_meet_again_wherever_the_code_lies():
    body = f"""mov.b32 %r0, 0; mov.b32 %r1, %t; bra test;
        join: redux.sync.max.u32 %r2, %r0, -1; add.u32 %r0, %r0, %r2; {STORE} exit;
        step: add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1;
        test: setp.eq.u32 %p0, %r1, 0; @%p0 bra join; bra step;"""
    sums = np.arange(32).cumsum()
    assert (Probe(body, words(32)).simulate()["out"] == sums + sums.max()).all()


def test_a_lane_can_wait_for_another_lane_of_its_warp():
    body = f"""setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s], 31; bar.warp.sync -1; @!%p0 bra others;
        {wait("%s", 0)} ld.shared.b32 %r0, [%s+8]; {STORE} exit;
        others: st.shared.b32 [%s+8], 5; mbarrier.arrive.shared.b64 _, [%s];"""
    assert Probe(body, words(1)).simulate()["out"][0] == 5


def test_a_packed_sum_carries_nothing_into_its_upper_half():
    body = f"mov.b32 %r1, 0xFFFEFFFF; mov.b32 %r2, 0x00030002; add.s16x2 %r0, %r1, %r2; {STORE}"
    assert (Probe(body, words(32)).simulate()["out"] == 0x00010001).all()


def test_a_barrier_does_not_wait_for_warps_that_have_exited():
    body = f"setp.eq.u32 %p0, %w, 1; @%p0 exit; bar.red.popc.u32 %r0, 0, !%p0; {STORE}"
    assert Probe(body, words(96), 96).simulate()["out"][::32].tolist() == [64, 0, 64]


def test_scopes_have_their_own_registers_and_labels():
    block = """{ .reg .b32 %r1; .reg .pred p; mov.b32 %r1, 3;
        top: add.u32 %r0, %r0, 1; sub.u32 %r1, %r1, 1; setp.ne.u32 p, %r1, 0; @p bra top; }"""
    body = f"mov.b32 %r0, 0; mov.b32 %r1, 100; {block} /* ; }} */ {block} add.u32 %r0, %r0, %r1; {STORE} // {{"
    assert (Probe(body, words(32)).simulate()["out"] == 106).all()


def test_blocks_that_spin_on_each_other_all_run():
    body = """setp.ne.u32 %p0, %t, 0; @%p0 bra done; red.release.gpu.global.add.u32 [%out], 1;
        spin: ld.acquire.gpu.global.u32 %r0, [%out]; setp.lt.u32 %p1, %r0, %nctaid.x; @%p1 bra spin;
        red.global.add.u32 [%out+4], %r0;
        done: bar.sync 0;"""
    assert Probe(body, words(2), 64, blocks=5).simulate()["out"].tolist() == [5, 25]


def test_a_persistent_kernel_gets_few_blocks_and_the_grid():
    text = """.entry k(.param .u64 out, .param .f32 scale, .param .u32 x, .param .u32 y, .param .u32 z) {
        .reg .b32 %r<3>; .reg .b64 %out; ld.param.u64 %out, [out];
        ld.param.b32 %r0, [scale]; ld.param.v2.u32 {%r1, %r2}, [y];
        st.global.v4.b32 [%out], {%r0, %r1, %r2, %nctaid.x}; }"""
    binary, out = (
        Binary("k", "sm90", ("*u32", "f32"), text, b"", 32, 0, contract=Contract(resident_blocks=2)),
        np.zeros(4, np.uint32),
    )
    simulate(binary, (5, 6, 7), [out.ctypes.data, 0.5], [Region("out", out.ctypes.data, 16)], multiprocessors=3)
    assert out.tolist() == [0x3F000000, 6, 7, 6]


@pytest.mark.skipif(not assembler.available(), reason="needs NVIDIA's device library")
def test_the_device_library_runs_with_its_calls_tables_and_local_arrays():
    x = np.array([0.5, 1e300, -3.0, 1e22, 7e9, 0.0, 2.0**40, 100.0] * 4)
    call = libdevice.expansion("__nv_sin").text.replace("$0", "%rd2").replace("$1", "%rd1").replace("\n", " ")
    body = f"mad.wide.u32 %rd0, %t, 8, %x; ld.global.b64 %rd1, [%rd0]; {call} st.global.b64 [%rd0], %rd2;"
    found = Probe(body, {"x": x}, module=libdevice.declarations(["__nv_sin"])).simulate()["x"]
    np.testing.assert_allclose(found, [math.sin(value) for value in x], rtol=1e-15)


def _text(name, text):
    return f".global .b8 {name}[] = {{{', '.join(map(str, text.encode() + bytes(1)))}}};"


def _call(function, *arguments):
    passed = " ".join(f".param .b64 a{at}; st.param.b64 [a{at}], {argument};" for at, argument in enumerate(arguments))
    return f"{{ {passed} call.uni {function}, ({', '.join(f'a{at}' for at in range(len(arguments)))}); }}"


def test_vprintf(capsys):
    module = (
        ".extern .func vprintf(.param .b64 f, .param .b64 v);"
        + _text("format", "%2d%% %.2f %s %llx\n")
        + _text("word", "é")
    )
    body = f""".local .align 16 .b8 values[32]; setp.gt.u32 %p0, %t, 1; @%p0 exit;
        neg.s32 %r0, %t; cvta.global.u64 %rd0, word;
        st.local.b32 [values], %r0; st.local.f64 [values+8], 1.5; st.local.v2.b64 [values+16], {{%rd0, 0xABCDEF012345}};
        cvta.local.u64 %rd1, values; {_call("vprintf", "format", "%rd1")}"""
    Probe(body, module=module).simulate()
    assert capsys.readouterr().out == " 0% 1.50 é abcdef012345\n-1% 1.50 é abcdef012345\n"


def test_a_failed_assertion_stops_the_kernel():
    module = ".extern .func __assertfail(.param .b64 m, .param .b64 f, .param .b32 l, .param .b64 n, .param .b64 c);"
    body = f"setp.ne.u32 %p0, %t, 7; @%p0 exit; {_call('__assertfail', 'message', 'file', 12, 'file', 1)}"
    with pytest.raises(SimulationError, match=r"k\.py:12: too big \(thread 7\)"):
        Probe(body, module=module + _text("message", "too big") + _text("file", "k.py")).simulate()


def test_files_are_read_as_users_save_and_name_them():
    binary = Probe("trap;").binary()
    text = "\ufeff" + binary.assembly.replace('"probe"', r'"/a b//\"q\"; caf\303\251 ü\\.py"').replace("\n", "\r\n")
    with pytest.raises(SimulationError) as caught:
        simulate(replace(binary, assembly=text), [1], [], [])
    assert caught.value.sites[0].span[:2] == ('/a b//"q"; café ü\\.py', 1)


@pytest.mark.parametrize(
    ("stride", "store", "conflicts"),
    [
        (4, "b32 [%r0], 0", 0),
        (8, "b32 [%r0], 0", 1),
        (128, "b32 [%r0], 0", 31),
        (132, "b32 [%r0], 0", 0),
        (0, "b32 [%r0], 0", 0),
        (1, "b8 [%r0], 0", 0),
        (16, f"v4.b32 [%r0], {vector(0, 4)}", 0),
        (128, f"v4.b32 [%r0], {vector(0, 4)}", 28),
    ],
)
def test_bank_conflicts_are_counted_at_their_line(stride, store, conflicts):
    probe = Probe(f"mad.lo.u32 %r0, %t, {stride}, %s;\nst.shared.{store};", shared=8192, blocks=2)
    probe.simulate()
    assert (probe.report.lines["probe", 2].shared_requests, probe.report.bank_conflicts) == (2, 2 * conflicts)


@pytest.mark.parametrize(
    ("stride", "offset", "sectors", "least"), [(4, 0, 4, 4), (4, 4, 5, 4), (64, 0, 32, 4), (0, 0, 1, 1)]
)
def test_sectors_are_counted_at_their_line(stride, offset, sectors, least):
    body = f"""add.u64 %x, %x, 31; and.b64 %x, %x, -32; mad.wide.u32 %rd0, %t, {stride}, %x;
        ld.global.b32 %r0, [%rd0+{offset}];"""
    probe = Probe(body, {"x": np.zeros(4096, np.uint8)})
    probe.simulate()
    traffic = probe.report.lines["probe", 2]
    assert (traffic.global_requests, traffic.sectors, traffic.least_sectors) == (1, sectors, least)
    assert str(probe.report).splitlines()[-1].split() == ["0", "0", "1", str(sectors), str(least), "probe:2"]


def test_a_load_marked_partial_needs_only_one_byte_in_an_argument():
    def run(offset, comment):
        body = f"ld.global.v2.b32 {{%r0, %r1}}, [%x+{offset}]; {comment}\nst.global.v2.b32 [%out], {{%r0, %r1}};"
        return Probe(body, {"x": np.ones(3, np.uint32), **words(2)}).simulate()["out"].tolist()

    assert run(8, "// partial") == [1, 0xFFFF_FFFF]
    for offset, comment in ((8, ""), (1 << 30, "// partial")):
        with pytest.raises(SimulationError, match="out of bounds"):
            run(offset, comment)


def test_inline_assembly_runs_over_arrays_of_any_length():
    text = """{ .reg .pred odd; .reg .b32 low; and.b32 low, $2, 1; setp.eq.u32 odd, low, 1;
        @odd add.u32 $0, $0, 100; } mov.pred $1, $4;"""
    x = np.arange(45, dtype=np.uint32)
    total, flags = run_inline_ptx(text, ["=r", "=b", "r", "0", "b"], [x, 2 * x, x > 40], 45)
    assert (total == 2 * x + 100 * (x % 2)).all()
    assert (flags == (x > 40)).all()
