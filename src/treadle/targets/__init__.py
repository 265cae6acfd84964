"""The chips that treadle compiles for. Only this package knows a vendor."""

from __future__ import annotations

import re
from functools import cache
from typing import TYPE_CHECKING

from treadle.errors import TreadleError

if TYPE_CHECKING:
    from treadle.targets.base import Target


@cache
def target_named(name: str) -> Target:
    if found := re.fullmatch(r"sm(\d{2,3})", name):
        from treadle.targets.nvidia.target import NvidiaTarget

        return NvidiaTarget(int(found[1]))
    raise TreadleError(f"there is no target {name!r}: the names are cpu, sm80, sm86, sm89, sm90 and later")
