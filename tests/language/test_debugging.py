"""Printing, clocks and the checks that `debug` adds: the interpreter and the assembly must agree."""

from collections import Counter

import numpy as np
import pytest
from snippets import build, kernel

import treadle.language as tl
from treadle import TreadleError


@pytest.fixture(params=["cpu", "sm90"])
def target(request, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", request.param)
    return request.param


def test_a_tile_prints_by_element_and_a_scalar_by_thread(target, capsys):
    body = """
        tl.device_print('x', tl.arange(0, 2) - 1, hex=True)
        print('all:', 1.5, True, tl.full([1], -3, tl.int8), tl.full([1], 2**63, tl.uint64))
        print('done')
    """
    kernel([], body)[(1,)](num_warps=2)
    assert Counter(capsys.readouterr().out.splitlines()) == {
        "pid (0, 0, 0) idx (0) x: 0xffffffff": 1,
        "pid (0, 0, 0) idx (1) x: 0x00000000": 1,
        "pid (0, 0, 0) idx () all: (operand 0) 1.500000": 64,
        "pid (0, 0, 0) idx () all: (operand 1) 1": 64,
        "pid (0, 0, 0) idx (0) all: (operand 2) -3": 1,
        "pid (0, 0, 0) idx (0) all: (operand 3) 9223372036854775808": 1,
        "pid (0, 0, 0) done": 64,
    }


def test_only_the_threads_that_were_asked_for_print(target, capsys):
    """This product gets twice the warps, and a producer beside them."""
    body = """
        rows, columns, inner = tl.arange(0, 256)[:, None], tl.arange(0, 128), tl.arange(0, 16)
        acc = tl.zeros((256, 128), tl.float32)
        for k in range(8):
            print('k', k)
            left = tl.load(a + k * 16 + rows * 128 + inner)
            acc += tl.dot(left, tl.load(a + (k * 16 + inner[:, None]) * 128 + columns))
        tl.store(out + rows * 128 + columns, acc)
    """
    launched = kernel(["a", "out"], body)[(1,)](np.ones((256, 128), "f2"), np.zeros((256, 128), "f4"))
    assert target == "cpu" or ".reqntid 384" in launched.asm["ptx"]
    assert Counter(capsys.readouterr().out.splitlines()) == {f"pid (0, 0, 0) idx () k: {k}": 128 for k in range(8)}


@pytest.mark.parametrize("target", ["cpu", "sm90", "gfx942"])
def test_a_poll_gives_up_by_each_targets_clock(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x = np.array([0, 7, 7], "i4")
    kernel(["p"], "tl.store(p + 1, tl.atomic_poll(p, 5, timeout_ns=500))\ntl.store(p + 2, tl.atomic_poll(p, 0))")[(1,)](
        x
    )
    assert x.tolist() == [0, 0, 1]


def test_static_print_spells_types_as_triton_does(capsys):
    build("tl.static_print(tl.zeros((2, 4), tl.float16), n, n.dtype, 7)", n=tl.int32)
    assert capsys.readouterr().out == "fp16[constexpr[2], constexpr[4]] int32[] int32 7\n"


@pytest.mark.parametrize(
    ("expression", "dtype", "fits", "wraps", "message"),
    [
        ("x + 1", "i4", 2**31 - 2, 2**31 - 1, "sum fits in int32"),
        ("1 - x", "u1", 1, 2, "difference fits in uint8"),
        ("x * x", "u4", 2**16 - 1, 2**32 - 1, "product fits in uint32"),
        ("tl.mul(x, -2)", "i2", 2**14, -(2**14), "product fits in int16"),
        ("-x", "i1", -127, -128, "negation fits in int8"),
    ],
)
def test_debug_asserts_that_integers_do_not_wrap(target, expression, dtype, fits, wraps, message):
    launch = kernel(["p"], f"p += tl.arange(0, 2)\nx = tl.load(p)\ntl.store(p, {expression})")[(1,)]
    launch(np.array([0, fits], dtype), debug=True)
    launch(np.array([0, wraps], dtype))
    launch(np.array([0, wraps], dtype), debug=True, sanitize_overflow=False)
    with pytest.raises(TreadleError, match=message):
        launch(np.array([0, wraps], dtype), debug=True)


@pytest.mark.parametrize(
    "expression",
    [
        "tl.add(x, x, sanitize_overflow=False)",
        "tl.randint(7, x)",
        "tl.associative_scan(x, 0, plus)",
        "tl.reduce(x, 0, plus)",
    ],
)
def test_what_may_wrap_or_does_not_is_left_alone(target, expression):
    plus = kernel(["a", "b"], "return a + b")
    x = np.zeros(256, "i4")
    x[0] = 2**31 - 1
    body = f"p += tl.arange(0, 256)\nx = tl.load(p)\ntl.store(p, {expression})"
    expected = x.copy()
    kernel(["p"], body, plus=plus)[(1,)](expected)
    kernel(["p"], body, plus=plus)[(1,)](x, debug=True)
    assert x.tolist() == expected.tolist()
