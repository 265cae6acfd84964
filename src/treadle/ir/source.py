"""Places in the user's source, and what the compiler has to say about them."""

from __future__ import annotations

from typing import NamedTuple


class Span(NamedTuple):
    """A place in the user's source. Lines count from 1, columns (in characters) from 0."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    caller: Span | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Decision(NamedTuple):
    """What was chosen for the op at `span`, why, and what the author could change to get better."""

    span: Span | None
    topic: str
    choice: str
    reason: str = ""
    advice: str = ""
