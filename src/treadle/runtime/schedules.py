"""Goes between compiled kernels and the entries of schedule files."""

from __future__ import annotations

import copy
from dataclasses import replace

from treadle.abi.summary import ScheduleSummary
from treadle.abi.wishes import Wishes
from treadle.errors import TreadleError
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.specialization import Specialization
from treadle.schedule_file import wishes_of


def summary_of(kernel: CompiledKernel) -> ScheduleSummary:
    if kernel.binary is None or kernel.binary.summary is None:
        raise TreadleError(
            f"{kernel.name} was only interpreted, so it has no schedule: name a GPU, as with TREADLE_TARGET=sm90"
        )
    return kernel.binary.summary


def schedule_of(kernel: CompiledKernel) -> Wishes:
    """The entry that gives this kernel's assembly again."""
    own = kernel.specialization
    return wishes_of(own.function, own.target, own.facts, summary_of(kernel))


def with_schedule(specialization: Specialization, wishes: Wishes) -> Specialization:
    twin = copy.copy(specialization)  # which, like a pickle, leaves out all that was built
    twin.options = replace(specialization.options, schedule=(wishes,))
    return twin
