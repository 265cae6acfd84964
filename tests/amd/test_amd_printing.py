"""`device_print` goes through HIP's buffer, and gives the lines that the interpreter gives."""

from collections import Counter

import pytest
import torch

import treadle
import treadle.language as tl
from treadle.simulator import SimulationError
from treadle.simulator.amdgcn import printing


@treadle.jit
def show(x, PREFIX: tl.constexpr, HEX: tl.constexpr):
    tile = tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8).reshape(2, 4))
    tl.device_print(PREFIX, tile, (tile > 0).to(tl.int64) - 2**40, hex=HEX)
    tl.store(x + tl.program_id(0) * 8 + tl.arange(0, 8).reshape(2, 4), tile)


@pytest.fixture
def lines_on(monkeypatch, capsys):
    def run(target, launch):
        monkeypatch.setenv("TREADLE_TARGET", target)
        launch()
        return Counter(capsys.readouterr().out.splitlines())

    return run


@pytest.mark.parametrize(
    "chip, dtype, prefix, in_hex",
    [
        ("gfx90a", torch.float16, "x", False), ("gfx942", torch.int8, "it's 100%: #1, \\n\t\"", False),
        ("gfx950", torch.float64, "two\nlines", False), ("gfx950", torch.bfloat16, "bits", True),
    ],
)  # fmt: skip
def test_the_lines_are_the_interpreters(lines_on, chip, dtype, prefix, in_hex):
    def launch():
        show[(3,)]((torch.arange(24) * 1.5 - 9).to(dtype), prefix, in_hex)

    expected = lines_on("cpu", launch)
    assert expected.total() >= 48 and lines_on(chip, launch) == expected
    assert lines_on(chip, launch) == expected  # nothing is left of the launch before


def test_each_thread_prints_a_scalar_in_each_trip(lines_on):
    @treadle.jit
    def count(trips):
        for trip in range(trips):
            print("trip", trip)
        print("done")

    lines = lines_on("gfx942", lambda: count[(1,)](2, num_warps=2))
    assert lines == {
        "pid (0, 0, 0) idx () trip: 0": 128,
        "pid (0, 0, 0) idx () trip: 1": 128,
        "pid (0, 0, 0) done": 128,
    }


def test_a_full_buffer_drops_whole_lines(lines_on, monkeypatch):
    def launch():
        show[(3,)](torch.arange(24), "in a small buffer", False)

    monkeypatch.setattr(printing, "BUFFER_BYTES", 8 + 11 * 60 + 40)  # a header, and records of 6 arguments
    lines = lines_on("gfx942", launch)
    assert lines.total() == 11 and lines < lines_on("cpu", launch)


def test_the_simulator_prints_what_came_before_a_fault(lines_on, capsys):
    @treadle.jit
    def failing(x):
        tl.device_print("x", tl.load(x + tl.arange(0, 1)))
        tl.device_assert(tl.load(x) < 0, "negative")

    with pytest.raises(SimulationError):
        lines_on("gfx942", lambda: failing[(1,)](torch.tensor([5]), num_warps=1, debug=True))
    assert capsys.readouterr().out == "pid (0, 0, 0) idx (0) x: 5\n"
