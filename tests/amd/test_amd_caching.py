"""Cache modifiers, volatile loads, and the scopes and orders of atomics. The expected code is Triton 3.9's."""

import re

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.targets.amd.listing.loops import innermost_loops

CHIPS = ("gfx90a", "gfx942", "gfx950")


def with_bits(assembly, pattern):
    """The matching instructions, each as its opcode and its cache bits."""
    found = re.findall(rf"(?m)^\t({pattern})\b(.*)", assembly)
    return [" ".join([opcode, *re.findall(r"\b(?:sc0|sc1|nt|glc|slc|scc)\b", rest)]) for opcode, rest in found]


@treadle.jit
def copies(source, out, count, FORGED: tl.constexpr):
    if FORGED:
        source, out = (source.to(tl.int64) + count).to(source.dtype), (out.to(tl.int64) + count).to(out.dtype)
        source, out = source - count // 4, out - count // 4
    at = tl.arange(0, 64)
    wanted = at < count
    first = tl.load(source + at, wanted, cache_modifier=".ca")
    second = tl.load(source + 64 + at, wanted, cache_modifier=".cg")
    third = tl.load(source + 128 + at, wanted, cache_modifier=".cs")
    fourth = tl.load(source + 192 + at, wanted, cache_modifier=".cv")
    fourth += tl.load(source + 256 + at, wanted, cache_modifier=".cg", volatile=True)
    tl.store(out + at, first, wanted, cache_modifier=".wb")
    tl.store(out + 64 + at, second, wanted, cache_modifier=".cg")
    tl.store(out + 128 + at, third, wanted, cache_modifier=".cs")
    tl.store(out + 192 + at, fourth, wanted, cache_modifier=".wt")


@pytest.mark.parametrize("form", ["buffer", "global"])
@pytest.mark.parametrize("chip", CHIPS)
def test_each_modifier_has_its_bits(chip, form, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    source, out = np.arange(320, dtype=np.float32), np.zeros(256, np.float32)
    assembly = copies[(1,)](source, out, 64, form == "global", num_warps=1).asm["amdgcn"]
    np.testing.assert_array_equal(out, [*source[:192], *(source[192:256] + source[256:])])
    streaming, fetching, writing = " sc0 nt" if form == "buffer" else " nt", " sc0 sc1", " sc0 sc1"
    if chip == "gfx90a":
        streaming, fetching, writing = " glc slc", " glc", ""
    loads = [f"{form}_load_dword{bits}" for bits in ("", streaming, streaming, fetching)]
    stores = [f"{form}_store_dword{bits}" for bits in ("", "", streaming, writing)]
    assert sorted(with_bits(assembly, r"[bg]\w+_load_\w+")) == sorted([*loads, f"global_load_dword{fetching}"])
    assert sorted(with_bits(assembly, r"[bg]\w+_store_\w+")) == sorted(stores)


@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize(("cache", "volatile"), [(".cv", False), ("", True)])
def test_a_loop_that_polls_loads_in_every_trip(cache, volatile, size, monkeypatch):
    @treadle.jit
    def polls(flags, out, CACHE: tl.constexpr, VOLATILE: tl.constexpr, SIZE: tl.constexpr):
        trips = 0
        while tl.min(tl.load(flags + tl.arange(0, SIZE), cache_modifier=CACHE, volatile=VOLATILE)) == 0:
            trips += 1
        tl.store(out, trips)

    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    kernel = polls[(1,)](np.ones(64, np.int32), np.zeros(1, np.int32), cache, volatile, size, num_warps=1)
    (loop,) = innermost_loops(kernel.asm["amdgcn"])
    assert any(re.match(r"\w+_load_dword .* sc0 sc1", text) for text in loop.instructions)


@treadle.jit
def adds(total, out, SEM: tl.constexpr, SCOPE: tl.constexpr):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.atomic_add(total + at, tl.load(out + at), sem=SEM, scope=SCOPE))


def atomic_code(dtype, sem, scope):
    total, out = np.full(64, 5, dtype), np.full(64, 2, dtype)
    assembly = adds[(1,)](total, out, sem, scope, num_warps=1).asm["amdgcn"]
    assert (total == 7).all() and (out == 5).all()
    return with_bits(assembly, r"global_atomic\w+|buffer_(?:wb|inv)\w*")


@pytest.mark.parametrize("sem", ["relaxed", "acquire", "release", "acq_rel"])
@pytest.mark.parametrize(
    ("chip", "scope", "release", "bits", "acquire"),
    [
        ("gfx90a", "cta", [], "glc", []),
        ("gfx90a", "gpu", [], "glc", ["buffer_wbinvl1_vol"]),
        ("gfx90a", "sys", ["buffer_wbl2"], "glc", ["buffer_invl2", "buffer_wbinvl1_vol"]),
        ("gfx942", "cta", [], "sc0", []),
        ("gfx942", "gpu", ["buffer_wbl2 sc1"], "sc0", ["buffer_inv sc1"]),
        ("gfx950", "sys", ["buffer_wbl2 sc0 sc1"], "sc0 sc1", ["buffer_inv sc0 sc1"]),
    ],
)
def test_each_scope_and_order_has_its_fences(chip, scope, release, bits, acquire, sem, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    before = release if sem in ("release", "acq_rel") else []
    after = acquire if sem in ("acquire", "acq_rel") else []
    assert atomic_code(np.int32, sem, scope) == [*before, f"global_atomic_add {bits}", *after]


@pytest.mark.parametrize(
    ("chip", "scope", "expected"),
    [("gfx90a", "gpu", "cmpswap glc"), ("gfx942", "gpu", "add_f32 sc0"), ("gfx950", "sys", "cmpswap sc0 sc1")],
)
def test_a_float_is_added_in_a_way_that_works_in_all_memory(chip, scope, expected, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    assert atomic_code(np.float32, "relaxed", scope) == [f"global_atomic_{expected}"]
