"""What a run on the CPU finds: accesses that leave their tensor, races between programs, and where NaNs arise."""

import re
import warnings

import numpy as np
import pytest
from snippets import kernel

import treadle
from treadle.errors import NaNWarning, RaceWarning

TARGETS = ["cpu", "sm90", "gfx942"]


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "cpu")


def lines_in(message):
    """Those that a message quotes, counted from the first of the kernel's body."""
    return [int(line) - 2 for line in re.findall(r"at <cell \d+>:(\d+)", str(message))]


def warnings_of(body, grid, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel(["p", "q"][: len(arguments)], "me = tl.program_id(0); at = tl.arange(0, 16)\n" + body)[grid](
            *arguments, **options
        )
    return [warning.message for warning in caught]


# A pointer remembers its tensor


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("short", [0, 1], ids=["into", "just before"])
@pytest.mark.parametrize(
    "access",
    ["tl.store(y + at, tl.load(x + n + at))", "tl.store(x + n + at, tl.load(y + at))", "tl.atomic_add(x + n + at, 1)"],
    ids=["load", "store", "atomic"],
)
def test_an_access_is_blamed_on_the_tensor_that_it_leaves(access, short, target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x, y = np.ones(64, "f4"), np.ones(64, "f4")
    distance = (y.ctypes.data - x.ctypes.data) // 4 - short
    with pytest.raises(treadle.TreadleError, match="outside the storage of `x`") as caught:
        kernel(["x", "y", "n"], f"at = tl.arange(0, 64)\n{access}")[(1,)](x, y, distance)
    assert "`y`" not in str(caught.value) and lines_in(caught.value)[0] == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["i1", "i2", "u1", "u2", "f2"])
def test_a_load_is_not_blamed_on_the_line_that_widens_it(dtype, target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    body = """
        at = tl.arange(0, 64)
        narrow = tl.load(x + at)
        tl.store(y + at, tl.load(y + at) + narrow.to(tl.float32))
    """
    x, y = np.arange(-32, 32).astype(dtype), np.ones(64, "f4")
    kernel(["x", "y"], body)[(1,)](x, y)
    assert y.tolist() == (x.astype("f4") + 1).tolist()


@pytest.mark.parametrize("target", TARGETS)
def test_a_pointer_that_is_chosen_at_run_time_may_touch_either_tensor_and_no_third(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    body = """
        p = a
        for _ in range(tl.program_id(0)):
            p = b
        tl.store(out + tl.program_id(0), tl.load(p + n))
    """
    a, b, out = (np.full(4, value, "i4") for value in (1, 2, 0))
    launch = kernel(["a", "b", "out", "n"], body)[(2,)]
    launch(a, b, out, 2)
    assert out.tolist() == [1, 2, 0, 0]
    with pytest.raises(treadle.TreadleError, match="storage of `a` and `b`"):
        launch(a, b, out, (out.ctypes.data - a.ctypes.data) // 4)


def test_an_empty_tensor_is_named_too():
    with pytest.raises(treadle.InterpreterError, match="element 0 of `x`, which has 0"):
        kernel(["x", "y"], "tl.store(y, tl.load(x))")[(1,)](np.zeros(0, "i4"), np.zeros(4, "i4"))


# Races

LOCKED = """
while tl.atomic_cas(q, 0, 1, sem="{}") == 1: pass
tl.store(p + at, tl.load(p + at) + 1)
tl.atomic_xchg(q, 0, sem="{}")
"""
TICKET = """
tl.store(p + me, me + 1)
if tl.atomic_add(q, 1) == {}:
    tl.store(p + 8, tl.sum(tl.load(p + tl.arange(0, 4))))
"""
BARRIER = """
tl.store(p + me, me + 1)
tl.atomic_add(q, 1, sem="release")
while tl.atomic_add(q, 0, sem="acquire") < {}: pass
tl.store(p + 4 + me, tl.load(p + (me + 1) % 4))
"""
CHAIN = """
if me < 3:
    while tl.load(q + me + 1, volatile=True) == 0: pass
tl.store(p + me, tl.load(p + me + 1) + 1)
tl.store(q + me, 1, cache_modifier=".wt")
"""
RACES = {
    "a missing atomic": ("tl.store(p + at, tl.load(p + at) + 1)", [2, 2]),
    "different values": ("tl.store(p + at, me + 1)", [2, 2]),
    "the first value is there already": ("tl.store(p + at, me == 3)", [2, 2]),
    "an overlap of one": ("tl.store(p + me * 15 + at, me + 1)", [2, 2]),
    "a later program reads": ("x = tl.load(p + me)\ntl.store(p + me + 1, x + 1)", [3, 2]),
    "an earlier program reads": ("x = tl.load(p + me + 1)\ntl.store(p + me, x + 1)", [2, 3]),
    "the writer has read too": ("x = tl.load(p)\nif me == 3: tl.store(p, x + 1)", [2, 3]),
    "cleared beside atomics": ("if me == 0: tl.store(p, 0)\ntl.atomic_add(p, 1)", [2, 3]),
    "read beside atomics": ("tl.atomic_add(p, 1)\nif me == 3: tl.store(q, tl.load(p))", [2, 3]),
    "part of an element": (
        "if me == 0: tl.store(p + 1, -1)\nif me == 1: tl.store(p.to(tl.pointer_type(tl.int8)) + 6, 1)",
        [2, 3],
    ),
    "sums order nothing": ("tl.atomic_add(q, 1)\ntl.store(p, me + 1)\ntl.atomic_add(q, 1)", [3, 3]),
    "no acquire": (LOCKED.format("relaxed", "release"), [4, 4]),
    "no release": (LOCKED.format("acquire", "relaxed"), [4, 4]),
    "a ticket too early": (TICKET.format(2), [5, 3]),
    "a barrier too early": (BARRIER.format(3), [6, 3]),
}
QUIET = {
    "own elements": "tl.store(p + me * 16 + at, tl.load(p + me * 16 + at) + 1)",
    "the same value": "tl.store(p + at, at + 1)",
    "the same value, read back": "tl.store(p + at, at + 1)\ntl.store(q + me * 16 + at, tl.load(p + at))",
    "masked off": "tl.store(p + at, me + 1, at == me)",
    "atomics": "tl.atomic_add(p + at % 4, 1)\ntl.atomic_max(p, me)",
    "neighbouring bytes": "tl.store(p.to(tl.pointer_type(tl.int8)) + me, me + 1)",
    "a lock": LOCKED.format("acquire", "release"),
    "a ticket": TICKET.format(3),
    "a barrier": BARRIER.format(4),
    "a chain of flags": CHAIN,
}


@pytest.mark.parametrize(("body", "lines"), RACES.values(), ids=RACES)
def test_a_race_names_both_lines(body, lines):
    found = warnings_of(body, (4,), np.zeros(64, "i4"), np.zeros(64, "i4"))
    assert found and all(isinstance(warning, RaceWarning) for warning in found)
    assert lines_in(found[0]) == lines and "of `p`" in str(found[0])


@pytest.mark.parametrize("body", QUIET.values(), ids=QUIET)
def test_no_race(body):
    assert warnings_of(body, (4,), np.zeros(64, "i4"), np.zeros(64, "i4")) == []


def test_a_race_names_both_programs_and_the_element(monkeypatch):
    body, x = "tl.store(p + 5 * me + tl.program_id(1) // 2, tl.program_id(1) + 1, me > 0)", np.zeros(16, "i4")
    (found,) = warnings_of(body, (2, 2), x)
    assert str(found).startswith("programs (1, 0, 0) and (1, 1, 0) race on element 5 of `p`")
    monkeypatch.setenv("TREADLE_CHECK_RACES", "0")
    assert warnings_of(body, (2, 2), x) == []


def test_a_race_through_two_views_or_a_table_of_pointers():
    x = np.zeros(8, "i4")
    assert warnings_of("tl.store(q + me, tl.load(p + me) + 1)", (4,), x, x[1:])
    assert warnings_of("tl.store(tl.load(q).to(p.dtype), me + 1)", (4,), x, np.array([x.ctypes.data]))


# NaNs

ORIGINS = {
    "a masked row": ("s = x - float('inf')\nw = tl.exp(s - tl.max(s, 0))\ny = w / tl.sum(w, 0)", 4, "-inf - -inf"),
    "one element": ("r = 1 / x\ny = r * x\ny += 1", 4, "inf * 0"),
    "a function": ("y = tl.sqrt(x - 1).to(tl.bfloat16)", 3, "sqrt(-1)"),
    "a sum": ("y = x + tl.sum((x - 0.5) * float('inf'))", 3, "a reduction"),
    "through a loop": ("y = x\nfor i in range(3):\n    y = y * 2\n    if i == 1: y = y / x", 6, "0 / 0"),
    "through a dot": (
        "a = (x / x)[:, None] + x[None, :]\ny = tl.sum(tl.dot(a.T, tl.zeros((16, 16), x.dtype)), 0)",
        3,
        "0 / 0",
    ),
    "the one that is kept": ("a = tl.log(x - 9)\nb = x / x\ny = tl.where(at < 9, b, a)", 4, "0 / 0"),
}
HARMLESS = {
    "dropped": "y = tl.where(x > 0, x / x, 0)",
    "asked for": "y = tl.where(x > 0, x / x, float('nan'))",
    "loaded": "y = tl.load(p + 16 + at) * 2",
    "ignored by max": "y = tl.maximum(x / x, 0)",
}


def nan_warnings(body, mask="None", **options):
    x = np.concatenate([np.arange(16), np.full(16, np.nan)]).astype("f4")
    text = f"x = tl.load(p + at)\n{body}\ntl.store(q + at, y, {mask})"
    return warnings_of(text, (1,), x, np.zeros(16, "f4"), **options)


@pytest.mark.parametrize(("body", "line", "cause"), ORIGINS.values(), ids=ORIGINS)
def test_a_stored_nan_is_traced_to_its_line(body, line, cause):
    (found,) = nan_warnings(body, debug=True)
    assert isinstance(found, NaNWarning) and str(found).splitlines()[0].endswith(cause)
    assert lines_in(found) == [line, body.count("\n") + 4]


@pytest.mark.parametrize("body", HARMLESS.values(), ids=HARMLESS)
def test_other_nans_are_not(body):
    assert nan_warnings(body, debug=True) == []


def test_nans_are_traced_only_when_debugging_and_where_stored(monkeypatch):
    assert nan_warnings("y = x / x") == nan_warnings("y = x / x", "at > 0", debug=True) == []
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert nan_warnings("y = x / x")


@pytest.mark.parametrize("target", TARGETS[1:])
def test_tracing_a_simulated_launch_neither_repeats_its_stores_nor_its_prints(target, monkeypatch, capsys):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x = np.arange(16, dtype="f4")
    body = "x = tl.load(p + at)\ntl.store(p + at, x + x / x)" + ("\nprint('x', x)" if target == "sm90" else "")
    (found,) = warnings_of(body, (1,), x, debug=True)
    assert lines_in(found) == [3, 3] and x[1:].tolist() == list(range(2, 17))
    assert capsys.readouterr().out.count("\n") == (16 if target == "sm90" else 0)
