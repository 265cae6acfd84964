"""Arrays on a GPU, without torch."""

from __future__ import annotations

from ctypes import byref, c_size_t, c_uint64, c_void_p

from treadle.runtime import drivers
from treadle.simulator.code import Array

_ALIGNMENT = 256


class DeviceArray:
    """A copy of a NumPy array, at the same offset from an aligned address."""

    def __init__(self, host: Array) -> None:
        self.driver, self.host, self.dtype, self.base = drivers.gpu(), host, host.dtype, c_uint64()
        allocate, copy_in, _, _ = self.driver.memory_calls
        with self.driver.on(drivers.device(0)):
            self.driver.call(allocate, byref(self.base), c_size_t(host.nbytes + _ALIGNMENT))
            self.address = c_uint64(self.base.value + host.ctypes.data % _ALIGNMENT)
            self.driver.call(copy_in, self.address, c_void_p(host.ctypes.data), c_size_t(host.nbytes))
        self.__cuda_array_interface__ = {
            "shape": host.shape,
            "typestr": f"|V{host.itemsize}",
            "data": (self.address.value, False),
            "version": 3,
        }

    def retrieve(self) -> None:
        """Copy it back into the NumPy array, and free it."""
        _, _, copy_out, free = self.driver.memory_calls
        with self.driver.on(drivers.device(0)):
            self.driver.call(copy_out, c_void_p(self.host.ctypes.data), self.address, c_size_t(self.host.nbytes))
            self.driver.call(free, self.base)
