"""AMD's HIP runtime, 6.0 or newer, through ctypes. It is the one that torch's ROCm build uses, where there is one."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_void_p
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from treadle.abi.binary import Binary
from treadle.abi.options import Options
from treadle.runtime.drivers.base import Device, Driver, Geometry
from treadle.runtime.errors import DriverError
from treadle.targets.amd.object.assembler import assemble

# Numbers from hip_runtime_api.h.
_DEVICE_ATTRIBUTES = {
    "sms": 63, "shared_bytes": 74, "registers": 71, "warp_size": 87,
    "clock_khz": 5, "memory_clock_khz": 60, "memory_bus_bits": 59,
}  # fmt: skip
_MAX_THREADS, _DEVICE_ORDINAL = 0, 9
_INVALID_DEVICE, _INVALID_HANDLE = 101, 400


class _Properties(ctypes.Structure):
    """hipDeviceProp_tR0600."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("before", ctypes.c_uint64 * 113),
        ("architecture", ctypes.c_char * 256),  # such as "gfx942:sramecc+:xnack-"
        ("after", ctypes.c_uint64 * 7),
    )


def _open() -> ctypes.CDLL:
    """torch's own copy comes first: another would know neither its memory nor its streams.

    A library that is already loaded answers to its versioned name, wherever it came from.
    """
    torch = find_spec("torch")
    bundled = [str(Path(torch.origin).with_name("lib") / "libamdhip64.so")] if torch and torch.origin else []
    for name in (*bundled, "libamdhip64.so.7", "libamdhip64.so.6"):
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise DriverError("libamdhip64.so was not found: for an AMD GPU, install torch's ROCm build, or ROCm 6 or newer")


class HipDriver(Driver):
    memory_calls = "hipMalloc", "hipMemcpyHtoD", "hipMemcpyDtoH", "hipFree"
    copy_call = "hipMemcpyDtoD"
    unload_call = "hipModuleUnload"

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        super().__init__(library or _open())
        self.library.hipGetErrorString.restype = c_char_p
        self.call("hipInit", 0)
        if not self.ask("hipGetDeviceCount"):
            raise DriverError("HIP finds no GPU")

    def describe(self, status: int) -> str:
        self.library.hipGetLastError()  # or torch would report this error again, as its own
        return f"{self.library.hipGetErrorString(status).decode()} (HIP error {status})"

    def device(self, ordinal: int) -> Device:
        properties = _Properties()
        self.call("hipGetDevicePropertiesR0600", byref(properties), ordinal)
        facts = {fact: self.ask("hipDeviceGetAttribute", at, ordinal) for fact, at in _DEVICE_ATTRIBUTES.items()}
        target, _, _features = properties.architecture.decode().partition(":")
        return Device(ordinal, properties.name.decode(), target, **facts)

    def ordinal_of(self, address: int) -> int:
        return self.ask("hipPointerGetAttribute", _DEVICE_ORDINAL, c_void_p(address))

    def reaches(self, address: int, device: Device) -> bool:
        return bool(self.ask("hipDeviceCanAccessPeer", device.ordinal, self.ordinal_of(address)))

    @contextmanager
    def on(self, device: Device) -> Iterator[None]:
        previous = self.ask("hipGetDevice")
        self.call("hipSetDevice", device.ordinal)
        try:
            yield
        finally:
            self.library.hipSetDevice(previous)

    def image_for(self, binary: Binary, device: Device) -> bytes:
        if binary.target != device.target:
            raise DriverError(f"{binary.name} is compiled for {binary.target}, and {device.name} is {device.target}")
        return binary.image or assemble(binary.assembly, binary.target)

    def load_entry(self, image: bytes, name: str) -> tuple[int, int]:
        module, function = c_void_p(), c_void_p()
        self.call("hipModuleLoadData", byref(module), image)
        self.call("hipModuleGetFunction", byref(function), module, name.encode())
        return module.value or 0, function.value or 0

    def prepare(self, function: int, shared_bytes: int) -> int:
        return self.ask("hipFuncGetAttribute", _MAX_THREADS, c_void_p(function))

    def starter(
        self, function: int, options: Options, geometry: Geometry, parameters: Sequence[int]
    ) -> Callable[[], int]:
        # HIP takes the geometry by value. These are views of the fields, so each call passes what they then hold.
        sizes = [ctypes.c_uint.from_buffer(geometry, 4 * position) for position in range(7)]
        stream = c_void_p.from_buffer(geometry, Geometry.stream.offset)
        arguments = c_void_p(function), *sizes, stream, (c_void_p * len(parameters))(*parameters)
        if options.launch_cooperative_grid:
            return partial(self.library.hipModuleLaunchCooperativeKernel, *arguments)
        return partial(self.library.hipModuleLaunchKernel, *arguments, None)

    def is_wrong_device(self, status: int) -> bool:
        self.library.hipGetLastError()  # as in `describe`
        return status in (_INVALID_DEVICE, _INVALID_HANDLE)

    def synchronize(self, device: Device) -> None:
        with self.on(device):
            self.call("hipDeviceSynchronize")
