"""Tensor descriptors that are made on the host and passed to a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import TreadleError


class DescriptorError(TreadleError, ValueError, AssertionError):
    """Triton asserts these conditions, so that is what callers catch."""


@dataclass
class TensorDescriptor:
    """A strided view of `base` that a kernel loads and stores in blocks. Strides count elements."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    def __post_init__(self) -> None:
        rank = len(self.shape)
        if not 0 < rank <= 5 or len(self.strides) != rank or len(self.block_shape) != rank:
            raise self._refusal("shape, strides and block_shape need one length, from 1 to 5")
        if min(self.shape) <= 0:
            raise self._refusal("shape must be positive")
        if self.strides[-1] != 1:
            raise self._refusal("the last dimension must be contiguous")
        element_bytes = self.base.dtype.itemsize
        for stride in self.strides[:-1]:
            if stride * element_bytes % 16 or stride < 0:
                raise self._refusal("strides must be 16-byte aligned, and not negative")
        if min(self.block_shape) < 1:
            raise self._refusal("block_shape must be positive")
        if self.padding != "zero" and (self.padding != "nan" or "float" not in str(self.base.dtype)):
            raise self._refusal('padding is "zero" or, for floating point tensors, "nan"')

    def _refusal(self, rule: str) -> DescriptorError:
        found = f"shape {list(self.shape)}, strides {list(self.strides)}, block_shape {list(self.block_shape)}"
        return DescriptorError(f"TensorDescriptor: {rule} ({self.base.dtype}, {found})")

    @staticmethod
    def from_tensor(tensor: Any, block_shape: Sequence[int], padding: str = "zero") -> TensorDescriptor:
        strides = tensor.stride() if hasattr(tensor, "stride") else [s // tensor.itemsize for s in tensor.strides]
        return TensorDescriptor(tensor, tensor.shape, strides, block_shape, padding)
