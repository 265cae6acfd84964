"""A device's peak rates, from the figures that its driver gives."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from typing import Any

from treadle.runtime import driver
from treadle.runtime.launch.type_names import element_type


def get_dram_gbps(device: Any = None) -> float:
    facts = driver.active.utils.get_device_properties(device)
    return 2 * facts["mem_clock_rate"] * facts["mem_bus_width"] / 8e6


def get_max_tensorcore_tflops(dtype: Any, clock_rate: float, device: Any = None) -> float:
    """By the rates of Ampere, as in Triton. `clock_rate` is in kHz."""
    return _tflops(4096, dtype, clock_rate, device)


def get_max_simd_tflops(dtype: Any, clock_rate: float, device: Any = None) -> float:
    return _tflops(512, dtype, clock_rate, device)


def _tflops(bytes_per_cycle: int, dtype: Any, clock_khz: float, device: Any) -> float:
    sms = driver.active.utils.get_device_properties(device)["multiprocessor_count"]
    return sms * bytes_per_cycle / element_type(dtype).ir.bytes * clock_khz / 1e9


def nvsmi(attrs: Sequence[str]) -> list[int]:
    """Integer readings of the first GPU from nvidia-smi, such as "clocks.max.sm"."""
    query = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(field) for field in subprocess.check_output(query, text=True).split(",")]
