"""Dots in tensor memory, and block-scaled ones. All of it is simulated: no GPU has run these instructions."""

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.explain import explain
from treadle.runtime import notices
from treadle.selftest import cases, kernels
from treadle.targets.nvidia import assembler

pytestmark = pytest.mark.skipif(assembler.release() < (12, 9), reason="needs ptxas 12.9")


@pytest.fixture(autouse=True)
def blackwell(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm100")
    monkeypatch.setenv("TREADLE_UNVERIFIED", "1")


def checked(case, **options):
    out = case.blank()
    kernel = getattr(kernels, case.kernel)[case.grid](**case.inputs, out=out, **case.keywords | options)
    assert not case.fault(out)
    return kernel


@pytest.mark.parametrize("name", cases.CASES)
def test_each_form_of_dot(name):
    assert ("tcgen05.mma" in checked(cases.CASES[name]()).asm["ptx"]) == (name != "dot on 2 warps")


@pytest.mark.parametrize("name", [name for name in cases.CASES if "scaled" in name])
def test_each_form_of_scaled_dot_on_sm120(name, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm120")
    assert "block_scale" in checked(cases.CASES[name]()).asm["ptx"]


@pytest.mark.parametrize("target", ["sm100", "sm120"])
def test_without_the_option_one_line_tells_of_it(target, monkeypatch, capsys):
    monkeypatch.setenv("TREADLE_TARGET", target)
    monkeypatch.delenv("TREADLE_UNVERIFIED")
    notices._mention.cache_clear()
    for case in cases.product("e4m3", (128, 32)), cases.scaled_product("e4m3", (32, 32)):
        ptx = checked(case).asm["ptx"]
        assert "tcgen05" not in ptx and "block_scale" not in ptx
    (line,) = capsys.readouterr().err.splitlines()
    assert "TREADLE_UNVERIFIED=1" in line


@pytest.mark.parametrize(
    ("target", "case", "options"),
    [
        ("sm103", cases.product("int8", (128, 32)), {}),
        ("sm100", cases.product("f16", (128, 32)), {"launch_cooperative_grid": True}),
        ("sm100", cases.scaled_product("e4m3", (64, 32)), {"num_warps": 2}),
    ],
)
def test_what_tensor_memory_cannot_take_goes_to_mma_sync(target, case, options, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    assert "tcgen05" not in checked(case, **options).asm["ptx"]


@pytest.mark.parametrize("without", ["", "overlap", "roles", "tma", "persistent"])
def test_a_third_role_starts_dots_into_two_accumulators(without):
    plan = checked(cases.product("f16", (128, 32), grid=(3, 3)), without=without).binary.summary.plan
    expected = {"overlap": [], "roles": [], "persistent": [1]}.get(without, [2])
    assert [loop.slots for loop in plan.issued_loops] == expected


@treadle.jit
def repeated(a, out, trips, COUNT: tl.constexpr):
    """COUNT sums of 128 columns each. Threads write both operands, so each dot is waited for in the next trip."""
    at = tl.arange(0, 128)[:, None] * 16 + tl.arange(0, 16)
    totals = [tl.zeros((128, 128), tl.float32) for _ in range(COUNT)]
    for trip in range(trips):
        x = tl.load(a + trip * 2048 + at)
        centred = (x - tl.max(x, 0)[None, :]).to(tl.float16)
        for index in tl.static_range(COUNT):
            totals[index] = tl.dot(centred, (x + index).T, totals[index])
    for index in tl.static_range(COUNT):
        tl.store(out + index * 128 + tl.arange(0, 128), tl.sum(totals[index], 1))


@pytest.mark.parametrize(("count", "trips", "instructions"), [(1, 0, 1), (1, 3, 1), (4, 2, 2)])
def test_dots_that_run_into_the_next_trip_keep_their_memory(count, trips, instructions):
    a, out = np.random.default_rng(0).integers(-2, 3, (3, 128, 16)).astype(np.float16), np.ones((count, 128), "f4")
    binary = repeated[(1,)](a, out, trips, count, num_warps=8).binary
    x = a[:trips].astype(np.float64)
    expected = [((x - x.max(1, keepdims=True)) @ (x + index).swapaxes(1, 2)).sum((0, 2)) for index in range(count)]
    np.testing.assert_array_equal(out, expected)
    # Four sums would fill it, and leave no room for an operand.
    assert len({decision.choice for decision in binary.decisions if decision.topic == "dot"}) == instructions


@pytest.mark.parametrize("case", [cases.product("f16", (128, 32), grid=(3, 3)), cases.attention(128, 4)])
def test_a_saved_schedule_gives_the_same_code(case, tmp_path):
    kernel, path = checked(case), tmp_path / "schedule.toml"
    path.write_text(explain(kernel).schedule())
    again = checked(case, schedule=path).binary
    assert again.assembly == kernel.binary.assembly and any(each.topic == "schedule" for each in again.decisions)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', emptied_by = "issue"', "", "in no ring which that role empties"),
        ('role = "issue", at', 'role = "produce", at', "a role of one warp that fills no ring"),
    ],
)
def test_a_lock_with_a_wrong_issuer_is_refused(old, new, message, tmp_path):
    case, path = cases.product("f16", (128, 32), grid=(3, 3)), tmp_path / "schedule.toml"
    path.write_text(explain(checked(case)).schedule().replace(old, new))
    with pytest.raises(treadle.TreadleError, match=message):
        checked(case, schedule=path)
