"""`break`, `continue` and `return` in loops that load tiles. The reference is the same text, run by Python on NumPy."""

import random
import textwrap
from collections import Counter

import numpy as np
import pytest
from building import Built, aligned, choices
from snippets import kernel

TRIPS = 70  # more than one search for skipped trips covers
PRODUCT = "total += tl.dot(left, tl.load(b + i * 1024 + tile))"
BODIES = {
    "break": f"if tl.load(marks + i) < 0: break\n{PRODUCT}",
    "break at the end": f"{PRODUCT}\nif tl.load(marks + i + 1) < 0: break",
    "break in the middle": f"{PRODUCT}\nif tl.load(marks + i + 1) < 0: break\ntotal *= -1",
    "carried pointers": "if i * 2 > last: break\ntotal += tl.dot(left, tl.load(right))\nright += 1024",
    "return": f"if tl.load(marks + i) < 0:\n    tl.store(out + square, -total)\n    return\n{PRODUCT}",
    "continue": f"if tl.load(marks + i) <= 0: continue\n{PRODUCT}",
    "two continues": f"if i % 3 == 1: continue\nif tl.load(marks + i) <= 0: continue\n{PRODUCT}",
    "both": f"mark = tl.load(marks + i)\nif mark == 0: continue\nif mark < 0: break\n{PRODUCT}",
}


class NumPyLanguage:
    """A pointer is an index into one array that holds all of memory."""

    dot = staticmethod(lambda a, b: a.astype("f4") @ b.astype("f4"))
    max = staticmethod(np.max)
    arange, zeros, float32 = np.arange, np.zeros, np.float32

    def __init__(self, arrays):
        self.memory = np.concatenate([array.ravel() for array in arrays])
        self.load, self.store = self.memory.__getitem__, self.memory.__setitem__


def run(body, target, monkeypatch, bounds="n", used=67):
    """`b` has only the tiles that are `used`, so the simulator stops a loop that reads ahead of its jump."""
    text = f"""
tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
square = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
left, right, total = tl.load(a + square), b + tile, tl.zeros((64, 32), tl.float32)
for i in range({bounds}):
{textwrap.indent(body, "    ")}
tl.store(out + square, total)"""
    rng = np.random.default_rng(0)
    marks = np.where(np.arange(TRIPS) < used, rng.integers(0, 3, TRIPS), -1).astype("i4")
    a, b = (rng.integers(-2, 3, (rows, 32)).astype("f2") for rows in (64, 32 * max(used, 1)))
    arrays = {"out": np.zeros((64, 32), "f4"), "a": a, "b": b, "marks": marks}
    numbers = {"n": TRIPS, "last": 2 * used - 1}

    reference, scope = NumPyLanguage(arrays.values()), {}
    exec(f"def f(tl, {', '.join([*arrays, *numbers])}):{textwrap.indent(text, '    ')}", scope)
    scope["f"](reference, *np.cumsum([0, 2048, a.size, b.size]), *numbers.values())

    monkeypatch.setenv("TREADLE_TARGET", target)
    arrays = {name: aligned(array) for name, array in arrays.items()}
    launched = kernel([*arrays, *numbers], text)[(1,)](**arrays, **numbers, num_stages=3)
    np.testing.assert_array_equal(arrays["out"].ravel(), reference.memory[:2048])
    return launched.binary


@pytest.mark.parametrize("target", ["sm80", "sm90", "gfx942"])
@pytest.mark.parametrize("name", BODIES)
def test_the_loop_is_pipelined_and_reads_no_further_than_the_plain_one(name, target, monkeypatch, only_strategies):
    only_strategies(producer=target == "sm90", depth=3)
    binary = run(BODIES[name], target, monkeypatch, used=67 if "continue" in name else 5)
    assert all(choice.startswith("searched") for choice in choices(binary, "break") + choices(binary, "continue"))
    if target == "sm90":
        reasons = [decision.reason for decision in binary.decisions]
        assert "cp.async.bulk.tensor" in binary.assembly and "into a ring of 3 slots" in reasons
    else:
        assert max(int(choice.split()[0]) for choice in choices(binary, "pipeline")) >= 3


