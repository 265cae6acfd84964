"""Collects the kernels that a program launches."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from treadle.runtime import drivers, knobs
from treadle.runtime.autotuner import is_tuning
from treadle.runtime.compiled import CompiledKernel, Launch


def default_target() -> str:
    """The one that is named, or this machine's GPU, or else Hopper."""
    if knobs.runtime.target:
        return knobs.runtime.target
    return drivers.device(drivers.current_device()).target if drivers.has_gpu() else "sm90"


@contextmanager
def watching(names: Collection[str] = ()) -> Iterator[list[CompiledKernel]]:
    """Inside, CPU tensors are interpreted, which is much faster than simulating. An autotuner's trials are left out."""
    launched: list[CompiledKernel] = []

    def note(launch: Launch) -> None:
        if launch.kernel.binary and not is_tuning() and (not names or launch.kernel.name in names):
            launched.append(launch.kernel)

    with knobs.runtime.scope():
        knobs.runtime.simulate, knobs.runtime.skips_meta = False, True
        knobs.runtime.launch_exit_hook = knobs.HookChain([note])
        yield launched
