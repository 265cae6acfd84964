"""Lists of tiles. A kernel that changes one gives what Python gives, or is refused."""

import random

import pytest
from snippets import build, define
from test_control_flow import agrees_with_python

import treadle.language as tl
from treadle import CompilationError


def function(body):
    return "def f(a, b):\n  " + body.replace("\n", "\n  ")


@pytest.mark.parametrize(
    "body",
    [
        "c = []\nfor i in tl.static_range(3): c.append(a + i)\nc[-1] *= b\nreturn c[0] + c[2] * len(c)",
        "c = [a] * 2\nc.extend((b, a))\nc[0], c[2] = c[2], c[0] + 1\nreturn c[0] * 100 + c[1] * 10 + c[2]",
        "c = [a, b]\nfor i in range(a):\n  c[0] += c[1]\n  if i == b: break\n  c[1] += 1\nreturn c[0] * 10 + c[1]",
        "c = [a, b]\nif a > b: c[0] = b * 7\nelse: c[1] = a * 9\nreturn c[0] + c[1]",
        "c = [[a, b] for _ in range(2)]\nfor i in range(3): c[1][0] += i\nc[0].append(b)\nreturn c[0][0] * c[1][0]",
        "c = [a, b]\nd = list(c)\ne = c[:] + [a]\nd[0] = b\ne[1] = a\nreturn c[0] * 100 + d[0] * 10 + c[1] + e[1]",
        "c, d = [a], [b]\nfor i in range(a):\n  c[0] += d[0]\n  c, d = d, c\nreturn c[0] * 10 + d[0]",
        "c = []\nfor i in tl.static_range(4):\n  if i == 2: continue\n  c.append(a * i)\nreturn c[2] + b",
    ],
)
def test_by_hand(body):
    agrees_with_python(function(body))


@pytest.mark.parametrize(
    "body, message",
    [
        ("c = [n]\nd = c\nc[0] = 1\nd[0]", "has changed through `c`"),
        ("c = [n]\nd = c if n else [n]\nc[0] = 1\nd[0]", "has changed through `c`"),
        ("c = [[n]] * 2\nc[0][0] = 1", "holds it just once"),
        ("c, d = [n], [n]\nfor i in range(n):\n  c[0] += d[0]\n  d = c", "gives one a second name"),
        ("c, d, e = [n], [n], [n]\nf = e\nfor i in range(n): c, d, e = d, e, c\nc[0] = 1\nf[0]", "changed through"),
        ("c = [n, n]\nfor x in c: c[1] = x", "a loop runs over it"),
        ("c = [n]\nclear(c)", "it is the caller's"),
        ("c = []\nfor i in range(n): c.append(i)", "must keep its type through the loop"),
        ("c = [n]\nfor i in range(n): c[i] = 1", "an index into a list must be a constexpr integer"),
        ("c = (n, n)\nc[0] = 1", "never changes"),
        ("x = tl.arange(0, 4)\nx[0] = 1", "never changes"),
        ("tl.arange(0, 4)[[0, 1]]", "use tl.gather"),
        ("c = [n]\nfor i in tl.static_range(99): c.extend(c)", "more than 250000"),
    ],
)
def test_what_is_refused(body, message):
    clear = define("@jit\ndef clear(c):\n    c[0] = 0\n")["clear"]
    with pytest.raises(CompilationError, match=message):
        build(body, {"clear": clear}, n=tl.int32)


def random_statements(rng, depth):
    for _ in range(rng.randint(1, 3)):
        x, y = rng.sample("cde", 2)
        if depth and rng.random() < 0.4:
            yield rng.choice(["if a > b:", "for _ in range(a):", "for _ in tl.static_range(2):"])
            yield from (f"  {line}" for line in random_statements(rng, depth - 1))
        else:
            changes = [f"{x}[0] = ({x}[0] * 3 + {y}[0]) & 1023"] * 3
            yield rng.choice([*changes, f"{x} = {y}", f"{x} = list({y})", f"{x}, {y} = {y}, {x}"])


def test_names_for_one_list_never_give_another_value_than_in_python():
    taken = 0
    for seed in range(300):
        lines = ["c, d, e = [a], [b], [a + 7]", *random_statements(random.Random(seed), 2), "return c[0] * 5 + d[0]"]
        try:
            agrees_with_python(function("\n".join(lines)))
            taken += 1
        except CompilationError as error:
            assert "list" in error.message
    assert taken > 200
