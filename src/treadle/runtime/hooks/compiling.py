"""Calls Triton's two compile hooks around the making of each variant."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from treadle.abi.contract import Guards
from treadle.compiler import Widths
from treadle.frontend import KernelSource
from treadle.runtime import drivers, knobs
from treadle.runtime.aot import ASTSource, Path
from treadle.runtime.errors import Declined
from treadle.runtime.hooks import preloading
from treadle.runtime.specialization import Specialization

_REPORTED = ("num_warps", "num_stages", "enable_fp_fusion", "launch_cooperative_grid")


class JitFunctionInfo(NamedTuple):
    module: str
    name: str
    jit_function: KernelSource


@contextmanager
def announced(
    function: KernelSource, specialization: Specialization, widths: Widths, failed: Guards, warmup: bool
) -> Iterator[None]:
    """Surrounds the making of a variant, whether it is compiled or read from the disk."""
    before, after = knobs.runtime.jit_cache_hook, knobs.runtime.jit_post_compile_hook
    keywords = _keywords(function, specialization, widths, failed, warmup) if before or after else {}
    if before and before(**keywords):
        raise Declined(f"these arguments need a new variant of {function.__name__}, which jit_cache_hook has declined")
    yield
    if after:
        after(**keywords)


def _keywords(
    function: KernelSource, specialization: Specialization, widths: Widths, failed: Guards, warmup: bool
) -> dict[str, Any]:
    key = specialization.key(widths, failed)
    src = ASTSource.of(function, specialization.kinds)
    options = {name: getattr(specialization.options, name) for name in _REPORTED} | {"num_ctas": 1}
    settings = ", ".join(f"{name}={value}" for name, value in options.items())
    types = ", ".join(f"{name}: {spelling}" for name, spelling in src.signature.items())
    return {
        "key": key,
        "repr": f"{function.__qualname__}[{settings}]({types})",
        "fn": JitFunctionInfo(function.__module__, function.__qualname__, function),
        "compile": {
            "key": key,
            "signature": src.signature,
            "constants": src.constants,
            "configs": [_aligned(src, specialization, widths)],
            **options,
            "device": drivers.current_device(),
            "extern_libs": (),
            "is_warmup": warmup,
            "specialization_data": preloading.describe(function, specialization, widths, failed),
        },
        "is_manual_warmup": warmup,
        "already_compiled": False,
    }


def _aligned(src: ASTSource, specialization: Specialization, widths: Widths) -> dict[Path, Any]:
    """The arguments that Triton would have marked as multiples of 16."""
    leaves = zip(src.leaf_paths(), specialization.examples[widths].divisors, specialization.bounds, strict=True)
    return {
        path: [["tt.divisibility", 16]] for path, divisor, (_, max_divisor) in leaves if min(divisor, max_divisor) == 16
    }
