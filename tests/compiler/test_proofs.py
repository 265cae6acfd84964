"""Kernels on which an optimisation would go wrong if it assumed what it has not proved."""

import re

import numpy as np
import pytest
from building import aligned
from snippets import kernel

TARGETS = ["cpu", "sm90", "sm80", "gfx942"]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", request.param)
    return request.param


@pytest.fixture
def sm90(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


def launch(body, grid=(1,), options=None, **arguments):
    return kernel(arguments, body)[grid](**arguments, **(options or {}))


def counting(count, dtype=np.int32):
    return aligned(np.arange(count).astype(dtype))


def small(*shape):
    return aligned(np.random.default_rng(shape).integers(1, 4, shape).astype(np.float16))


def truncated(dividend, divisor):
    return np.trunc(dividend / divisor).astype(int)


@pytest.mark.parametrize(
    "start, a, b, first",
    [
        ("a % b * 32", -7, 3, -32), ("a // b * 32", 7, -3, -64), ("(tl.program_id(0) - b) * 32", 0, 2, -64),
        ("tl.load(table + 255) // 2 * 32", 0, 0, 0), ("tl.load(table + 250) // 2 * 32", 0, 0, -96),
        ("a * b * 32", 2**27 - 1, 2, -64), ("a * b * 32", 2, 2, 128),
    ],
)  # fmt: skip
def test_quotients_and_remainders_of_a_tile_that_may_be_negative(target, start, a, b, first):
    table, out = aligned(counting(512) - 256), aligned(np.zeros((2, 32), np.int32))
    body = f"""
        i = tl.arange(0, 32)
        at = {start} + i
        tl.store(out + i, tl.load(table + 256 + at // 4))
        tl.store(out + 32 + i, tl.load(table + 256 + at % 16))
    """
    launch(body, options={"num_warps": 1}, table=table, out=out, a=a, b=b)
    at = first + np.arange(32)
    assert out.tolist() == [truncated(at, 4).tolist(), np.fmod(at, 16).tolist()]


def test_a_launch_that_proves_the_sign_gets_wide_loads_and_one_that_does_not_gets_right_ones(sm90):
    body = """
        i = tl.arange(0, 512)
        tl.store(out + i, tl.load(x + 1024 + ((tl.program_id(0) + ahead) * 512 + i) % n))
    """
    wrapping, x, out = kernel(["x", "out", "ahead", "n"], body), counting(2048), counting(512)
    for ahead, is_wide in (2, True), (-2, False), (0, True):
        compiled = wrapping[(1,)](x, out, ahead, 48)
        assert ("ld.global.v4" in compiled.asm["ptx"]) == is_wide
        assert (out == 1024 + np.fmod(np.arange(512) + ahead * 512, 48)).all()


def test_a_mask_whose_index_wraps_inside_a_vector(target):
    x, out = counting(1024, np.float32), counting(512, np.float32)
    body = """
        i = tl.arange(0, 512)
        tl.store(out + i, tl.load(x + 3 + i, mask=start + i < 0, other=-1.0))
    """
    launch(body, x=x, out=out, start=2**31 - 3)
    assert (out == np.where(np.arange(512) < 3, -1, x[3:515])).all()


@pytest.mark.parametrize(
    "bounds", [(12, 0, -3), (5, 10, -3), (0, -7, -2), (0, 7, 2), (3, 3, -5), (2**31 - 1, -9, -(2**31))]
)
def test_a_step_of_either_sign(target, bounds):
    out = np.zeros(3, np.int64)
    body = """
        total = tl.zeros((), tl.int64)
        for i in range(start, stop, step):
            total = total * 3 + i
        tl.store(out, total)
        for i in range(0, stop, step):
            tl.store(out + 1, i // 4)
        tl.store(out + 2, step // 4)
    """
    launch(body, out=out, **dict(zip(("start", "stop", "step"), bounds, strict=True)))
    last = [0, *range(0, bounds[1], bounds[2])][-1]
    assert out.tolist() == [np.polyval([0, *range(*bounds)], 3), truncated(last, 4), truncated(bounds[2], 4)]


def test_a_loop_that_does_not_run_says_nothing_of_its_step(target):
    x, out = counting(1024, np.float32), np.zeros(2, np.int32)
    body = """
        total = tl.zeros((128,), tl.float32)
        if n > 100:
            for start in range(0, n, step):
                total += tl.load(x + start + tl.arange(0, 128))
        tl.store(out, step % 8 + tl.sum(total).to(tl.int32))
        tl.store(out + 1, step < 0)
    """
    launch(body, x=x, out=out, n=50, step=-21)
    assert out.tolist() == [-5, 1]


MATMUL = """
    plain, cols, ks = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, 32)
    rows = {rows}
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, depth, 32):
        left = tl.load(a + rows[:, None] * row_stride + (k + ks)[None, :] * k_stride)
        total = tl.dot(left, tl.load(b + (k + ks)[:, None] * 64 + cols[None, :]), total)
    tl.store(c + {stored}[:, None] * 64 + cols[None, :], total, mask={masked}[:, None] < m)
"""


@pytest.mark.parametrize("rows", ["plain % m", "tl.minimum(plain, m - 1)", "tl.where(plain < m, plain, 0)"])
@pytest.mark.parametrize("stored, masked", [("rows", "rows"), ("rows", "plain"), ("plain", "plain")])
def test_rows_are_dropped_only_if_no_store_writes_them(sm90, rows, stored, masked):
    a, b, c = small(72, 256), small(256, 64), aligned(np.zeros((72, 64), np.float32))
    body = MATMUL.format(rows=rows, stored=stored, masked=masked)
    launch(body, (2,), a=a, b=b, c=c, m=72, depth=256, row_stride=256, k_stride=1)
    assert (c == a.astype(np.float32) @ b.astype(np.float32)).all()


@pytest.mark.parametrize("m, stride", [(65, 65), (65, 72), (66, 68), (80, 80)])
def test_a_hint_that_is_false_at_the_edge_widens_no_more_than_triton_would(sm90, m, stride):
    storage, b, c = small(63 * stride + m), small(64, 64), aligned(np.zeros((m, 64), np.float32))
    body = MATMUL.format(rows="tl.max_contiguous(tl.multiple_of(plain % m, 64), 64)", stored="plain", masked="plain")
    launch(body, (2,), a=storage, b=b, c=c, m=m, depth=64, row_stride=1, k_stride=stride)
    a = storage[np.arange(m)[:, None] + np.arange(64) * stride]
    assert (c == a.astype(np.float32) @ b.astype(np.float32)).all()


@pytest.mark.parametrize("detour", ["if n > 5:\n    at = at % n", "for _ in range(n // 100):\n    at = at % n"])
def test_multiple_of_speaks_of_runs_that_control_flow_hides(sm90, detour):
    x, out, start = counting(512, np.float32), counting(512, np.float32), np.array([128], np.int32)
    body = f"""
i, j = tl.arange(0, 128), tl.arange(0, 4)[None, :]
at = tl.load(start) * 16 + i
{detour}
tl.store(out + i[:, None] * 4 + j, tl.load(x + tl.multiple_of(at, 16)[:, None] + j))
"""
    launch(body, x=x, out=out, start=start, n=176)
    assert (out.reshape(128, 4) == (np.arange(2048, 2176) % 176)[:, None] + np.arange(4)).all()


@pytest.mark.parametrize("values", [np.ones(256), np.full(256, np.nan), np.where(np.arange(256) % 37, 1, np.nan)])
@pytest.mark.parametrize("reduction", ["tl.argmax(v, 0, tie_break_left=False)", "tl.argmin(v, 0)"])
def test_all_threads_get_one_result_from_a_reduction_that_does_not_commute(target, values, reduction):
    out = counting(256)
    body = f"i = tl.arange(0, 256)\nv = tl.load(x + i)\ntl.store(out + i, {reduction})"
    launch(body, options={"num_warps": 8}, x=values.astype(np.float32), out=out)
    assert len(set(out)) == 1


def test_assembly_sees_no_producer_and_no_doubled_warps(sm90):
    a, c, seen = small(64, 256), aligned(np.zeros((64, 64), np.float32)), np.zeros(1, np.int32)
    body = MATMUL.format(rows="plain", stored="plain", masked="plain")
    body += "    tl.inline_asm_elementwise('bar.sync 0; mov.u32 $0, 0;', '=r', [], tl.int32, False, 1)"
    launch(body, a=a, b=a, c=c, m=64, depth=256, row_stride=256, k_stride=1)
    assert c.all()
    body = """
        v = tl.load(x + tl.arange(0, 32768))
        tl.store(x + tl.arange(0, 32768), v - tl.max(v))
        tl.inline_asm_elementwise("red.global.add.u32 [$1], 1; mov.u32 $0, 0;", "=r,l", [seen], tl.int32, False, 1)
    """
    launch(body, x=counting(32768, np.float32), seen=seen)
    assert seen == 128


def nest(depth, innermost):
    lines = [f"{'    ' * level}for k{level} in range(n):" for level in range(depth)]
    offset = " + ".join(f"k{level} * {4096 << level}" for level in range(depth))
    return "\n".join([
        "at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]", "total = tl.zeros((64, 64), tl.float32)",
        *lines, "    " * depth + innermost.format(f"x + {offset} + at"), "tl.store(out + at, total)",
    ])  # fmt: skip


@pytest.mark.parametrize("innermost", ["total += tl.load({0})", "total += tl.dot(tl.load({0}), tl.load({0} + 64))"])
def test_code_grows_in_step_with_the_depth_of_a_nest(sm90, innermost):
    x, out = small(8), counting(8, np.float32)
    kernels = (kernel(["x", "out", "n"], nest(depth, innermost)) for depth in (2, 4, 6))
    sizes = [each.warmup(x, out, 2, grid=(1,)).asm["ptx"].count(";") for each in kernels]
    assert sizes[2] - sizes[1] <= 1.25 * (sizes[1] - sizes[0]) and sizes[2] < 2 * sizes[0]


def test_an_inner_loop_that_starts_from_a_ticket(target):
    x, out = counting(3 * 2048, np.float32), np.zeros(3, np.float32)
    body = """
        for _ in range(rows):
            row = tl.atomic_add(ticket, 1)
            total = tl.zeros((512,), tl.float32)
            for start in range(0, n, 512):
                total += tl.load(x + row * n + start + tl.arange(0, 512))
            tl.store(out + row, tl.max(total))
    """
    launch(body, x=x, out=out, ticket=np.zeros(1, np.int32), rows=3, n=2048)
    assert (out == x.reshape(3, 4, 512).sum(1).max(1)).all()


def test_a_huge_num_stages_is_cut_at_once(sm90):
    a, c = small(64, 256), aligned(np.zeros((64, 64), np.float32))
    body = MATMUL.format(rows="plain", stored="plain", masked="plain")
    options = {"num_stages": 10**6, "without": "roles"}
    compiled = launch(body, options=options, a=a, b=a, c=c, m=64, depth=256, row_stride=256, k_stride=1)
    assert len(re.findall("mbarrier.init", compiled.asm["ptx"])) <= 64 and c.all()
