"""The PTX avoids what ptxas is known to get wrong. Only a GPU would show those faults, so these tests read the text."""

import re

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.errors import AssemblerRefusal
from treadle.targets.nvidia import assembler
from treadle.targets.nvidia.module import PtxModule


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


@treadle.jit
def converted(x, out, THROUGH: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.load(x + at).to(THROUGH).to(out.dtype.element_ty))


@pytest.mark.parametrize(("source", "result"), [("float64", "float32"), ("float64", "int32"), ("int64", "float32")])
def test_a_narrowing_conversion_has_a_low_word_of_its_own(source, result):
    x, out = (np.arange(-64, 64) * (2**24 + 1)).astype(source), np.zeros(128, result)
    ptx = converted[(1,)](x, out, getattr(tl, source)).asm["ptx"]
    assert re.findall(r"cvt\.r\w+\.\w32\.\w64 %\w+, (\S+);", ptx) == ["own"]
    assert (out == x.astype(result)).all()


@pytest.mark.parametrize("source", ["int32", "uint32"])
def test_a_widened_integer_is_converted_from_its_own_width(source):
    x, out = (np.arange(-64, 64) * (2**24 + 1)).astype(source), np.zeros(128, np.float32)
    assert "shf.r" not in converted[(1,)](x, out, tl.int64).asm["ptx"]
    assert (out == x.astype(np.float32)).all()


@treadle.jit
def products_on_some_trips(q, keys, wanted, out, trips):
    side = tl.arange(0, 64)
    tile = side[:, None] * 64 + side[None, :]
    queries, total = tl.load(q + tile), tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        if tl.load(wanted + trip) > 0:
            total = tl.dot(queries * 2, tl.load(keys + trip * 4096 + tile), total)
    tl.store(out + tile, total)


@pytest.mark.parametrize("debug", [False, True])
def test_a_wgmma_gets_fresh_registers_in_each_trip(debug):
    q, keys, out = np.ones((64, 64), np.float16), np.ones((3, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    ptx = products_on_some_trips[(1,)](q, keys, np.int32([1, 0, 1]), out, 3, debug=debug).asm["ptx"]
    assert re.search(r"wgmma\.mma_async.*}, {", ptx), "the operand is not in registers"
    assert ("shfl.sync.bfly" in ptx) == (assembler.release() < (13, 1))
    assert (out == 256).all()


@treadle.jit
def long_product(a, b, out, trips):
    side = tl.arange(0, 64)
    tile, total = side[:, None] * 64 + side[None, :], tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        total = tl.dot(tl.load(a + trip * 4096 + tile), tl.load(b + trip * 4096 + tile), total)
    tl.store(out + tile, total)


def test_a_plan_whose_share_of_registers_ptxas_refuses_gives_way_to_the_next(monkeypatch, tmp_path):
    assemble, refused = PtxModule.assemble, []

    def refuse_roles(module, registers):
        if registers.limit:
            refused.append(registers)
            raise AssemblerRefusal("Register allocation failed", None)
        return assemble(module, registers)

    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(PtxModule, "assemble", refuse_roles)
    a, out = np.ones((3, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    kernel = long_product[(1,)](a, a.copy(), out, 3)
    assert refused and not dict(kernel.binary.summary.settings)["roles"] and (out == 192).all()
