"""Special registers."""

from __future__ import annotations

from typing import Any

from treadle.errors import CompilationError
from treadle.language.dtypes import int64
from treadle.language.extra.cuda.utils import globaltimer
from treadle.language.foreign import inline_asm_elementwise
from treadle.language.target_info import num_threads, num_warps
from treadle.language.trace import current, operation

__all__ = ["memrealtime", "num_threads", "num_warps"]

NANOSECONDS_PER_TICK = 10  # the clock runs at 100 MHz, whatever the speed of the chip


@operation
def memrealtime() -> Any:
    """The GPU's clock, in ticks."""
    backend = current().backend.backend
    if backend == "cuda":
        raise CompilationError("this function of tl.extra.hip needs an AMD target")
    if backend == "cpu":
        return globaltimer() // NANOSECONDS_PER_TICK
    return inline_asm_elementwise("s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", (), int64, False, 1)
