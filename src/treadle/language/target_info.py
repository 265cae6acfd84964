"""Questions about the target, which a kernel may ask at compile time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.language.trace import ACTIVE, operation

host_target: Callable[[], Any] | None = None  # the runtime's answer, for calls outside a kernel


@operation
def current_target() -> Any:
    """An object with `backend`, `arch` and `warp_size`."""
    trace = ACTIVE.get(None)
    return trace.backend if trace else host_target and host_target()


def _has(field: str, value: str) -> Callable[[], bool]:
    return operation(lambda: getattr(current_target(), field, None) == value)


is_cuda, is_hip = _has("backend", "cuda"), _has("backend", "hip")
is_hip_cdna3, is_hip_cdna4 = _has("arch", "gfx942"), _has("arch", "gfx950")


@operation
def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return is_cuda() and bool(current_target().arch >= major * 10 + minor)
