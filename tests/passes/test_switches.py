"""What the environment switches on around each pass."""

from types import SimpleNamespace

import pytest

from treadle.passes import manager


@pytest.mark.parametrize(("text", "times"), [("1", 1), ("True", 1), ("0", 0), ("false", 0), ("", 0)])
def test_the_ir_is_verified_only_if_the_variable_says_yes(monkeypatch, text, times):
    verified = []
    monkeypatch.setattr(manager, "verify", verified.append)
    monkeypatch.setenv("TREADLE_VERIFY", text)
    manager.observe(SimpleNamespace(name="kernel"), "a pass")
    assert len(verified) == times
