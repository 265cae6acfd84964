"""TREADLE_CHECK_CONFIGS runs every configuration on the CPU; and what else a launch with no GPU says or takes."""

import warnings

import numpy as np
import pytest
import torch

import treadle
import treadle.language as tl
from treadle.errors import ConfigWarning, KernelFault
from treadle.runtime.tuning.timing import TimedOnCpu

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "cpu")
    monkeypatch.setenv("TREADLE_CHECK_CONFIGS", "1")


def summing(*blocks, **settings):
    """Right only for the blocks that divide `n`."""

    @treadle.autotune([treadle.Config({"BLOCK": block}) for block in blocks], key=["n"], **settings)
    @treadle.jit
    def add_sums(x, total, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK < 512)
        sums = tl.zeros([BLOCK], tl.float32)
        for trip in range(n // BLOCK):
            sums += tl.load(x + trip * BLOCK + tl.arange(0, BLOCK))
        tl.store(total, tl.load(total) + tl.sum(sums))

    return add_sums[(1,)]


@pytest.mark.parametrize("settings", [{}, {"restore_value": ["total"]}, {"reset_to_zero": ["total"]}], ids=str)
def test_configurations_that_differ_only_by_rounding_agree_and_leave_no_trace(settings):
    x, total = np.random.default_rng(0).random(1024, "f4"), np.zeros(1, "f4")
    summing(512, 16, 64, 256, **settings)(x, total, 1024)
    assert total[0] == pytest.approx(x.sum())


@pytest.mark.parametrize("settings", [{}, {"restore_value": ["total"]}], ids=str)
def test_a_broken_one_is_named(settings, monkeypatch):
    arguments = np.ones(96, "f4"), np.zeros(1, "f4"), 96
    with pytest.warns(ConfigWarning) as caught:
        summing(16, 64, 32, **settings)(*arguments)
    first, second = str(caught[0].message).split("With these, ")
    assert "BLOCK: 16" in first and "BLOCK: 32" in first and "BLOCK: 64" in second
    assert "`total` differs in 1 of its elements: element 0 is 64.0, not 96.0" in second
    monkeypatch.delenv("TREADLE_CHECK_CONFIGS")
    summing(16, 64, 32)(*arguments)


def test_none_profits_from_what_another_has_written_and_a_fault_names_its_configuration():
    def filling(*blocks):
        @treadle.autotune([treadle.Config({"BLOCK": block}) for block in blocks], key=[])
        @treadle.jit
        def fill(x, BLOCK: tl.constexpr):
            tl.store(x + tl.arange(0, BLOCK), 7)

        fill[(1,)](np.zeros(32, "i4"))

    with pytest.warns(ConfigWarning, match="16 of its elements: element 16 is 0, not 7"):
        filling(32, 16)
    with pytest.raises(KernelFault) as caught:
        filling(32, 64)
    assert "fill with BLOCK: 64" in caught.value.__notes__[0]


def test_do_bench_says_when_it_times_the_interpreter():
    launch, x = summing(16), np.ones(16, "f4")
    with pytest.warns(TimedOnCpu) as caught:
        treadle.testing.do_bench(lambda: launch(x, x, 16), warmup=0, rep=1)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        treadle.testing.do_bench(x.sum, warmup=0, rep=1)


@treadle.jit
def copy(x, y, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + at, at < n), at < n)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_warm_up_with_meta_tensors_gives_the_variant_of_real_ones(offset, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    meta, real = (torch.empty(2, 4096, device=device)[:, offset:] for device in ("meta", "cpu"))
    compiled = copy.warmup(*meta, 2008, grid=(2,))
    assert compiled is copy.warmup(*real, 2008, grid=(2,)) and ("st.global.v4" in compiled.asm["ptx"]) == (offset == 0)


def test_sass_comes_from_nvdisasm(tmp_path, monkeypatch):
    from treadle.targets.nvidia import assembler, disassembler

    if not assembler.available():
        pytest.skip("needs ptxas")
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    monkeypatch.setattr(disassembler, "toolkits", lambda: [tmp_path])
    compiled = copy.warmup(torch.float16, torch.float16, 7, grid=(1,))
    with pytest.raises(treadle.TreadleError, match="pip install nvidia-cuda-nvdisasm"):
        compiled.asm["sass"]
    tool = tmp_path / "bin/nvdisasm"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\nhead -c 4 "$3"')
    tool.chmod(0o755)
    assert compiled.asm["sass"] == "\x7fELF"


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_a_dot_that_no_processor_could_hold_is_refused_before_it_is_assembled(target, monkeypatch):
    @treadle.jit
    def multiply(a, b):
        rows, k = tl.arange(0, 128), tl.arange(0, 512)
        tile = a + rows[:, None] * 512 + k
        tl.store(tile, tl.dot(tl.load(tile), tl.load(b + k[:, None] * 512 + k)))

    monkeypatch.setenv("TREADLE_TARGET", target)
    with pytest.raises(treadle.OutOfResources, match="524288 bytes  second operand"):
        multiply.warmup(torch.float16, torch.float16, num_warps=8, grid=(1,))
