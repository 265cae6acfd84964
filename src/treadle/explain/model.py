"""What a report holds. Its JSON is these records, field for field, so a field is never renamed or taken away."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from treadle.abi.wishes import Setting

VERSION = 1


class Place(NamedTuple):
    file: str
    line: int


@dataclass
class Note:
    """A decision of the compiler's. One with `advice` is a finding."""

    at: Place
    code: str  # the expression that it is about
    topic: str
    choice: str
    reason: str
    advice: str
    gain: float | None = None  # of an edit that was tried: the share of the modelled time that it saves


@dataclass
class LineCost:
    at: Place
    microseconds: float  # its part of the kernel's
    unit: str  # the one that most of that is for


@dataclass
class Cost:
    """The modelled time of one launch."""

    card: str  # whose peak rates are taken
    processors: int
    programs: int | None  # None if the grid is not known: the times are then those of one program
    microseconds: float
    limit: float  # the microseconds that its memory traffic or its dots take at least, whichever is longer
    units: dict[str, float]  # the microseconds for which each is busy, the busiest first
    lines: list[LineCost]
    assumed: list[Place]  # the loops whose trips depend on what is in memory


@dataclass
class Operation:
    at: Place
    op: str
    value: str
    stage: int
    cluster: int
    column: int  # with `at`, it is the same for the start and the end of one dot or one load


@dataclass
class Loop:
    at: Place
    role: str
    called_from: Place | None
    ops: list[Operation]  # in the order of one pass


@dataclass
class Role:
    name: str
    warps: int
    registers: int


@dataclass
class Buffer:
    at: Place
    name: str
    offset: int
    bytes: int
    slots: int
    life: tuple[float, float]  # as shares of the computing role's ops


@dataclass
class Stretch:
    at: Place
    life: tuple[float, float]


@dataclass
class Line:
    """Of assembly. A label or a directive has no `kind`."""

    text: str
    at: Place | None
    mnemonic: str = ""
    kind: str = ""


@dataclass
class Strip:
    """The steady part of a loop in the assembly, from `first` to `last` of its lines."""

    at: Place
    label: str
    first: int
    last: int
    counts: dict[str, int]  # of instructions, by kind
    asked: list[str]  # the kinds in the order that the compiler asked for, where it asks for one
    achieved: list[str]  # and the same instructions, as they came out
    cycles: int | None  # modelled, for one trip
    matrix_cycles: int | None
    stalls: dict[str, int]


@dataclass
class Source:
    function: str
    at: Place
    lines: list[str]


@dataclass
class Kernel:
    name: str
    target: str
    at: Place
    launches: int
    arguments: dict[str, Setting]
    run_time: list[str]  # those of the arguments that stand with their type, and not their value
    plan: dict[str, Setting]
    grid: str
    roles: list[Role]
    threads: int
    registers: int  # 0 where no assembler is installed
    spilled_bytes: int
    shared_bytes: int
    blocks: dict[str, int]  # by resource, how many it lets share an SM
    notes: list[Note]
    loops: list[Loop]
    buffers: list[Buffer]
    stretches: list[Stretch]  # where the loops lie in the buffers' lives
    strips: list[Strip]
    sources: list[Source]
    dialect: str
    assembly: list[Line]
    cost: Cost | None = None  # None for a kernel that was compiled from types alone

    @property
    def findings(self) -> list[Note]:
        """Those with the most to gain come first. One that was not tried could gain all that its line costs."""

        def stake(note: Note) -> float:
            if note.topic == "spills":  # which cost something at every line, and are not in the model
                return 1.0
            return self.share_at(note.at) if note.gain is None else note.gain

        return sorted((note for note in self.notes if note.advice), key=stake, reverse=True)

    def share_at(self, at: Place) -> float:
        """Of the modelled time."""
        if self.cost is None:
            return 0.0
        return sum(line.microseconds / self.cost.microseconds for line in self.cost.lines if line.at == at)

    @property
    def findings_by_cause(self) -> list[list[Note]]:
        """Those that differ only in their place are one group."""
        groups: dict[tuple[str, ...], list[Note]] = {}
        for note in self.findings:
            groups.setdefault((note.topic, note.choice, note.reason, note.advice), []).append(note)
        return list(groups.values())

    def source_line(self, at: Place) -> str:
        around = (s for s in self.sources if s.at.file == at.file and 0 <= at.line - s.at.line < len(s.lines))
        return next((source.lines[at.line - source.at.line].strip() for source in around), "")
