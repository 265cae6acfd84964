"""A kernel compiles, runs and is explained, whatever it and its folder are called."""

import os
import runpy

import numpy as np
import pytest

from treadle.explain import explain
from treadle.simulator import SimulationError

SOURCE = """\
import treadle
import treadle.language as tl
from treadle.language.extra import libdevice

@treadle.jit(repr=lambda _: {name!r})
def turn(x, at, LIBRARY: tl.constexpr):
    tl.device_assert(at >= 0, "negative")
    angle = tl.load(x)
    tl.store(x + at, libdevice.cos(angle) if LIBRARY else angle + 1)
"""


def kernel_in(folder, name="turn"):
    folder.mkdir(exist_ok=True)
    (folder / "turn.py").write_text(SOURCE.format(name=name))
    return runpy.run_path(str(folder / "turn.py"))["turn"]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *(("sm80", name) for name in ("function_name", "inlined_at", "A7", "__cudart_i2opi_f", "3d", "")),
        *(("gfx942", name) for name in ("__ocml_cos_f32", "3d", "")),
    ],
)
def test_a_name_that_the_assembler_keeps_for_itself(target, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    x = np.zeros(2, np.float32)
    kernel_in(tmp_path, name)[(1,)](x, 1, target == "sm80")
    assert x.tolist() == [0, 1]


@pytest.mark.parametrize("target", ["sm80", "gfx942"])
def test_a_folder_with_any_bytes_in_its_name(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    folder = tmp_path / os.fsdecode(b'\xe4rger \xc3\xa4\\101"\n\ts_endpgm\r;')
    kernel, x = kernel_in(folder), np.zeros(4, np.float32)
    report = explain(kernel[(1,)](x, 2, False, debug=True))
    assert x.tolist() == [0, 0, 1, 0]
    assert {line.at.file for line in report.kernels[0].assembly if line.at} == {str(folder / "turn.py")}
    assert b"turn.py" in report.html().encode() and b"turn.py" in str(report).encode()
    with pytest.raises(SimulationError) as caught:
        kernel[(1,)](x, 1000, False, debug=True)
    assert f"{folder / 'turn.py'}:9" in str(caught.value)
