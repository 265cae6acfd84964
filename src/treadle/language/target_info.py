"""Questions about the target, which a kernel may ask at compile time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.language.trace import ACTIVE, current, operation

host_target: Callable[[], Any] | None = None  # the runtime's answer, for calls outside a kernel


@operation
def current_target() -> Any:
    """An object with `backend`, `arch` and `warp_size`."""
    trace = ACTIVE.get(None)
    return trace.backend if trace else host_target and host_target()


def _has(field: str, value: str) -> Callable[[], bool]:
    return operation(lambda: getattr(current_target(), field, None) == value)


is_cuda, is_hip = _has("backend", "cuda"), _has("backend", "hip")
is_hip_cdna3, is_hip_cdna4, is_hip_gfx1250 = (_has("arch", arch) for arch in ("gfx942", "gfx950", "gfx1250"))


@operation
def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return is_cuda() and bool(current_target().arch >= major * 10 + minor)


@operation
def num_warps() -> int:
    """The launch option of that name."""
    return current().options.num_warps


@operation
def num_threads() -> int:
    return num_warps() * current().backend.warp_size
