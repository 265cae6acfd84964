"""PTX to cubin through NVIDIA's `ptxas`, which needs no GPU.

It runs as a process, so threads assemble in parallel. The in-process nvJitLink would not do: it always assembles
relocatable code, in which `setmaxnreg` is dropped.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from treadle.errors import PTXASError, TreadleError
from treadle.hardware.nvidia import architecture_of, own_architecture
from treadle.support.tools import run_tool

# Where each tool lies in a toolkit.
PTXAS = ("bin/ptxas",)
LIBNVVM = ("lib/libnvvm.so.4", "nvvm/lib64/libnvvm.so.4", "nvvm/lib64/libnvvm.so")
LIBDEVICE = ("nvvm/libdevice/libdevice.10.bc",)

_WHEELS = ("cu13", "cuda_nvcc")  # the folders, in the package `nvidia`, of the extras `cuda` and `cuda12`
_SYSTEM_TOOLKIT = Path("/usr/local/cuda")
_OLDEST = (12, 4)
_NEEDS_ROOM = "it needs a temporary folder with room, which TMPDIR can name"


class Assembled(NamedTuple):
    image: bytes
    registers: int
    spills: int  # bytes stored
    log: str  # says, too, where `wgmma` was serialised or `setmaxnreg` ignored


@cache
def driver_major() -> int | None:
    """The newest CUDA whose code this machine's driver loads. Asking starts no GPU, so the process may still fork."""
    number = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if failed else number.value // 1000


def how_to_install() -> str:
    return "pip install 'treadle[cuda12]'" if driver_major() == 12 else "pip install 'treadle[cuda]'"


@cache
def toolkits() -> list[Path]:
    """The folders that may hold NVIDIA's compilers. The one whose ptxas suits the driver comes first."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    roots = [Path(folder, name) for name in _WHEELS for folder in folders]
    if home := os.environ.get("CUDA_HOME"):
        roots.append(Path(home))
    if on_path := shutil.which("ptxas"):
        roots.append(Path(on_path).resolve().parents[1])
    roots.append(_SYSTEM_TOOLKIT)
    best = _best_for_driver(roots)
    return sorted(roots, key=lambda root: root != best)


def _best_for_driver(roots: list[Path]) -> Path | None:
    """The first of CUDA 13 or later that the driver loads, or else the first of CUDA 12.

    A driver loads the code of any release of its own major version, and of earlier ones.
    """
    of_cuda_12 = None
    for root in roots:
        try:
            found = _release_in(_version_of(root / PTXAS[0]))
        except TreadleError:
            continue
        if found < _OLDEST or found[0] > (driver_major() or found[0]):
            continue
        if found[0] > 12:
            return root
        of_cuda_12 = of_cuda_12 or root
    return of_cuda_12


def _find(*places: str) -> Path | None:
    return next((root / place for root in toolkits() for place in places if (root / place).exists()), None)


def installed(*places: str) -> Path:
    """The first toolkit's file at any of these relative paths."""
    if path := _find(*places):
        return path
    raise TreadleError(f"NVIDIA's {Path(places[0]).name} is not installed: {how_to_install()}")


def available() -> bool:
    return _find(*PTXAS) is not None


@cache
def version() -> str:
    """Such as "13.0.88"."""
    return _version_of(installed(*PTXAS))


@cache
def _version_of(ptxas: Path) -> str:
    try:
        banner = subprocess.run([ptxas, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError as error:
        raise TreadleError(f"cannot run ptxas: {error}") from None
    if found := re.search(r"V(\d+\.\d+\.\d+)", banner):
        return found[1]
    raise TreadleError(f"{ptxas} does not say its version: {how_to_install()}")


def _release_in(version: str) -> tuple[int, int]:
    major, minor, _ = version.split(".")
    return int(major), int(minor)


def release() -> tuple[int, int]:
    """Such as (13, 0). With no ptxas, that of the extra `cuda`."""
    return _release_in(version()) if available() else (13, 0)


@cache
def architectures() -> frozenset[str]:
    """The names that ptxas takes, such as "sm_90a"."""
    manual = subprocess.run([installed(*PTXAS), "--help"], capture_output=True, text=True, check=True).stdout
    return frozenset(re.findall(r"'(sm_\d+[af]?)'", manual))


def identity() -> tuple[object, ...]:
    """For the cache's key. The library and its compiler come in a wheel of their own, and state no version."""
    found = (_find(*places) for places in (LIBNVVM, LIBDEVICE))
    return version() if available() else None, *(path and path.stat().st_size for path in found)


def assemble(ptx: str, arch: str) -> Assembled:
    """`arch` is in NVIDIA's spelling, such as "sm_80" or "sm_90a"."""
    command = [str(installed(*PTXAS)), f"-arch={arch}", "-v", "-lineinfo", "kernel.ptx", "-o", "kernel.cubin"]
    try:
        with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
            Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
            status, log = run_tool(command, folder)
            image = b"" if status else Path(folder, "kernel.cubin").read_bytes()
    except OSError as error:
        raise TreadleError(f"cannot run ptxas: {error}; {_NEEDS_ROOM}") from None
    if "Unsupported .version" in log:
        raise TreadleError(f"{command[0]} is too old, at version {version()}: {how_to_install()}")
    if status:
        raise PTXASError(_with_quoted_lines(log, ptx) or f"ptxas ended with status {status}")
    if not _is_whole(image):  # on a full disk, ptxas writes what fits and reports success
        raise TreadleError(f"ptxas wrote only part of its output; {_NEEDS_ROOM}")
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)), default=0)
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Assembled(image, registers, spills, log)


def assemble_for(ptx: str, capability: int) -> Assembled:
    """PTX that was written for another chip. ptxas refuses any instruction that this one lacks."""
    arch = architecture_of(capability, architectures()) or own_architecture(capability)
    return assemble(re.sub(r"(?m)^\.target \w+", f".target {arch}", ptx), arch)


def _is_whole(elf: bytes) -> bool:
    """Whether both tables of headers are there. ptxas writes them last."""
    if len(elf) < 64:
        return False
    segments_at, sections_at, segment_bytes, segments, section_bytes, sections = struct.unpack_from("<32x2Q6x4H", elf)
    end: int = max(segments_at + segment_bytes * segments, sections_at + section_bytes * sections)
    return len(elf) >= end


def _with_quoted_lines(log: str, ptx: str, most: int = 8) -> str:
    """The first complaints, each followed by the instruction that it is about."""
    source, report = ptx.split("\n"), []
    for line in log.splitlines()[:most]:
        report.append(line)
        if place := re.search(r"line (\d+);", line):
            report += [f"    {text.strip()}" for text in source[int(place[1]) - 1 : int(place[1])]]
    return "\n".join(report)
