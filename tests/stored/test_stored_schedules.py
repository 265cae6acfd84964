"""Schedule files that earlier releases wrote still apply. The files here are never rewritten."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from stored_kernels import CASES, launch

from treadle import schedule_file
from treadle.runtime.schedules import schedule_of

pytestmark = pytest.mark.filterwarnings("error::treadle.schedule_file.matching.ScheduleNotUsed")

FOLDER = Path(__file__).parent / "version-1"
SLOTS = json.loads((FOLDER / "slots.json").read_text())  # of the rings that each file gave in commit 2b2a14b
INCIDENTAL = ("convert", "write shared", "read shared", "cast", "prefetch", "assert")
FUSED = "products = terms * factors"  # into the sum that follows


def places(entry, names):
    """Of the ops with these names: the stage, and how many of them are in earlier clusters."""
    found = {}
    for loop in entry.loops:
        rows = [row for row in loop.rows if row.name in names]
        found[loop.name] = {row.name: (row.stage, sum(other.cluster < row.cluster for other in rows)) for row in rows}
    return found


def applied(name, path, target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "cpu")
    expected = launch(name)[1]
    monkeypatch.setenv("TREADLE_TARGET", target)
    kernel, output = launch(name, schedule=path)
    np.testing.assert_array_equal(output, expected)
    assert any(decision.choice == f"from {path}" for decision in kernel.binary.decisions)
    return kernel


@pytest.mark.parametrize("target", ["sm90", "sm80", "gfx942"])
@pytest.mark.parametrize("stem", SLOTS)
def test_a_file_of_version_1_gives_its_plan_its_slots_and_its_places(stem, target, monkeypatch):
    path = FOLDER / f"{stem}.toml"
    kernel = applied(stem.split(".")[0], path, target, monkeypatch)
    (table,) = (table for table in tomllib.loads(path.read_text())["kernel"] if table["target"] == target)
    (stored,) = (entry for entry in schedule_file.read(path) if entry.target == target)
    now = schedule_of(kernel)
    del table["plan"]["depth"]  # which was not always the number of slots
    assert dict(now.plan).items() >= table["plan"].items()
    assert sorted(ring.slots for ring in kernel.binary.summary.plan.rings) == SLOTS[stem].get(target, [])
    lasting = {row.name for loop in stored.loops for row in loop.rows if row.name.what not in INCIDENTAL}
    lasting = {name for name in lasting if name.statement != FUSED}
    assert places(now, lasting) == places(stored, lasting)


def test_every_stored_file_is_tried():
    assert {path.stem for path in FOLDER.glob("*.toml")} == set(SLOTS) >= set(CASES)


def test_saving_into_a_file_of_version_1_upgrades_it_and_keeps_its_meaning(tmp_path, monkeypatch):
    path = Path(shutil.copy(FOLDER / "multiply-adds.shallow.toml", tmp_path))
    before = applied("multiply-adds", path, "sm90", monkeypatch).binary.assembly
    entries = schedule_file.read(path)
    schedule_file.save(path, [schedule_of(launch("sweep")[0])])
    assert "version = 2\n" in path.read_text() and schedule_file.read(path)[:3] == entries
    assert applied("multiply-adds", path, "sm90", monkeypatch).binary.assembly == before


def test_the_row_of_a_dot_places_its_start_and_its_end_once_it_is_asynchronous(tmp_path, monkeypatch):
    path = tmp_path / "from Ampere.toml"
    text = (FOLDER / "long-loop.toml").read_text().replace('"sm90"', '"sm89"').replace('"sm80"', '"sm90"')
    # Tensor cores that read the slots themselves need those until the dot is done.
    path.write_text(text.replace('cluster = 0, op = "release"', 'cluster = 0.5, op = "release"'))
    (loop,) = applied("long-loop", path, "sm90", monkeypatch).binary.summary.loops
    assert {step.op: step.stage for step in loop.steps if "dot" in step.op} == {"start dot": 3, "finish dot": 3}


def test_an_entry_still_applies_when_a_better_analysis_has_widened_the_accesses(tmp_path, monkeypatch):
    path = tmp_path / "narrow.toml"
    path.write_text((FOLDER / "long-loop.no-roles.toml").read_text().replace("[16, 16, 16]", "[4, 16, 8]"))
    assert len(applied("long-loop", path, "sm90", monkeypatch).binary.summary.roles) == 1
