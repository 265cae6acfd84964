"""Comparing results."""

from __future__ import annotations

from typing import Any

import numpy as np


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """`atol` (by default 0.01) and `rtol` (0) are numbers, or functions of the type of `x`. NaNs are equal."""
    dtype = getattr(x, "dtype", None)
    absolute = 1e-2 if atol is None else atol
    relative = rtol or 0.0
    if callable(absolute):
        absolute = absolute(dtype)
    if callable(relative):
        relative = relative(dtype)
    np.testing.assert_allclose(_plain(x), _plain(y), relative, absolute, equal_nan=True, err_msg=err_msg)


def _plain(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.double() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float64) if "float" in array.dtype.name else array
