"""Reads what an object's `__dlpack__` exports, by the layouts of dlpack.h."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import treadle.language as tl
from treadle.runtime.errors import ArgumentError
from treadle.runtime.launch.type_names import element_type


class Exported(NamedTuple):
    capsule: object  # which keeps the memory alive
    address: int
    dtype: tl.dtype
    place: str | None  # "cpu" or "gpu"; None where both can reach it
    shape: list[int]
    strides: list[int] | None  # in bytes; None if it is dense
    read_only: bool


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_READ_ONLY, _COPIED = 1, 2
_TYPES = {
    0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool",
    10: "e4m3", 11: "e4m3fnuz", 12: "e5m2", 13: "e5m2fnuz",
}  # fmt: skip
_PLACES = {1: "cpu", 2: "gpu", 3: None, 10: "gpu", 11: None, 13: "gpu"}  # 3 and 11 are pinned, 13 managed
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


def _opened(value: Any) -> tuple[object, _DLTensor, bool]:
    """A capsule, the tensor in it, and whether a kernel must not write to that.

    With no stream named, the maker orders its work before the default stream. The capsule is only borrowed, so its
    own destructor frees it.
    """
    try:
        capsule = value.__dlpack__(max_version=(1, 0))  # no earlier version can carry a read-only array
    except TypeError:  # the standard's way to tell a maker from before 1.0
        capsule = value.__dlpack__()
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return capsule, _DLTensor.from_address(_capsule_pointer(capsule, name)), False
    managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise ArgumentError(f"this {type(value).__name__} has DLPack {managed.major}, and treadle reads version 1")
    # What a kernel wrote to a copy would be lost.
    return capsule, managed.tensor, bool(managed.flags & (_READ_ONLY | _COPIED))


def exported(value: Any) -> Exported:
    capsule, tensor, read_only = _opened(value)
    if tensor.device_type not in _PLACES or tensor.code not in _TYPES or tensor.lanes != 1:
        raise ArgumentError(f"a kernel cannot take this {type(value).__name__}: unknown device or element type")
    dtype = element_type(_TYPES[tensor.code].format(tensor.bits))
    address = tensor.data + tensor.byte_offset
    strides = None
    if tensor.strides:
        strides = [stride * dtype.ir.bytes for stride in tensor.strides[: tensor.ndim]]
    place = _PLACES[tensor.device_type]
    return Exported(capsule, address, dtype, place, tensor.shape[: tensor.ndim], strides, read_only)
