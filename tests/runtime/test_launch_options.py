"""Each of Triton's launch options is done, changes no result, or is refused."""

import numpy as np
import pytest

import treadle
import treadle.language as tl
from treadle.runtime.errors import ArgumentError


@treadle.jit
def square(x):
    at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


@pytest.mark.parametrize(("precision", "expected"), [(None, 1), ("ieee", 1 + 2**-13)])
def test_the_default_precision_of_a_dot(precision, expected, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm80")
    x = np.eye(16, dtype=np.float32) * (1 + 2**-14)
    square[(1,)](x, default_dot_input_precision=precision)
    assert x[0, 0] == expected


@pytest.mark.parametrize(
    "options",
    [
        {"default_dot_input_precision": "fast"},
        {"allowed_dot_input_precisions": ("ieee",)},
        {"instrumentation_mode": "consan,fpsan"},
        {"llvm_fn_attrs": "noinline,denormal-fp-math-f32=preserve-sign"},
        {"llvm_fn_attrs": (("unsafe-fp-math", "true"),)},
    ],
)
def test_an_option_for_other_results_is_refused(options):
    (name,) = options
    with pytest.raises(ArgumentError, match=name):
        square[(1,)](np.zeros(256, np.float32), **options)
    with pytest.raises(ArgumentError, match=name):
        treadle.compile(treadle.ASTSource(square, {"x": "*fp32"}), "cpu", options)


def test_an_option_that_is_only_for_speed_is_taken():
    x = np.zeros(256, np.float32)
    options = {"llvm_fn_attrs": "amdgpu-sched-strategy=max-ilp", "allowed_dot_input_precisions": ("ieee", "tf32")}
    assert square[(1,)](x, clc=True, sched4reg=True, min_shared_mem=1024, **options) is square[(1,)](x)


def test_a_constexpr_with_the_name_of_one_of_tritons_options_is_both(monkeypatch):
    @treadle.jit
    def named(x, waves_per_eu: tl.constexpr, kpack: tl.constexpr, debug: tl.constexpr, schedule: tl.constexpr):
        tl.store(x, waves_per_eu + schedule)

    monkeypatch.setenv("TREADLE_TARGET", "gfx942")
    for waves in 2, 4:
        kernel = named[(1,)](x := np.zeros(1), waves_per_eu=waves, kpack=2, debug=True, schedule=10)
        options = kernel.specialization.options
        assert (x[0], options.kpack, options.debug, options.schedule) == (10 + waves, 2, True, ())
        assert f'"amdgpu-waves-per-eu"="{waves},' in kernel.asm["llir"]