@pytest.mark.parametrize("name", ["break", "break in the middle", "both"])
@pytest.mark.parametrize("bounds, used", [("n", 1), ("0, last // 2, 2", 6), ("5, n - 71, -1", 6), ("n - 70", 1)])
def test_a_break_in_the_first_trips_or_in_none(name, bounds, used, monkeypatch):
    run(BODIES[name], "sm80", monkeypatch, bounds, used)


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize(
    "body",
    [
        f"{PRODUCT}\nif tl.max(total) > 70: break",
        f"if tl.load(marks + i) < 0: break\n{PRODUCT}\ntl.store(marks + i + 1, 1 - i)",
    ],
    ids=["of the total", "of what the loop stores"],
)
def test_a_test_that_needs_the_loops_work_is_made_in_every_trip(body, target, monkeypatch):
    assert choices(run(body, target, monkeypatch, used=9), "break") == ["tested in every trip"]


def test_a_skipped_trip_that_does_something_still_runs(monkeypatch):
    run(f"total += 1\nif tl.load(marks + i) <= 0: continue\n{PRODUCT}", "sm80", monkeypatch, used=5)


@pytest.mark.parametrize("target", ["cpu", "sm90", "gfx942"])
def test_a_while_does_not_test_after_its_break(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    text = "i = 0\nwhile tl.load(p + i) > 0:\n    i += 1\n    if i == n: break\ntl.store(p, i)"
    numbers = aligned(np.ones(4, "i4"))
    kernel(["p", "n"], text)[(1,)](numbers, 4)
    assert numbers[0] == 4


def random_body(rng, depth, index="i"):
    """Only `total` needs tiles, so most tests can be searched for."""
    for _ in range(rng.randint(2, 4)):
        test = rng.choice([f"({index} + row) % 3 == 0", "count % 4 == 1", f"tl.load(p + {index} + row) > 4", "row > 3"])
        match rng.choice(["work", "work", "count", "jump", "jump", *["branch", "branch", "loop", "store"] * depth]):
            case "work":
                yield f"total = total * 3 + tl.load(p + {index} + tl.arange(0, 16))"
            case "count":
                yield f"count += {index}"
            case "store":
                yield f"tl.store(p + {index} + row + 1, count)"
            case "jump":
                yield f"if {rng.choice(['', 'not '])}{test}: {rng.choice(['break', 'continue', 'continue', 'return'])}"
            case "loop":
                yield "for j in range(row, 0, -2):"
                yield from (f"    {line}" for line in random_body(rng, 0, "j"))
            case "branch":
                for header in [f"if {test}:", "else:"][: rng.randint(1, 2)]:
                    last = rng.choice(["pass", "pass", "break", "continue"])
                    yield from (header, *(f"    {line}" for line in (*random_body(rng, 0), last)))


def test_random_loops_give_the_same_with_their_jumps_removed():
    rewritten = Counter()
    for seed in range(150):
        body = textwrap.indent("\n".join(random_body(random.Random(seed), seed % 2)), "    ")
        start = "row, count, total = tl.program_id(0), 0, tl.zeros((16,), tl.int32)"
        end = "tl.store(out + row * 16 + tl.arange(0, 16), total + count)"
        source = kernel(["out", "p", "n"], f"{start}\nfor i in range(n):\n{body}\n{end}")
        built = Built(source, np.zeros(96, "i4"), np.random.default_rng(seed).integers(0, 7, 32, "i4"), 9)
        prepared = built.program.function
        assert built.run(prepared, (6, 1, 1)) == built.run(built.source, (6, 1, 1)), body
        rewritten.update(each.topic for each in prepared.decisions if each.choice.startswith("searched"))
    assert rewritten["break"] > 30 and rewritten["continue"] > 10
