"""Other libraries' arrays, each reduced to an address, an element type and the storage around it."""

from __future__ import annotations

import ctypes
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

import treadle.language as tl
from treadle.runtime.errors import ArgumentError

_SPELLINGS = {
    tl.int1: "bool u1", tl.int32: "int", tl.float16: "half", tl.float32: "float", tl.float64: "double",
    tl.float8e4nv: "float8_e4m3fn", tl.float8e5: "float8_e5m2",
    tl.float8e4b8: "float8_e4m3fnuz", tl.float8e5b16: "float8_e5m2fnuz",
}  # fmt: skip
_BY_SPELLING = {
    name: dtype
    for dtype in map(tl.dtype, tl.dtype.FP_TYPES + tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES)
    for name in (dtype.name, dtype.codegen_name(), dtype.ir.name, *_SPELLINGS.get(dtype, "").split())
}

_PLAIN_TENSORS = {"torch", "torch.nn.parameter"}  # the modules of Tensor and Parameter


def type_spelled(text: str) -> tl.dtype | None:
    """A type as torch, NumPy, the tile language or a signature ("*fp16", "*ki32", "const float*") writes it."""
    if pointer := re.fullmatch(r"(const[ _])?(?:pointer<(.*)>|\*(k?)(.*)|(.*)\*)", text.strip()):
        pointee = type_spelled(pointer[2] or pointer[4] or pointer[5] or "")
        return pointee and tl.pointer_type(pointee, const=bool(pointer[1] or pointer[3]))
    return _BY_SPELLING.get(text.strip().rpartition(".")[2].removesuffix("_t"))


@cache
def element_type(dtype: object) -> tl.dtype:
    if found := type_spelled(getattr(dtype, "__name__", None) or str(dtype)):
        return found
    raise ArgumentError(f"a kernel cannot take elements of type {dtype}")


@dataclass(slots=True)
class Array:
    address: int
    dtype: tl.dtype
    place: str | None  # "cpu" or "gpu"; None for a bare address, which goes with either
    start: int = 0  # the storage that the array lies in: all of memory, unless more is known
    end: int = 1 << 64
    owner: Any = None  # keeps the memory alive
    from_torch: bool = False
    stream: int | None = None  # where the array's maker has queued work on it
    read_only: bool = False
    ordinal: int = -1  # of the GPU that holds a torch tensor


class MockTensor:
    """Stands for a well-aligned tensor in `kernel.warmup(...)`."""

    def __init__(self, dtype: Any, shape: list[int] | None = None) -> None:
        self.dtype, self.shape = dtype, shape or [1]

    @staticmethod
    def wrap_dtype(argument: Any) -> Any:
        torch = sys.modules.get("torch")
        return MockTensor(argument) if torch and isinstance(argument, torch.dtype) else argument

    def data_ptr(self) -> int:
        return 0

    def stride(self) -> tuple[int, ...]:
        return tuple(int(np.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape)))


class TensorWrapper:
    """A tensor whose bits a kernel reads as another type."""

    def __init__(self, base: Any, dtype: Any) -> None:
        self.base, self.dtype = base, dtype

    def __getattr__(self, name: str) -> Any:
        if name == "base":  # not set yet, as during a copy
            raise AttributeError(name)
        found = getattr(self.base, name)
        if name in ("cpu", "clone", "to", "new_empty"):
            return lambda *args, **kwargs: TensorWrapper(found(*args, **kwargs), self.dtype)
        return found

    def copy_(self, other: TensorWrapper) -> None:
        self.base.copy_(other.base)

    def __str__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base})"


def reinterpret(tensor: Any, dtype: Any) -> Any:
    base = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if as_array(base) is None:
        raise ArgumentError(f"only an array can be reinterpreted, not {type(tensor).__name__}")
    return base if base is not tensor and dtype == base.dtype else TensorWrapper(base, dtype)


