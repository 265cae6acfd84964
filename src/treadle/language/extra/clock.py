"""The time, on any target."""

from __future__ import annotations

from typing import Any

from treadle.language.extra.cuda.utils import globaltimer
from treadle.language.extra.hip.utils import NANOSECONDS_PER_TICK, memrealtime
from treadle.language.target_info import is_hip
from treadle.language.trace import operation


@operation
def nanoseconds() -> Any:
    return memrealtime() * NANOSECONDS_PER_TICK if is_hip() else globaltimer()
