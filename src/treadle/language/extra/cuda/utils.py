"""Special registers. On the CPU, each has the value of a GPU with one SM."""

from __future__ import annotations

from typing import Any

from treadle.errors import CompilationError
from treadle.language.conversion import constant
from treadle.language.dtypes import dtype, int32, int64
from treadle.language.foreign import inline_asm_elementwise
from treadle.language.target_info import num_threads, num_warps
from treadle.language.trace import current, operation

__all__ = ["globaltimer", "num_threads", "num_warps", "smid"]


def ptx(text: str, type: dtype = int32, pure: bool = False) -> Any:
    """The result, `$0`, of assembly that takes no operands."""
    if current().backend.backend == "hip":
        raise CompilationError("this function of tl.extra.cuda needs an NVIDIA target")
    return inline_asm_elementwise(text, "=l" if type is int64 else "=r", (), type, pure, 1)


@operation
def globaltimer() -> Any:
    """The GPU's clock, in nanoseconds."""
    return ptx("mov.u64 $0, %globaltimer;", int64)


@operation
def smid() -> Any:
    """The number of the SM that runs this program."""
    return constant(0, int32) if current().backend.backend == "cpu" else ptx("mov.u32 $0, %smid;", pure=True)
