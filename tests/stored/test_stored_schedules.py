"""Schedule files that earlier releases wrote still apply. The files here are never rewritten."""

from pathlib import Path

import numpy as np
import pytest
from stored_kernels import CASES, launch

from treadle import schedule_file
from treadle.runtime.schedules import schedule_of

pytestmark = pytest.mark.filterwarnings("error::treadle.schedule_file.matching.ScheduleNotUsed")

INCIDENTAL = ("convert", "write shared", "read shared", "cast", "prefetch", "assert")


def places(entry, names):
    """Of the ops with these names: the stage, and how many of them are in earlier clusters."""
    found = {}
    for loop in entry.loops:
        pins = [pin for pin in loop.pins if pin.name in names]
        found[loop.name] = {pin.name: (pin.stage, sum(other.cluster < pin.cluster for other in pins)) for pin in pins}
    return found


@pytest.mark.parametrize("target", ["sm90", "sm80", "gfx942"])
@pytest.mark.parametrize("name", CASES)
def test_a_file_of_version_1_gives_its_plan_and_its_places(name, target, monkeypatch):
    path = Path(__file__).parent / f"version-1/{name}.toml"
    monkeypatch.setenv("TREADLE_TARGET", "cpu")
    expected = launch(name)[1]
    monkeypatch.setenv("TREADLE_TARGET", target)
    kernel, output = launch(name, schedule=path)
    np.testing.assert_array_equal(output, expected)
    (stored,) = (entry for entry in schedule_file.read(path) if entry.target == target)
    applied = schedule_of(kernel)
    assert dict(applied.plan).items() >= dict(stored.plan).items()
    lasting = {pin.name for loop in stored.loops for pin in loop.pins if pin.name.what not in INCIDENTAL}
    assert places(applied, lasting) == places(stored, lasting)
