"""What holds a warp back, and what the scheduler watches to know whether anything can still release it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol


@dataclass(slots=True)
class Wait:
    """Why a path cannot go on.

    When nothing else can happen, a "poll" times out, and a wait for "other blocks" lets those run first.
    """

    ready: Callable[[], bool]
    describe: Callable[[], str]
    kind: Literal["block", "poll", "other blocks", "lanes"] = "block"


class Landing(Protocol):
    def land_next(self) -> None: ...


@dataclass(slots=True)
class Activity:
    """Of one block."""

    warps: int
    living: int  # those that have not exited
    progress: int = 0  # counts whatever could end another warp's wait
    busy_queues: list[Landing] = field(default_factory=list)  # those with operations that have yet to land
