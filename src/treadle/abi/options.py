"""The launch options that decide a kernel's code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from treadle.abi.wishes import Wishes

MECHANISMS = ("roles", "tma", "persistent", "overlap", "prefetch", "realign", "coarsen", "pack", "dependent")


class ExternLibrary(NamedTuple):
    """A file of LLVM IR, which kernels may call."""

    name: str
    path: str
    digest: str  # of its bytes, so that the cache tells two versions apart


@dataclass(frozen=True)
class Options:
    num_warps: int = 4
    num_stages: int = 3
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    enable_reflect_ftz: bool = True  # whether NVIDIA's libdevice may flush subnormal f32 numbers to zero
    max_num_imprecise_acc_default: int | None = None  # for the fp8 dots that give no `max_num_imprecise_acc`
    extern_libs: tuple[ExternLibrary, ...] = ()
    debug: bool = False
    sanitize_overflow: bool = True  # with `debug`, assert that the kernel's integer arithmetic does not wrap
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    default_dot_input_precision: str = ""  # of an f32 dot that names none; if empty, the target's
    schedule_hint: str = "auto"
    programs_per_block: int = 0  # wherever that is legal; 0 leaves it to the planner
    expected_programs: int = 0  # in the grid that the plan is to suit; 0 for each launch's own
    matrix_instr_nonkdim: int = 0
    waves_per_eu: int = 0
    kpack: int = 0
    solver_cutoff: int = 32  # the most candidates for which the exact solver follows the greedy one
    solver_max_branches: int = 2000  # the choices that it may try; 0 for any number
    solver_cheapest_first: bool = True  # or else it tries groups in their order
    unverified: bool = False  # whether to use instructions that no GPU has run for us
    without: tuple[str, ...] = ()  # the MECHANISMS that are switched off; none of them changes a result
    schedule: tuple[Wishes, ...] = ()  # the entries of a schedule file; a specialisation keeps those that are for it
