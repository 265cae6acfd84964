"""Triton's rules of promotion, and the values that follow from them."""

import numpy as np
import pytest
from snippets import array, bf16, build, e4m3, e5m2, evaluate, kernel, type_of

import treadle.language as tl
from treadle import CompilationError

TILES = {
    "b": tl.int1, "i8": tl.int8, "u8": tl.uint8, "i32": tl.int32, "u32": tl.uint32, "i64": tl.int64,
    "e4": tl.float8e4nv, "e5": tl.float8e5, "f16": tl.float16, "bf": tl.bfloat16, "f32": tl.float32, "f64": tl.float64,
}  # fmt: skip
RESULTS = {
    "b": ["b + b", "b & True", "f16 < 2", "-b", "i32 > 0 and b", "not b", "libdevice.isnan(f32)"],
    "i8": [
        "i8 + 100", "i8 + b", "tl.where(b, i8, 1)", "i8 >> 1", "tl.abs(i8)", "tl.sort(i8)", "tl.maximum(i8, 0)",
        "tl.clamp(i8, -3, 3)", "min(i8, 3)",
    ],
    "u8": ["i8 + u8", "u8 * 2"],
    "i32": [
        "b + 1", "i32 + u8", "tl.sum(i8)", "tl.max(u8)", "tl.argmax(f16, 0)", "c = 1; i8 + c", "tl.cumprod(i8)",
        "tl.maximum(i8, 300)",
    ],
    "u32": ["i32 + u32", "tl.sum(b)", "tl.cumsum(u8)", "tl.to_tensor(2**31)", "tl.randint(1, i64)"],
    "i64": ["i64 + u32", "tl.to_tensor(2**32)", "tl.sum(i8, dtype=tl.int64)"],
    "e4": ["e4 + e4", "e4 * 2.0", "tl.abs(e4)"],
    "f16": [
        "f16 * 2.0", "f16 + bf", "f16 + i64", "e4 + e5", "tl.sum(f16)", "tl.max(f16, 0, return_indices=True)[0]",
        "tl.maximum(f16, 0.0)", "tl.minimum(f16, bf)", "tl.fma(2.0, f16, 1)", "tl.clamp(i8, f16, 6.0)",
    ],
    "bf": [
        "bf * 2", "tl.sum(bf)", "tl.where(b, bf, 0.0)", "c: tl.constexpr = 2.0; bf * c", "tl.maximum(bf, bf)",
        "tl.cumsum(bf)", "tl.cumprod(bf)", "tl.min(bf, 0, return_indices=True)[0]", "tl.clamp(bf, 0.0, 1.0)",
    ],
    "f32": [
        "c = 2.0; f16 * c", "bf + i8", "f16 / f16", "bf % 2", "i64 / i64", "i64 * 0.5", "tl.max(f16)", "e4 / e4",
        "e5 % 2", "e4 / i32", "tl.fdiv(f16, f16)", "tl.fdiv(i32, 2.0)", "tl.where(b, 1, 0.0)", "tl.rand(1, i32)",
        "tl.topk(f16, 4)", "tl.topk(f16[:, None], 1)", "tl.clamp(i8, 0, 6.0)",
        # Only the wider types of Triton 3.6 make these valid.
        "tl.exp(tl.maximum(f16, 0.0))", "tl.sigmoid(tl.cumsum(bf))", "tl.sqrt(tl.fma(bf, 2.0, 1.0))",
        "tl.log(tl.max(bf, 0, return_indices=True)[0])",
    ],
    "f64": ["f64 + f16", "f64 * 0.1", "i32 * 1e300", "tl.exp(f64)"],
}  # fmt: skip


@pytest.mark.parametrize(("expression", "result"), [(x, name) for name, rows in RESULTS.items() for x in rows])
def test_result_type(expression, result):
    assert type_of(expression, **TILES) is TILES[result]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("i8 + 300", "out of range for int8"),
        ("i32 + 2**31", "out of range for int32"),
        ("u32 + -1", "out of range for uint32"),
        ("f32 // f32", "needs integers"),
        ("i32 % u32", "different signedness"),
        ("f32 & 1", "needs integers"),
        ("tl.exp(f16)", "fp32 or fp64, but got fp16"),
        ("tl.sigmoid(bf)", "fp32 or fp64, but got bf16"),
        ("tl.exp(tl.maximum(f16, 0.0)) // 2", "fp32 or fp64, but got fp16"),
        ("tl.fdiv(f64, f64, approx=True)", "is for f32"),
        ("i32 and b", "must be boolean"),
        ("f32.to(tl.int64, bitcast=True)", "must keep the width"),
        ("f16.to(tl.float32, 'rtz')", "narrowing"),
        ("e4 + i32", "no common type"),
        ("c = 16; tl.arange(0, c)", "keeps a variable constant"),
    ],
)
def test_refused(expression, message):
    with pytest.raises(CompilationError, match=message):
        type_of(expression, **TILES)


