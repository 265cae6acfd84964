"""What passes between the command and the program's processes, through a folder.

Each process appends to files of its own at once, so nothing is lost when it is killed, or ends by `os._exit`.
"""

from __future__ import annotations

import os
import secrets
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

VARIABLE = "TREADLE_COMPARISON"  # names the folder
NO_REPLAY = "no replay: "  # with a reason, this stands in the place of a script's path

Verdict = Literal["identical", "close", "differs", "not compared"]


class Settings(msgspec.Struct):
    tolerance: float | None = None  # by default, that of the kernel's types
    margin: float = 0.1  # by how much longer a kernel must take to count as slower
    max_cases: int = 32  # of one kernel, in one process
    max_copy_bytes: int = 4 << 30

    def is_slower(self, treadle_us: float, triton_us: float, launches: int = 1) -> bool:
        """Half a microsecond a launch is within what events can tell."""
        return treadle_us - triton_us > max(self.margin * triton_us, 0.5 * launches)


class Case(msgspec.Struct, tag=True):
    """The launches of a kernel that have the same types, constants, options, shapes and grid."""

    number: int
    kernel: str
    place: str
    description: str
    device: str


class Check(msgspec.Struct, tag=True):
    """Of the outputs of one launch."""

    case: int
    verdict: Verdict
    detail: str = ""
    error: float = 0.0  # the largest, as a share of the values' size
    replay: str = ""  # the path of a script


class Timing(msgspec.Struct, tag=True):
    case: int
    treadle_us: float
    triton_us: float
    triton_tuned: bool = False  # whether Triton's time is that of another configuration, its own fastest
    replay: str = ""


Record = Case | Check | Timing


def write_settings(folder: Path, settings: Settings) -> None:
    (folder / "settings.json").write_bytes(msgspec.json.encode(settings))


def read_settings(folder: Path) -> Settings:
    return msgspec.json.decode((folder / "settings.json").read_bytes(), type=Settings)


class Log:
    """One process's."""

    def __init__(self, folder: Path) -> None:
        self._stem = folder / f"{os.getpid()}-{secrets.token_hex(4)}"

    def write(self, record: Record) -> None:
        self._append(".records", msgspec.json.encode(record) + b"\n")

    def count_launch(self, case: int) -> None:
        self._append(".launches", array("I", [case]).tobytes())

    def _append(self, suffix: str, content: bytes) -> None:
        """No file stays open, since the program may close what it does not know."""
        try:
            with open(self._stem.with_suffix(suffix), "ab") as file:
                file.write(content)
        except FileNotFoundError:  # the process has outlived the command
            pass


def logs_in(folder: Path) -> Iterator[tuple[list[Record], Counter[int]]]:
    """For each process, its records and the number of launches of each case."""
    for path in sorted(folder.glob("*.records")):
        *lines, _unfinished = path.read_bytes().split(b"\n")
        records = [msgspec.json.decode(line, type=Record) for line in lines]
        launches = path.with_suffix(".launches")
        yield records, Counter(array("I", launches.read_bytes() if launches.exists() else b""))
