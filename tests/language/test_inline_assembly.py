"""Inline PTX means the same in the interpreter and in compiled code, and what only one vendor has is refused."""

import numpy as np
import pytest
from snippets import array, evaluate, kernel

from treadle import CompilationError


def assembly(text, constraints, arguments, dtype, pack=1):
    return f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [{arguments}], {dtype}, True, {pack})"


@pytest.fixture(params=["cpu", "sm90"])
def target(request, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", request.param)


def test_narrow_elements_share_a_register(target):
    x = np.arange(16, dtype="u1") * 15
    text = "and.b32 $0, $3, 0x0f0f0f0f;prmt.b32 $1, $3, 0, 0x4140;prmt.b32 $2, $3, 0, 0x4342;"
    call = assembly(text, "=r,=r,=r,r", "x", "(tl.uint8, tl.uint16)", pack=4)
    assert evaluate(f"a, b = {call}; a + b * 16", "i4", x=x).tolist() == [(n & 15) + n * 16 for n in x.tolist()]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (assembly("add.s32 $0, $0, $2;", "=r, 0, r, ~{memory}", "x, 10", "tl.int32"), [8, 13]),
        (assembly("mul.wide.s32 ${0}, $1, 0x40000000;", "=l,r", "x", "tl.int64"), [-(2**31), 3 * 2**30]),
        (assembly("selp.b32 $0, 5, 6, $1;", "=r,b", "x > 0", "tl.int32"), [6, 5]),
        (assembly("setp.lt.s32 $0, $1, 0;", "=b,r", "x", "tl.int1"), [1, 0]),
    ],
)
def test_each_kind_of_constraint(target, call, expected):
    assert evaluate(call, "i8", x=array([-2, 3], "i4")).tolist() == expected


@pytest.mark.parametrize(
    ("target", "call", "message"),
    [
        ("sm90", assembly("", "=r", "x", "tl.int32"), "1 outputs and 1 inputs"),
        ("sm90", assembly("mov.b32 $0, $2;", "=r,r", "x", "tl.int32"), "only 2 operands"),
        ("sm90", assembly("", "=v,v", "x", "tl.int32"), "'v' does not fit PTX"),
        ("sm90", assembly("", "=r,1", "x", "tl.int32"), "'1' does not fit PTX"),
        ("sm90", assembly("", "=r,=r,r", "x > 0", "tl.int32", pack=2), "booleans"),
        ("sm90", "tl.extra.hip.memrealtime()", "needs an AMD target"),
        ("gfx942", "tl.extra.cuda.smid()", "needs an NVIDIA target"),
    ],
)
def test_refused(target, call, message, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    with pytest.raises(CompilationError, match=message):
        evaluate(call, x=array([-2, 3], "i4"))


@pytest.mark.parametrize(("target", "count"), [("sm80", 0), ("sm90", 2)])
def test_dependent_launch_starts_with_hopper(target, count, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    launched = kernel([], "tl.extra.cuda.gdc.gdc_wait()\ntl.extra.cuda.gdc_launch_dependents()")[(1,)](launch_pdl=True)
    assert launched.asm["ptx"].count("griddepcontrol") == count


def read_special(register, size, grid=(1,), **options):
    """What each element of a tile of `size` reads in each program, by z, y and x."""
    call = assembly(f"mov.u32 $0, {register};", "=r,r", "at", "tl.int32")
    body = f"""
        at = tl.arange(0, {size})
        program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        tl.store(out + program * {size} + at, {call})
    """
    out = np.full((*reversed(grid), size), -1, "i4")
    kernel(["out"], body)[grid](out, **options)
    return out


@pytest.mark.parametrize("warps", [1, 8])
def test_assembly_sees_the_warps_of_the_launch(target, warps):
    threads = np.arange(32 * warps)
    expected = {"%tid.x": threads, "%warpid": threads // 32, "%laneid": threads % 32, "%tid.y": [0]}
    expected |= {"%ntid.x": [32 * warps], "%ntid.z": [1], "%cluster_nctarank": [1]}
    for register, values in expected.items():
        assert set(read_special(register, 512, num_warps=warps).flat) == set(values), register


@pytest.mark.parametrize("name", ["ctaid", "clusterid"])
def test_assembly_sees_its_program_and_the_grid(target, name):
    grid = (3, 2, 4)
    positions = np.indices(grid[::-1])[::-1]
    for axis, extent, position in zip("xyz", grid, positions, strict=True):
        assert (read_special(f"%{name}.{axis}", 256, grid) == position[..., None]).all()
        assert (read_special(f"%n{name}.{axis}", 256, grid) == extent).all()
