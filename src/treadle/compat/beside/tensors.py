"""Any library's memory as torch tensors, which is what Triton and its interpreter take."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import treadle.language as tl
from treadle.errors import TreadleError
from treadle.runtime.launch.arrays import Array
from treadle.runtime.launch.type_names import type_spelled
from treadle.runtime.tuning.snapshots import storage_as_tensor


def torch() -> Any:
    try:
        return import_module("torch")
    except ImportError:
        raise TreadleError("Triton needs torch, which is not installed") from None


@cache
def torch_type(dtype: tl.dtype) -> Any:
    """None for the few types that torch lacks."""
    if dtype == tl.int1:  # torch has an `int1` too
        return torch().bool
    kinds = [kind for kind in vars(torch()).values() if isinstance(kind, torch().dtype)]
    return next((kind for kind in kinds if type_spelled(str(kind)) == dtype), None)


def bytes_at(start: int, end: int, on_gpu: bool) -> Any:
    """A tensor of bytes over this memory, which it does not own."""
    if not start or start == end:
        return torch().empty(0, dtype=torch().uint8, device="cuda" if on_gpu else "cpu")
    if not on_gpu:
        return torch().frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=torch().uint8)
    interface = {"shape": (end - start,), "typestr": "|u1", "data": (start, False), "version": 2}
    return torch().as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def storage_of(array: Array) -> Any:
    whole = storage_as_tensor(array)
    return bytes_at(array.start, array.end, array.place == "gpu") if whole is None else whole


def typed(memory: Any, dtype: tl.dtype) -> Any:
    """As many whole elements as these bytes hold. A type that torch lacks stays bytes."""
    size = dtype.ir.bytes
    whole = memory[: len(memory) // size * size]
    return whole.view(torch_type(dtype) or torch().uint8)


def tensor_at(array: Array, on_gpu: bool) -> Any:
    """One that starts where the array does."""
    carrier = torch_type(array.dtype) or torch().uint8
    if array.from_torch and (array.owner.data_ptr(), array.owner.dtype) == (array.address, carrier):
        return array.owner
    if on_gpu and not array.has_known_storage:  # perhaps a warm-up's placeholder; the compiler asks no more than this
        return SimpleNamespace(data_ptr=lambda: array.address, dtype=carrier, device="cuda", shape=())
    end = array.end if array.has_known_storage else array.address + array.dtype.ir.bytes
    if array.from_torch:
        return typed(storage_of(array)[array.address - array.start :], array.dtype)
    return typed(bytes_at(array.address, end, on_gpu), array.dtype)
