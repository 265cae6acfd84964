"""Loops whose two waves on each SIMD run a barrier apart, and loads that go straight into several slots of the LDS."""

import re
from dataclasses import replace

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.simulator import SimulationError, simulate
from treadle.targets.amd.listing.loops import innermost_loops
from treadle.targets.amd.listing.offsets import barriers_before

CHIPS = ["gfx942", "gfx950"]
SIDE, STEP, DEPTH = 64, 64, 448


@treadle.jit
def products(a, b, c, k, repeats, SIDE: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr, SUMS: tl.constexpr):
    rows, ks = tl.arange(0, SIDE), tl.arange(0, STEP)
    for repeat in range(repeats):
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for start in range(0, k, STEP):
            left = tl.load(a + (repeat * SIDE + rows[:, None]) * DEPTH + start + ks[None, :])
            total = tl.dot(left, tl.load(b + rows[None, :] * DEPTH + start + ks[:, None]), total)
            if SUMS:  # across the waves, with barriers of its own
                total += tl.max(tl.max(total, 1), 0) * 0.0
        tl.store(c + (repeat * SIDE + rows[:, None]) * SIDE + rows[None, :], total)


def multiply(trips, repeats=1, sums=False, **options):
    generator, k = np.random.default_rng(0), trips * STEP
    a, b = (generator.integers(-3, 4, (rows, DEPTH)).astype(np.float16) for rows in (repeats * SIDE, SIDE))
    c = np.full((repeats * SIDE, SIDE), np.nan, np.float32)
    kernel = products[(1,)](a, b, c, k, repeats, SIDE, STEP, DEPTH, sums, **{"num_warps": 8} | options)
    np.testing.assert_array_equal(c, a[:, :k].astype(np.float32) @ b[:, :k].T)
    return kernel.binary


def recipe_of(binary):
    (recipe,) = (decision for decision in binary.decisions if decision.topic == "recipe")
    return recipe


def edit_the_loop(monkeypatch, edit):
    def edited(binary, *arguments, **settings):
        lines, start = binary.assembly.split("\n"), innermost_loops(binary.assembly)[0].line
        assembly = "\n".join([*lines[:start], edit("\n".join(lines[start:]))])
        return simulate(replace(binary, assembly=assembly), *arguments, **settings)

    monkeypatch.setattr("treadle.simulator.simulate", edited)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("trips", [0, 1, 2, 3, 7])
def test_ping_pong_at_any_number_of_trips(chip, trips, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    binary = multiply(trips, schedule_hint="ping-pong")
    (loop,) = innermost_loops(binary.assembly)
    assert barriers_before(binary.assembly, loop.line, 4) == barriers_before(binary.assembly, loop.line, 0) + 1


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("shape", [{"repeats": 3}, {"sums": True}], ids=str)
def test_ping_pong_inside_a_loop_and_around_a_reduction(chip, shape, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    assert recipe_of(multiply(4, schedule_hint="ping-pong", **shape)).choice == "ping-pong"


def test_ping_pong_says_why_it_does_not_apply(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    recipe = recipe_of(multiply(3, schedule_hint="ping-pong", num_warps=4))
    assert (recipe.choice, recipe.reason) == ("none", "ping-pong is for blocks of 8 waves")


@pytest.mark.parametrize("chip", CHIPS)
def test_ping_pong_without_its_barriers_is_reported(chip, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", chip)
    edit_the_loop(monkeypatch, lambda text: text.replace("s_barrier", "s_nop 0"))
    with pytest.raises(SimulationError, match=r"race|in flight"):
        multiply(7, schedule_hint="ping-pong")


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("trips", [0, 1, 2, 3, 7])
def test_direct_loads_stay_in_flight_for_each_spare_slot(stages, trips, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx950")
    binary = multiply(trips, repeats=2, num_stages=stages, schedule_hint="local-prefetch")
    (loop,) = innermost_loops(binary.assembly)
    loads = [text for text in loop.instructions if text.startswith("buffer_load")]
    assert loads and all(text.endswith(" lds") for text in loads)
    left_in_flight = {int(count) for count in re.findall(r"vmcnt\((\d+)\)", "\n".join(loop.instructions))}
    slots = binary.shared_bytes // (2 * SIDE * STEP * 2)
    assert slots == min(stages, 3)
    assert left_in_flight == {(slots - 2) * len(loads)}


@pytest.mark.parametrize("stages", [2, 3])
def test_a_wait_for_one_direct_load_fewer_is_reported(stages, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx950")
    edit_the_loop(monkeypatch, lambda text: re.sub(r"(?<=vmcnt\()\d+", lambda count: str(int(count[0]) + 1), text))
    with pytest.raises(SimulationError, match=r"race|in flight"):
        multiply(7, num_stages=stages, schedule_hint="local-prefetch")
