"""Every kernel of the yardstick, through the whole runtime."""

import pytest
from yardstick_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_on_the_interpreter(name, monkeypatch):
    monkeypatch.delenv("TREADLE_TARGET", raising=False)
    assert CASES[name]("cpu").check().metadata.target.backend == "cpu"


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["", "sm80"])
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name, target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    case = CASES[name]("cuda")
    assert case.check() is case.check()  # the second launch takes the shortcut
