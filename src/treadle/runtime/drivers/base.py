"""What the runtime asks of a GPU vendor's driver."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from treadle.binary import Binary
from treadle.errors import OutOfResources
from treadle.launching import TensorMap
from treadle.options import Options
from treadle.runtime.errors import DriverError

AFTER_A_FORK = "a GPU that was in use before a fork cannot be used after it: start processes with the method 'spawn'"

GEOMETRY = "7IP"
"""A launch's geometry in `struct`'s notation: the grid (3), the block (3), bytes of shared memory, the stream."""


class Geometry(ctypes.Structure):
    """GEOMETRY, followed by a list of launch attributes. CUDA and HIP lay these out alike."""

    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Device(NamedTuple):
    ordinal: int
    name: str
    target: str  # such as "sm90"
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    registers: int  # of one block
    warp_size: int
    clock_khz: int = 0
    memory_clock_khz: int = 0
    memory_bus_bits: int = 0


class Driver(ABC):
    """One per process. Its constructor raises DriverError if the machine has no GPU of this vendor's."""

    memory_calls: tuple[str, str, str, str]  # to allocate, copy in, copy out and free; all vendors' take the same

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self._entries: dict[tuple[int, str, int, bytes], tuple[int, int]] = {}

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise DriverError(f"{name}: {self.describe(status)}")

    def ask(self, name: str, *arguments: object) -> int:
        answer = ctypes.c_int()
        self.call(name, ctypes.byref(answer), *arguments)
        return answer.value

    def load(self, binary: Binary, device: Device) -> int:
        """The handle of the binary's entry.

        It is never unloaded, since a captured graph may still launch it, and nothing tells us when none can. So
        equal binaries share one, and a kernel that is defined over and over costs nothing more.
        """
        if binary.shared_bytes > device.shared_bytes:
            raise OutOfResources(binary.shared_bytes, device.shared_bytes, "shared memory")
        image = self.image_for(binary, device)
        key = (device.ordinal, binary.name, binary.shared_bytes, image)  # which keeps the image: HIP may read it later
        if key not in self._entries:
            with self.on(device):
                function = self.load_entry(image, binary.name)
                self._entries.setdefault(key, (function, self.prepare(function, binary.shared_bytes)))
        function, most_threads = self._entries[key]
        if binary.threads > most_threads:
            raise OutOfResources(binary.threads, most_threads, "threads")
        return function

    def recover(self, status: int, start: Callable[[], int], device: Device, what: str) -> None:
        """After a failed launch: start it again if only this thread's current device was at fault, or else raise."""
        if self.is_wrong_device(status):
            with self.on(device):
                status = start()
        if status:
            raise DriverError(f"cannot launch {what}: {self.describe(status)}")

    @abstractmethod
    def describe(self, status: int) -> str: ...

    @abstractmethod
    def device(self, ordinal: int) -> Device: ...

    @abstractmethod
    def ordinal_of(self, address: int) -> int:
        """The device that holds this memory."""

    @abstractmethod
    def on(self, device: Device) -> AbstractContextManager[None]:
        """Inside, `device` is this thread's current one."""

    @abstractmethod
    def image_for(self, binary: Binary, device: Device) -> bytes:
        """The binary's code as this device can load it."""

    @abstractmethod
    def load_entry(self, image: bytes, name: str) -> int:
        """Load an image on the current device, and give the handle of its function `name`."""

    @abstractmethod
    def prepare(self, function: int, shared_bytes: int) -> int:
        """Let a function have this much shared memory, and give the most threads that its blocks may have."""

    @abstractmethod
    def starter(
        self, function: int, options: Options, geometry: Geometry, parameters: Sequence[int]
    ) -> Callable[[], int]:
        """A call that launches `function` with whatever is then in `geometry` and at the parameters' addresses.

        It returns the driver's status, which is 0 for success. This is the hot path.
        """

    @abstractmethod
    def is_wrong_device(self, status: int) -> bool:
        """Whether a launch failed because its device is not this thread's current one."""

    @abstractmethod
    def synchronize(self, device: Device) -> None: ...

    @abstractmethod
    def reaches(self, address: int, device: Device) -> bool:
        """Whether kernels on `device` can use this memory of another device's."""

    def encode(self, tensor_map: TensorMap, device: Device) -> bytes:
        """The copy engine's form of a tensor map, for a vendor whose binaries have them."""
        raise NotImplementedError
