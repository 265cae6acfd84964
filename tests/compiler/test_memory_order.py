"""Each op on a tile is done before the next one starts, whichever threads make them, and through whichever pointer."""

import re

import numpy as np
import pytest
from building import aligned
from snippets import kernel

PRELUDE = "i = tl.arange(0, 512)\n"
SEQUENCES = {
    "read, then clear": "old = tl.load(p + 511 - i)\ntl.store(q + i, 0)\ntl.store(q + 512 + i, old)",
    "reverse in place": "tl.store(q + i, tl.load(p + 511 - i))",
    "shifted store": "tl.store(p + i, i)\ntl.store(q + 37 + i, -i)",
    "rotated store": "tl.store(p + i, i)\ntl.store(q + (i + 256) % 512, -i)",
    "store, then load": "tl.store(p + i, -i)\ntl.store(p + 1024 + i, tl.load(q + 511 - i))",
    "repeated addresses": "tl.store(q + i % 100, tl.load(p + i % 100) + 1)",
    "sliding stores": "for k in range(n):\n    tl.store(p + k * 100 + i, k)",
    "a trip reads the last": "for k in range(n):\n    tl.store(q + k * 512 + 512 + i, tl.load(p + k * 512 + 511 - i))",
    "scalar, then tile": "first = tl.load(p + 300)\ntl.store(q + i, first + i)",
    "unlike atomics": "tl.atomic_add(p + i, 5, sem='relaxed')\ntl.atomic_max(q + 99 + i, 400, sem='relaxed')",
}


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize("through", ["p", "q"])
@pytest.mark.parametrize("name", SEQUENCES)
def test_accesses_keep_their_order(monkeypatch, target, through, name):
    sequence = kernel(["p", "q", "n"], PRELUDE + SEQUENCES[name].replace("q +", f"{through} +"))
    results = []
    for where in "cpu", target:
        monkeypatch.setenv("TREADLE_TARGET", where)
        results.append(aligned(np.arange(2560, dtype=np.int32)))
        sequence[(1,)](results[-1], results[-1], 4, num_warps=8)
    assert (results[0] == results[1]).all()


def compiled(monkeypatch, body, dtype=np.int32):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    x = aligned(np.zeros(8, dtype))
    return kernel(["p", "q", "flag", "n"], PRELUDE + body).warmup(x, x.copy(), np.zeros(4, np.int32), 512, grid=(1,))


def steps(ptx):
    """L, S and A for loads, stores and atomics, and | for a barrier."""
    letters = {"ld.global": "L", "st.global": "S", "atom": "A", "red": "A", "bar.sync": "|"}
    return "".join(letters[word] for word in re.findall(r"\b(ld\.global|st\.global|atom|red|bar\.sync)\b", ptx))


@pytest.mark.parametrize(
    "body, expected",
    [
        ("tl.store(p + i, tl.load(p + i) + 1)", "LS"),
        ("tl.store(p + i, 1)\ntl.store(p + 512 + i, 2)", "SS"),
        ("for k in range(n):\n    tl.store(p + k * 512 + i, k)", "S"),
        ("for k in range(n):\n    tl.atomic_add(p + k + i, 1, sem='relaxed')", "AAAA"),
        ("tl.store(q + i, tl.load(p + i))", "L|S"),
        ("v = tl.load(p + i)\ntl.atomic_xchg(flag, 1, sem='release')\ntl.store(p + i, v)", "L|A|S"),
        ("tl.store(flag + 1, 2)\ntl.atomic_xchg(flag, 1, sem='release')", "SA"),
        ("tl.atomic_xchg(flag, 1, sem='acquire')\ntl.store(p + i, tl.load(p + i) + 1)", "A|LS"),
    ],
)
def test_where_barriers_stand(monkeypatch, body, expected):
    assert steps(compiled(monkeypatch, body).asm["ptx"]) == expected


def test_a_loop_leaves_different_parameters_to_the_launch(monkeypatch):
    copying = compiled(monkeypatch, "for k in range(n):\n    tl.store(q + k * 512 + i, tl.load(p + k * 512 + i))")
    assert copying.binary.contract.disjoint == ((0, 1),) and "|" not in steps(copying.asm["ptx"])


def test_no_barrier_stands_where_assembly_has_parted_the_threads(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    body = """
        thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
        if thread < 32:
            tl.store(q, tl.load(p, volatile=True) + 1)
    """
    p, q = np.full(1, 6, np.int32), np.zeros(1, np.int32)
    kernel(["p", "q"], body)[(1,)](p, q)
    assert q == 7


def test_all_threads_see_one_value_of_a_volatile_load(monkeypatch):
    ptx = compiled(monkeypatch, "tl.store(p + i, tl.load(flag, volatile=True))").asm["ptx"]
    assert re.search(r"@%p\d+ ld\.volatile\.global.*st\.shared.*bar\.sync.*ld\.shared", ptx, re.DOTALL)


PRODUCT = """
r = tl.arange(0, 64)
total = tl.zeros((64, 64), tl.float32)
for k in range(0, n, 64):
    total = tl.dot(tl.load(p + r[:, None] * n + k + r[None, :]), tl.load(p + (k + r[:, None]) * 64 + r[None, :]), total)
tl.store(q + r[:, None] * 64 + r[None, :], total)
"""


@pytest.mark.parametrize(
    "before, is_fenced",
    [
        ("tl.store(p + i, 1.0)", True),
        ("while tl.atomic_cas(flag, 1, 0) == 0:\n    pass", True),
        ("while tl.load(flag, volatile=True) == 0:\n    pass", True),
        ("tl.debug_barrier()", False),
    ],
)
def test_tma_reads_what_threads_wrote_only_after_a_fence(monkeypatch, before, is_fenced, only_strategies):
    only_strategies(tma=True, depth=3)
    ptx = compiled(monkeypatch, before + PRODUCT, np.float16).asm["ptx"]
    assert ("fence.proxy.async.global" in ptx[: ptx.index("cp.async.bulk.tensor")]) == is_fenced


def test_tma_writes_what_threads_have_read_only_after_a_fence(monkeypatch):
    added = PRODUCT.replace("r[None, :], total)", "r[None, :], total + tl.load(q + r)[None, :])")
    ptx = compiled(monkeypatch, added, np.float16).asm["ptx"]
    assert re.search(r"ld\.global.*fence\.proxy\.async\.global;\nbar\.sync.*bulk\.tensor\.2d\.global", ptx, re.DOTALL)
