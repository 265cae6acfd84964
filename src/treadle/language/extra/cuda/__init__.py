"""What only NVIDIA's GPUs have. On the CPU, each function gives the answer of a GPU with one multiprocessor."""

from __future__ import annotations

from typing import Any

from treadle.errors import CompilationError
from treadle.language.conversion import constant
from treadle.language.dtypes import dtype, int32, int64
from treadle.language.extra.cuda import libdevice
from treadle.language.foreign import inline_asm_elementwise
from treadle.language.trace import current, operation

__all__ = ["gdc_launch_dependents", "gdc_wait", "globaltimer", "libdevice", "num_threads", "num_warps", "smid"]


def _ptx(text: str, type: dtype = int32, pure: bool = False) -> Any:
    if current().backend.backend == "hip":
        raise CompilationError("this function of tl.extra.cuda needs an NVIDIA target")
    return inline_asm_elementwise(text, "=l" if type is int64 else "=r", (), type, pure, 1)


def _dependent_launch(action: str) -> None:
    """Where launches cannot overlap, each has ended before the next starts, and there is nothing to do."""
    backend = current().backend
    if backend.backend == "cuda" and int(backend.arch) >= 90:
        _ptx(f"griddepcontrol.{action}; mov.u32 $0, 0;")


@operation
def gdc_wait() -> None:
    """Wait until the kernels on which this launch depends have ended, and their stores are visible."""
    _dependent_launch("wait")


@operation
def gdc_launch_dependents() -> None:
    """Let the kernels that depend on this one start, as far as this program is concerned."""
    _dependent_launch("launch_dependents")


@operation
def globaltimer() -> Any:
    """The GPU's clock, in nanoseconds."""
    return _ptx("mov.u64 $0, %globaltimer;", int64)


@operation
def smid() -> Any:
    """The number of the multiprocessor that runs this program."""
    return constant(0, int32) if current().backend.backend == "cpu" else _ptx("mov.u32 $0, %smid;", pure=True)


@operation
def num_warps() -> int:
    return current().options.num_warps


@operation
def num_threads() -> int:
    return num_warps() * current().backend.warp_size
