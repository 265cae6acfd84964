"""The language's library, against NumPy and torch."""

import numpy as np
import pytest
from snippets import array, bf16, define, e4m3, evaluate, kernel

rng = np.random.default_rng(0)
X = rng.permutation(128).reshape(8, 16).astype("f4") - 40
INDICES = rng.integers(0, 8, (8, 16)).astype("i4")
HELPERS = define(
    """
    @jit
    def compose(a1, b1, a2, b2):
        return a1 * a2, b1 * a2 + b2

    @jit
    def last(a, b):
        return b

    @jit
    def halvings(n):
        steps = 0
        while n > 0:
            n, steps = n // 2, steps + 1
        return steps

    @jit
    def ordered(a, b):
        if a > b:
            return b, a
        return a, b
    """
)


def recurrence(x):
    out = x.astype("f8")
    for column in range(1, 16):
        out[:, column] += out[:, column - 1] / 2
    return out


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tl.sum(x, 0)", X.sum(0)),
        ("x.max(-1, keep_dims=True)", X.max(1, keepdims=True)),
        ("tl.min(x, keep_dims=True)", X.min(keepdims=True)),
        ("tl.argmax(i, 1)", INDICES.argmax(1)),
        ("tl.argmin(x, None, keep_dims=True)", X.argmin(keepdims=True)),
        ("tl.xor_sum(i, 1)", np.bitwise_xor.reduce(INDICES, 1)),
        ("tl.reduce_or(i, 0)", np.bitwise_or.reduce(INDICES, 0)),
        ("tl.reduce(x, 1, last)", X[:, -1]),
        ("tl.cumsum(x, 1, reverse=True)", X[:, ::-1].cumsum(1)[:, ::-1]),
        ("tl.cumprod(i + 1, 0)", (INDICES + 1).cumprod(0)),
        ("tl.associative_scan((x * 0 + 0.5, x), 1, compose)[1]", recurrence(X)),
        ("tl.map_elementwise(halvings, i)", np.ceil(np.log2(INDICES + 1))),
        ("tl.map_elementwise(ordered, x, pack=2)[0]", np.sort(X.reshape(-1, 2)).reshape(8, 16)),
        ("tl.softmax(x / 16, 1)", softmax(X / 16)),
        ("tl.sigmoid(x / 16)", 1 / (1 + np.exp(-X / 16))),
        ("tl.sort(x)", np.sort(X)),
        ("tl.sort(i, 0, descending=True)", np.sort(INDICES, 0)[::-1]),
        ("tl.topk(x, 4)", np.sort(X)[:, :-5:-1]),
        ("tl.topk(x, 1, descending=False)", X.min(1, keepdims=True)),
        ("tl.bitonic_merge(tl.cat(tl.sort(x), tl.sort(-x, descending=True), dim=1))", np.sort(np.hstack([X, -X]))),
        ("tl.flip(x, 0)", X[::-1]),
        ("tl.gather(x, i, 0)", np.take_along_axis(X, INDICES, 0)),
        ("tl.histogram(i.ravel() - 1, 4, x.ravel() > 0)", np.bincount(INDICES[X > 0])[1:5]),
        ("tl.interleave(x, -x)", np.stack([X, -X], -1).reshape(8, 32)),
        ("tl.cat(x, -x)", np.vstack([X, -X])),
        ("x.reshape(8, 8, 2).split()[1]", X[:, 1::2]),
        ("x.reshape(2, 4, 16).permute(2, 0, 1)", X.reshape(2, 4, 16).transpose(2, 0, 1)),
        ("tl.expand_dims(x.T, (0, -1)).squeeze(0)", X.T[:, :, None]),
        ("tl.dot(x, x.T)", X @ X.T),
        ("tl.dot(i.to(tl.int8), i.T.to(tl.int8))", INDICES @ INDICES.T),
        ("a = x.reshape(2, 2, 2, 16); tl.dot(a, a.trans())", (A := X.reshape(2, 2, 2, 16)) @ A.swapaxes(2, 3)),
        ("r, c = tl.swizzle2d(0, tl.arange(0, 8), 4, 8, 3); r * 10 + c", array([0, 10, 20, 1, 11, 21, 2, 12], "i4")),
    ],
)
def test_against_numpy(expression, expected):
    got = evaluate(expression, "f8", expected.shape, HELPERS, x=X, i=INDICES)
    np.testing.assert_allclose(got, expected, rtol=2e-6)


def test_sorting_keeps_every_element():
    x = array([np.nan, 0.0, -0.0, 3, np.nan, -1, 2, 0.0], "f4")
    assert sorted(evaluate("tl.sort(x)", x=x).view("u4")) == sorted(x.view("u4"))


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("tf32", 1e-4, 2e-3), ("bf16x3", 1e-6, 3e-5), ("tf32x3", 0, 1e-6), ("bf16x6", 0, 5e-7), ("ieee", 0, 5e-7)],
)
def test_each_precision_of_a_dot_has_its_error(precision, least, most):
    a, b = np.random.default_rng(1).standard_normal((2, 32, 32), "f4")
    exact = a.astype("f8") @ b
    error = np.abs(evaluate(f"tl.dot(a, b, input_precision='{precision}')", a=a, b=b) - exact).max()
    assert least <= error / np.abs(exact).max() <= most


