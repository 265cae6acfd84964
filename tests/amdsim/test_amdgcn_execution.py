"""EXEC, the counters, memory, moves between lanes, and how a wave starts."""

import numpy as np
import pytest
from waves import CHIPS, LANE, by_hand, compiled, elementwise, framed, launch

from treadle.simulator import SimulationError
from treadle.simulator.memory import host_buffer


def fault(body, **keywords):
    with pytest.raises(SimulationError) as caught:
        by_hand(body, **keywords)
    return caught.value


TWO_LOADS = """
    v_mov_b32 v3, 7
    global_load_dword v4, v1, s[4:5]
    global_load_dword v3, v1, s[4:5] offset:4
    s_waitcnt vmcnt({})
    v_mov_b32 v2, {}"""


def test_vmcnt_delivers_all_but_the_newest_loads():
    assert (by_hand(TWO_LOADS.format(1, "v4")) == 1000 + LANE).all()
    assert (by_hand(TWO_LOADS.format(0, "v3")) == 1001 + LANE).all()
    assert fault(TWO_LOADS.format(1, "v3")).kind == "in flight"
    assert (by_hand(TWO_LOADS.format(1, "v3"), checks=False) == 7).all()


def test_stores_and_switched_off_loads_are_counted():
    body = "global_load_dword v2, v1, s[4:5]\n{}\ns_waitcnt vmcnt(1)"
    for other in ("global_store_dword v1, v0, s[6:7]", "s_mov_b64 exec, 0\nglobal_load_dword v3, v1, s[4:5]"):
        assert (by_hand(body.format(other)) == 1000 + LANE).all()


def test_a_counter_holds_no_more_than_its_bits():
    first, other = "global_load_dword v2, v1, s[4:5]\n", "global_load_dword v3, v1, s[4:5]\n"
    assert (by_hand(first + other * 63) == 1000 + LANE).all()
    assert fault(first + other * 62).kind == "in flight"


def test_scalar_loads_return_in_any_order():
    body = "s_load_dword s8, s[4:5], 0x4\ns_load_dword s9, s[4:5], 0x0\ns_waitcnt lgkmcnt({})\nv_mov_b32 v2, s8"
    assert (by_hand(body.format(0)) == 1001).all()
    assert fault(body.format(1)).kind == "in flight"


def test_only_loads_that_return_in_order_may_share_a_register():
    first = "ds_write_b32 v1, v0\nglobal_load_dword v2, v1, s[4:5]\ns_mov_b64 exec, 3\n"
    result = by_hand(first + "global_load_dword v2, v1, s[4:5] offset:400\ns_waitcnt vmcnt(0)")
    assert result[:4].tolist() == [1100, 1101, 1002, 1003]
    assert fault(first + "ds_read_b32 v2, v1\ns_waitcnt vmcnt(0) lgkmcnt(0)").kind == "in flight"


EXCHANGE = """
    ds_write_b32 v1, v0
    s_waitcnt lgkmcnt(0) ; written
    s_barrier ; written
    v_xor_b32 v3, 0x100, v1
    ds_read_b32 v2, v3
    s_waitcnt lgkmcnt(0)
    s_barrier ; read
    ds_write_b32 v1, v1"""


@pytest.mark.parametrize("seed", range(3))
def test_waves_exchange_through_lds_with_a_wait_and_a_barrier(seed):
    assert (by_hand(EXCHANGE, threads=128, seed=seed) == np.arange(128) ^ 64).all()
    for line, kinds in {
        "s_waitcnt lgkmcnt(0) ; written": {"in flight", "race"},
        "s_barrier ; written": {"race", "in flight", "uninitialised"},
        "s_barrier ; read": {"race", "in flight"},
    }.items():
        assert fault(EXCHANGE.replace(line, ""), threads=128, seed=seed).kind in kinds


def test_stray_accesses_and_traps():
    assert fault("ds_write_b32 v1, v0 offset:4000").kind == "out of bounds"
    assert fault("ds_read_b32 v2, v1").kind == "uninitialised"
    assert fault("global_load_dword v2, v1, s[4:5] offset:-4").kind == "out of bounds"
    assert fault("s_trap 2").kind == "assertion"


