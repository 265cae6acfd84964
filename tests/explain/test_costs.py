"""The verdict, the cost of each line, the edits that are proposed, and two versions side by side."""

import json
import re

import numpy as np
import pytest
import torch
from explained import ROOT, edited, module_of, treadle_command
from snippets import kernel

import treadle
from treadle.explain import Report, edits, explain, wording
from treadle.explain.watching import watching
from treadle.runtime.compiled import variant

pytestmark = pytest.mark.usefixtures("hopper")


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def report_on(body, grid, *arguments, **options):
    """The body's first line is line 3."""
    compiled = kernel(["x", "y", "n"][: len(arguments)], body).warmup(*arguments, grid=grid, **options)
    return explain(compiled).kernels[0]


MAP = "at = tl.program_id(0) * 1024 + tl.arange(0, 1024)\nv = tl.load(x + at).to(tl.float32)\ntl.store(y + at, {})"


def test_a_copy_is_bound_by_memory_and_gets_no_edit():
    x, y = meta(2**30, dtype=torch.float32), meta(2**30, dtype=torch.float32)
    found = report_on(MAP.format("v / 3 + tl.exp(v)"), lambda named: (named["x"].numel() // 1024,), x, y)
    assert found.cost.units["memory"] == found.cost.limit == pytest.approx(2 * 2**32 / 3350e3)
    assert wording.verdict(found.cost)[0].startswith("Bound by the bandwidth of memory") and not found.findings
    assert sum(line.microseconds for line in found.cost.lines) == pytest.approx(found.cost.microseconds)


@pytest.mark.parametrize(("target", "operations"), [("sm90", 4096 * 1830), ("gfx942", 2048 * 2100)])
def test_loops_count_by_their_trips_in_each_program(target, operations, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    body = """
        tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
        total = tl.exp(tl.load(y + tile).to(tl.float32))
        for i in range(tl.program_id(0) * n):
            a = tl.load(x + i * 4096 + tile)
            total = tl.dot(a, a, tl.exp(total))
        if tl.program_id(0) > 8:
            total = tl.exp(total)
        tl.store(y + tile, total)
    """
    found = report_on(body, (5,), meta(400, 4096), meta(4096), 100)
    assert found.cost.units["matrix units"] == pytest.approx(200 * 2 * 64**3 / operations)
    assert found.share_at(found.at._replace(line=7)) > 50 * found.share_at(found.at._replace(line=4)) > 0
    assert found.share_at(found.at._replace(line=9)) == 0
    assert "some of the" in wording.verdict(found.cost)[2] and not found.cost.assumed


def test_what_is_not_known_is_said():
    body = "for i in range(tl.load(x)):\n    tl.store(y + i * 128 + tl.arange(0, 128), 1)"
    first, *_, last = wording.verdict(report_on(body, lambda _: 1 / 0, torch.int32, torch.int32).cost)
    assert first.startswith("One program is bound") and ":3 depend on data" in last
    source = treadle.ASTSource(kernel(["x"], "tl.store(x, 1)"), {"x": "*i32"})
    assert "Bound by" not in str(explain(treadle.compile(source, "sm90")))


# By what the kernel computes: the target, the finding, and the expression that follows its advice.
EDITS = {
    "libdevice.tanh(v)": ("sm90", "a precise tanh", 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [v], tl.float32, True, 1)'),  # noqa: E501
    "libdevice.tanh(v) + 1": ("gfx942", "a precise tanh", "1 - libdevice.fast_dividef(2.0, tl.exp(2 * v) + 1) + 1"),
    "tl.log(v)": ("sm90", "a precise log", "libdevice.fast_logf(v)"),
    "tl.exp(v)": ("sm90", "exp", "tl.exp2(v * 1.44269504)"),
    "v / n": ("gfx942", "many elements by one divisor", "v * (1 / n)"),
    "n / v": ("sm90", "over the whole range of f32", "libdevice.fast_dividef(n, v)"),
}  # fmt: skip


@pytest.mark.parametrize("expression", EDITS)
def test_an_edit_gains_what_was_promised_and_keeps_the_result(expression, monkeypatch):
    target, choice, mended = EDITS[expression]
    monkeypatch.setenv("TREADLE_TARGET", target)
    x, (y, z) = np.linspace(1.5, 3, 1024, dtype="f4"), np.zeros((2, 1024), "f4")
    body = MAP.replace("tl.store(y + at, {})", "for _ in range(64):\n    v = 2 + 0.01 * ({})\ntl.store(y + at, v)")
    slow, fast = (kernel(["x", "y", "n"], body.format(text)) for text in (expression, mended))
    compiled = slow.warmup(x, y, 2.5, grid=(1,))
    before, after = explain(compiled, fast.warmup(x, y, 2.5, grid=(1,))).kernels
    finding = before.findings[0]
    assert (finding.choice, finding.at.line) == (choice, 6) and choice not in {note.choice for note in after.findings}
    assert finding.gain == pytest.approx(1 - after.cost.microseconds / before.cost.microseconds, abs=0.03)
    model = edits.model_of(compiled)
    tried = max(edits.proposals(compiled, model, before.cost), key=lambda proposal: proposal.gain).edited
    with watching():
        slow[(1,)](x, y, 2.5)
        variant(tried, compiled.src, compiled.widths)[(1,)](x, z, 2.5)
    np.testing.assert_allclose(z, y, rtol=1e-6)


def test_a_division_that_ptxas_removes_is_not_proposed():
    assert not report_on(MAP.format("v / 3 / 5 / 7 / 9 / 11 / 13"), (1,), meta(1024), meta(1024)).findings


GRADIENTS = """
    at, dims = tl.arange(0, 64), tl.arange(0, 128)
    tile = at[:, None] * 128 + dims[None, :]
    keys = tl.load(x + tile)
    key_sums, value_sums = tl.zeros([64, 128], tl.float32), tl.zeros([64, 128], tl.float32)
    for start in range(0, n, 64):
        live = start + at[:, None] < n
        queries = tl.load(x + start * 128 + tile, mask=live, other=0.0)
        gradients = tl.load(x + 8192 + start * 128 + tile, mask=live, other=0.0)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)))
        value_sums += tl.dot(weights.to(tl.float16), gradients)
        slopes = (weights * tl.dot(keys, tl.trans(gradients))).to(tl.float16)
        key_sums += tl.dot(slopes, queries)
        tl.atomic_add(y + start * 128 + tile, tl.dot(tl.trans(slopes), keys), mask=live, sem="relaxed")
    tl.store(y + tile, key_sums + value_sums)
"""


def test_the_loops_of_copies_by_threads_are_not_the_sources():
    found = report_on(GRADIENTS, (1,), torch.float16, torch.float32, 1024)
    assert len(found.strips) == len(found.loops) == len(found.roles)


@pytest.mark.parametrize(
    ("kinds", "order"),
    [
        ("sync other matrix other matrix", "sync, 2 matrix"),
        ("float special float " + "shared shared matrix " * 3, "special + 2 float, 3 x (2 shared, matrix)"),
    ],
)
def test_an_order_is_in_words(kinds, order):
    assert "".join(text for text, _ in wording.order_of(kinds.split())) == order


def test_a_long_order_is_shortened_and_keeps_its_counts():
    kinds = np.random.default_rng(0).choice(["matrix", "shared", "float"], 400).tolist()
    order = "".join(text for text, _ in wording.order_of(kinds))
    assert order.count(",") < 20 and sum(map(int, re.findall(r"(\d+) matrix", order))) == kinds.count("matrix")


PROGRAM = """
import torch, treadle, treadle.language as tl

@treadle.autotune([treadle.Config({"BLOCK": 1024}), treadle.Config({"BLOCK": 64})], key=[])
@treadle.jit
def logs(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.log(tl.load(x + at).to(tl.float32)))

x, y = (torch.empty(1 << 30, dtype=torch.float16, device="meta") for _ in range(2))
logs[lambda named: (len(x) // named["BLOCK"],)](x, y)
"""


def test_a_program_may_launch_on_meta_tensors_and_two_versions_stand_side_by_side(tmp_path):
    reports = []
    for name, text in ("old.py", PROGRAM), ("new.py", edited(PROGRAM, "tl.log(", "tl.extra.libdevice.fast_logf(")):
        with watching() as launched:
            module_of(tmp_path, text, name)
        reports.append(Report(launched))
    old, new = reports
    assert old.kernels[0].cost.programs == 2**20 and json.loads(old.json())["kernels"][0]["cost"]["limit"] > 1000
    shown = str(new.diff(old))
    assert shown == str(new.diff(old.json())) and re.search(r"1\.1\d times as fast", shown)
    assert "a precise log" in shown.partition("Findings that have gone")[2] and "tl.program_id" not in shown
    assert "logs is launched only before" in str(explain().diff(old))


@pytest.mark.parametrize("function", ["tl.log(", "tl.sin("])
def test_programs_that_share_a_block_share_its_instructions(function, tmp_path):
    times = []
    for packed in 1, 4:
        text = edited(PROGRAM, "](x, y)", f"](x, y, programs_per_block={packed})").replace("tl.log(", function)
        with watching() as launched:
            module_of(tmp_path, text, f"by_{packed}.py")
        times.append(Report(launched).kernels[0].cost.units["instructions"])
    assert times[1] == pytest.approx(times[0], rel=0.1) and 900 < times[0] < 1300


def test_the_command_refuses_what_it_cannot_compare_with(tmp_path):
    (tmp_path / "other.json").write_text('{"kernels": [3]}')
    result = treadle_command("explain", "--diff", tmp_path / "other.json", ROOT / "examples/slow/spills.py")
    assert result.returncode == 2 and "not what `treadle explain --json` prints" in result.stderr
