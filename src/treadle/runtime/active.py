"""`triton.runtime.driver`: what libraries ask about the device. With no GPU, it answers for the CPU."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from treadle.language import target_info
from treadle.runtime import drivers, targets
from treadle.runtime.targets import GPUTarget
from treadle.runtime.tuning import timing
from treadle.targets import target_named

_SMS_OF_AN_H100 = 132


class Utilities:
    def get_device_properties(self, device: Any = None) -> dict[str, int]:
        if targets.default_device():
            ordinal = getattr(device, "index", device)  # of a torch device
            chip = drivers.device(drivers.current_device() if ordinal is None else ordinal)
        else:
            # Libraries then choose their tiles as for the simulated chip, or for an H100.
            machine = target_named(targets.target_for(None).replace("cpu", "sm90")).machine
            limits = machine.shared_per_block, machine.registers_per_sm, machine.lanes
            chip = drivers.Device(0, machine.name, machine.name, _SMS_OF_AN_H100, *limits)
        return {
            "max_shared_mem": chip.shared_bytes,
            "max_num_regs": chip.registers,
            "multiprocessor_count": chip.sms,
            "warpSize": chip.warp_size,
            "sm_clock_rate": chip.clock_khz,
            "mem_clock_rate": chip.memory_clock_khz,
            "mem_bus_width": chip.memory_bus_bits,
        }


class ActiveDriver:
    """One class serves every back end, since each launch goes where its arguments are."""

    utils = Utilities()

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        device = targets.default_device()
        if device is None:  # a simulated GPU, too: libraries take the back end for the name of a torch device
            return GPUTarget.named(targets.target_for(None))._replace(backend="cpu")
        return GPUTarget.named(targets.target_for(device))

    def get_current_device(self) -> int:
        return drivers.current_device()

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return drivers.current_stream(drivers.current_device() if device is None else device)

    def get_active_torch_device(self) -> Any:
        device, torch = targets.default_device(), sys.modules["torch"]
        return torch.device("cuda", device.ordinal) if device else torch.device("cpu")

    def get_device_interface(self) -> Any:
        return getattr(sys.modules["torch"], self.get_active_torch_device().type)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        arch = self.get_current_target().arch
        return divmod(arch, 10) if isinstance(arch, int) else (0, 0)

    def get_benchmarker(self) -> Callable[..., Any]:
        return timing.do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        """A buffer several times the size of any L2 cache."""
        torch = sys.modules["torch"]
        return torch.empty(64 << 20, dtype=torch.int32, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()


class DriverConfig:
    def __init__(self) -> None:
        self.default = self.active = ActiveDriver()

    def set_active(self, driver: ActiveDriver) -> None:
        self.active = driver

    def reset_active(self) -> None:
        self.active = self.default


driver = DriverConfig()
target_info.host_target = lambda: driver.active.get_current_target()
