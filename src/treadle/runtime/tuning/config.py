"""One candidate of an `autotune`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Config:
    """Values for some of a kernel's parameters, with launch options. `pre_hook` gets all arguments by name."""

    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], object] | None = None,
        ir_override: str | None = None,
    ) -> None:
        self.kwargs, self.num_warps, self.num_stages, self.num_ctas = kwargs, num_warps, num_stages, num_ctas
        self.maxnreg, self.pre_hook, self.ir_override = maxnreg, pre_hook, ir_override

    def all_kwargs(self) -> dict[str, Any]:
        settings = self.kwargs.copy()
        # Spelt out, because every tuned launch comes through here.
        if self.num_warps is not None:
            settings["num_warps"] = self.num_warps
        if self.num_ctas is not None:
            settings["num_ctas"] = self.num_ctas
        if self.num_stages is not None:
            settings["num_stages"] = self.num_stages
        if self.maxnreg is not None:
            settings["maxnreg"] = self.maxnreg
        if self.ir_override is not None:
            settings["ir_override"] = self.ir_override
        return settings

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.all_kwargs(), self.pre_hook) == (other.all_kwargs(), other.pre_hook)

    def __hash__(self) -> int:
        return hash((frozenset(self.all_kwargs().items()), self.pre_hook))

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())

    def __repr__(self) -> str:
        return f"Config({self})"
