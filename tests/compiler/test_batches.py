"""Loops whose trips go through each stage in batches, so that their loads wait for memory together."""

import re

import numpy as np
import pytest
from snippets import kernel

from treadle.errors import TreadleError
from treadle.explain import explain
from treadle.explain.instructions import ISSUE

LOOPS = {
    "plain": "state = state * 0.5 + tl.load(x + i * 64 + at)\n    tl.store(y + i * 64 + at, state)",
    "through a table": "state = state * 0.5 + tl.load(x + tl.load(table + i) * 64 + at)",
    "under a branch": "if i % 3 > 0:\n        state = state * 0.5 + tl.load(x + i * 64 + at)",
    "reduced": "state = state * 0.5 + tl.sum(tl.load(x + i * 64 + at))",
}


@pytest.fixture(autouse=True)
def sm90(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


def recurrence(loop, bound="n"):
    start = "at, state = tl.arange(0, 64), tl.zeros((64,), tl.float32)"
    return kernel(["x", "table", "y", "n"], f"{start}\nfor i in range({bound}):\n    {loop}\ntl.store(y + at, state)")


def run(function, trips, in_place=False, **options):
    x = np.random.default_rng(0).standard_normal((41, 64)).astype(np.float32)
    y = x[1:] if in_place else np.zeros_like(x)
    compiled = function[(1,)](x, np.arange(40, -1, -1, dtype=np.int32), y, trips, num_warps=2, **options)
    return compiled, y.tobytes()


def batches_of(compiled):
    return [loop.batch for loop in compiled.binary.summary.plan.loops]


@pytest.mark.parametrize("name", LOOPS)
def test_any_number_of_trips_gives_the_same_bits(name, only_strategies):
    only_strategies(batch=8)
    function = recurrence(LOOPS[name])
    for trips in 8, 9, 15, 16, 39:
        batched, found = run(function, trips)
        assert batches_of(batched) == [8] and found == run(function, trips, without="prefetch")[1]
    for trips in 0, 2, 3, 7:  # which are left over in a variant for many
        found = run(function, trips, expected_programs=1)[1]
        assert found == run(function, trips, without="prefetch")[1]


def test_a_batchs_loads_come_before_all_of_its_stores():
    compiled, _ = run(recurrence(LOOPS["plain"], bound="19"), 0)
    (batch,) = batches_of(compiled)
    accesses = "".join(re.findall(r"\b([ls])[dt]\.global", compiled.asm["ptx"]))
    assert batch >= 8 and accesses == "l" * batch + "s" * batch + "l" * (19 % batch) + "s" * (19 % batch + 1)


def test_a_batch_of_all_the_trips_needs_no_loop(only_strategies):
    only_strategies(batch=4)
    function = recurrence(LOOPS["plain"], bound="4")
    compiled, found = run(function, 0)
    assert batches_of(compiled) == [4] and " bra " not in compiled.asm["ptx"]
    assert found == run(function, 0, without="prefetch")[1]


def test_a_loop_that_reads_what_an_earlier_trip_wrote_has_none():
    function = recurrence(LOOPS["plain"])
    compiled, found = run(function, 39, in_place=True)
    assert batches_of(compiled) == [1] and found == run(function, 39, in_place=True, without="prefetch")[1]


def test_a_saved_schedule_keeps_its_batches_and_refuses_what_breaks_them(tmp_path):
    function, path = recurrence(LOOPS["through a table"]), tmp_path / "schedule.toml"
    compiled, _ = run(function, 39)
    path.write_text(text := explain(compiled).schedule())
    assert max(batches_of(compiled)) > 1 and run(function, 39, schedule=path)[0].asm["ptx"] == compiled.asm["ptx"]
    (path := tmp_path / "odd.toml").write_text(re.sub(r"(role = .*batch = )\d+", r"\g<1>3", text))
    with pytest.raises(TreadleError, match="a batch is a power of two"):
        run(function, 39, schedule=path)


def test_explain_counts_each_trip_once():
    function = recurrence(LOOPS["plain"])
    batched, plain = (explain(run(function, 32, **options)[0]).kernels[0] for options in ({}, {"without": "prefetch"}))
    assert 0.3 < batched.cost.units[ISSUE] / plain.cost.units[ISSUE] <= 1
