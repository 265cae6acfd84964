"""The cost model's picks against the committed timings, and the few variants that launches' sizes cause."""

import json
import pickle
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pytest
import torch
from snippets import kernel
from yardstick_cases import kernels

import treadle
from treadle.abi.scale import Scale, scale_of
from treadle.explain import explain
from treadle.planner.cost import Costs
from treadle.runtime.launch.sizes import Sizes

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks/plans"))

import fit
import plan_records

LAUNCHES = fit.timed_launches(plan_records.read())
NORM = """
at = tl.program_id(0) * 128 + tl.arange(0, 128)
v = tl.load(x + at)
tl.store(y + at, v * tl.rsqrt(tl.sum(v * v)))
"""


def test_its_picks_for_kernels_that_it_was_not_fitted_to():
    """The goal is 3% on average, and 10% at worst. docs/cost-model.md has today's figures, which must not slip."""
    losses = np.array([fit.loss_of(each) for each in LAUNCHES if each.is_unseen])
    assert len(losses) > 100 and geometric_mean(losses) < 1.03 and (losses > 1.1).mean() < 0.1


def test_its_constants_are_those_of_the_fit():
    fitted = fit.Fit([each for each in LAUNCHES if not each.is_unseen]).costs(steps=3)
    np.testing.assert_allclose(fitted, Costs(), rtol=0.15)


@pytest.mark.parametrize(
    ("grid", "crowd", "axis"),
    [((1, 1, 1), 0, 0), ((132, 1, 1), 0, 0), ((133, 1, 1), 1, 0), ((2, 1000, 1), 2, 1), ((4, 4, 9000), 4, 2)],
)
def test_a_launchs_scale(grid, crowd, axis):
    assert scale_of(grid, 132) == Scale(crowd, long_axis=axis)


@pytest.fixture
def sm90(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


def variant_for(function, programs, **options):
    x = torch.empty(programs * 128, device="meta")
    return function.warmup(x, torch.empty_like(x), grid=(programs,), **options)


def test_tiny_programs_are_packed_only_where_they_are_many(sm90):
    norm = kernel(["x", "y"], NORM)
    few, many = (variant_for(norm, programs) for programs in (100, 200_000))
    assert few.binary.summary.plan.grid.packed == 1 and many.binary.summary.plan.grid.packed >= 8
    assert len({variant_for(norm, 3**power) for power in range(13)}) <= 3
    assert variant_for(norm, 200_000, without="pack").binary.summary.plan.grid.packed == 1
    notes = [note for note in explain(many).kernels[0].notes if note.topic == "weighed"]
    assert notes and all("times as long" in note.reason for note in notes)


def test_programs_whose_code_is_long_keep_a_block_each(sm90):
    gather = "at = tl.program_id(0) * 1024 + tl.arange(0, 1024)\nangle = tl.load(x + at // 1024 + at % 64 * 1024)\n"
    plain, rotated = (
        variant_for(kernel(["x", "y"], f"{gather}tl.store(y + at, {result})"), 8192).binary.summary.plan.grid
        for result in ("angle * 2", "tl.sin(angle) * tl.cos(angle)")
    )
    assert plain.packed >= 4 and rotated.packed == 1


def test_a_measurement_becomes_a_record_with_no_source(sm90, tmp_path):
    own, grid = variant_for(kernel(["x", "y"], NORM), 200_000), (200_000, 1, 1)
    sizes = Sizes(grid, (0, 0), {})
    measured = plan_records.measurement("norm", "H200", own, sizes, [own.binary], {grid: [50.0]}, {grid: 150.0})
    (tmp_path / "one.pickle").write_bytes(pickle.dumps(measured))
    plan_records.main(tmp_path, tmp_path / "plans.jsonl")
    (launch,) = fit.timed_launches(plan_records.read(tmp_path / "plans.jsonl"))
    assert (launch.programs, launch.us, fit.loss_of(launch)) == (200_000, [50.0], 1)
    assert launch.record["triton_us"] == {"200000": 150.0} and "rsqrt" not in json.dumps(launch.record)


def test_a_row_has_the_same_bits_under_the_plan_for_any_size(sm90):
    norm, x, results = kernel(["x", "y"], NORM), torch.randn(7 * 128), []
    for programs in 1, 7, 4096, 1_000_000:
        results.append(y := torch.zeros_like(x))
        norm[(7,)](x, y, expected_programs=programs)
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("tensor", [torch.float32, torch.zeros(128)], ids=["placeholders", "tensors"])
def test_after_a_warm_up_no_size_of_launch_compiles(tensor, sm90, monkeypatch):
    norm = kernel(["x", "y"], NORM)
    norm.warmup(tensor, tensor, grid=(1,))
    monkeypatch.setattr(treadle.knobs.runtime, "jit_cache_hook", lambda **_: True)  # which declines
    variants = [variant_for(norm, 3**power) for power in range(13)]
    assert None not in variants and any(each.binary.contract.takes_grid for each in variants)


@pytest.mark.parametrize("tensor", [torch.float32, torch.zeros(128)], ids=["placeholders", "tensors"])
def test_nor_does_a_grid_that_is_long_on_another_axis(tensor, sm90, monkeypatch):
    norm, x = kernel(["x", "y"], NORM.replace("id(0)", "id(1)")), torch.empty(128, device="meta")
    norm.warmup(tensor, tensor, grid=(1, 1))
    monkeypatch.setattr(treadle.knobs.runtime, "jit_cache_hook", lambda **_: True)
    variants = [norm.warmup(x, torch.empty_like(x), grid=(1, 3**power)) for power in range(11)]
    assert None not in variants
    assert variants[-1].binary.contract.programs_per_block[1] > 1


def test_a_launch_with_few_trips_is_told_from_one_with_many(sm90):
    def scale(k):
        a, b, c = (torch.empty(shape, dtype=torch.float16, device="meta") for shape in ((64, k), (k, 64), (64, 64)))
        sizes = {"BM": 64, "BN": 64, "BK": 64}
        own = kernels.matmul.warmup(a, b, c, 64, 64, k, k, 1, 64, 1, 64, 1, **sizes, grid=(1,)).specialization
        return own.widths([16] * len(own.function.params), [k] * len(own.function.params), (1, 1, 1)).scale

    assert [scale(k).trips for k in (64, 65, 448, 449, 4096)] == [0, 1, 1, 2, 2]
