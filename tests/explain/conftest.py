import pytest
from explained import ATTENTION, module_of


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return module_of(tmp_path_factory.mktemp("attention"), ATTENTION)
