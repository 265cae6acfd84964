"""Other libraries' arrays, each reduced to an address, an element type and the storage around it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from types import BuiltinMethodType
from typing import Any, NamedTuple

import numpy as np

import treadle.language as tl
from treadle.runtime.errors import ArgumentError
from treadle.runtime.launch import dlpack
from treadle.runtime.launch.type_names import element_type

_PLAIN_TENSORS = {"torch", "torch.nn.parameter"}  # the modules of Tensor and Parameter
_END_OF_MEMORY = 1 << 64
_FIRST_PAGE = 4096  # bytes, in which no system puts data
_META_STORAGES, _META_SPACING = 2**21 - 9, 1 << 41


@dataclass(slots=True)
class Array:
    address: int
    dtype: tl.dtype
    place: str | None  # "cpu", "gpu" or "meta"; None for a bare address, which goes with any
    start: int = 0  # the storage that the array lies in: all of memory, unless more is known
    end: int = _END_OF_MEMORY
    owner: Any = None  # keeps the memory alive
    from_torch: bool = False
    stream: int | None = None  # where the array's maker has queued work on it
    read_only: bool = False
    ordinal: int = -1  # of the GPU that holds a torch tensor

    @property
    def has_known_storage(self) -> bool:
        return self.end < _END_OF_MEMORY

    @property
    def is_placeholder(self) -> bool:
        """Whether it stands for a tensor in a warm-up: all that its address tells is an alignment."""
        return self.place is None and self.address < _FIRST_PAGE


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
    if isinstance(tensor, TensorWrapper) and dtype == base.dtype:
        return base
    return TensorWrapper(base, dtype)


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
    shape = tensor.shape if address else (0,)
    return _span(address, shape, [size * stride for stride in tensor.stride()], size)


def _storage_around(address: int, tensor: Any) -> tuple[int, int] | None:
    try:  # `suppress` would take longer than all the rest
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        end = start + storage.nbytes()
    except RuntimeError:
        start = end = 0
    if start and start <= address < end:
        return start, end
    wrapped = tensor_behind(tensor, address)
    return None if wrapped is None else _storage_around(address, wrapped.tensor)


def holds(tensor: Any, address: int) -> bool:
    """Whether the address lies in the storage of this torch tensor."""
    return _storage_around(address, tensor) is not None


class Wrapped(NamedTuple):
    tensor: Any
    attribute: str  # of the object that wraps it
    by_method: bool  # whether that attribute is one of the tensor's methods, and not the tensor itself


def tensor_behind(wrapper: Any, address: int) -> Wrapped | None:
    """Of the torch tensors that an object keeps, or has methods of, one whose storage holds this address."""
    for attribute, kept in getattr(wrapper, "__dict__", {}).items():
        by_method = isinstance(kept, BuiltinMethodType)
        tensor = kept.__self__ if by_method else kept
        if tensor is not wrapper and is_tensor_class(type(tensor)) and holds(tensor, address):
            return Wrapped(tensor, attribute, by_method)
    return None


def is_bare_pointer(value: Any) -> bool:
    """Whether it tells an address and a type, which is all that Triton asks of a tensor."""
    return hasattr(value, "data_ptr") and hasattr(value, "dtype")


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
    if is_bare_pointer(value) and (wrapped := tensor_behind(value, value.data_ptr())):
        return replace(_from_torch(wrapped.tensor), address=value.data_ptr(), dtype=element_type(value.dtype))
    # DLPack knows more types, but only the CUDA interface tells on which stream the array's library is working.
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface and (interface.get("stream") or not hasattr(value, "__dlpack__")):
        return _from_cuda_interface(value, interface)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    if is_bare_pointer(value):
        return Array(value.data_ptr(), element_type(value.dtype), None, owner=value)
    return None


def _from_torch(tensor: Any) -> Array:
    if tensor.is_meta:
        return _from_meta(tensor)
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"a kernel cannot reach a tensor on the device {tensor.device}")
    place = "gpu" if tensor.is_cuda else "cpu"
    try:
        address, (start, end) = tensor.data_ptr(), storage_of(tensor)
    except RuntimeError as error:  # as for a sparse tensor
        raise ArgumentError(f"a kernel cannot take this {type(tensor).__name__}: {error}") from None
    dtype = element_type(tensor.dtype)
    return Array(address, dtype, place, start, end, tensor, from_torch=True, ordinal=tensor.get_device())


def _from_meta(tensor: Any) -> Array:
    """Its storage gets an address that is made up, aligned as torch's are, and terabytes from any other."""
    storage = tensor.untyped_storage()
    start = (1 + storage._cdata // 16 % _META_STORAGES) * _META_SPACING
    address = start + tensor.storage_offset() * tensor.element_size()
    return Array(address, element_type(tensor.dtype), "meta", start, start + storage.nbytes(), tensor, from_torch=True)


def _span(address: int, shape: Any, strides: Any, element_bytes: int) -> tuple[int, int]:
    """The least range of addresses that holds a view. `strides` are in bytes, or None if it is dense."""
    if strides is None or 0 in shape:
        return address, address + int(np.prod(shape, dtype=np.int64)) * element_bytes
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    backward = sum(reach for reach in reaches if reach < 0)
    forward = sum(reach for reach in reaches if reach > 0)
    return address + backward, address + forward + element_bytes


def _from_numpy(array: np.ndarray[Any, Any]) -> Array:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    start, end = _span(whole.ctypes.data, whole.shape, whole.strides, whole.itemsize)
    dtype = element_type(array.dtype)
    return Array(array.ctypes.data, dtype, "cpu", start, end, array, read_only=not array.flags.writeable)


def _from_cuda_interface(value: Any, interface: dict[str, Any]) -> Array:
    is_opaque = "V" in interface["typestr"]  # as bfloat16 is, which the interface cannot spell
    dtype = element_type(value.dtype if is_opaque else np.dtype(interface["typestr"]))
    address, read_only = interface["data"]
    start, end = _span(address, interface["shape"], interface.get("strides"), dtype.ir.bytes)
    return Array(address, dtype, "gpu", start, end, value, stream=interface.get("stream"), read_only=read_only)


def _from_dlpack(value: Any) -> Array:
    capsule, address, dtype, place, shape, strides, read_only = dlpack.exported(value)
    start, end = _span(address, shape, strides, dtype.ir.bytes)
    stream = 0 if place == "gpu" else None
    return Array(address, dtype, place, start, end, capsule, stream=stream, read_only=read_only)
