"""What a user may adjust about a simulation."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields

from treadle.errors import TreadleError


@dataclass(frozen=True)
class Settings:
    """Each field has an environment variable: `step_limit` is TREADLE_SIM_STEP_LIMIT."""

    seed: int = 0  # draws the order of the warps, and how early asynchronous operations land
    checks: bool = True  # off, only deadlocks, stray accesses and the step limit stop a kernel
    between_programs: bool = True  # off, races between programs are let through, and all else is checked
    tensor_fences: bool = True  # off, barriers order tensor memory without `tcgen05.fence`, as Triton's code assumes
    step_limit: int = 10_000_000  # instructions per program, over all its warps
    multiprocessors: int = 2  # few, so that each block of a persistent kernel runs several programs

    def __post_init__(self) -> None:
        for name in ("step_limit", "multiprocessors"):
            if getattr(self, name) < 1:
                raise TreadleError(f"the simulator's {name} ({variable(name)}) must be at least 1")

    @classmethod
    def from_environment(cls, **overrides: int) -> Settings:
        """The defaults, overridden by the environment, overridden by the keywords."""
        values = {
            field.name: _whole_number(field.name) for field in fields(cls) if os.environ.get(variable(field.name))
        }
        values |= overrides
        checks, between, fences = (
            bool(values.pop(name, 1)) for name in ("checks", "between_programs", "tensor_fences")
        )
        return cls(checks=checks, between_programs=between, tensor_fences=fences, **values)


def variable(name: str) -> str:
    return f"TREADLE_SIM_{name.upper()}"


def _whole_number(name: str) -> int:
    text = os.environ[variable(name)]
    try:
        return int(text)
    except ValueError:
        raise TreadleError(f"{variable(name)} must be a whole number, not {text!r}") from None
