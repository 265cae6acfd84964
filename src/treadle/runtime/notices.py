"""Tells the user, once, that their chip has faster instructions than treadle uses unasked."""

from __future__ import annotations

import sys
from functools import cache

from treadle.analysis.queries import holds_dot
from treadle.hardware.nvidia import UNVERIFIED
from treadle.runtime.specialization import Specialization

_WHAT = {
    f"sm{capability}": "tcgen05 tensor cores" if instructions[0].in_tensor_memory else "block-scaled dots"
    for capability, instructions in UNVERIFIED.items()
}


def mention_unverified(specialization: Specialization) -> None:
    is_unused = specialization.target in _WHAT and not specialization.options.unverified
    if is_unused and any(map(holds_dot, specialization.function.body.ops)):
        _mention(specialization.target)


@cache
def _mention(target: str) -> None:
    advice = "which no GPU has run for us: `treadle selftest` checks them on yours"
    print(f"treadle: TREADLE_UNVERIFIED=1 uses {target}'s {_WHAT[target]}, {advice}", file=sys.stderr)
