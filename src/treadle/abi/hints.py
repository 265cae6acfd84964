"""The launch options that only AMD's chips read."""

from __future__ import annotations

from treadle.abi.options import Options
from treadle.errors import TreadleError

HINTS = ("auto", "none", "local-prefetch", "attention", "small-gemm", "ping-pong")
_SYNONYMS = {"memory-bound-attention": "attention", "": "none"}


def parse_hints(text: object) -> tuple[str, ...]:
    """The hints that `schedule_hint` names. Of several, each loop takes the first that applies to it."""
    names = [name.strip().lower().replace("_", "-") for name in str(text).split(",")]
    hints = tuple(_SYNONYMS.get(name, name) for name in names)
    for hint in hints:
        if hint not in HINTS:
            raise TreadleError(f"there is no schedule_hint {hint!r}: the hints are {', '.join(HINTS)}")
    return hints


def check_options(options: Options) -> None:
    if options.kpack not in (0, 1, 2, 4):
        raise TreadleError(f"kpack must be one of 1, 2, 4, or 0 to leave it to the compiler, not {options.kpack!r}")
    for name in "matrix_instr_nonkdim", "waves_per_eu", "solver_cutoff", "solver_max_branches":
        value = getattr(options, name)
        if not isinstance(value, int) or value < 0:
            raise TreadleError(f"{name} must be an integer from 0 up, not {value!r}")
