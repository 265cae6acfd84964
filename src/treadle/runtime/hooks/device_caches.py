"""A `jit` function's `device_caches`, through which tools count and drop its compiled kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from treadle.runtime import drivers
from treadle.runtime.compiled import CompiledKernel


class CompiledKernels(Mapping[str, CompiledKernel]):
    """A live view of a function's variants, by the compile hooks' `key`."""

    def __init__(self, variants: Callable[[], Mapping[str, CompiledKernel]], clear: Callable[[], None]) -> None:
        self._variants, self.clear = variants, clear

    def __getitem__(self, key: str) -> CompiledKernel:
        return self._variants()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variants())

    def __len__(self) -> int:
        return len(self._variants())


class DeviceCaches(dict[int, tuple[CompiledKernels]]):
    """By device, a tuple that starts with the compiled kernels. Here all devices share those."""

    def __init__(self, kernels: CompiledKernels) -> None:
        self.kernels = kernels
        super().__init__({drivers.current_device(): (kernels,)})

    def __missing__(self, device: int) -> tuple[CompiledKernels]:
        return (self.kernels,)

    def clear(self) -> None:
        self.kernels.clear()
