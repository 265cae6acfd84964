"""PTX to cubin through NVIDIA's `ptxas`, which needs no GPU.

It runs as a process, so threads assemble in parallel. The in-process nvJitLink would not do: it always assembles
relocatable code, in which `setmaxnreg` is dropped.
"""

from __future__ import annotations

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
from treadle.support.tools import run_tool

# Where each tool lies in a toolkit.
PTXAS = ("bin/ptxas",)
LIBNVVM = ("lib/libnvvm.so.4", "nvvm/lib64/libnvvm.so.4")
LIBDEVICE = ("nvvm/libdevice/libdevice.10.bc",)

_NEEDS_ROOM = "it needs a temporary folder with room, which TMPDIR can name"


class Assembled(NamedTuple):
    image: bytes
    registers: int
    spills: int  # bytes stored
    log: str  # says, too, where `wgmma` was serialised or `setmaxnreg` ignored


@cache
def toolkits() -> list[Path]:
    """The folders that may hold NVIDIA's compilers, best first: its wheels, then the machine's CUDA toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]
    if home := os.environ.get("CUDA_HOME"):
        roots.append(Path(home))
    if on_path := shutil.which("ptxas"):
        roots.append(Path(on_path).resolve().parents[1])
    return [*roots, Path("/usr/local/cuda")]


def _find(*places: str) -> Path | None:
    return next((root / place for root in toolkits() for place in places if (root / place).exists()), None)


def installed(*places: str) -> Path:
    """The first toolkit's file at any of these relative paths."""
    if path := _find(*places):
        return path
    raise TreadleError(f"NVIDIA's {Path(places[0]).name} is not installed: pip install 'treadle[cuda]'")


def available() -> bool:
    return _find(*PTXAS) is not None


@cache
def version() -> str:
    """Such as "13.0.88"."""
    banner = subprocess.run([installed(*PTXAS), "--version"], capture_output=True, text=True, check=True).stdout
    return str(re.findall(r"V(\d+\.\d+\.\d+)", banner)[0])


def release() -> tuple[int, int]:
    """Such as (13, 0). With no ptxas, that of the extra `cuda`."""
    major, minor, _ = version().split(".") if available() else (13, 0, 0)
    return int(major), int(minor)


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
        raise TreadleError(f"{command[0]} is too old, at version {version()}: pip install 'treadle[cuda]'")
    if status:
        raise PTXASError(_with_quoted_lines(log, ptx) or f"ptxas ended with status {status}")
    if not _is_whole(image):  # on a full disk, ptxas writes what fits and reports success
        raise TreadleError(f"ptxas wrote only part of its output; {_NEEDS_ROOM}")
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)), default=0)
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Assembled(image, registers, spills, log)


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
