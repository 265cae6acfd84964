"""Goes between compiled kernels and the entries of schedule files."""

from __future__ import annotations

import copy
from dataclasses import replace

from treadle.abi.summary import Outline, Pinned
from treadle.errors import TreadleError
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.specialization import Specialization
from treadle.schedule_file import pinned_of


def outline_of(kernel: CompiledKernel) -> Outline:
    if kernel.binary is None or kernel.binary.outline is None:
        raise TreadleError(
            f"{kernel.name} was only interpreted, so it has no schedule: name a GPU, as with TREADLE_TARGET=sm90"
        )
    return kernel.binary.outline


def schedule_of(kernel: CompiledKernel) -> Pinned:
    """The entry that gives this kernel's assembly again."""
    own = kernel.specialization
    return pinned_of(own.function, own.target, own.facts, outline_of(kernel), kernel.cautious)


def with_schedule(specialization: Specialization, pinned: Pinned) -> Specialization:
    twin = copy.copy(specialization)  # which, like a pickle, leaves out all that was built
    twin.options = replace(specialization.options, schedule=(pinned,))
    return twin
