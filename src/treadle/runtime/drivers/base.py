"""What the runtime asks of a GPU vendor's driver."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from treadle.abi.binary import Binary
from treadle.abi.contract import TensorMap
from treadle.abi.options import Options
from treadle.errors import OutOfResources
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
    sms: int
    shared_bytes: int  # the most that one block may have
    registers: int  # of one block
    warp_size: int
    clock_khz: int = 0
    memory_clock_khz: int = 0
    memory_bus_bits: int = 0


@dataclass
class _Entry:
    module: int
    function: int
    max_threads: int  # of a block
    users: int = 0


class Driver(ABC):
    """One per process. Its constructor raises DriverError if the machine has no GPU of this vendor's."""

    memory_calls: tuple[str, str, str, str]  # to allocate, copy in, copy out and free; all vendors' take the same
    copy_call: str  # within a device
    unload_call: str

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self._entries: dict[tuple[int, str, int, bytes], _Entry] = {}
        self._guests: dict[tuple[int, int], int] = {}  # by a caller's context and a function, its twin in there

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise DriverError(f"{name}: {self.describe(status)}")

    def ask(self, name: str, *arguments: object) -> int:
        answer = ctypes.c_int()
        self.call(name, ctypes.byref(answer), *arguments)
        return answer.value

    def load(self, binary: Binary, device: Device) -> int:
        """The handle of the binary's entry.

        It stays until each caller has said `unload`. A program's own kernels never do, since a captured graph may
        still launch them. So equal binaries share one handle, and a kernel that is defined over and over costs
        nothing more.
        """
        if binary.shared_bytes > device.shared_bytes:
            raise OutOfResources(binary.shared_bytes, device.shared_bytes, "shared memory")
        image = self.image_for(binary, device)
        key = (device.ordinal, binary.name, binary.shared_bytes, image)  # which keeps the image: HIP may read it later
        if key not in self._entries:
            with self.on(device):
                self._entries.setdefault(key, self._loaded(image, binary))
        entry = self._entries[key]
        entry.users += 1
        if binary.threads > entry.max_threads:
            self.unload(entry.function, device)
            raise OutOfResources(binary.threads, entry.max_threads, "threads")
        return entry.function

    def _loaded(self, image: bytes, binary: Binary) -> _Entry:
        module, function = self.load_entry(image, binary.name)
        return _Entry(module, function, self.prepare(function, binary.shared_bytes))

    def unload(self, function: int, device: Device) -> None:
        """Undo one `load`. Its caller must launch the function no more, not even by a graph."""
        key, entry = next((key, entry) for key, entry in self._entries.copy().items() if entry.function == function)
        entry.users -= 1
        if not entry.users:
            del self._entries[key]
            self._guests = {(context, own): twin for (context, own), twin in self._guests.items() if own != function}
            self.synchronize(device)
            with self.on(device):
                self.call(self.unload_call, ctypes.c_void_p(entry.module))

    def start_again(self, start: Callable[[int], int], function: int, binary: Binary, device: Device) -> int:
        """After a launch has failed because this thread is not in the function's context. Gives the new status.

        `start` launches the function that it is given. A context that the caller has made on this device holds the
        caller's memory and streams, so the kernel comes to it.
        """
        context = self.callers_context(device)
        if context is None:
            with self.on(device):
                return start(function)
        if (context, function) not in self._guests:
            self._guests[context, function] = self._loaded(self.image_for(binary, device), binary).function
        return start(self._guests[context, function])

    def callers_context(self, device: Device) -> int | None:
        """A number for this thread's current context, if that is on `device` and is not the one that `on` enters."""
        return None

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
    def load_entry(self, image: bytes, name: str) -> tuple[int, int]:
        """Load an image on the current device, and give the handles of the module and of its function `name`."""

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
        """TMA's form of a tensor map, for a vendor whose binaries have them."""
        raise NotImplementedError
