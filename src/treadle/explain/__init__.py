"""Says what the compiler made of a kernel, and why, at the lines of its source."""

from __future__ import annotations

from treadle.explain.report import Report
from treadle.runtime.compiled import CompiledKernel
from treadle.runtime.errors import ArgumentError

__all__ = ["Report", "explain"]


def explain(*kernels: CompiledKernel) -> Report:
    """The report on compiled kernels: those that `kernel[grid](...)` and `kernel.warmup(...)` return."""
    for kernel in kernels:
        if not isinstance(kernel, CompiledKernel):
            raise ArgumentError(
                f"explain takes what a launch returns, as in explain(kernel[grid](...)), not {kernel!r}"
            )
    return Report(kernels)
