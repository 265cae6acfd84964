"""Records the launches of real kernels, with their memory, so that each can be run again in any form."""

import ctypes
import sys
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treadle.errors import KernelFault, KernelWarning
from treadle.runtime import knobs
from treadle.runtime.launch import arguments
from treadle.runtime.launch.arrays import Array

ALIGNMENT = 64


@dataclass
class Launch:
    case: str
    kernel: object  # the `jit` function
    specialization: object
    grid: tuple
    leaves: list
    storages: dict  # by their addresses, their bytes before the launch

    def in_one_arena(self):
        """New leaves, and their memory. The storages lie end to end, so what leaves one mostly lands in the next."""
        starts = np.cumsum([0, *(-(-len(data) // ALIGNMENT) * ALIGNMENT for data in self.storages.values())])
        arena = np.zeros(starts[-1] + ALIGNMENT, np.uint8)
        skipped = -arena.ctypes.data % ALIGNMENT
        moves = {}
        for (address, data), start in zip(self.storages.items(), (starts + skipped).tolist(), strict=False):
            arena[start : start + len(data)] = np.frombuffer(data, np.uint8)
            moves[address] = arena.ctypes.data + start - address
        return self.moved(moves), arena

    def moved(self, distances):
        def move(leaf):
            by = distances[leaf.start]
            return replace(leaf, address=leaf.address + by, start=leaf.start + by, end=leaf.end + by)

        return [move(leaf) if isinstance(leaf, Array) else leaf for leaf in self.leaves]


@contextmanager
def _recording(case, launches):
    def record(launch):
        specialization = launch.kernel.specialization
        leaves = arguments.all_leaves(launch.arguments, specialization.kinds)
        arrays = arguments.arrays_of(leaves)
        if all(array.has_known_storage for array in arrays):
            storages = {array.start: ctypes.string_at(array.start, array.end - array.start) for array in arrays}
            leaves = [replace(leaf, owner=None) if isinstance(leaf, Array) else leaf for leaf in leaves]
            launches.append(Launch(case, launch.kernel.src.fn, specialization, launch.grid, leaves, storages))

    with knobs.runtime.scope():
        knobs.runtime.launch_enter_hook = record
        yield


def library_cases():
    """At sizes that fill no tile, so that masks matter."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from library_cases import fla_cases, liger_cases, make_step

    liger = liger_cases("cpu", rows=256, width=200, vocabulary=500)
    del liger["dyt"]  # its backward asks which GPU it is on
    libraries = {"liger": liger, "fla": fla_cases("cpu", batch=2, length=150, heads=2, size=48)}
    return {
        f"{library}/{name}": lambda build=build: make_step(build)()
        for library, cases in libraries.items()
        for name, build in cases.items()
    }


def serving_cases(folder, sources):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import serving_set

    return serving_set.steps(folder, sources, tiny=True)


def run_unchanged(cases):
    """The launches; by case, what the checks have said; and by case, why it could not be run."""
    launches, reports, failures = [], {}, {}
    for name, run in cases.items():
        with _recording(name, launches), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", KernelWarning)
            try:
                run()
            except KernelFault as fault:
                reports.setdefault(name, []).append(str(fault))
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        for warning in caught:
            if isinstance(warning.message, KernelWarning):
                reports.setdefault(name, []).append(str(warning.message))
    return launches, reports, failures
