"""A page's number is loaded under a mask that cuts through the page, and its values by vectors where that is safe."""

import numpy as np
import pytest
from building import aligned
from snippets import kernel

PAGES, TOKENS, PAGE = np.int32([3, 0, 2, 1]), 64, 16


def gather(values_mask, n, then=""):
    """Values run along the tokens of a page. A masked token has page 1."""
    body = f"""
        tokens, rows = tl.arange(0, {TOKENS}), tl.arange(0, 16)
        pages = tl.load(table + tokens // {PAGE}, mask=tokens < n, other=1)
        at = pages[None, :] * 256 + rows[:, None] * {PAGE} + tokens[None, :] % {PAGE}
        values = tl.load(cache + at, mask={values_mask}, other=-1)
        tl.store(out + rows[:, None] * {TOKENS} + tokens[None, :], values{then})
    """
    out = aligned(np.zeros((16, TOKENS), np.int32))
    arguments = {"table": aligned(PAGES), "cache": aligned(np.arange(1024, dtype=np.int32)), "out": out, "n": n}
    compiled = kernel(arguments, body)[(1,)](**arguments, num_warps=1)
    return out, compiled


def expected(n):
    tokens = np.arange(TOKENS)
    pages = np.where(tokens < n, PAGES[tokens // PAGE], 1)
    return pages, pages * 256 + np.arange(16)[:, None] * PAGE + tokens % PAGE


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize("n", [0, 21, 38, 64])
@pytest.mark.parametrize("beyond", [0, 3], ids=["masked alike", "masked less"])
def test_a_masked_page_matters_wherever_its_values_are_loaded(target, n, beyond, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    out, _ = gather(f"tokens[None, :] < n + {beyond}" if beyond else "tokens[None, :] < n", n)
    np.testing.assert_array_equal(out, np.where(np.arange(TOKENS) < n + beyond, expected(n)[1], -1))


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_a_masked_page_that_is_also_a_value(target, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    out, _ = gather("tokens[None, :] < n", 21, then=" + pages[None, :]")
    pages, values = expected(21)
    np.testing.assert_array_equal(out, np.where(np.arange(TOKENS) < 21, values, -1) + pages)


def test_values_that_are_masked_alike_are_loaded_by_vectors(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    assert "buffer_load_dwordx4" in gather("tokens[None, :] < n", 21)[1].asm["amdgcn"]
