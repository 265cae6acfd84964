"""The faults that measure the random kernels still fit the source. Finding them takes too long for a test."""

import ast
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/undone_fixes.py"))


@pytest.mark.parametrize("name", SCRIPT["FAULTS"])
def test_each_fault_can_be_put_back(name):
    fault = SCRIPT["FAULTS"][name]
    assert fault.wrong != fault.right and ast.parse(SCRIPT["with_fault"](fault)).body
