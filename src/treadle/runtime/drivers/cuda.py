"""NVIDIA's driver, through ctypes, which costs less for each launch than any binding."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p
from functools import partial

from treadle.abi.binary import Binary
from treadle.abi.contract import TensorMap
from treadle.abi.options import Options
from treadle.runtime.drivers.base import AFTER_A_FORK, Device, Driver, Geometry
from treadle.runtime.errors import DriverError
from treadle.targets.nvidia import assembler

# Numbers from cuda.h.
_DEVICE_ATTRIBUTES = {
    "sms": 16, "shared_bytes": 97, "registers": 12, "warp_size": 10,
    "clock_khz": 13, "memory_clock_khz": 36, "memory_bus_bits": 37,
}  # fmt: skip
_MAJOR, _MINOR = 75, 76
_MAX_THREADS, _MAX_DYNAMIC_SHARED = 0, 8
_DEVICE_POINTER, _DEVICE_ORDINAL = 3, 9
_COOPERATIVE, _PROGRAMMATIC_SERIALIZATION = 2, 6
_NOT_INITIALIZED, _INVALID_CONTEXT, _INVALID_HANDLE = 3, 201, 400
_UNSIGNED_OF_BYTES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVING, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_UNIT_STEPS = (c_uint32 * 5)(1, 1, 1, 1, 1)


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint64 * 8))


class CudaDriver(Driver):
    memory_calls = "cuMemAlloc_v2", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuMemFree_v2"
    copy_call = "cuMemcpyDtoD_v2"
    unload_call = "cuModuleUnload"

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        try:
            super().__init__(library or ctypes.CDLL("libcuda.so.1"))
        except OSError:
            raise DriverError("libcuda.so.1 was not found: install NVIDIA's driver, 550 or newer") from None
        if status := self.library.cuInit(0):
            message = f"cuInit: {self.describe(status)}"
            if status == _NOT_INITIALIZED:  # what a child gets if its parent has used CUDA, as through torch
                message += f": {AFTER_A_FORK}"
            raise DriverError(message)
        self.contexts: dict[int, c_void_p] = {}

    def describe(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return f"{(text.value or b'unknown error').decode()} (CUDA error {status})"

    def device(self, ordinal: int) -> Device:
        handle = self.ask("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), handle)
        major, minor = (self.ask("cuDeviceGetAttribute", number, handle) for number in (_MAJOR, _MINOR))
        facts = {fact: self.ask("cuDeviceGetAttribute", number, handle) for fact, number in _DEVICE_ATTRIBUTES.items()}
        return Device(ordinal, name.value.decode(), f"sm{major}{minor}", **facts)

    def ordinal_of(self, address: int) -> int:
        return self.ask("cuPointerGetAttribute", _DEVICE_ORDINAL, c_uint64(address))

    def reaches(self, address: int, device: Device) -> bool:
        with self.on(device):
            return not self.library.cuPointerGetAttribute(byref(c_uint64()), _DEVICE_POINTER, c_uint64(address))

    def context(self, device: Device) -> c_void_p:
        """The primary context, which torch and every other user of CUDA's runtime share."""
        if device.ordinal not in self.contexts:
            context = c_void_p()
            self.call("cuDevicePrimaryCtxRetain", byref(context), self.ask("cuDeviceGet", device.ordinal))
            self.contexts[device.ordinal] = context
        return self.contexts[device.ordinal]

    def callers_context(self, device: Device) -> int | None:
        current, number = c_void_p(), c_uint64()
        self.call("cuCtxGetCurrent", byref(current))
        if not current or current.value == self.context(device).value:
            return None
        if self.ask("cuCtxGetDevice") != self.ask("cuDeviceGet", device.ordinal):
            return None
        self.call("cuCtxGetId", current, byref(number))  # a later context may get this one's address, but not its id
        return number.value

    @contextmanager
    def on(self, device: Device) -> Iterator[None]:
        current = c_void_p()
        self.call("cuCtxGetCurrent", byref(current))
        # To CUDA's runtime, a thread with no context is on device 0. Saying so lets its next launches succeed at once.
        if not current and device.ordinal == 0:
            self.call("cuCtxSetCurrent", self.context(device))
        self.call("cuCtxPushCurrent_v2", self.context(device))
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def image_for(self, binary: Binary, device: Device) -> bytes:
        driver_major = self.ask("cuDriverGetVersion") // 1000
        if driver_major < 12:
            raise DriverError(f"this driver is for CUDA {driver_major}: install 550 or newer")
        found = assembler.version()
        if driver_major < assembler.release()[0]:
            advice = assembler.how_to_install()
            raise DriverError(f"this driver is for CUDA {driver_major}, and cannot load ptxas {found}'s code: {advice}")
        if binary.target == device.target and binary.image:
            return binary.image
        return assembler.assemble_for(binary.assembly, int(device.target.removeprefix("sm"))).image

    def load_entry(self, image: bytes, name: str) -> tuple[int, int]:
        module, function = c_void_p(), c_void_p()
        self.call("cuModuleLoadData", byref(module), image)
        self.call("cuModuleGetFunction", byref(function), module, name.encode())
        return module.value or 0, function.value or 0

    def prepare(self, function: int, shared_bytes: int) -> int:
        self.call("cuFuncSetAttribute", c_void_p(function), _MAX_DYNAMIC_SHARED, shared_bytes)
        return self.ask("cuFuncGetAttribute", _MAX_THREADS, c_void_p(function))

    def starter(
        self, function: int, options: Options, geometry: Geometry, parameters: Sequence[int]
    ) -> Callable[[], int]:
        switches = {_COOPERATIVE: options.launch_cooperative_grid, _PROGRAMMATIC_SERIALIZATION: options.launch_pdl}
        wanted = [number for number, is_on in switches.items() if is_on]
        if wanted:
            attributes = (_Attribute * len(wanted))(*(_Attribute(number, (1,)) for number in wanted))
            geometry.attributes = ctypes.cast(attributes, c_void_p)  # which also keeps them alive
            geometry.attribute_count = len(wanted)
        pointers = (c_void_p * len(parameters))(*parameters)
        # With no `argtypes`, and `byref` objects for arguments, ctypes has nothing to convert.
        handle = byref(ctypes.c_char.from_address(function))
        return partial(self.library.cuLaunchKernelEx, byref(geometry), handle, byref(pointers), None)

    def is_wrong_device(self, status: int) -> bool:
        return status in (_INVALID_CONTEXT, _INVALID_HANDLE)

    def synchronize(self, device: Device) -> None:
        if self.callers_context(device) is not None:
            self.call("cuCtxSynchronize")
        with self.on(device):
            self.call("cuCtxSynchronize")

    def encode(self, tensor_map: TensorMap, device: Device) -> bytes:
        address, element_bytes, extents, strides, box, swizzle_bytes = tensor_map
        room = ctypes.create_string_buffer(128 + 64)
        skip = -ctypes.addressof(room) % 64  # a map has 128 bytes, and is aligned to 64
        rank = len(extents)
        arguments = (
            byref(room, skip),
            _UNSIGNED_OF_BYTES[element_bytes],
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*extents),
            (c_uint64 * rank)(*strides),
            (c_uint32 * rank)(*box),
            _UNIT_STEPS,
            _NO_INTERLEAVING,
            _SWIZZLES[swizzle_bytes],
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        )
        if self.library.cuTensorMapEncodeTiled(*arguments):
            with self.on(device):  # a new thread has no context
                self.call("cuTensorMapEncodeTiled", *arguments)
        return room.raw[skip : skip + 128]
