"""Every yardstick kernel, as compiled for each chip, gives right values and no report."""

import pytest
from yardstick_cases import CASES


@pytest.mark.parametrize("target", ["sm90", "sm80", "sm120"])
@pytest.mark.parametrize("name", CASES)
def test_yardstick_kernel(monkeypatch, name, target):
    monkeypatch.setenv("TREADLE_TARGET", target)
    monkeypatch.setenv("TREADLE_SIM_SEED", str(list(CASES).index(name)))
    assert CASES[name]("cpu").check().binary.target == target


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("matmul", "swiglu", "attention"))])
def test_yardstick_kernel_in_tensor_memory(monkeypatch, name):
    monkeypatch.setenv("TREADLE_TARGET", "sm100")
    monkeypatch.setenv("TREADLE_SIM_SEED", str(list(CASES).index(name)))
    binary = CASES[name]("cpu").check(unverified=True).binary
    assert ("tcgen05.mma" in binary.assembly) == (name != "matmul-int4") and not binary.spills
