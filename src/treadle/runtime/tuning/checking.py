"""Runs each configuration of an autotuned kernel on the CPU, from the same memory, and compares what they write."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.analysis.tolerance import Leeway, leeway_of, tolerance_of
from treadle.errors import ConfigWarning, Finding
from treadle.ir import DType, Function, Span
from treadle.runtime.drivers import Device
from treadle.runtime.launch import accesses
from treadle.runtime.launch.arguments import Leaf
from treadle.runtime.launch.arrays import Array
from treadle.runtime.tuning.config import Config
from treadle.runtime.tuning.snapshots import CannotRestore
from treadle.runtime.tuning.trials import Trials
from treadle.support import numerics
from treadle.support.regions import forges_pointers

_CONFIGS_SHOWN = 3  # of those that agree


class _Output(NamedTuple):
    dtype: DType
    first: int  # the index that the argument's own first element has in its storage
    before: numerics.Array
    after: numerics.Array


@dataclass
class _Group:
    """Configurations that agree, and what the first of them wrote."""

    configs: list[Config]
    outputs: dict[str, _Output]
    difference: str  # from the first group


class Comparison(Trials):
    """Trials after each of which all that the kernel writes is put back, so that none profits from the one before."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[str, tuple[Array, numerics.Array]] = {}
        self._leeway = Leeway(0.0, False)
        self._span: Span | None = None
        self._groups: list[_Group] = []

    def before_launch(self, function: Function, leaves: Sequence[Leaf], device: Device | None) -> None:
        if forges_pointers(function):
            raise CannotRestore("it makes pointers from data, and so may write anywhere")
        for at in sorted(accesses.written(function)):
            if isinstance(array := leaves[at], Array) and array.address:
                self.keep(array, device, name := function.params[at].name)
                self._written.setdefault(name, (array, _elements(array)))
        self._leeway, self._span = leeway_of(function), function.span

    def record(self, config: Config) -> None:
        """Call this when a configuration has run."""
        outputs = {
            name: _Output(array.dtype.ir, (array.address - array.start) // before.itemsize, before, _elements(array))
            for name, (array, before) in self._written.items()
        }
        differences = []
        for group in self._groups:
            differences.append(_difference(outputs, group.outputs, self._leeway))
            if not differences[-1]:
                group.configs.append(config)
                return
        self._groups.append(_Group([config], outputs, differences[0] if differences else ""))

    def finding(self, kernel: str) -> Finding | None:
        if len(self._groups) < 2:
            return None
        lines = [f"the configurations of {kernel} give {len(self._groups)} different results"]
        for group in self._groups:
            lines.append(f"With these, {group.difference}:" if group.difference else "These give the first:")
            lines += [f"  {config}" for config in group.configs[:_CONFIGS_SHOWN]]
            if (more := len(group.configs) - _CONFIGS_SHOWN) > 0:
                lines.append(f"  and {more} more")
        return Finding(ConfigWarning("\n".join(lines)), self._span)


def _elements(array: Array) -> numerics.Array:
    """A copy of its whole storage."""
    type = numerics.numpy_type(array.dtype.ir)
    start = array.start + (array.address - array.start) % type.itemsize
    count = (array.end - start) // type.itemsize
    return np.frombuffer(memoryview((ctypes.c_char * (count * type.itemsize)).from_address(start)), type).copy()


def _difference(ours: dict[str, _Output], theirs: dict[str, _Output], leeway: Leeway) -> str:
    """In words, or empty if they agree. An argument that the other kernel has no store to is as it was."""
    for name, output in ours.items():
        other = theirs[name].after if name in theirs else output.before
        if len(wrong := _wrong_elements(output, other, leeway)):
            at = wrong[0]
            example = f"element {at - output.first} is {output.after[at]}, not {other[at]}"
            return f"`{name}` differs in {len(wrong):,} of its elements: {example}"
    return ""


def _wrong_elements(output: _Output, other: numerics.Array, leeway: Leeway) -> numerics.Array:
    """The error of a sum goes with its terms, so a float is held against its own size plus the typical one."""
    ours, theirs, before = (numerics.bits_of(values) for values in (output.after, other, output.before))
    differing = np.flatnonzero(ours != theirs)
    if not len(differing) or not (output.dtype.is_float or leeway.quantises):
        return differing
    with np.errstate(all="ignore"):
        x, y = (values[differing].astype(np.float64) for values in (output.after, other))
        allowed: float | numerics.Array = 1.0  # an integer that is made from a float may fall on the other side
        if output.dtype.is_float:
            sizes = np.abs(other[theirs != before].astype(np.float64))
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            typical = np.median(sizes) if len(sizes) else 0.0
            allowed = max(leeway.tolerance, tolerance_of(output.dtype)) * (np.minimum(abs(x), abs(y)) + typical)
        return differing[~((abs(x - y) <= allowed) & np.isfinite(x - y)) & ~(np.isnan(x) & np.isnan(y))]
