"""What the runtime asks of a GPU vendor's driver."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.binary import Binary
from treadle.launching import TensorMap
from treadle.options import Options
from treadle.runtime.errors import DriverError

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

    library: ctypes.CDLL

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise DriverError(f"{name}: {self.describe(status)}")

    def ask(self, name: str, *arguments: object) -> int:
        answer = ctypes.c_int()
        self.call(name, ctypes.byref(answer), *arguments)
        return answer.value

    @abstractmethod
    def describe(self, status: int) -> str: ...

    @abstractmethod
    def device(self, ordinal: int) -> Device: ...

    @abstractmethod
    def ordinal_of(self, address: int) -> int:
        """The device that holds this memory."""

    @abstractmethod
    def load(self, binary: Binary, device: Device) -> int:
        """The handle of the binary's entry, which stays loaded."""

    @abstractmethod
    def starter(
        self, function: int, options: Options, geometry: Geometry, parameters: Sequence[int]
    ) -> Callable[[], int]:
        """A call that launches `function` with whatever is then in `geometry` and at the parameters' addresses.

        It returns the driver's status, which is 0 for success. This is the hot path.
        """

    @abstractmethod
    def recover(self, status: int, start: Callable[[], int], device: Device, what: str) -> None:
        """After a failed launch: start it again if only this thread's state was at fault, else raise DriverError."""

    @abstractmethod
    def synchronize(self, device: Device) -> None: ...

    def reaches(self, address: int, device: Device) -> bool:
        """Whether kernels on `device` can use this memory of another device's."""
        return False

    def encode(self, tensor_map: TensorMap, device: Device) -> bytes:
        """The copy engine's form of a tensor map, for a vendor whose binaries have them."""
        raise NotImplementedError
