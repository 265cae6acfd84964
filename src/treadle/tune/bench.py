"""Runs candidates on a launch's own arguments: to compare their outputs, and to time them."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Sequence
from random import Random
from typing import Any, cast

from treadle.errors import TreadleError
from treadle.runtime.compiled import CompiledKernel, Launch
from treadle.runtime.launch import accesses, arguments, placement
from treadle.runtime.tuning import trials
from treadle.runtime.tuning.snapshots import CannotRestore, snapshot_of, storage_as_tensor
from treadle.support.regions import reachable_regions

NO_ROOM = "there is no memory for copies of what it writes"
_POISON = 0xFF  # every float type reads this as a NaN
_CACHE_SIZED = 256 << 20  # bytes: several times any L2 cache
_REST_SECONDS = 0.03  # a GPU that has just worked hard runs slower


class Untunable(TreadleError):
    """A kernel cannot be run many times without the program seeing it."""


class Bench:
    """Made before the launch runs. Leaving it as a context puts back what the launch's tensors held."""

    def __init__(self, launch: Launch) -> None:
        self.grid, self.stream = launch.grid, launch.stream
        function, kinds = launch.kernel.specialization.function, launch.kernel.specialization.kinds
        self.arguments = launch.arguments
        self.leaves = arguments.all_leaves(self.arguments, kinds)
        self.device = placement.device_for(arguments.arrays_of(self.leaves))
        if reachable_regions(function, []):
            raise Untunable("it reads pointers from memory, so what it writes cannot be put back")
        if any(op.opcode == "print" for op in function.walk()):
            raise Untunable("it prints, and would do so for every trial")
        written = arguments.arrays_of(self.leaves[at] for at in accesses.written(function))
        self.outputs = {array.start: storage_as_tensor(array) for array in written}
        if any(whole is None for whole in self.outputs.values()) or "torch" not in sys.modules:
            raise Untunable("only torch tensors can be saved and put back, and it writes to something else")
        self.torch: Any = sys.modules["torch"]
        if self.device and self.torch.cuda.is_current_stream_capturing():
            raise Untunable("its first launch is inside a graph's capture")
        try:
            self.saved = {array.start: snapshot_of(array, self.device, "an output") for array in written}
        except CannotRestore:
            raise Untunable(NO_ROOM) from None
        self.updated = {array.start for array in trials.updated(function, self.leaves).values()}
        # Float atomics round in the order in which they happen to land. All else must agree to the bit.
        summed = arguments.arrays_of(self.leaves[at] for at in accesses.accessed(function, "atomic"))
        self.inexact = {array.start: array.owner.dtype for array in summed if array.owner.is_floating_point()}
        self.expected: dict[int, Any] = {}
        self.ballast = self.torch.empty(_CACHE_SIZED, dtype=self.torch.uint8, device="cuda") if self.device else None

    def __enter__(self) -> Bench:
        return self

    def __exit__(self, *exception: object) -> None:
        for snapshot in self.saved.values():
            snapshot.restore()

    def _reset_updated(self) -> None:
        for start in self.updated:
            self.saved[start].restore()

    def run(self, kernel: CompiledKernel) -> CompiledKernel:
        """Gives the variant that ran, which is a fallback if the arguments fail this one's guards."""
        if self.device is None:
            outcome = kernel.start(self.grid, None, self.arguments, self.leaves, None)
            return cast(CompiledKernel, outcome.kernel)
        launcher = kernel.launcher(self.device)
        return cast(CompiledKernel, launcher(*self.grid, self.stream, *arguments.slots_of(self.leaves)))

    def _run_afresh(self, kernel: CompiledKernel) -> CompiledKernel:
        for whole in self.outputs.values():
            whole.fill_(_POISON)
        self._reset_updated()
        return self.run(kernel)

    def take_reference(self, kernel: CompiledKernel) -> CompiledKernel:
        ran = self._run_afresh(kernel)
        self.expected = {start: whole.clone() for start, whole in self.outputs.items()}
        if not self.agrees(ran):
            raise Untunable("two runs of it give different outputs, so a candidate's cannot be checked")
        return ran

    def agrees(self, kernel: CompiledKernel) -> bool:
        self._run_afresh(kernel)
        return all(map(self._is_as_expected, self.outputs))

    def _is_as_expected(self, start: int) -> bool:
        actual, expected = self.outputs[start], self.expected[start]
        if (dtype := self.inexact.get(start)) is None:
            return bool(self.torch.equal(actual, expected))
        actual, expected = (whole.view(dtype).double().nan_to_num(0, 0, 0) for whole in (actual, expected))
        tolerance = self.torch.finfo(dtype).eps ** 0.5
        return bool((actual - expected).norm() <= tolerance * expected.norm())

    def microseconds(self, kernels: Sequence[CompiledKernel], repeats: int) -> list[float]:
        """The median time of each, with L2 emptied. They run in turns, so that a drifting clock treats all alike."""
        assert self.ballast is not None
        random = Random()  # a fixed pattern of turns could fall in step with one of the GPU's own
        order = [index for _ in range(repeats) for index in random.sample(range(len(kernels)), len(kernels))]
        events = [[self.torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
        time.sleep(_REST_SECONDS)
        for index, (start, end) in zip(order, events, strict=True):
            self._reset_updated()
            for _ in range(2):  # which also keeps the GPU busy while the host prepares the launch
                self.ballast.zero_()
            start.record()
            self.run(kernels[index])
            end.record()
        self.torch.cuda.synchronize()
        times: list[list[float]] = [[] for _ in kernels]
        for index, (start, end) in zip(order, events, strict=True):
            times[index].append(start.elapsed_time(end) * 1000)
        return [statistics.median(own) for own in times]
