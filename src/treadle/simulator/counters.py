"""Bank conflicts and global memory sectors, per instruction and per source line."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from operator import add

import numpy as np

from treadle.simulator.code import Array, Instruction, Machine


@dataclass
class Traffic:
    """What the instructions asked of memory. A request is one instruction by one warp."""

    shared_requests: int = 0
    bank_conflicts: int = 0  # passes beyond those that the requests need anyway
    global_requests: int = 0
    sectors: int = 0
    least_sectors: int = 0  # if every request's distinct bytes were contiguous and aligned

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*map(add, astuple(self), astuple(other)))


@dataclass
class Report:
    """What a launch did."""

    kernel: str
    steps: int = 0
    instructions: dict[Instruction, Traffic] = field(default_factory=lambda: defaultdict(Traffic))

    @property
    def lines(self) -> dict[tuple[str, int], Traffic]:
        """By the source's file and line. Instructions that have neither go under ("", 0)."""
        lines: dict[tuple[str, int], Traffic] = defaultdict(Traffic)
        for instruction, traffic in self.instructions.items():
            span = instruction.span
            lines[(span.file, span.line) if span else ("", 0)] += traffic
        return lines

    @property
    def bank_conflicts(self) -> int:
        return sum(traffic.bank_conflicts for traffic in self.lines.values())

    @property
    def sectors(self) -> int:
        return sum(traffic.sectors for traffic in self.lines.values())

    def __str__(self) -> str:
        rows = [
            f"{self.kernel}: {self.steps} instructions",
            f"{'shared':>9} {'conflicts':>9} {'global':>9} {'sectors':>9} {'least':>9}  line",
        ]
        for (file, line), traffic in sorted(self.lines.items()):
            figures = " ".join(f"{figure:>9}" for figure in vars(traffic).values())
            rows.append(f"{figures}  {f'{file}:{line}' if file else '(no source line)'}")
        return "\n".join(rows)


class Counters:
    def __init__(self, report: Report, machine: Machine) -> None:
        self.report, self.machine = report, machine

    def shared_request(self, instruction: Instruction, lanes: Array, addresses: Array, size: int) -> None:
        """The banks serve `lanes` in groups, of as many neighbours as would fill each bank once."""
        traffic, row = self.report.instructions[instruction], 4 * self.machine.banks
        traffic.shared_requests += 1
        pattern = addresses - int(addresses[0]) // row * row
        traffic.bank_conflicts += _conflicts(lanes.tobytes(), pattern.tobytes(), size, self.machine.banks)

    def global_request(self, instruction: Instruction, addresses: Array, size: int) -> None:
        traffic, sector = self.report.instructions[instruction], self.machine.sector_bytes
        traffic.global_requests += 1
        traffic.sectors += len(set((addresses // sector).tolist()))
        traffic.least_sectors += -(-len(set(addresses.tolist())) * size // sector)


@lru_cache(maxsize=4096)
def _conflicts(lanes: bytes, addresses: bytes, size: int, banks: int) -> int:
    groups: dict[int, set[int]] = defaultdict(set)
    for lane, address in zip(*(np.frombuffer(raw, np.int64).tolist() for raw in (lanes, addresses)), strict=True):
        groups[lane * size // (4 * banks)].update(range(address // 4, (address + size + 3) // 4))
    conflicts = 0
    for words in groups.values():
        words_by_bank = Counter(word % banks for word in words)
        conflicts += max(words_by_bank.values()) - 1
    return conflicts
