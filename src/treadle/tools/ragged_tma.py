"""Descriptors for a run of a tensor's rows that the kernel chooses, so that no block strays into the next run.

TMA clips only to bounds that are fixed before the launch. So the ragged axis is declared to have FAR
rows, and each run is addressed as if it ended there. Two more axes move the base to match: one goes forward by the
run's true end, and the other back by FAR rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.language.trace import operation
from treadle.tools.tensor_descriptor import DescriptorError, TensorDescriptor

__all__ = ["atomic_add_ragged", "create_ragged_descriptor", "load_ragged", "store_ragged", "to_ragged_indices"]

_FAR = 2**30
_UNBOUNDED = 2**31 - 2**16


def create_ragged_descriptor(T: Any, block_shape: Sequence[int], ragged_dim: int = 0) -> TensorDescriptor:
    """For `load_ragged` and its kin. It has two leading axes more than the tensor."""
    plain = TensorDescriptor.from_tensor(T, block_shape)
    shape, rank = list(plain.shape), len(plain.shape)
    axis = ragged_dim + rank if ragged_dim < 0 else ragged_dim
    if rank > 3 or not 0 <= axis < rank - 1 or shape[axis] > _FAR:
        raise DescriptorError(
            f"a ragged tensor has up to 3 axes, and its ragged one is not the last and has up to 2**30 rows; "
            f"that is not so of axis {ragged_dim} of {shape}"
        )
    shape[axis], row = _FAR, plain.strides[axis]
    backward = 2**64 // _FAR - row  # no stride may be negative, but FAR of these wrap round the address space
    return TensorDescriptor(T, [_UNBOUNDED, _UNBOUNDED, *shape], [backward, row, *plain.strides], [1, 1, *block_shape])


@operation
def to_ragged_indices(batch_offset: Any, batch_size: Any, row: Any) -> tuple[Any, Any, Any]:
    """The coordinates on the two added axes, and on the ragged one."""
    return _FAR, batch_offset + batch_size, _FAR - batch_size + row


def _place(batch_offset: Any, batch_size: Any, coords: Any, axis: int) -> list[Any]:
    inner = list(coords)
    back, forward, inner[axis] = to_ragged_indices(batch_offset, batch_size, inner[axis])
    return [back, forward, *inner]


@operation
def load_ragged(TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, ragged_dim: int = 0) -> Any:
    """The block at `coords` within the `batch_size` rows from `batch_offset` on. Past their end, it has zeros."""
    block = TMA.load(_place(batch_offset, batch_size, coords, ragged_dim))
    return block.reshape(list(block.shape)[2:])


@operation
def store_ragged(TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: int = 0) -> None:
    TMA.store(_place(batch_offset, batch_size, coords, ragged_dim), data.reshape([1, 1, *data.shape]))


@operation
def atomic_add_ragged(
    TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: int = 0
) -> None:
    TMA.atomic_add(_place(batch_offset, batch_size, coords, ragged_dim), data.reshape([1, 1, *data.shape]))
