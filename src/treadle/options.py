"""The launch options that decide a kernel's code."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.outline import Pinned

MECHANISMS = ("roles", "tma", "persistent", "overlap", "prefetch", "realign")


@dataclass(frozen=True)
class Options:
    num_warps: int = 4
    num_stages: int = 3
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    debug: bool = False
    sanitize_overflow: bool = True  # with `debug`, assert that the kernel's integer arithmetic does not wrap
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    schedule_hint: str = "auto"
    matrix_instr_nonkdim: int = 0
    waves_per_eu: int = 0
    kpack: int = 0
    without: tuple[str, ...] = ()  # the MECHANISMS that are switched off; none of them changes a result
    schedule: tuple[Pinned, ...] = ()  # the entries of a schedule file; a specialisation keeps those that are for it
