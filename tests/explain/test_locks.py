"""A saved lock is the exact plan. No judgement of the planner alters it, and the checks still refuse a wrong one."""

import re

import numpy as np
import pytest
from explained import attend, edited, unlocked

import treadle
from treadle.explain import explain
from treadle.planner import loops, rings, roles, transfers
from treadle.schedule_file.matching import ScheduleNotUsed

pytestmark = [
    pytest.mark.usefixtures("hopper"),
    pytest.mark.filterwarnings("error::treadle.schedule_file.matching.ScheduleNotUsed"),
]


@pytest.fixture
def saved(module):
    return explain(attend(module)[0]).schedule()


@pytest.fixture
def apply(module, tmp_path):
    def compiled(text, **options):
        path = tmp_path / "schedule.toml"
        path.write_text(text)
        return attend(module, schedule=path, **options)

    return compiled


def slots(kernel):
    return [ring.slots for ring in kernel.binary.summary.plan.rings]


@pytest.mark.parametrize("target", ["sm90", "sm80", "gfx942"])
def test_a_planner_with_other_judgements_gives_a_locked_file_the_same_assembly(target, module, apply, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    default, _ = attend(module)
    monkeypatch.setattr(rings, "_SMALLEST_TILE", 1 << 20)
    monkeypatch.setattr(roles, "is_short", lambda *_: True)
    monkeypatch.setattr(transfers, "_staged", lambda *_: ())
    monkeypatch.setattr(loops.staging, "_FOR_ADDRESSES", 1000)
    assert apply(explain(default).schedule())[0].binary.assembly == default.binary.assembly
    wishes_alone = re.sub(r"(?s)\[\[kernel.loop\]\].*?\n\n", "", unlocked(explain(default).schedule()))
    assert apply(wishes_alone)[0].binary.assembly != default.binary.assembly


def test_an_edited_plan_wins_over_the_lock(saved, apply):
    with pytest.warns(ScheduleNotUsed, match="its `lock` is ignored"):
        kernel, _ = apply(re.sub(r"depth = \d", "depth = 4", saved))
    assert slots(kernel) == [1, 4, 4]


def test_a_widened_entry_keeps_its_lock_for_its_own_launch_alone(saved, apply):
    text = re.sub(r"when = .*\n", "", edited(saved, "{ slots = 1,", "{ slots = 2,"))
    assert slots(apply(text)[0])[0] == 2
    assert slots(apply(text, width=64)[0])[0] == 1


def test_a_lock_may_give_each_ring_a_producer_of_its_own(module, saved, apply):
    producers = '{ name = "produce", warps = 1 }, { name = "keys", warps = 1 }, { name = "values", warps = 2 }'
    text = re.sub(r"registers = \d+\n", "", re.sub(r"(?s)\[\[kernel.loop\]\].*?\n\n", "", saved))
    text = re.sub(r"(?s)roles = \[\n.*?\]", f'roles = [{{ name = "compute", warps = 4 }}, {producers}]', text)
    rings = (
        '{ slots = 1, filled_by = "produce" }, { slots = 2, filled_by = "keys" }, { slots = 3, filled_by = "values" }'
    )
    kernel, out = apply(re.sub(r"(?s)rings = \[\n.*?\]", f"rings = [{rings}]", text), run=True)
    assert [role.warps for role in kernel.binary.summary.roles] == [4, 1, 1, 2] and slots(kernel) == [1, 2, 3]
    np.testing.assert_array_equal(out, attend(module, run=True)[1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"ring = 3", "ring = 2", "share a ring, but the load at .* may still need its slots"),
        (r"ring = 3", "ring = 9", "a ring that it does not have"),
        (r'"compute", warps = 4', '"compute", warps = 8', "other computing warps than the 4"),
        (r'"produce", warps = 1', '"produce", warps = 3', "a power of two of warps"),
        (r'filled_by = "produce"', 'filled_by = "nobody"', "one of its roles"),
        (r"slots = [2-9]", "slots = 0", "`slots` must be from 1 to 32"),
        (r'op = "load", at = "qs', 'op = "load", at = "xs', "which the kernel does not have"),
        (r"ring = 1, tma = true", "tma = true", "takes for a `store` of tiles something that is none"),
        (r"ring = 1, tma = true", "staged = true", "sm90 does not"),
        (r"(?s)roles = \[\n.*?\]", "roles = []", "has 0 roles"),
        (
            r"(?s)roles = \[\n.*?\]",
            'roles = [{name = "compute", warps = 4, registers = 256}, {name = "produce", warps = 4, registers = 256}]',
            "more registers than the block has",
        ),
    ],
)
def test_an_illegal_lock_is_refused(saved, apply, old, new, message):
    assert re.search(old, saved)
    with pytest.raises(treadle.TreadleError, match=message):
        apply(re.sub(old, new, saved))
