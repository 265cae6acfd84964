"""Branches, loops, returns and calls. Where Python means the same, the reference is the same text run by Python."""

import random
from typing import NamedTuple

import numpy as np
import pytest
from snippets import build, define, evaluate, kernel

import treadle
import treadle.language as tl
from treadle import ir


def agrees_with_python(text):
    """`text` defines f(a, b), of integers, and perhaps functions that it calls."""
    text = text.replace("def ", "@jit\ndef ")
    plain = define(text.replace("tl.static_range", "range"), jit=lambda function: function)["f"]
    body = "i = tl.program_id(0)\ntl.store(out + i, f((i // 6).to(tl.int64) - 1, (i % 6).to(tl.int64) - 1))"
    out = np.zeros(36, "i8")
    launched = kernel(["out"], body, f=define(text)["f"])[(36,)](out)
    ir.verify(launched.specialization.function)
    assert out.tolist() == [plain(a, b) for a in range(-1, 5) for b in range(-1, 5)], text


@pytest.mark.parametrize(
    "body",
    [
        "if a > 1: return a\nc = a + b\nif c > 2: return c * 2\nreturn b",
        "if a > 1:\n  if b > 1: return a\n  c = a * 3\nelse:\n  c = b\nreturn c + 100",
        "if a > 1:\n  return b\nelse:\n  c = a * 7\nreturn c",
        "for i in tl.static_range(4):\n  if a == i: return b + i\n  b *= 2\nreturn -b",
        "for i in range(a, b): a, b = b + i, a\nreturn a * 10 + b",
        "c = a * 0\nfor i in range(a + 5, b, -2): c = c * 10 + i\nreturn c",
        "c = a * 0\nfor i in range(a):\n  for j in range(i, b): c += i * j + 1\nreturn c",
        "c = a\nwhile c < 3 * b: c, a = c + 2, a + c\nreturn a + c",
        "t = (a, (b, a))\nfor i in range(3): t = (t[1][0] + i, (t[0], t[1][1]))\nreturn t[0] * 9 + t[1][0]",
        "return (a if a > b else b * 2) + (1 if a == 0 or not b > 0 else 0)",
        "return a * 0 + (1 if 0 <= a < b != 3 else 0)",
        "for i in range(3):\n  if (a := a + b) > 4: b -= 1\nreturn a * 10 + b",
        "n: tl.constexpr\nn, c = 2, 3\nfor i in tl.static_range(n): a += b * c\nreturn a",
        "c = [a * k for k in (1, 2, 3) if k != 2]\nfor x in c: b += x\nreturn min(b, *c)",
        "for i in range(9):\n  if i == a: continue\n  if i > b + 3: break\n  b += i & 1\nreturn b",
        "for i in range(a):\n  for j in range(b):\n    if i * j == 2: return a * 0 + i * 10 + j\nreturn -a",
        "for i in range(a):\n  b += 7\n  break\nreturn b",
        "for i in range(a): return b\nreturn a",
        "while True:\n  a += 2\n  if a > b: break\nreturn a",
        "while True:\n  a += 2\n  if a > b: return a",
        "for i in tl.static_range(5):\n  if i == 1: continue\n  if i == 3: break\n  a += b * i\nreturn a + i",
        "for i in tl.static_range(4):\n  if a == i: break\n  c = b + i\n  b = c * 2\nreturn b * 10 + i",
        "for i in tl.static_range(400):\n  if a * 90 == i: break\n  b += 1\nreturn b",
        "for i in range(4):\n  if a == i: continue\n  else: c = b\n  b += c\nreturn b",
        "for i in range(4):\n  c = a\n  if b == i: continue\n  c = (c, i)\n  a += c[1]\nreturn a",
    ],
)
def test_by_hand(body):
    agrees_with_python("def f(a, b):\n  " + body.replace("\n", "\n  "))


LOOPS = ("for", "unroll", "while")


def random_block(rng, depth, in_loop):
    def name():
        return rng.choice("abc")

    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["assign", "assign", "swap"] + ["if", "if", "else", "for", "unroll", "while"] * (depth > 0))
        inner = [] if kind in ("assign", "swap") else random_block(rng, depth - 1, in_loop or kind in LOOPS)
        inner = [f"  {line}" for line in inner]
        if kind == "assign":
            yield f"{name()} = ({name()} * 3 + {name()} + {rng.randint(0, 5)}) & 63"
        elif kind == "swap":
            yield "{0}, {1} = {1}, {0}".format(*rng.sample("abc", 2))
        elif kind in ("if", "else"):
            yield from [f"if {name()} & 3 < {name()} & 3:", *inner]
            if kind == "else":
                yield from ["else:", *(f"  {line}" for line in random_block(rng, depth - 1, in_loop))]
        elif kind == "while":
            yield from [f"n{depth} = {name()} & 3", f"while n{depth} > 0:", f"  n{depth} -= 1", *inner]
        else:
            bounds = rng.choice([f"range({name()} & 3)", f"range(3, {name()} & 3, -1)"])
            yield from [f"for {kind[0]} in {bounds if kind == 'for' else 'tl.static_range(2)'}:", f"  c += {kind[0]}"]
            yield from inner
    if rng.random() < 0.4:
        yield rng.choice([f"return {name()} + {rng.randint(1, 9)}00", *["break", "continue"] * 2 * in_loop])


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    lines = ["c = a + b", *random_block(random.Random(seed), 3, False), "return a * 4096 + b * 64 + c"]
    agrees_with_python("def f(a, b):\n  " + "\n  ".join(lines))


