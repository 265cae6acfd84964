"""A `jit` function's `device_caches`, through which tools count and drop its compiled kernels."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from treadle.runtime.compiled import CompiledKernel


class CompiledKernels(Mapping[str, CompiledKernel]):
    """A live view of a function's variants, by the compile hooks' `key`, and of those that a tool has put here."""

    def __init__(self, variants: Callable[[], dict[str, CompiledKernel]], forget: Callable[[], None]) -> None:
        self._variants, self._forget = variants, forget
        self._added: dict[str, CompiledKernel] = {}

    def _all(self) -> Mapping[str, CompiledKernel]:
        return ChainMap(self._variants(), self._added)

    def __getitem__(self, key: str) -> CompiledKernel:
        return self._all()[key]

    def __setitem__(self, key: str, kernel: CompiledKernel) -> None:
        """A launch does not look here, but finds the kernel's binary in the cache on disk."""
        self._added[key] = kernel

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def clear(self) -> None:
        self._added.clear()
        self._forget()


class DeviceCaches(dict[Any, tuple[Any, ...]]):
    """By device, a tuple that starts with the compiled kernels. Here all devices share those."""

    def __init__(self, make_entry: Callable[[], tuple[Any, ...]], device: int) -> None:
        super().__init__({device: make_entry()})

    def __missing__(self, device: object) -> tuple[Any, ...]:
        return next(iter(self.values()))

    def clear(self) -> None:
        for kernels, *_ in self.values():
            kernels.clear()