def test_a_scaled_dot_decodes_both_operands():
    packed, scales = rng.integers(0, 256, (16, 32)).astype("u1"), rng.integers(125, 130, (16, 2)).astype("u1")
    b = rng.integers(-4, 5, (64, 16)).astype(e4m3)
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    a = np.concatenate([magnitudes, -magnitudes])[np.stack([packed & 15, packed >> 4], -1).reshape(16, 64)]
    factors = np.repeat(2.0 ** (scales - 127.0), 32, 1)
    got = evaluate("tl.dot_scaled(a, s, 'e2m1', b, s, 'e4m3')", "f4", (16, 16), a=packed, s=scales, b=b)
    np.testing.assert_array_equal(got, (a * factors) @ (b.astype("f8") * factors.T))


@pytest.mark.parametrize(
    ("counters", "key", "words"),
    [  # known answers for Philox4x32-10, from the Random123 library
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox(counters, key, words):
    arguments = ", ".join(f"tl.full((), {counter}, tl.uint32)" for counter in counters)
    text = f"a, b, c, d = tl.philox({key}, {arguments}); tl.interleave(tl.join(a, c), tl.join(b, d))"
    assert evaluate(text, "u4", (4,)).tolist() == words


def test_random_floats_have_their_distributions():
    uniform, normal = (evaluate(f"tl.{name}(7, tl.arange(0, 65536))", "f4", (65536,)) for name in ("rand", "randn"))
    assert uniform.min() >= 0 and uniform.max() < 1
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var()]
    np.testing.assert_allclose(moments, [1 / 2, 1 / 12, 0, 1], atol=0.02)


@pytest.mark.parametrize(
    ("call", "dtype", "combine"),
    [
        ("add", "f4", np.add), ("add", bf16, np.add), ("max", "f4", np.maximum), ("min", "f8", np.minimum),
        ("min", "i8", np.minimum), ("xor", "i4", np.bitwise_xor), ("and", "i4", np.bitwise_and),
        ("or", "i8", np.bitwise_or), ("xchg", "i4", lambda old, new: new),
    ],
)  # fmt: skip
def test_atomics_on_repeated_addresses_act_in_turn(call, dtype, combine):
    values, cells = array([3, -5, 7, -2, -9, 4, 1, 50], dtype), array([1, -3], dtype)
    old, expected, expected_old = np.zeros(8, dtype), cells.copy(), np.zeros(8, dtype)
    for lane in range(7):
        expected_old[lane], expected[lane % 2] = expected[lane % 2], combine(expected[lane % 2], values[lane])
    body = f"i = tl.arange(0, 8)\ntl.store(old + i, tl.atomic_{call}(cells + i % 2, tl.load(x + i), i < 7))"
    kernel(["cells", "x", "old"], body)[(1,)](cells, values, old)
    assert cells.tolist() == expected.tolist()
    if not (call in ("min", "max") and cells.dtype.kind == "f"):  # there, the negative values go second
        assert old.tolist() == expected_old.tolist()


@pytest.mark.parametrize(
    "read",
    [
        "tl.load(tl.make_block_ptr(x, (5, 6), (16, 1), (0, 4), (8, 4), (1, 0)).advance((-1, 0)), "
        "boundary_check=(0, 1), padding_option='nan')",
        "tl.make_tensor_descriptor(x, [5, 6], [16, 1], [8, 4], 'nan').load([-1, 4])",
        "tl.make_tensor_descriptor(x, [5, 6], [16, 1], [1, 4], 'nan').gather(tl.arange(-1, 7), 4)",
    ],
)  # fmt: skip
def test_a_window_pads_what_lies_outside(read):
    out, expected = np.zeros((8, 4), "f4"), np.full((8, 4), np.nan)
    expected[1:6, :2] = X[:5, 4:6]
    kernel(["x", "out"], f"tl.store(out + tl.arange(0, 32).reshape(8, 4), {read})")[(1,)](X, out)
    np.testing.assert_array_equal(out, expected)


def test_a_descriptor_writes_only_inside():
    out, expected = np.zeros((4, 8), "i4"), np.zeros((4, 8))
    expected[2:3, 4:7] = 5
    body = "d = tl.make_tensor_descriptor(p, [3, 7], [8, 1], [2, 4])\nd.store([2, 4], 2)\nd.atomic_add([2, 4], 3)"
    kernel(["p"], body)[(1,)](out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", ["f2", bf16])
def test_a_descriptor_takes_the_maximum_of_halves(dtype):
    cells = array([-9, 0, 9, -1, 2, -3, -9, -9], dtype)
    body = "tl.make_tensor_descriptor(p, [7], [1], [8]).atomic_max([0], tl.arange(-4, 4))"
    kernel(["p"], body)[(1,)](cells)
    assert cells.tolist() == [-4, 0, 9, -1, 2, 1, 2, -9]
