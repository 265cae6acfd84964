"""`treadle selftest` reports each check, and notices a wrong encoding and a check that does not end."""

import importlib

import pytest
from click.testing import CliRunner

from treadle.cli import main
from treadle.runtime import drivers
from treadle.selftest import kernels
from treadle.selftest.running import Setup, check_case
from treadle.targets.nvidia import descriptors


def selftest(*arguments):
    return CliRunner().invoke(main, ["selftest", *arguments])


def test_it_checks_with_and_without_the_unverified_instructions():
    result = selftest("--simulate", "sm120", "--only", "nvfp4")
    assert result.exit_code == 0 and "2 of 2 checks passed" in result.output
    assert "sm120, with TREADLE_UNVERIFIED=1, simulated" in result.output


def test_a_check_that_takes_too_long_fails():
    result = selftest("--simulate", "sm90", "--only", "random kernel 0", "--time-limit", "0.01")
    assert result.exit_code == 1 and "did not end within 0.01 seconds" in result.output


@pytest.mark.parametrize("target", ["sm90", "sm100", pytest.param("", marks=pytest.mark.gpu)])
def test_a_broken_encoding_fails(target, monkeypatch, tmp_path):
    setup = Setup(target or drivers.device(0).target, on_gpu=not target, unverified=True)
    if setup.target not in ("sm90", "sm100", "sm103"):
        pytest.skip("its dots take no descriptors")
    monkeypatch.setenv("TREADLE_TARGET", setup.target)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(descriptors._SWIZZLE_CODES, 128, descriptors._SWIZZLE_CODES[64])
    try:
        importlib.reload(kernels)  # which forgets their binaries
        assert "are wrong" in check_case("dot of f16", setup)
    finally:
        importlib.reload(kernels)


@pytest.mark.gpu
def test_it_passes_on_the_gpu():
    result = selftest()
    assert result.exit_code == 0, result.output
