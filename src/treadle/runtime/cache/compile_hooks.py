"""What tools see of a `jit` function's compiling: Triton's two hooks, and its `device_caches`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.abi.contract import Guards
from treadle.compiler import Widths
from treadle.errors import TreadleError
from treadle.runtime import drivers, knobs
from treadle.runtime.aot import ASTSource
from treadle.runtime.cache import preloading
from treadle.runtime.specialization import Specialization

if TYPE_CHECKING:
    from treadle.runtime.compiled import CompiledKernel
    from treadle.runtime.jit import JITFunction

_REPORTED = ("num_warps", "num_stages", "enable_fp_fusion", "launch_cooperative_grid")


class Declined(TreadleError):
    """`jit_cache_hook` returned true. The launch of a `jit` function then does nothing, and gives None."""


class JitFunctionInfo(NamedTuple):
    module: str
    name: str
    jit_function: JITFunction


@contextmanager
def announced(
    function: JITFunction, specialization: Specialization, widths: Widths, failed: Guards, warmup: bool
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
    function: JITFunction, specialization: Specialization, widths: Widths, failed: Guards, warmup: bool
) -> dict[str, Any]:
    key, src = specialization.key(widths, failed), ASTSource.of(function, specialization.kinds)
    options = {name: getattr(specialization.options, name) for name in _REPORTED} | {"num_ctas": 1}
    settings = ", ".join(f"{name}={value}" for name, value in options.items())
    types = ", ".join(f"{name}: {spelling}" for name, spelling in src.signature.items())
    divisors = specialization.examples[widths].divisors
    pairs = zip(src.leaf_paths(), divisors, specialization.bounds, strict=True)
    aligned = {path: [["tt.divisibility", 16]] for path, divisor, (_, most) in pairs if min(divisor, most) == 16}
    return {
        "key": key,
        "repr": f"{function.__qualname__}[{settings}]({types})",
        "fn": JitFunctionInfo(function.module, function.__qualname__, function),
        "compile": {
            "key": key, "signature": src.signature, "constants": src.constants, "configs": [aligned], **options,
            "device": drivers.current_device(), "extern_libs": (), "is_warmup": warmup,
            "specialization_data": preloading.describe(function, specialization, widths, failed),
        },
        "is_manual_warmup": warmup,
        "already_compiled": False,
    }  # fmt: skip


class CompiledKernels(Mapping[str, "CompiledKernel"]):
    """A live view of a function's variants, by the hooks' `key`."""

    def __init__(self, function: JITFunction) -> None:
        self.function, self.clear = function, function.forget

    def __getitem__(self, key: str) -> CompiledKernel:
        return self.function.variants()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.function.variants())

    def __len__(self) -> int:
        return len(self.function.variants())


class DeviceCaches(dict[int, tuple[CompiledKernels]]):
    """By device, a tuple that starts with the compiled kernels. Here all devices share those."""

    def __init__(self, function: JITFunction) -> None:
        self.kernels = CompiledKernels(function)
        super().__init__({drivers.current_device(): (self.kernels,)})

    def __missing__(self, device: int) -> tuple[CompiledKernels]:
        return (self.kernels,)

    def clear(self) -> None:
        self.kernels.clear()
