"""Every kernel of the yardstick, through the whole runtime."""

import pytest
import torch
from yardstick_cases import CASES, kernels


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


def test_attention_has_no_more_variants_over_all_lengths_than_in_triton(monkeypatch):
    """Triton has three: for 1, for multiples of 16, and for the rest."""
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    variants = set()
    monkeypatch.setattr("treadle.runtime.jit.at_every_scale", lambda own, _, widths: variants.add((own, widths)))
    tensors = [torch.empty(8, dtype=dtype) for dtype in [*[torch.bfloat16] * 4, torch.float32]]
    for length in range(1, 4097):
        kernels.attention.warmup(*tensors, length, 0.1, 64, False, 64, 64, grid=None)
    assert 1 <= len(variants) <= 3
