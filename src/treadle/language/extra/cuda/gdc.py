"""Dependent launch: a kernel may start while the one before it ends."""

from __future__ import annotations

from treadle.language.extra.cuda.utils import ptx
from treadle.language.trace import current, operation


def _control(action: str) -> None:
    """Where launches cannot overlap, each has ended before the next starts, and there is nothing to do."""
    backend = current().backend
    if backend.backend == "cuda" and int(backend.arch) >= 90:
        ptx(f"griddepcontrol.{action}; mov.u32 $0, 0;")


@operation
def gdc_wait() -> None:
    """Wait until the kernels on which this launch depends have ended, and their stores are visible."""
    _control("wait")


@operation
def gdc_launch_dependents() -> None:
    """Let the kernels that depend on this one start, as far as this program is concerned."""
    _control("launch_dependents")