nan, inf = np.nan, np.inf


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("x // 2", array([-7, 7], "i4"), array([-3, 3], "i4")),
        ("x % 2", array([-7, 7], "i4"), array([-1, 1], "i4")),
        ("x * 0 + -7 // 2", array([0, 0], "i4"), array([-4, -4], "i4")),
        ("x % 2", array([-7.5, 7.5], "f4"), array([-1.5, 1.5], "f4")),
        ("x // 3", np.array([2**63 + 1, 3], "u8"), np.array([(2**63 + 1) // 3, 1], "u8")),
        ("x + x", array([True, False], "?"), array([False, False], "?")),
        ("x > (x ^ True)", array([True, False], "?"), array([True, False], "?")),
        ("x >> x.to(tl.uint8) % 2", array([-127, 3], "i1"), array([192, 1], "u1")),
        ("x", array([256, 0.5], "f4"), array([True, True], "?")),
        ("x", array([256, 0], "i4"), array([True, False], "?")),
        ("x == 0.1", array([0.1, 0.2], "f2"), array([True, False], "?")),
        ("x <= 0.1", array([0.1, 0.1 + 1e-12], "f8"), array([True, False], "?")),
        ("257 > x", array([256, 255], bf16), array([False, True], "?")),
        ("x < 300", array([127, -128], "i1"), array([True, True], "?")),
        ("x == -1", array([2**32 - 1, 1], "u4"), array([True, False], "?")),
        ("tl.maximum(x, 0.1)", array([0, 1], "f8"), array([0.1, 1], "f8")),
        ("tl.fma(x, 0.1, 0)", array([1, 2], "f8"), array([0.1, 0.2], "f8")),
        ("tl.fdiv(x, 0.1)", array([1, 2], "f8"), array([10, 20], "f8")),
        ("tl.maximum(x, 0) + 1", array([127, -5], "i1"), array([-128, 1], "i4")),
        ("tl.cumprod(x)", array([100, 100], "i1"), array([100, 10000], "i4")),
        ("tl.cumsum(x)", array([256, 1], bf16), array([256, 256], "f4")),
        ("x.to(tl.int1)", array([256, 0.5], "f4"), array([True, True], "?")),
        ("x", array([3e10, -3e10, nan, -1.9], "f4"), array([2**31 - 1, -(2**31), 0, -1], "i4")),
        ("x", array([1e30, -1], "f8"), np.array([2**64 - 1, 0], "u8")),
        ("x", array([1e6, -inf, 17, 19], "f4"), array([448, -448, 16, 20], e4m3)),
        ("x", array([1e6, inf], "f4"), array([57344, 57344], e5m2)),
        ("x.to(tl.float8e5, 'rtz')", array([1e6, -inf, 1.7, nan], "f4"), array([57344, -inf, 1.5, nan], "f4")),
        ("tl.full((2,), float('-inf'), x.dtype)", array([0, 0], e5m2), array([-inf, -inf], e5m2)),
        ("x * (1 + 2**-11 + 2**-40)", array([1, 2], "f2"), array([1, 2], "f2")),
        ("tl.maximum(x, 2**-40)", array([0, 1], bf16), array([2**-40, 1], bf16)),
        ("p = x_p + tl.arange(0, 2); p.atomic_xor(-0.0); tl.load(p)", array([1, -2], "f4"), array([-1, 2], "f4")),
        ("x + 1", array([256, 258], bf16), array([256, 260], bf16)),
        ("x.to(tl.float16, 'rtz')", array([1e6, -2047.9], "f4"), array([65504, -2047], "f2")),
        ("x.to(tl.float8e4b15)", array([1.25, -9.0], "f4"), array([1.25, -1.75], "f4")),
        ("tl.maximum(x, 1.0)", array([nan, 2], "f4"), array([1, 2], "f4")),
        ("tl.maximum(x, 1.0, tl.PropagateNan.ALL)", array([nan, 2], "f4"), array([nan, 2], "f4")),
        ("x != x", array([nan, 2], "f4"), array([True, False], "?")),
        ("1 / -x", array([0, 1], "f4"), array([-inf, -1], "f4")),
        ("1 / tl.minimum(x, 0.0)", array([-0.0, 0.0], "f4"), array([-inf, inf], "f4")),
        ("tl.fma(x, x, -1.0)", array([1 + 2**-23, 1], "f4"), array([2**-22 + 2**-46, 0], "f4")),
        ("tl.fma(x, x, -1.0)", array([1 + 2**-30, 1], "f8"), array([2**-29 + 2**-60, 0], "f8")),
        ("tl.umulhi(x, x)", np.array([2**64 - 1, 2**33], "u8"), np.array([2**64 - 2, 4], "u8")),
        ("tl.div_rn(1, x) + tl.div_rn(x, 2)", array([4, -1], "f4"), array([2.25, -1.5], "f4")),
        ("x * tl.cdiv(9, 8 / 2)", array([1, 2], "f4"), array([3, 6], "f4")),
        ("tl.clamp(x, -1.0, 1.0)", array([-3, 0.5], "f2"), array([-1, 0.5], "f2")),
    ],
)
def test_value(expression, x, expected):
    np.testing.assert_array_equal(evaluate(expression, expected.dtype, x=x), expected)


def test_a_dot_in_tf32_truncates_its_operands():
    a, identity = np.full((16, 16), 1 + 2**-10 + 2**-11 + 2**-12, "f4"), np.eye(16, dtype="f4")
    assert (evaluate("tl.dot(a, b, input_precision='tf32')", a=a, b=identity) == 1 + 2**-10).all()
    assert (evaluate("tl.dot(a, b, allow_tf32=False)", a=a, b=identity) == a).all()


def test_a_nan_with_no_high_bits_survives_a_compensated_dot():
    a = np.full((16, 16), 0x7F80_0001, "u4").view("f4")
    assert np.isnan(evaluate("tl.dot(a, b, input_precision='tf32x3')", a=a, b=np.ones((16, 16), "f4"))).all()


@pytest.mark.parametrize("target", ["cpu", "sm90", "gfx942"])
def test_the_least_scale_is_not_zero(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    a, b, scale = np.full((32, 32), 64, e4m3), np.eye(32).astype(bf16), np.zeros((32, 1), "u1")
    assert (evaluate("tl.dot_scaled(a, s, 'e4m3', b, None, 'bf16')", "f4", a=a, b=b, s=scale) == 2.0**-121).all()


def test_an_argument_of_one_keeps_the_methods_of_a_tensor():
    out = np.zeros(1, "i8")
    kernel(["out", "n"], "tl.store(out, n.to(tl.int64) << 40)")[(1,)](out, 1)
    assert out[0] == 1 << 40


def test_the_mask_of_a_load_may_enlarge_it_but_not_that_of_a_store():
    setup = "p = x + tl.arange(0, 4); mask = tl.arange(0, 8)[:, None] < 2\n"
    build(setup + "tl.static_assert(tl.load(p, mask).shape == (8, 4))", x=tl.pi32_t)
    with pytest.raises(CompilationError, match=r"\[8, 1\] does not broadcast to \[4\]"):
        build(setup + "tl.store(p, 0, mask)", x=tl.pi32_t)


def test_a_hint_as_a_statement_holds_for_later_uses():
    function = build("tl.multiple_of(n, 16)\ntl.store(x + n, 0)", x=tl.pi32_t, n=tl.int32)
    (addptr,) = (op for op in function.walk() if op.opcode == "addptr")
    assert addptr.operands[1].op.attrs == {"multiple_of": (16,)}


def test_tuples_and_descriptors_have_types():
    body = """
        d = tl.make_tensor_descriptor(x, [n, n], [n, 1], [2, 4])
        tl.static_assert(isinstance(d.type, tl.tensor_descriptor_type) and d.type.block_type.shape == (2, 4))
        tl.static_assert((n, (3,)).type == tl.tuple_type((tl.int32, tl.constexpr_type((3,)))))
    """
    build(body, x=tl.pi32_t, n=tl.int32)


def test_constexprs_and_types_work_outside_kernels():
    assert 3 + tl.constexpr(4) * 2 == 11 and list(range(tl.constexpr(2))) == [0, 1]
    assert tl.dtype("fp16") is tl.float16 and tl.str_to_ty("*kbf16") is tl.pointer_type(tl.bfloat16, const=True)
    assert repr(tl.bfloat16) == "triton.language.bfloat16" and tl.float8e4nv.is_fp8e4nv()
    with pytest.raises(ValueError, match="inside a kernel"):
        tl.arange(0, 4)
