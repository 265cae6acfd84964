"""A missing extra, driver or GPU gives one line that says what to install."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.runtime import drivers
from treadle.targets.nvidia import assembler


@treadle.jit
def fill(x):
    tl.store(x, 5)


def test_without_the_assembler_ptx_is_still_simulated(monkeypatch):
    monkeypatch.setattr(assembler, "toolkits", list)
    monkeypatch.setenv("TREADLE_TARGET", "sm80")
    kernel = fill[(1,)](x := np.zeros(1))
    assert x[0] == 5 and "st.global" in kernel.asm["ptx"]
    for attempt in lambda: kernel.asm["cubin"], lambda: assembler.assemble("", "sm_80"):
        with pytest.raises(treadle.TreadleError, match=r"^.*ptxas is not installed: pip install 'treadle\[cuda\]'$"):
            attempt()


def test_without_a_driver(monkeypatch):
    def no_library(name, *_, **__):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", no_library)
    monkeypatch.setattr(drivers, "_opened", drivers._opened.__wrapped__)
    array = SimpleNamespace(__cuda_array_interface__={"shape": (1,), "typestr": "<f4", "data": (256, False)})
    with pytest.raises(treadle.TreadleError, match=r"^no GPU can be used: .*install NVIDIA's driver, 550 or newer.*$"):
        fill[(1,)](array)
