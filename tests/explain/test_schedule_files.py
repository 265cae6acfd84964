import codecs
import re

import numpy as np
import pytest
from explained import ATTENTION, attend, edited, module_of, moved, unlocked

import treadle
from treadle.explain import explain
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
    def compiled(text, to=module, **options):
        path = tmp_path / 'my "best" schédule.toml'
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return attend(to, schedule=path, **options)

    return compiled


def code_of(kernel):
    return re.sub(r"\n\s*\.(loc|file).*", "", kernel.binary.assembly)


def line_of(statement):
    return next(number for number, line in enumerate(ATTENTION.split("\n"), 1) if line.strip().startswith(statement))


@pytest.mark.parametrize("target", ["sm90", "sm80", "gfx942"])
def test_an_unedited_file_gives_the_same_assembly(target, module, apply, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    default, _ = attend(module)
    again, _ = apply(explain(default).schedule())
    assert again.binary.assembly == default.binary.assembly
    assert [decision.choice[:4] for decision in again.binary.decisions if decision.topic == "schedule"] == ["from"]


def test_a_moved_op_changes_the_code_and_not_a_bit_of_the_result(module, saved, apply):
    default, expected = attend(module, run=True)
    kernel, out = apply(moved(saved, "wait", "ks =", 1, 0), run=True)
    assert code_of(kernel) != code_of(default)
    np.testing.assert_array_equal(out, expected)
    assert apply(explain(kernel).schedule())[0].binary.assembly == kernel.binary.assembly


def test_a_plan_alone_leaves_the_rest_to_the_policy(apply):
    kernel, _ = apply('version = 1\n[[kernel]]\nname = "attention"\ntarget = "sm90"\nplan = {roles = false, depth = 2}')
    (report,) = explain(kernel).kernels
    assert [role.name for role in report.roles] == ["compute"]
    assert {buffer.slots for buffer in report.buffers if "ring" in buffer.name} == {2}


def test_a_file_outlasts_comments_blank_lines_and_formatting(saved, apply, tmp_path):
    text = moved(saved, "wait", "ks =", 1, 0)
    source = edited(ATTENTION, "    head =", '    """Now with a docstring."""\n\n    # and a comment\n    head =')
    source = edited(source, "scores = tl.dot(qs, ks)", "scores = tl.dot(  # größer\n            qs,\n\n ks,\n        )")
    source = source.replace('float("-inf")', "float('-inf')").replace("\n", "\r\n")
    assert code_of(apply(text, module_of(tmp_path, source))[0]) == code_of(apply(text)[0])


def test_a_changed_kernel_is_refused_with_the_change(saved, apply, tmp_path):
    changed = module_of(tmp_path, edited(ATTENTION, "tl.exp2(peak - new_peak)", "tl.exp(peak - new_peak)"))
    with pytest.raises(treadle.TreadleError, match="has changed") as refusal:
        apply(saved, changed)
    assert "was: decay = tl.exp2(peak - new_peak)\n    now: decay = tl.exp(peak - new_peak)" in str(refusal.value)


@pytest.mark.parametrize(
    ("move", "first", "second", "reason"),
    [
        (("exp2", "decay =", 0, 0), "new_peak =", "decay =", "it uses that result"),
        (("release", "vs =", 2, 2), "acc = tl.dot", "vs =", "it frees the slot that is read there"),
        (("wait", "vs =", -9, 2), "ks =", "vs =", "the ring ks has only"),
        (("push", "vs =", 2, 0), "vs =", "ks =", "count on pushes in source order"),
    ],
)
def test_an_illegal_edit_names_both_lines(saved, apply, move, first, second, reason):
    with pytest.raises(treadle.CompilationError, match=reason) as refusal:
        apply(moved(saved, *move))
    assert re.findall(r"at .*kernels.py:(\d+)", str(refusal.value)) == [str(line_of(first)), str(line_of(second))]
    assert first in str(refusal.value)


def test_a_turn_cannot_be_held_while_waiting_for_a_slot_that_another_group_must_free(module, apply):
    options = {"rows": 128, "width": 64, "num_warps": 8, "num_stages": 2}
    text = edited(unlocked(explain(attend(module, **options)[0]).schedule()), "frugal = false", "frugal = true")
    text = re.sub(r"depth = \d", "depth = 2", text)
    with pytest.raises(treadle.CompilationError, match="others free only in their turn"):
        apply(moved(moved(text, "give turn", "acc =", 2, 9), "wait", "ks =", -1, 8), **options)


AS_PEOPLE_SAVE_IT = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "tabs": lambda text: text.replace("  { stage", "\t{\tstage").replace("    ", "\t"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").rstrip(),
    "respaced statements": lambda text: text.replace('at = "scores = tl.dot(qs, ks)"', 'at = " scores=tl.dot(qs,ks)"'),
    "a colon after the loop": lambda text: edited(text, 'range(0, S, BN)"', 'range(0, S, BN):"'),
    "renumbered": lambda text: re.sub(r"stage = (\d), cluster = (\d)", r"stage = 1\1, cluster = \2.25", text),
    "sorted ops": lambda text: re.sub(r"(  \{.*\n)+", lambda rows: "".join(sorted(rows[0].splitlines(True))), text),
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_file_as_people_save_it_gives_the_same_schedule(form, saved, apply):
    text = moved(saved, "wait", "ks =", 1, 0)
    assert apply(AS_PEOPLE_SAVE_IT[form](text))[0].binary.assembly == apply(text)[0].binary.assembly


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 2", "version = 3", "it has version 3, and this treadle reads versions 1 to 2"),
        ("version = 2", "", "begins with `version = 2`"),
        ("depth =", "deepth =", "unknown key `deepth`: did you mean `depth`"),
        ("roles = true", 'roles = "yes"', "`roles` must be true or false, not 'yes'"),
        ("roles = true", "roles = True", r"at line \d+, column 9"),
        ("roles = true", "roles =\N{NO-BREAK SPACE}true", "which is a no-break space:\n  roles =.true"),
        ('"compute"', "“compute”", "which is a left double quotation mark"),
        ("[[kernel]]", "[kernel]", "each `kernel` takes double brackets"),
        ("roles = true", "roles = false", "delete the .*kernel.loop"),
        ("stage = 1,", "stage = 1.5,", "op 1 of loop 1 of the kernel attention, `stage` must be a whole number"),
        ("stage = 1,", "stage = 1000000,", "`stage` must be from -32 to 32"),
        ("stage = 1,", "", "lacks `stage`"),
        ("cluster = 1,", "cluster = nan,", "`cluster` must be a number"),
        ('op = "finish dot"', 'op = "finnish dot"', "Is it the finish dot at `scores = tl.dot"),
        ('op = "finish dot"', 'op = "start dot"', "lists the start dot at `scores = tl.dot.qs, ks.` twice"),
        ('role = "produce"', 'role = "producer"', "no loop in the role producer"),
        ("  { stage = 0,", "#  { stage = 0,", "the wait at `ks = .*` needs a stage and a cluster"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(saved, apply, old, new, message):
    with pytest.raises(treadle.TreadleError, match=f'"best" schédule.toml: .*{message}'):
        apply(edited(unlocked(saved), old, new))


def test_a_file_that_cannot_be_read_says_why(module, saved, apply):
    with pytest.raises(treadle.TreadleError, match="another encoding"):
        apply(saved.encode("utf-16"))
    with pytest.raises(treadle.TreadleError, match="No such file"):
        attend(module, schedule="missing.toml")


def test_a_plan_cannot_have_what_the_launch_rules_out(saved, apply):
    with pytest.raises(treadle.CompilationError, match="`roles = true`, which the target or the launch's options"):
        apply(saved, without="roles")


@pytest.mark.parametrize(
    ("new", "message"), [("BMM = 64", "for a kernel that has `BMM`"), ('BM = "64"', "for BM '64', not 64")]
)
def test_a_mistyped_condition_gets_a_warning(saved, apply, new, message):
    with pytest.warns(ScheduleNotUsed, match=message):
        apply(edited(saved, "BM = 64", new))


def test_a_renamed_parameter_is_a_change_of_the_kernel(saved, apply, tmp_path):
    with pytest.raises(treadle.TreadleError, match="has changed"):
        apply(saved, module_of(tmp_path, ATTENTION.replace("BM", "ROWS")))


def test_another_configuration_gets_the_default_and_a_warning(module, saved, apply):
    with pytest.warns(ScheduleNotUsed, match="attention gets the default schedule: .* is for D 32, not 64"):
        kernel, _ = apply(moved(saved, "wait", "ks =", 1, 0), width=64)
    assert kernel.binary.assembly == attend(module, width=64)[0].binary.assembly


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("depth", "depth", "an earlier one has the same"),
        ('"sm90"', '"sm_90"', "its target is 'sm_90'"),
        ("num_stages =", "num_stage =", "has `num_stage`; did you mean `num_stages`"),
        ("num_warps = 4", "num_warps = 3", "no launch has num_warps = 3"),
        ("num_warps = 4", 'num_warps = "8"', "for num_warps '8', not 4"),
        ('"*fp16"', '"*float16"', "for q '.float16', not '.fp16'"),
        ("widths = [16,", "widths = [12,", "must be 1, 2, 4, 8 or 16"),
        ("widths = [16,", "widths = [", "has 3 `widths`, and the kernel has 4 accesses"),
        ('name = "attention"', 'name = "atention"', "has the source of `attention`"),
        ("attention = ", "atention = ", "under the key `atention`"),
    ],
)
def test_an_entry_that_cannot_apply_is_warned_of_beside_one_that_does(saved, apply, old, new, message):
    with pytest.warns(ScheduleNotUsed, match=message):
        kernel, _ = apply(saved + edited(saved[saved.index("[[kernel]]") :], old, new))
    assert kernel.binary.assembly == apply(saved)[0].binary.assembly


def test_a_misspelt_key_of_the_source_hides_no_change(saved, apply, tmp_path):
    changed = module_of(tmp_path, edited(ATTENTION, "tl.exp2(peak - new_peak)", "tl.exp(peak - new_peak)"))
    with pytest.raises(treadle.TreadleError, match="has changed"), pytest.warns(ScheduleNotUsed):
        apply(edited(saved, "attention = ", "Attention = "), changed)


def test_saving_again_mends_a_file_whose_kernel_has_other_parameters(saved, apply, tmp_path):
    renamed, path = module_of(tmp_path, ATTENTION.replace("BM", "ROWS")), tmp_path / "both.toml"
    path.write_text(saved)
    explain(attend(renamed)[0]).save_schedule(path)
    with pytest.warns(ScheduleNotUsed, match="another version"):
        (applied,) = attend(renamed, schedule=path)[0].specialization.options.schedule
    assert "ROWS" in dict(applied.when)


def test_an_entry_for_one_variant_comes_before_one_for_all(saved, apply):
    wide = re.sub(r"widths = .*", "", saved.partition("[kernel.plan]")[0]) + "plan = { roles = false }\n"
    assert dict(apply(wide + saved[saved.index("[[kernel]]") :])[0].binary.summary.settings)["roles"]


@pytest.mark.parametrize(
    ("value", "message"),
    [("9" * 5000, "digits"), ("0x" + "f" * 5000, "digits"), ("9" * 400, "digits"), ("[" * 3000 + "]" * 3000, "nested")],
    ids=["decimal", "hexadecimal", "beyond a float", "nested"],
)
def test_a_monstrous_value_gets_a_message(saved, apply, value, message):
    with pytest.raises(treadle.TreadleError, match=message):
        apply(edited(saved, "cluster = 1,", f"cluster = {value},"))


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("depth = 6", "depth = 1", "After a change to the plan"),
        ('op = "wait"', 'op = "load"', "After a change to the plan"),
        ('op = "wait"', 'op = "Wait"', "Is it the wait at"),
        ('at = "scores = tl.dot(qs, ks)"', 'at = "score = tl.dot(qs, ks)"', "Is it the start dot at `scores ="),
    ],
)
def test_only_a_misspelt_row_gets_a_guess(saved, apply, old, new, advice):
    with pytest.raises(treadle.TreadleError, match=advice):
        apply(edited(unlocked(saved), old, new))
