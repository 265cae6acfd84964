"""A launch with arguments in host memory: on the interpreter or the simulator, with the checks that are asked for."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.abi.binary import Binary
from treadle.abi.contract import Grid
from treadle.abi.options import Options
from treadle.analysis.homes import Lines, homes_by_line
from treadle.errors import Finding, InterpreterError
from treadle.ir import Function
from treadle.runtime import knobs
from treadle.runtime.launch import accesses, arguments
from treadle.runtime.launch.arguments import Leaf
from treadle.runtime.launch.arrays import Array
from treadle.runtime.tuning import timing
from treadle.runtime.tuning.snapshots import CannotRestore, Snapshot, snapshot_of
from treadle.support.regions import Region, forges_pointers, reachable_regions, writable_memory

if TYPE_CHECKING:
    from treadle.interpreter import Interpreter


class OnCpu:
    """One variant. The interpreter and the simulator are large, so each is imported when it is first needed."""

    def __init__(self, function: Function, options: Options, binary: Binary | None) -> None:
        self.function, self.options, self.binary = function, options, binary

    def run(self, grid: Grid, leaves: Sequence[Leaf]) -> Any:
        """Gives the simulator's report, if that is what ran. Warnings come at the end, since one may raise."""
        timing.note_launch_on_cpu()
        traces_nans = self.options.debug or knobs.runtime.as_python
        report, findings = None, []
        if self.binary is None or not knobs.runtime.simulate:
            findings = self._interpret(grid, leaves, races=knobs.runtime.check_races, nans=traces_nans)
        else:
            before = self._snapshots(leaves) if traces_nans else []
            report = self._simulate(self.binary, grid, leaves)
            if before:
                findings = self._nans_when_interpreted(grid, leaves, before)
        for finding in findings:
            finding.issue()
        return report

    @cached_property
    def _interpreter(self) -> Interpreter:
        from treadle.interpreter import Interpreter

        return Interpreter(self.function)

    @cached_property
    def _lines(self) -> Lines:
        return homes_by_line(self.function)

    def _interpret(self, grid: Grid, leaves: Sequence[Leaf], **switches: bool) -> list[Finding]:
        from treadle.interpreter import Settings

        settings = Settings(self.options.num_warps, **switches)
        return self._interpreter.run(grid, arguments.values_of(leaves), self._regions(leaves), settings)

    def _simulate(self, binary: Binary, grid: Grid, leaves: Sequence[Leaf]) -> Any:
        from treadle.simulator import simulate

        regions = reachable_regions(self.function, self._regions(leaves))
        return simulate(binary, grid, arguments.values_of(leaves), regions, self._lines)

    def _regions(self, leaves: Sequence[Leaf]) -> list[Region]:
        regions = [
            Region(parameter.name, leaf.start, leaf.end - leaf.start)
            for parameter, leaf in zip(self.function.params, leaves, strict=True)
            if isinstance(leaf, Array) and leaf.has_known_storage
        ]
        if any(array.owner is not None and not array.has_known_storage for array in arguments.arrays_of(leaves)):
            regions += writable_memory()  # an object has told only its address
        return regions

    def _snapshots(self, leaves: Sequence[Leaf]) -> list[Snapshot]:
        """Of all that the kernel may write; or none, if that is not known."""
        if not forges_pointers(self.function):
            written = [leaves[at] for at in accesses.written(self.function)]
            with suppress(CannotRestore):
                return [snapshot_of(leaf, None, "") for leaf in written if isinstance(leaf, Array)]
        return []

    def _nans_when_interpreted(self, grid: Grid, leaves: Sequence[Leaf], before: list[Snapshot]) -> list[Finding]:
        """Assembly does not say which operation of the source a register holds, so the interpreter runs it again."""
        after = self._snapshots(leaves)
        if not after:
            return []
        try:
            for snapshot in before:
                snapshot.restore()
            return self._interpret(grid, leaves, nans=True, is_silent=True)
        except InterpreterError:  # as for AMD's inline assembly: the simulator has already judged this launch
            return []
        finally:
            for snapshot in after:
                snapshot.restore()
