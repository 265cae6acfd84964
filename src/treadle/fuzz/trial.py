"""Runs one kernel in the interpreter and on a target, and compares every array.

The interpreter runs the kernel as the front end built it, so it shares no pass with the compiler.
"""

from __future__ import annotations

import linecache
import os
import re
import runpy
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from treadle.abi.binary import Binary
from treadle.errors import TreadleError
from treadle.fuzz.arrays import difference, make_storages, storage_name
from treadle.fuzz.device import DeviceStorage, address_of
from treadle.fuzz.kernel import Buffer, Feature, Launch, RandomKernel
from treadle.simulator import SimulationError
from treadle.support.numerics import Array
from treadle.targets.dialects import dialect_of

MISMATCH, PLANS_DIFFER = "mismatch", "two plans give other bits"


class Outcome(NamedTuple):
    fault: str = ""  # the same for kernels that fail in the same way; empty if all is well
    detail: str = ""
    features: frozenset[Feature] = frozenset()

    def __str__(self) -> str:
        return f"{self.fault}\n{self.detail}" if self.fault else "the results agree"


class _Trial:
    def __init__(self, kernel: Any, launch: Launch) -> None:
        self.kernel, self.launch = kernel, launch
        self.buffers = {name: buffer for name, buffer in launch.arguments.items() if isinstance(buffer, Buffer)}

    def run(
        self, target: str, on_gpu: bool = False, real_numbers: bool = False, **options: int | str
    ) -> tuple[dict[str, Array], Binary]:
        """The storages afterwards, and the code that ran."""
        os.environ["TREADLE_TARGET"] = target
        storages = make_storages(self.buffers, real_numbers)
        copies = {name: DeviceStorage(storage) for name, storage in storages.items() if on_gpu}
        views = {name: (copies or storages)[storage_name(name, b)][b.offset :] for name, b in self.buffers.items()}
        for name, table in self.buffers.items():
            if table.points_to:
                storages[name][0] = address_of(views[table.points_to])
        for copy in copies.values():
            copy.send()
        arguments = self.launch.arguments | views | self.launch.options | options
        compiled = self.kernel[self.launch.grid](**arguments, PTX=target.startswith("sm"))
        for copy in copies.values():
            copy.retrieve()
        return storages, compiled.binary

    def first_difference(self, found: dict[str, Array], expected: dict[str, Array], to_the_bit: bool = False) -> str:
        for name, buffer in self.buffers.items():
            storage = storage_name(name, buffer)
            if text := difference(name, buffer, found[storage], expected[storage], to_the_bit):
                return text
        return ""


def features_of(binary: Binary) -> frozenset[Feature]:
    assert binary.summary is not None
    plan = binary.summary.plan
    topics = {decision.topic for decision in binary.decisions if not decision.choice.startswith("not")}
    has = {
        Feature.PIPELINED: "pipeline" in topics,
        Feature.BATCHED: any(loop.batch > 1 for loop in plan.loops),
        Feature.TENSOR_CORES: "matrix" in map(dialect_of(binary.target).kind_of, binary.assembly.split()),
        Feature.SWAPPED: any(decision.reason.startswith("with b first") for decision in binary.decisions),
        Feature.COARSENED: "coarsen" in topics,
        Feature.SEARCHED: any(decision.choice.startswith("searched for") for decision in binary.decisions),
        Feature.PRODUCER: len(plan.roles) > 1,
        Feature.PERSISTENT: plan.grid.persistent,
        Feature.PACKED: plan.grid.packed > 1,
        Feature.IN_TURN: plan.grid.in_turn > 1,
        Feature.CONVERSION: "conversion" in topics,
    }
    return frozenset(feature for feature, present in has.items() if present)


def _describe(error: Exception) -> str:
    """In words that other kernels with the same fault would get too."""
    if isinstance(error, SimulationError):
        opcodes = [re.sub(r"^@\S+ |[. ].*", "", site.text) for site in error.sites[:2]]
        return f"{error.kind} ({', '.join(opcodes)})"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
    if not isinstance(error, TreadleError):
        return where
    gist = re.sub(r"\d+", "N", str(error).partition("\n")[0])
    return f"{where}: {gist[:100]}"


def compare(kernel: Any, launch: Launch, target: str, on_gpu: bool = False, seed: int = 0) -> Outcome:
    """This sets TREADLE_TARGET and TREADLE_SIM_SEED for the process."""
    os.environ["TREADLE_SIM_SEED"] = str(seed)
    trial, stage = _Trial(kernel, launch), "the interpreter: "
    try:
        expected, _ = trial.run("cpu")
        stage = ""
        found, binary = trial.run(target, on_gpu)
        if detail := trial.first_difference(found, expected):
            return Outcome(MISMATCH, detail, features_of(binary))
        if launch.other_plan:
            first, _ = trial.run(target, on_gpu, True)
            second, _ = trial.run(target, on_gpu, True, **launch.other_plan)
            if detail := trial.first_difference(second, first, to_the_bit=True):
                return Outcome(PLANS_DIFFER, detail, features_of(binary))
    except Exception as error:
        detail = str(error) if isinstance(error, TreadleError) else traceback.format_exc(-8)
        return Outcome(stage + _describe(error), detail)
    return Outcome(features=features_of(binary))


def attempt(kernel: RandomKernel, folder: Path, target: str, on_gpu: bool = False) -> Outcome:
    """`folder` takes the kernel's source, which the front end reads."""
    path = folder / f"kernel_{kernel.seed}.py"
    path.write_text(kernel.script(), encoding="utf-8")
    linecache.clearcache()
    script = runpy.run_path(str(path))
    outcome = compare(script["kernel"], script["LAUNCH"], target, on_gpu, kernel.seed)
    drawn = kernel.features if target.startswith("sm") else kernel.features - {Feature.ASSEMBLY}
    return outcome._replace(features=outcome.features | drawn)
