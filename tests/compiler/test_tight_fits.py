"""On a chip with 99 KB of shared memory, Hopper's tiles keep their rings and their registers."""

from functools import partial

import pytest
import yardstick_cases as cases
from building import choices

from treadle.explain import explain
from treadle.targets.nvidia import assembler

pytestmark = pytest.mark.skipif(assembler.release() < (12, 9), reason="needs a ptxas that knows sm120")

FITS = {
    "no producer": (partial(cases.swiglu, 128, 128, 256), cases.tiles(128, 128, 64, 8)),
    "one slot in each ring": (partial(cases.attention, 1, 256, 128, True), {"BN": 128}),
}


@pytest.fixture(autouse=True)
def sm120(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm120")


def saved_and_applied(case, kernel, options, path, locked):
    text = explain(kernel).schedule()
    path.write_text(text if locked else text[: text.index("[kernel.lock]")] + text[text.index("[kernel.source]") :])
    return case.check(**options, schedule=path)


@pytest.mark.parametrize("way", FITS)
def test_rings_that_do_not_fit_at_their_least_depth_are_kept_another_way(way, tmp_path, only_strategies):
    only_strategies(producer=True)
    make, options = FITS[way]
    kernel = (case := make("cpu")).check(**options)
    assert way in choices(kernel.binary, "plan") and "cp.async.bulk.tensor" in kernel.asm["ptx"]
    for locked in True, False:
        again = saved_and_applied(case, kernel, options, tmp_path / f"{locked}.toml", locked)
        assert again.asm["ptx"] == kernel.asm["ptx"]


def test_operands_that_no_trip_changes_are_read_again_where_they_would_spill(tmp_path):
    case, options = cases.attention_dkdv(1, 256, 128, "cpu"), {"BM": 32, "BN": 128, "num_warps": 8}
    kernel = case.check(**options)
    results = [output.clone() for output in case.outputs]
    assert dict(kernel.binary.summary.settings)["reread"] and kernel.n_spills == 0
    assert saved_and_applied(case, kernel, options, tmp_path / "locked.toml", True).asm["ptx"] == kernel.asm["ptx"]

    (path := tmp_path / "held.toml").write_text(
        'version = 2\n[[kernel]]\nname = "attention_dkdv"\ntarget = "sm120"\n[kernel.plan]\nreread = false\n'
    )
    assert case.check(**options, schedule=path).n_spills > 0
    assert all(result.equal(output) for result, output in zip(results, case.outputs, strict=True))
