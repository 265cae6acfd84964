"""Which outputs count as equal, and what a report then says."""

import math

import pytest
import torch

import treadle
import treadle.language as tl
from treadle.analysis.tolerance import leeway_of
from treadle.compare import agreement, page, report, terminal
from treadle.compare.copies import Copies
from treadle.compare.records import Case, Check, Log, Settings
from treadle.runtime.launch.arrays import as_array


@treadle.jit
def copy(out, x, THROUGH: tl.constexpr):
    tl.store(out, tl.load(x).to(THROUGH).to(tl.float32))


def verdict(ours, theirs, before=None, through=tl.float32, tolerance=None):
    out, x = torch.zeros_like(ours) if before is None else before, torch.zeros(1)
    function = copy.warmup(out, x, through, grid=(1,)).specialization.function
    copies = Copies(function, [as_array(out), as_array(x)], 1 << 30)
    out.copy_(ours)
    copies.leaves[0].owner.copy_(theirs)
    return agreement.agreement(copies, ["out", "x"], leeway_of(function), tolerance).verdict


def changed(values, at, value):
    other = values.clone()
    other[at] = value
    return other


VALUES = torch.randn(1000, generator=torch.Generator().manual_seed(0))
INTEGERS = (VALUES * 30).to(torch.int8)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (VALUES, VALUES, "identical"),
        (VALUES * (1 + 1e-6), VALUES, "close"),
        (VALUES * (1 + 1e-3), VALUES, "differs"),
        (changed(VALUES, 999, 0), VALUES, "differs"),
        (changed(VALUES, 5, 1e-7), changed(VALUES, 5, -1e-7), "close"),  # a sum that cancels
        (changed(VALUES, 5, math.nan), VALUES, "differs"),
        (VALUES, changed(VALUES, 5, math.inf), "differs"),
        (changed(VALUES, 5, math.nan), changed(VALUES, 5, -math.nan), "close"),
        (changed(VALUES + 0.1, 5, -1e30), changed(VALUES, 5, -1e30), "differs"),
        (torch.full((4,), 1e-40), torch.zeros(4), "close"),
        ((VALUES * 1.001).bfloat16(), VALUES.bfloat16(), "close"),
        ((VALUES * 1.012).bfloat16(), VALUES.bfloat16(), "differs"),  # by its mean
        (changed(INTEGERS, 5, INTEGERS[5] + 1), INTEGERS, "close"),  # the kernel makes them from floats
        (changed(INTEGERS, 5, INTEGERS[5] + 2), INTEGERS, "differs"),
        (INTEGERS + 1, INTEGERS, "differs"),
        (changed(INTEGERS.int(), 5, INTEGERS[5] + 1), INTEGERS.int(), "differs"),
    ],
)
def test_outputs(ours, theirs, expected):
    assert verdict(ours, theirs) == expected


def test_the_tolerance_follows_the_kernels_rounding_or_the_user():
    assert verdict(VALUES * 1.002, VALUES, through=tl.bfloat16) == "close"
    assert verdict(VALUES * 1.002, VALUES, tolerance=0.01) == "close"
    assert verdict(VALUES * (1 + 1e-6), VALUES, tolerance=0) == "differs"


def test_memory_that_was_never_written_hides_nothing():
    junk = torch.full((1000,), 1e12)
    assert verdict(changed(junk, 5, 1), changed(junk, 5, 2), before=junk.clone()) == "differs"


def test_a_name_stays_text(tmp_path, capsys):
    name = "<script>[bold]"
    log = Log(tmp_path)
    for record in Case(0, name, name, name, ""), Check(0, "differs", name):
        log.write(record)
    found = report.Report(name, 0, "1", "3", [], report.gather(tmp_path, Settings())[0], None, 0)
    terminal.show(found)
    assert "<script>" not in page.render(found) and capsys.readouterr().out.count(name) == 4
