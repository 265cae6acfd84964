"""Copies of the storage behind arrays, to be put back. All of it, since a kernel may write past a view's end."""

from __future__ import annotations

import ctypes
import sys
import weakref
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64
from typing import Any, Protocol

from treadle.errors import TreadleError
from treadle.runtime import drivers
from treadle.runtime.drivers import Device
from treadle.runtime.errors import DriverError
from treadle.runtime.launch.arrays import Array


class CannotRestore(TreadleError):
    """What a kernel is about to write could not be put back. The text is a clause about the kernel."""


class Snapshot(Protocol):
    def restore(self) -> None: ...


def snapshot_of(array: Array, device: Device | None, name: str) -> Snapshot:
    """`device` is where the kernel runs, and `name` is the array's parameter."""
    if not array.has_known_storage:
        raise CannotRestore(f"it changes `{name}` in place, whose size is not known")
    # Work on other streams may be filling other parts of the storage, and putting those back would undo it.
    _synchronize(device)
    try:
        if array.place != "gpu" or device is None:
            return _OnHost(array, device)
        if (whole := storage_as_tensor(array)) is not None:
            return _ByTorch(whole)
        return _ByDriver(array, device)
    except (MemoryError, RuntimeError) as error:  # torch's and the driver's lack of memory are RuntimeErrors
        size = (array.end - array.start) / 2**20
        reason = str(error).partition(".")[0] or "out of memory"
        raise CannotRestore(
            f"it changes `{name}`, whose storage of {size:,.0f} MB cannot be copied: {reason}"
        ) from None


def storage_as_tensor(array: Array) -> Any:
    """The bytes of a torch tensor's own storage, or None. Autograd does not see what is done to them."""
    if array.from_torch:
        torch = sys.modules["torch"]
        with suppress(RuntimeError):  # a subclass that only wraps another tensor
            storage = array.owner.untyped_storage()
            if storage.data_ptr() == array.start:
                return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return None


def _synchronize(device: Device | None) -> None:
    if device:
        drivers.gpu().synchronize(device)


class _ByTorch:
    """In torch's memory, and in order with the launches on torch's stream."""

    def __init__(self, whole: Any) -> None:
        self.whole, self.copy = whole, whole.clone()

    def restore(self) -> None:
        self.whole.copy_(self.copy)


class _OnHost:
    """Of memory that the CPU can reach. A GPU may be using it too, if it is pinned or managed."""

    def __init__(self, array: Array, device: Device | None) -> None:
        self.array, self.device = array, device
        self.copy = ctypes.create_string_buffer(array.end - array.start)
        ctypes.memmove(self.copy, array.start, len(self.copy))

    def restore(self) -> None:
        if not self.array.read_only:  # no kernel has then changed it, and its pages may be protected
            _synchronize(self.device)
            ctypes.memmove(self.array.start, self.copy, len(self.copy))


class _ByDriver:
    """Of another library's memory on the GPU, whose streams we are not in order with."""

    def __init__(self, array: Array, device: Device) -> None:
        self.array, self.device, self.copy = array, device, c_uint64()
        driver = drivers.gpu()
        allocate, _, _, _ = driver.memory_calls
        with driver.on(device):
            driver.call(allocate, byref(self.copy), c_size_t(array.end - array.start))
        weakref.finalize(self, _free, self.copy, device)
        self._move(self.copy, c_uint64(array.start))

    def restore(self) -> None:
        _synchronize(self.device)
        self._move(c_uint64(self.array.start), self.copy)

    def _move(self, destination: c_uint64, source: c_uint64) -> None:
        driver = drivers.gpu()
        with driver.on(self.device):
            driver.call(driver.copy_call, destination, source, c_size_t(self.array.end - self.array.start))
        driver.synchronize(self.device)


def _free(address: c_uint64, device: Device) -> None:
    with suppress(DriverError):  # after a kernel's fault every call fails, and that fault is the one to report
        driver = drivers.gpu()
        _, _, _, free = driver.memory_calls
        with driver.on(device):
            driver.call(free, address)
