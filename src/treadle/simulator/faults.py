"""How a simulation stops."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from typing import Literal, NamedTuple

from treadle.errors import TreadleError
from treadle.ir import Span

Kind = Literal[
    "race",
    "proxy fence",
    "in flight",
    "not uniform",
    "deadlock",
    "uninitialised",
    "out of bounds",
    "misaligned",
    "unknown instruction",
    "undefined",
    "assertion",
    "step limit",
]


class Site(NamedTuple):
    """One side of a fault: who did what, at which instruction."""

    role: str
    span: Span | None
    text: str
    assembly_line: int

    def __str__(self) -> str:
        lines = [f"  {self.role}" + (f" at {self.span}" if self.span else "")]
        if self.span and (source := linecache.getline(self.span.file, self.span.line).strip()):
            lines.append(f"      {source}")
        text = self.text if len(self.text) <= 120 else f"{self.text[:70]} ... {self.text[-45:]}"
        return "\n".join([*lines, f"      assembly line {self.assembly_line}: {text}"])


class SimulationError(TreadleError):
    """A kernel did something that the hardware's manual forbids, or that the simulator does not know.

    Whoever finds the fault raises it with the other side's site; the scheduler adds the running warp's, and `context`.
    """

    def __init__(self, kind: Kind, message: str, sites: Sequence[Site] = (), advice: str = "") -> None:
        super().__init__(kind, message)
        self.kind, self.message, self.sites, self.context, self.advice = kind, message, list(sites), "", advice

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.message}", *map(str, self.sites), self.context, self.advice]
        return "\n".join(filter(None, lines))