@pytest.mark.parametrize("text", ["v_cubeid_f32 v2, v0, v0, v0", "v_add_f32_e64 v2, v0, v0 mul:2", "v_mov_b32 v2"])
def test_what_is_not_simulated_is_refused_before_anything_runs(text):
    error = fault(f"s_trap 2\n{text}")
    assert (error.kind, error.sites[0].text) == ("unknown instruction", text)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_fault_names_the_source_line(ending):
    text = framed('.file 1 "/my \\"caf\\303\\251\\"" "a;b.py"\n.loc 1 12 4 ; a comment\ns_trap 2').replace("\n", ending)
    with pytest.raises(SimulationError) as caught:
        launch(text, "gfx942", [np.zeros(1), np.zeros(1)])
    assert caught.value.sites[0].span[:2] == ('/my "café"/a;b.py', 12)


def descriptor(size, flags=0x27000):
    return f"s_mov_b64 s[8:9], s[4:5]\ns_mov_b32 s10, {size}\ns_mov_b32 s11, {flags}\ns_movk_i32 s12, 8\n"


def test_a_buffer_is_checked_dword_by_dword_and_its_scalar_offset_counts():
    load = "buffer_load_dwordx2 v[2:3], v1, s[8:11], {} offen offset:4\ns_waitcnt vmcnt(0)\n"
    assert by_hand(descriptor(18) + load.format(0))[:5].tolist() == [1001, 1002, 1003, 0, 0]
    assert by_hand(descriptor(18) + load.format(0) + "v_mov_b32 v2, v3")[:4].tolist() == [1002, 1003, 0, 0]
    assert by_hand(descriptor(18) + load.format("s12"))[:3].tolist() == [1003, 0, 0]
    assert not by_hand(descriptor(18, flags=0) + load.format(0)).any()


def test_a_buffer_drops_stores_and_atomics_past_its_range():
    memory = np.full(64, 100, np.uint32)
    by_hand(descriptor(12) + "buffer_store_dword v0, v1, s[8:11], 0 offen", memory)
    add = "v_mov_b32 v2, 5\nbuffer_atomic_add v2, v1, s[8:11], 0 offen sc0\ns_waitcnt vmcnt(0)"
    assert by_hand(descriptor(16) + add, memory)[:5].tolist() == [0, 1, 2, 100, 0]
    assert memory[:5].tolist() == [5, 6, 7, 105, 100]


def test_a_load_that_is_marked_partial_needs_one_byte_in_an_argument():
    source = host_buffer("input", bytes(range(254)))[1]
    load = ".loc 1 2 3{}\nglobal_load_dword v2, v1, s[4:5] offset:{}\ns_waitcnt vmcnt(0)"
    assert by_hand(load.format(" discriminator 1", 0), source)[-1] == 0xFFFFFDFC
    assert by_hand(load.format("", 0).replace("1 2 3", "1 0 3"), source)[-1] == 0xFFFFFDFC
    assert fault(load.format("", 0), source=source).kind == "out of bounds"
    assert fault(load.format(" discriminator 1", 4), source=source).kind == "out of bounds"


def test_a_partial_atomic_changes_no_byte_outside_the_arguments():
    storage = host_buffer("input", bytes(4))[1]
    update = ".loc 1 2 3{}\nv_mov_b32 v3, 0\nv_mov_b32 v4, 0x01010101\nglobal_atomic_or v3, v4, s[4:5]"
    by_hand(update.format(" discriminator 1"), storage[:2])
    assert storage.tolist() == [1, 1, 0, 0]
    assert fault(update.format(""), source=storage[:2]).kind == "out of bounds"


def test_accesses_need_no_alignment():
    source = np.arange(300, dtype=np.uint8)
    body = """global_load_dwordx3 v[4:6], v1, s[4:5] offset:1
        v_mul_u32_u24 v3, 12, v0
        s_waitcnt vmcnt(0)
        ds_write_b96 v3, v[4:6] offset:2
        ds_read_b32 v2, v3 offset:7
        s_waitcnt lgkmcnt(0)"""
    assert (by_hand(body, source) == source[6:262].view(np.uint32)).all()


KEPT = 99


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ("quad_perm:[1,0,3,3]", LANE // 4 * 4 + np.tile([1, 0, 3, 3], 16)),
        ("row_shr:3", np.where(LANE % 16 < 3, KEPT, LANE - 3)),
        ("row_shl:3 bound_ctrl:1", np.where(LANE % 16 > 12, 0, LANE + 3)),
        ("row_ror:4", np.roll(LANE.reshape(4, 16), 4, axis=1).ravel()),
        ("wave_shr:1", np.array([KEPT, *range(63)])),
        ("row_half_mirror", LANE.reshape(8, 8)[:, ::-1].ravel()),
        ("row_bcast:15 row_mask:0xa", np.repeat([KEPT, 15, KEPT, 47], 16)),
        ("row_bcast:31 row_mask:0xc", np.repeat([KEPT, 31], 32)),
        ("row_mirror bank_mask:0x1", np.where(LANE % 16 < 4, LANE.reshape(4, 16)[:, ::-1].ravel(), KEPT)),
    ],
)
def test_dpp(control, expected):
    assert (by_hand(f"v_mov_b32 v2, {KEPT}\nv_mov_b32_dpp v2, v0 {control}") == expected).all()


