"""The compiler's own matmul, with one kind of wait taken out of its loop, must be reported."""

import re
from dataclasses import replace

import pytest
from yardstick_cases import CASES

from treadle.simulator import SimulationError, simulate
from treadle.targets.amd.listing.loops import innermost_loops


@pytest.mark.parametrize(
    ("removed", "kinds"),
    [
        (r"s_waitcnt vmcnt.*", {"in flight"}),
        (r"s_waitcnt lgkmcnt.*", {"in flight"}),
        ("s_barrier", {"race", "in flight"}),
    ],
)
def test_a_missing_wait_is_reported_at_the_kernel_s_source(monkeypatch, removed, kinds):
    def mutated(binary, *arguments, **settings):
        lines, start = binary.assembly.split("\n"), innermost_loops(binary.assembly)[0].line
        assembly = "\n".join(lines[:start]) + "\n" + re.sub(removed, "s_nop 0", "\n".join(lines[start:]))
        return simulate(replace(binary, assembly=assembly), *arguments, **settings)

    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    monkeypatch.setattr("treadle.simulator.simulate", mutated)
    with pytest.raises(SimulationError) as caught:
        CASES["matmul-weights-by-column"]("cpu").check()
    assert caught.value.kind in kinds
    assert any(site.span and site.span.file.endswith("kernels.py") for site in caught.value.sites)