def test_a_constant_argument_that_a_loop_changes_becomes_a_run_time_value():
    agrees_with_python(
        "def g(n, total=0):\n  for i in range(n): total += 2\n  return total\ndef f(a, b):\n  return g(a) + g(b, 5) + a"
    )


def test_a_while_on_a_constant_that_it_changes():
    agrees_with_python("def g(a, n):\n  while n > 0: a, n = a * 2, n - 1\n  return a\ndef f(a, b):\n  return g(a, 3)")


def test_an_unsigned_index_counts_down_to_zero():
    text = "for i in range(tl.full((), 3, tl.uint32), -1, -1): x = x * 10 + i.to(tl.int32); x"
    assert evaluate(text, x=np.array([0, 1], "i4")).tolist() == [3210, 13210]


def test_a_return_ends_only_its_own_program():
    out = np.zeros(4, "i4")
    kernel(["out"], "i = tl.program_id(0)\nif i % 2:\n    return\ntl.store(out + i, 7)")[(4,)](out)
    assert out.tolist() == [7, 0, 7, 0]


def test_a_loop_carries_only_what_changes():
    body = """
        p = tl.make_block_ptr(x, (n, n), (n, 1), (0, 0), (4, 4), (1, 0))
        kept = tl.arange(0, 4)
        for i in range(n):
            if False:
                kept += 1
            fresh = tl.load(p)
            p = tl.advance(p, (0, 4))
    """
    (loop,) = (op for op in build(body, x=tl.pi32_t, n=tl.int32).walk() if op.opcode == "for")
    assert [(value.name, str(value.type)) for value in loop.results] == [("p", "i32")]


def test_a_dead_arm_is_never_read_and_a_constant_branch_opens_no_scope():
    function = build("if FLAG:\n    c = 3\nelse:\n    nonsense(1)\ntl.store(x, c)", x=tl.pi32_t, FLAG=True)
    assert [op.operands[2].constant for op in function.walk() if op.opcode == "store"] == [3]


class Affine(NamedTuple):
    function: tl.constexpr
    terms: tuple


@treadle.jit
def scale_and_shift(x, scale, shift=1):
    return x * scale + shift


@treadle.constexpr_function
def halved(n):
    return n // 2


@treadle.jit
def fold(x):
    if x.numel == 1:
        return x
    even, odd = x.reshape(halved(x.numel), 2).split()
    return fold(even + odd)


def test_named_tuples_functions_as_arguments_and_recursion():
    out = np.zeros(1, "i4")
    body = "tl.store(out, fold(f.function(tl.arange(0, 8), *f.terms)).item())"
    kernel(["out", "f"], body, fold=fold)[(1,)](out, Affine(scale_and_shift, (3,)))
    assert out[0] == 3 * 28 + 8


@tl.core._aggregate
class Meter:
    total: tl.tensor
    step: tl.constexpr

    def __init__(self, total, step):
        self.total, self.step = total, step

    def add(self, x, _semantic=None):
        return Meter(tl.add(self.total, x, _semantic=_semantic), self.step)

    @treadle.jit
    def read(self):
        return self.total * self.step


@tl.core._aggregate
class Shift:
    by: tl.tensor
    times: tl.constexpr = 2

    @treadle.jit
    def __radd__(self, x):
        return x + self.by * self.times


def test_an_aggregate_has_a_default_constructor_and_may_define_operators():
    text = "s = Shift(x); (x + s) * 100 + (1 + tl.aggregate_replace(s, times=5))"
    assert evaluate(text, names={"Shift": Shift}, x=np.array([0, 1], "i4")).tolist() == [1, 306]


@tl.core._aggregate
class Log:
    """Appends a digit to the number at `at` as its block starts, and 10 - digit as it ends."""

    at: tl.tensor
    digit: tl.constexpr

    @treadle.jit
    def __enter__(self):
        tl.store(self.at, tl.load(self.at) * 10 + self.digit)
        return tl.load(self.at)

    @treadle.jit
    def __exit__(self, kind, error, traceback):
        tl.store(self.at, tl.load(self.at) * 10 + 10 - self.digit)


def test_with_enters_in_order_and_exits_in_reverse():
    body = """
        seen = 0
        for _ in range(2):
            with Log(p, 1), Log(p, 2) as seen:
                pass
        tl.store(p + 1, seen)
    """
    out = np.zeros(2, "i4")
    kernel(["p"], body, Log=Log)[(1,)](out)
    assert out.tolist() == [12891289, 128912]


@pytest.mark.parametrize(
    ("body", "message"),
    [("with Log(p, 1): return", "cannot return"), ("Log(p, 1, 2)", "2 fields"), ("Log(p, 1, at=p)", "already set")],
)
def test_misuse_of_an_aggregate(body, message):
    with pytest.raises(treadle.CompilationError, match=message):
        kernel(["p"], body, Log=Log)[(1,)](np.zeros(1, "i4"))


def test_an_aggregate_is_carried_through_loops_and_branches():
    text = "m = Meter(x, 10); for i in range(5):\n  if i != 2: m = m.add(i); m.read()"
    assert evaluate(text, names={"Meter": Meter}, x=np.array([0, 1], "i4")).tolist() == [80, 90]