def test_lanes_that_are_switched_off_neither_write_nor_send():
    start = f"v_mov_b32 v2, {KEPT}\ns_mov_b64 exec, 13\n"
    assert by_hand(start + "v_mov_b32_dpp v2, v0 quad_perm:[1,0,3,2]")[:5].tolist() == [KEPT, KEPT, 3, 2, KEPT]
    permute = "v_add_u32 v3, 1, v0\nds_bpermute_b32 v2, v1, v3 offset:4\ns_waitcnt lgkmcnt(0)"
    assert by_hand(start + permute)[:5].tolist() == [0, KEPT, 4, 0, KEPT]
    compare = "v_cmp_ne_u32 vcc, 2, v0\ns_mov_b64 exec, -1\nv_mov_b32 v2, vcc_lo"
    assert (by_hand(start + compare) == 9).all()


@pytest.mark.parametrize("pattern", [0x041F, 0x401F, 0x1C1F, 0x00B8, 0x2C5D, 0x80B1])
def test_every_spelling_of_a_swizzle(pattern):
    body = f"%r = call i32 @llvm.amdgcn.ds.swizzle(i32 %a, i32 {pattern})"
    found = elementwise("gfx942", body, [("i32", np.int32(LANE))], ("i32", np.zeros(64, np.int32)))
    by_bits = LANE & 32 | (LANE & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
    assert (found == (LANE & 60 | pattern >> LANE % 4 * 2 & 3 if pattern >> 15 else by_bits)).all()


def test_bank_conflicts_follow_the_phases_of_a_wide_read():
    def conflicts(instruction):
        """Lanes 0-3 and 4-7 ask for the same banks; lanes 0-3 and 20-23 do not."""
        addresses = np.uint32(LANE % 4 * 16 + LANE // 16 % 2 * 64 + LANE // 4 * 128)
        fill = "\n".join(f"ds_write_b32 v1, v0 offset:{256 * row}" for row in range(8))
        text = framed(f"{fill}\nglobal_load_dword v3, v1, s[4:5]\ns_waitcnt vmcnt(0)\n{instruction}")
        return launch(text, "gfx942", [addresses, addresses], lds=2048).bank_conflicts

    assert (conflicts("ds_read_b128 v[4:7], v3"), conflicts("ds_write_b128 v3, v[4:7]")) == (0, 8)


def lanewise(chip, body, values, before=""):
    return elementwise(chip, body, [("i32", np.int32(values))], ("i32", np.zeros(len(values), np.int32)), False, before)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_divergent_loop(chip):
    body = """br label %loop
        loop: %n = phi i32 [%a, %0], [%half, %loop]
        %steps = phi i32 [0, %0], [%r, %loop]
        %half = lshr i32 %n, 1
        %r = add i32 %steps, 1
        %more = icmp ne i32 %half, 0
        br i1 %more, label %loop, label %done
        done:"""
    assert lanewise(chip, body, LANE**3 + 1).tolist() == [(n**3 + 1).bit_length() for n in range(64)]


@pytest.mark.parametrize("chip", CHIPS)
def test_scratch_calls_and_constant_tables(chip):
    before = """@table = internal addrspace(4) constant [4 x i32] [i32 -1, i32 20, i32 300, i32 4000]
        define internal i32 @through_scratch(i32 %x, i32 %at) noinline norecurse {
            %cells = alloca [40 x i32], addrspace(5)
            %cell = getelementptr i32, ptr addrspace(5) %cells, i32 %at
            store volatile i32 %x, ptr addrspace(5) %cell
            %y = load volatile i32, ptr addrspace(5) %cell
            ret i32 %y
        }"""
    body = """%i = and i32 %a, 3
        %p = getelementptr i32, ptr addrspace(4) @table, i32 %i
        %v = load i32, ptr addrspace(4) %p
        %r = call i32 @through_scratch(i32 %v, i32 %i)"""
    assert lanewise(chip, body, np.arange(128), before).tolist() == [-1, 20, 300, 4000] * 32


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("operation", "type", "dtype", "reduce"),
    [
        ("add", "i32", np.int32, np.sum),
        ("min", "i64", np.int64, np.min),
        ("umax", "i32", np.uint32, np.max),
        ("xor", "i16", np.int16, np.bitwise_xor.reduce),
        ("fadd", "float", np.float32, np.sum),
        ("fadd", "half", np.float16, np.sum),
        ("fmax", "double", np.float64, np.max),
    ],
)
def test_atomics_in_lds_and_then_in_global_memory(chip, operation, type, dtype, reduce):
    values, total = np.random.default_rng(0).integers(-9, 9, 128).astype(dtype), np.zeros(4, dtype)
    barrier = 'fence syncscope("workgroup") release\ncall void @llvm.amdgcn.s.barrier()\n'
    body = f"""%at = getelementptr {type}, ptr addrspace(1) %values, i32 %lane
        %value = load {type}, ptr addrspace(1) %at
        store i64 0, ptr addrspace(3) @cell
        {barrier}atomicrmw {operation} ptr addrspace(3) @cell, {type} %value monotonic
        {barrier}%sum = load {type}, ptr addrspace(3) @cell
        %leads = icmp eq i32 %lane, 0
        br i1 %leads, label %publish, label %done
        publish: atomicrmw {operation} ptr addrspace(1) %total, {type} %sum syncscope("agent") seq_cst
        br label %done
        done:"""
    cell = "@cell = internal addrspace(3) global i64 poison"
    text = compiled(chip, "ptr addrspace(1) %values, ptr addrspace(1) %total", body, cell)
    # For a half, LLVM makes a loop of compare-and-swap that starts from a plain read, which is a race by the rules.
    launch(text, chip, [values, total], grid=(3,), threads=128, checks=type != "half")
    assert total.tolist() == [reduce(np.tile(values, 3)), 0, 0, 0]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("inreg", ["", "inreg"])
def test_arguments_and_the_grid_arrive_as_the_metadata_lays_them_out(chip, inreg):
    body = """%hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
        %packet = call ptr addrspace(4) @llvm.amdgcn.dispatch.ptr()
        %blocks.at = getelementptr i8, ptr addrspace(4) %hidden, i32 4
        %items.at = getelementptr i8, ptr addrspace(4) %packet, i32 12
        %v0 = load i32, ptr addrspace(4) %blocks.at
        %v1 = load i32, ptr addrspace(4) %items.at
        %v2 = call i32 @llvm.amdgcn.workgroup.id.z()
        %v3 = sext i8 %a to i32
        %high = lshr i64 %b, 32
        %v4 = trunc i64 %high to i32
        %v5 = sext i16 %c to i32
        """
    for n in range(6):
        body += f"%p{n} = getelementptr i32, ptr addrspace(1) %out, i32 {n}\nstore i32 %v{n}, ptr addrspace(1) %p{n}\n"
    out = np.zeros(6, np.int32)
    text = compiled(chip, f"ptr addrspace(1) {inreg} %out, i8 {inreg} %a, i64 {inreg} %b, i16 %c", body)
    # Every block stores its own position, so they race, and the last one wins.
    launch(text, chip, [out], grid=(2, 3, 4), threads=128, scalars=(-5, 77 << 32, -300), between_programs=False)
    assert out.tolist() == [3, 256, 3, -5, 77, -300]


def test_a_launch_that_hip_would_refuse_is_refused():
    assert "threads" in fault("", threads=512).message
    assert "LDS" in fault("", lds=65540).message


def test_a_read_of_the_first_lane_is_checked_only_where_it_is_marked_as_uniform():
    body = ".loc 1 2 3{}\nv_lshrrev_b32 v3, {}, v0\nv_readfirstlane_b32 s8, v3\nv_mov_b32 v2, s8"
    mark = f" discriminator {1 << 19}"
    assert by_hand(body.format(mark, 6), threads=128)[::64].tolist() == [0, 1]
    assert by_hand(body.format("", 5), threads=128)[::64].tolist() == [0, 2]
    assert "thread 32 has 1, and thread 0 has 0" in fault(body.format(mark, 5)).message


def test_an_mfma_waits_for_the_sums_of_another_kind():
    zeros = "\n".join(f"v_mov_b32 v{number}, 0" for number in range(2, 12))
    wide = "v_mfma_f32_16x16x32_f16 v[8:11], v[4:7], v[4:7], v[8:11]"
    narrow = "v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[4:5], v[8:11]"
    assert fault(f"{zeros}\n{wide}\ns_nop 3\n{narrow}", chip="gfx950").kind == "in flight"
    assert not by_hand(f"{zeros}\n{wide}\ns_nop 4\n{narrow}", chip="gfx950").any()
    assert not by_hand(f"{zeros}\n{narrow}\n{narrow}", chip="gfx950").any()
