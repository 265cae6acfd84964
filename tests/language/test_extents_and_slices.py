"""Extents that are no powers of two, and slices. The reference is NumPy."""

import random

import numpy as np
import pytest
from snippets import define, evaluate, kernel

from treadle import CompilationError
from treadle.tools.tensor_descriptor import TensorDescriptor

HELPERS = define("""
@jit
def latest(a, b):
    return tl.where(b != 0, b, a)

@jit
def gcd(a, b):
    tl.device_assert(a > 0 and b > 0)
    while a != b:  # which never ends for a zero
        a, b = min(a, b), max(a, b) - min(a, b)
    return a

@jit
def halvings(a):
    count = 0
    while a != 1:
        a, count = a // 2, count + 1
    return count
""")
HELPERS = {name: HELPERS[name] for name in ("latest", "gcd", "halvings")}


@pytest.fixture(params=["cpu", "sm90", "gfx942"])
def target(request, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", request.param)


def numbers(*shape, dtype="i4", low=-9, high=10):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def check(expression, expected, **arrays):
    expected = np.asarray(expected)
    found = evaluate(expression, expected.dtype, expected.shape, HELPERS, **arrays)
    assert found.tobytes() == expected.tobytes(), expression


X, Y = numbers(6, 40), numbers(6, 40, low=0, high=40)
A, B = numbers(48, 20, dtype="f2"), numbers(20, 24, dtype="f2")
POSITIVE = numbers(3, 5, low=1) * 6

CASES = {
    "tl.sum(x + 1, 1)": (X + 1).sum(1, "i4"),
    "tl.sum(x + 1)": (X + 1).sum(dtype="i4"),
    "tl.max(x - 20, 0)": (X - 20).max(0),
    "tl.min(x + 20.0, 1, keep_dims=True)": (X + 20).min(1, keepdims=True).astype("f4"),
    "tl.sum(-tl.abs(x * 0.0), 1)": np.full(6, -0.0, "f4"),
    "tl.argmax(x - 20, 1)": X.argmax(1).astype("i4"),
    "tl.argmin(x + 20, None)": X.argmin().astype("i4"),
    "tl.cumsum(x + 1, 1)": (X + 1).cumsum(1, "i4"),
    "tl.cumsum(x + 1, 0, reverse=True)": (X + 1)[::-1].cumsum(0, "i4")[::-1],
    "tl.associative_scan(x + 20, 1, latest, reverse=True)": X + 20,
    "x.reshape(15, 16)": X.reshape(15, 16),
    "x.reshape(3, 2, 5, 8).permute(2, 0, 3, 1)": X.reshape(3, 2, 5, 8).transpose(2, 0, 3, 1),
    "tl.interleave(x, y)": np.stack([X, Y], -1).reshape(6, 80),
    "tl.cat(x, y)": np.concatenate([X, Y]),
    "tl.flip(x, 1)": X[:, ::-1],
    "tl.gather(x, y, 1)": np.take_along_axis(X, Y, 1),
    "tl.histogram(y[0] % 5, 5)": np.bincount(Y[0] % 5).astype("i4"),
    "tl.sort(x[:, :32], 1)": np.sort(X[:, :32]),
    "tl.sort(x - 0.5, 0, descending=True)": np.sort(X.astype("f4") - 0.5, 0)[::-1],
    "tl.topk(x - 20, 3)": np.sort(X - 20)[:, :-4:-1],
    "x[:, None, 3:6] * y[2, :5, None]": X[:, None, 3:6] * Y[2, :5, None],
}


@pytest.mark.parametrize("expression", CASES)
def test_padding_is_never_seen(expression, target):
    check(expression, CASES[expression], x=X, y=Y)


def test_a_maximum_of_nans_is_nan(target):
    assert np.isnan(evaluate("tl.max(x)", shape=(), x=np.full(5, np.nan, "f4")))


def test_a_sort_loses_no_nan_to_its_padding(target):
    x = np.array([np.inf, np.nan, 1, -0.0, np.nan, -np.inf], "f2")
    check("tl.sort(x)", x[np.argsort(x)], x=x)


def test_a_dot_of_loaded_tiles_and_of_one_with_infinite_padding(target):
    a, b = np.where(A < 0, -2, 4).astype("f2"), B.astype("f4")
    check("tl.dot(a, b)", a.astype("f4") @ b, a=a, b=B)
    check("tl.dot((1 / a).to(tl.float16), b + 1)", 1 / a.astype("f4") @ (b + 1), a=a, b=B)


def test_a_function_with_a_loop_never_runs_on_padding(target):
    check("tl.reduce(x, 1, gcd)", np.gcd.reduce(POSITIVE, 1), x=POSITIVE)
    check("tl.associative_scan(x, 1, gcd)", np.gcd.accumulate(POSITIVE, 1), x=POSITIVE)
    check("tl.map_elementwise(halvings, x)", np.log2(POSITIVE).astype("i4"), x=POSITIVE)


def test_accesses_and_assertions_leave_the_padding_out(target):
    text = """
        at = tl.arange(0, 3)[:, None] * 5 + tl.arange(0, 5)
        tl.device_assert(at < 15)
        tl.atomic_add(out + at * 0, 1)
        tl.atomic_cas(out + 1 + at, tl.zeros((3, 5), tl.int32), at)
        tl.store(tl.make_block_ptr(out + 16, (9, 9), (6, 1), (0, 0), (3, 6), (1, 0)), 7, boundary_check=(0, 1))
    """
    out = np.zeros(48, "i4")
    kernel(["out"], text)[(1,)](out, debug=True)
    assert out.tolist() == [15, *range(15), *[7] * 18, *[0] * 14]


def test_a_descriptors_block(target):
    x = numbers(8, 32)
    expected = x.copy()
    expected[5:, 12:24] = x[:3, :12]
    kernel(["d"], "d.store([5, 12], d.load([0, 0]))")[(1,)](TensorDescriptor.from_tensor(x, [5, 12]))
    assert (x == expected).all()


@pytest.mark.parametrize(
    "statement",
    ["tl.device_print('x', x)", "tl.inline_asm_elementwise('mov.u32 $0, $1;', '=r,r', [x], tl.int32, False, 1)"],
)
def test_what_would_show_the_padding_is_refused_at_its_line(statement, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    with pytest.raises(CompilationError, match=r"power of 2, but the shape is \[6\]") as caught:
        kernel([], f"x = tl.arange(0, 6)\n{statement}")[(1,)]()
    assert caught.value.span.line == 4


def random_index(rng, shape):
    def entry(extent):
        if rng.random() < 0.25:
            return str(rng.randrange(-extent, extent))
        count = max(extent // rng.choice([1, 2, 4, 8]), 1)
        start = rng.randrange(extent // count) * count if rng.random() < 0.7 else rng.randrange(extent)
        return rng.choice([f"{start}:{start + count}", f"{start}::{rng.choice([1, 2, 3, 8, -1])}", ":"])

    entries = [entry(extent) for extent in shape]
    entries.insert(rng.randint(0, len(entries)), rng.choice(["None", "..."]))
    return ", ".join(entries)


@pytest.mark.parametrize("seed", range(16))
def test_random_slices_of_loaded_tiles_and_of_index_tiles(seed, target):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 5, 8, 12, 16, 32]) for _ in range(rng.choice([1, 2, 2, 3]))]
    x, index = numbers(*shape, dtype=rng.choice(["i1", "f2", "f4", "i8"])), random_index(rng, shape)
    positions = f"(tl.arange(0, {x.size}) * 3).reshape({shape})"
    expected = eval(f"x[{index}] + positions[{index}]", {"x": x, "positions": 3 * np.arange(x.size).reshape(shape)})
    check(f"x[{index}].to(tl.int64) + {positions}[{index}]", np.asarray(expected, "i8"), x=x)


def test_slices_of_pointers_and_of_masks(target):
    text = "at = tl.arange(0, 32); pointers = x_p + tl.load(x_p + at); inside = x > 9; "
    x = numbers(32, low=0, high=32)
    for part in "[4:6]", "[3:5]", "[16:]":
        expected = eval(f"np.where(x > 9, x[x], -1){part}")
        check(f"{text}tl.load(pointers{part}, inside{part}, -1)", expected, x=x)


def test_a_slice_of_addresses_keeps_its_wide_accesses(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    text = """
        pointers = x + tl.arange(0, 32)[:, None] * 96 + tl.arange(0, 96)
        for _ in range(n):
            tl.store(pointers[:, :48], tl.load(pointers[:, 48:]))
            pointers += 32 * 96
    """
    x = numbers(64, 96)
    right = x[:, 48:].copy()
    assembly = kernel(["x", "n"], text)[(1,)](x, 2).binary.assembly
    assert "ld.global.v4" in assembly and "ld.shared" not in assembly and (x[:, :48] == right).all()
