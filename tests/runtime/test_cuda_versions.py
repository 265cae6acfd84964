"""Which of the installed assemblers a driver gets, and what is said if none suits it."""

import ctypes
import sys
from types import SimpleNamespace

import pytest
from stand_in_gpu import Library, write

from treadle.abi.binary import Binary
from treadle.errors import TreadleError
from treadle.runtime.drivers.cuda import CudaDriver
from treadle.targets.nvidia import assembler
from treadle.targets.nvidia.module import ptx_version

FOLDERS = {"cuda": "nvidia/cu13", "cuda12": "nvidia/cuda_nvcc", "home": "home"}


def forget():
    for cached in assembler.driver_major, assembler.toolkits, assembler.version:
        cached.cache_clear()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a driver, and toolkits whose ptxas says only its version. Gives the driver."""

    def set_up(driver, **versions):
        class WithVersion(Library):
            def cuDriverGetVersion(self, out):
                write("i", out, driver)

        def load(name):
            if driver is None:
                raise OSError(name)
            return library

        for place, version in versions.items():
            ptxas = tmp_path / FOLDERS[place] / "bin/ptxas"
            ptxas.parent.mkdir(parents=True)
            ptxas.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'\n")
            ptxas.chmod(0o755)
        library = WithVersion()
        wheels = SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"])
        monkeypatch.setitem(sys.modules, "nvidia", SimpleNamespace(__spec__=wheels))
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(assembler, "_SYSTEM_TOOLKIT", tmp_path / "none")
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("PATH", str(tmp_path))
        forget()
        return CudaDriver(library)

    yield set_up
    forget()


@pytest.mark.parametrize(
    ("driver", "installed", "expected"),
    [
        (13000, {"cuda": "13.0.88", "cuda12": "12.9.86"}, "13.0.88"),
        (None, {"cuda": "13.0.88", "cuda12": "12.9.86"}, "13.0.88"),
        (12040, {"cuda": "13.0.88", "cuda12": "12.9.86", "home": "12.4.131"}, "12.9.86"),
        (12080, {"cuda": "13.0.88", "home": "12.8.93"}, "12.8.93"),
        (13000, {"cuda12": "12.9.86"}, "12.9.86"),
        (13000, {"cuda12": "12.9.86", "home": "13.2.51"}, "13.2.51"),
        (12040, {"cuda12": "12.1.105", "home": "12.4.131"}, "12.4.131"),
        (13000, {"cuda": "broken", "cuda12": "12.9.86"}, "12.9.86"),
    ],
)
def test_the_assembler_suits_the_driver(machine, driver, installed, expected):
    machine(driver, **installed)
    assert assembler.version() == expected


def test_the_libraries_come_from_the_same_toolkit_if_it_has_them(machine, tmp_path):
    machine(12040, cuda="13.0.88", cuda12="12.9.86")
    for name in "cu13/lib/libnvvm.so.4", "cuda_nvcc/nvvm/lib64/libnvvm.so", "cu13/nvvm/libdevice/libdevice.10.bc":
        (tmp_path / "nvidia" / name).parent.mkdir(parents=True)
        (tmp_path / "nvidia" / name).touch()
    assert "cuda_nvcc" in assembler.installed(*assembler.LIBNVVM).parts
    assert "cu13" in assembler.installed(*assembler.LIBDEVICE).parts


@pytest.mark.parametrize(
    ("driver", "installed", "advice"),
    [
        (12080, {"cuda": "13.0.88"}, r"for CUDA 12, and cannot load ptxas 13.0.88's code: .*treadle\[cuda12\]"),
        (12080, {}, r"ptxas is not installed: .*treadle\[cuda12\]"),
        (11080, {"cuda12": "12.9.86"}, "for CUDA 11: install 550 or newer"),
    ],
)
def test_a_launch_says_what_to_install(machine, driver, installed, advice):
    gpu = machine(driver, **installed)
    with pytest.raises(TreadleError, match=advice):
        gpu.load(Binary("kernel", "sm90", (), "", b"0", 128, 0), gpu.device(0))


def test_each_release_gets_its_own_ptx():
    releases = {(12, 4): "8.4", (12, 6): "8.5", (12, 8): "8.7", (12, 9): "8.8", (13, 0): "9.0"}
    assert {release: ptx_version(*release) for release in releases} == releases