def is_tensor_class(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def storage_of(owner: Any) -> tuple[int, int]:
    """The bytes that a kernel may reach through an Array or a torch tensor: it can index past the end of a view."""
    kind = owner.__class__
    if kind is Array:
        return owner.start, owner.end
    if kind.__module__ not in _PLAIN_TENSORS:
        return _storage_of_subclass(owner)
    storage = owner.untyped_storage()
    start = storage.data_ptr()
    return start, start + storage.nbytes()


def _storage_of_subclass(tensor: Any) -> tuple[int, int]:
    """A subclass may have no storage of its own, and give the address of a tensor that it wraps."""
    address = tensor.data_ptr()
    if holder := _storage_around(address, tensor):
        return holder
    size = tensor.element_size()
    return _span(address, tensor.shape if address else (0,), [size * stride for stride in tensor.stride()], size)


def _storage_around(address: int, tensor: Any) -> tuple[int, int] | None:
    with suppress(RuntimeError):
        storage = tensor.untyped_storage()
        if (start := storage.data_ptr()) <= address < start + storage.nbytes() and start:
            return start, start + storage.nbytes()
    for inner in vars(tensor).values():
        if inner is not tensor and is_tensor_class(type(inner)) and (holder := _storage_around(address, inner)):
            return holder
    return None


def as_array(value: Any) -> Array | None:
    """None if `value` is no kind of array."""
    if is_tensor_class(type(value)):
        return _from_torch(value)
    if isinstance(value, np.ndarray):
        return _from_numpy(value)
    if isinstance(value, TensorWrapper):
        if array := as_array(value.base):
            array.dtype = element_type(value.dtype)
        return array
    # DLPack knows more types, but only the CUDA interface tells on which stream the array's library is working.
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface and (interface.get("stream") or not hasattr(value, "__dlpack__")):
        return _from_cuda_interface(value, interface)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):
        return Array(value.data_ptr(), element_type(value.dtype), None, owner=value)
    return None


def _from_torch(tensor: Any) -> Array:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"a kernel cannot reach a tensor on the device {tensor.device}")
    place = "gpu" if tensor.is_cuda else "cpu"
    try:
        address, (start, end) = tensor.data_ptr(), storage_of(tensor)
    except RuntimeError as error:  # as for a sparse tensor
        raise ArgumentError(f"a kernel cannot take this {type(tensor).__name__}: {error}") from None
    dtype = element_type(tensor.dtype)
    return Array(address, dtype, place, start, end, tensor, from_torch=True, ordinal=tensor.get_device())


def _span(address: int, shape: Any, strides: Any, element_bytes: int) -> tuple[int, int]:
    """The least range of addresses that holds a view. `strides` are in bytes, or None if it is dense."""
    if strides is None or 0 in shape:
        return address, address + int(np.prod(shape, dtype=np.int64)) * element_bytes
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return address + sum(r for r in reaches if r < 0), address + sum(r for r in reaches if r > 0) + element_bytes


def _from_numpy(array: np.ndarray[Any, Any]) -> Array:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    start, end = _span(whole.ctypes.data, whole.shape, whole.strides, whole.itemsize)
    dtype = element_type(array.dtype)
    return Array(array.ctypes.data, dtype, "cpu", start, end, array, read_only=not array.flags.writeable)


def _from_cuda_interface(value: Any, interface: dict[str, Any]) -> Array:
    dtype = element_type(value.dtype if "V" in interface["typestr"] else np.dtype(interface["typestr"]))
    address, read_only = interface["data"]
    start, end = _span(address, interface["shape"], interface.get("strides"), dtype.ir.bytes)
    return Array(address, dtype, "gpu", start, end, value, stream=interface.get("stream"), read_only=read_only)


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


_DLPACK_READ_ONLY, _DLPACK_COPIED = 1, 2
_DLPACK_TYPES = {
    0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool",
    10: "e4m3", 11: "e4m3fnuz", 12: "e5m2", 13: "e5m2fnuz",
}  # fmt: skip
_DLPACK_PLACES = {1: "cpu", 2: "gpu", 3: None, 10: "gpu", 11: None, 13: "gpu"}  # 3 and 11 are pinned, 13 managed
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


def _exported(value: Any) -> tuple[object, _DLTensor, bool]:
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
    return capsule, managed.tensor, bool(managed.flags & (_DLPACK_READ_ONLY | _DLPACK_COPIED))


def _from_dlpack(value: Any) -> Array:
    capsule, tensor, read_only = _exported(value)
    if tensor.device_type not in _DLPACK_PLACES or tensor.code not in _DLPACK_TYPES or tensor.lanes != 1:
        raise ArgumentError(f"a kernel cannot take this {type(value).__name__}: unknown device or element type")
    dtype, place = element_type(_DLPACK_TYPES[tensor.code].format(tensor.bits)), _DLPACK_PLACES[tensor.device_type]
    address = tensor.data + tensor.byte_offset
    strides = [stride * dtype.ir.bytes for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
    start, end = _span(address, tensor.shape[: tensor.ndim], strides, dtype.ir.bytes)
    stream = 0 if place == "gpu" else None
    return Array(address, dtype, place, start, end, capsule, stream=stream, read_only=read_only)
