"""Where a launch runs: the device and the stream that its arrays call for."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.runtime import drivers
from treadle.runtime.drivers import Device
from treadle.runtime.errors import ArgumentError
from treadle.runtime.launch.arrays import Array
from treadle.runtime.targets import default_device

_DEFAULT_STREAM = {0, 1}  # it has both names


def device_for(arrays: Sequence[Array]) -> Device | None:
    """The GPU on which these arguments are to be used, or None for the CPU."""
    on_gpu = [array for array in arrays if array.place == "gpu"]
    on_host = [array for array in arrays if array.place == "cpu"]
    if not on_gpu:
        return None if on_host else default_device()
    if any(array.address and not (array.from_torch and array.owner.is_pinned()) for array in on_host):
        raise ArgumentError("some arguments are on the GPU, and others in host memory that is not pinned")
    driver = drivers.gpu()
    homes = {array.address: _ordinal_of(array) for array in on_gpu if array.address}
    if any(array.from_torch for array in on_gpu):
        device = drivers.device(drivers.current_device())
    else:
        device = drivers.device(next(iter(homes.values()), 0))
    for address, home in homes.items():
        if home != device.ordinal and not driver.reaches(address, device):
            raise ArgumentError(
                f"an argument is on GPU {home}, which GPU {device.ordinal} cannot reach: "
                f"move it, or launch inside `with torch.cuda.device({home}):`"
            )
    return device


def has_meta(arrays: Sequence[Array]) -> bool:
    """Whether one has a shape but no memory, so that the kernel can be compiled for it, but cannot run."""
    return any(array.place == "meta" for array in arrays)


def _ordinal_of(array: Array) -> int:
    return array.ordinal if array.from_torch else drivers.gpu().ordinal_of(array.address)


def stream_for(arrays: Sequence[Array], device: Device) -> int:
    """torch's current stream, unless only other libraries' arrays are passed, and they name their own."""
    theirs = {array.stream for array in arrays if array.stream is not None}
    if len(theirs) == 1 and not any(array.from_torch for array in arrays):
        return theirs.pop()
    stream = drivers.current_stream(device.ordinal)
    ours = {stream} if stream else _DEFAULT_STREAM
    if theirs - ours:
        drivers.gpu().synchronize(device)
    return stream
