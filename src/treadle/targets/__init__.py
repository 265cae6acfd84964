"""The chips that treadle compiles for. Only this package knows a vendor."""

from __future__ import annotations

import re
from functools import cache
from typing import TYPE_CHECKING

from treadle.errors import TreadleError

if TYPE_CHECKING:
    from treadle.targets.base import Target

TARGET_NAMES = r"sm([89]\d|1\d\d)|gfx(90a|942|950)"


@cache
def target_named(name: str) -> Target:
    if found := re.fullmatch(r"sm(\d{2,3})", name):
        from treadle.targets.nvidia.target import NvidiaTarget

        return NvidiaTarget(int(found[1]))
    if name in ("gfx90a", "gfx942", "gfx950"):
        from treadle.targets.amd.target import AmdTarget

        return AmdTarget(name)
    raise TreadleError(f"there is no target {name!r}: name cpu, sm80 or a later sm, gfx90a, gfx942 or gfx950")
