"""Gathers the records of all of a program's processes into one verdict for each kernel."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from treadle.compare import records
from treadle.compare.records import Check, Settings, Timing
from treadle.errors import TreadleError

Outputs = Literal["identical", "close", "partly compared", "not compared", "differs"]

DIFFERS, SLOWER, INCOMPLETE = 1, 3, 4  # exit statuses; 2 is a mistake in the command


class Case(msgspec.Struct):
    description: str
    launches: int
    compared: int
    outputs: Outputs
    detail: str
    error: float
    treadle_us: float | None = None  # of one launch
    triton_us: float | None = None
    triton_tuned: bool = False


class Kernel(msgspec.Struct):
    name: str
    place: str
    outputs: Outputs
    launches: int
    compared: int
    error: float
    notes: list[str]
    cases: list[Case]
    treadle_us: float | None = None  # of all the launches of the cases that were timed
    triton_us: float | None = None
    speedup: float | None = None
    share: float | None = None  # of all kernels' time under Triton
    slower: bool = False
    replays: list[str] = []


class Report(msgspec.Struct):
    command: str
    program_status: int
    treadle: str
    triton: str
    devices: list[str]  # the GPUs
    kernels: list[Kernel]
    speedup: float | None  # in all
    untimed_launches: int
    status: int = 0

    def count(self, *outputs: Outputs) -> int:
        return sum(kernel.outputs in outputs for kernel in self.kernels)

    def exit_status(self, strict: bool) -> int:
        if self.count("differs"):
            return DIFFERS
        if self.program_status or not any(kernel.compared for kernel in self.kernels):
            return INCOMPLETE
        if any(kernel.slower for kernel in self.kernels):
            return SLOWER
        return INCOMPLETE if strict and self.count("not compared", "partly compared") else 0


class _Findings:
    """All that is known of one case, or of equal cases in several processes."""

    def __init__(self) -> None:
        self.launches = 0
        self.checks: list[Check] = []
        self.timings: list[Timing] = []


def gather(folder: Path, settings: Settings) -> tuple[list[Kernel], list[str]]:
    """The kernels, those that differ first and then the longest; and the GPUs that they ran on."""
    found: dict[tuple[str, str], dict[str, _Findings]] = {}
    devices = set()
    for log, launches in records.logs_in(folder):
        by_number: dict[int, _Findings] = {}
        for record in log:
            if isinstance(record, records.Case):
                devices.add(record.device)
                cases = found.setdefault((record.kernel, record.place), {})
                by_number[record.number] = cases.setdefault(record.description, _Findings())
                by_number[record.number].launches += launches[record.number]
            elif isinstance(record, Check):
                by_number[record.case].checks.append(record)
            else:
                by_number[record.case].timings.append(record)
    kernels = [_kernel(name, place, cases, settings) for (name, place), cases in found.items()]
    total = sum(kernel.triton_us or 0 for kernel in kernels)
    for kernel in kernels:
        kernel.share = kernel.triton_us and kernel.triton_us / total
    kernels.sort(key=lambda kernel: (kernel.outputs != "differs", -(kernel.share or 0)))
    return kernels, sorted(filter(None, devices))


def _outputs(verdicts: Iterable[str]) -> Outputs:
    """Equal only if all that was tried is."""
    seen = set(verdicts)
    if "differs" in seen:
        return "differs"
    if seen <= {"not compared"}:
        return "not compared"
    if seen & {"not compared", "partly compared"}:
        return "partly compared"
    return "close" if "close" in seen else "identical"


def _case(description: str, findings: _Findings) -> Case:
    checks = findings.checks or [Check(0, "not compared", "the program failed or ended during this launch")]
    telling = min(checks, key=lambda check: (check.verdict != "differs", not check.detail))
    case = Case(
        description,
        findings.launches,
        compared=sum(check.verdict != "not compared" for check in checks),
        outputs=_outputs(check.verdict for check in checks),
        detail=telling.detail,
        error=max(check.error for check in checks),
    )
    if timings := findings.timings:
        case.treadle_us = sum(timing.treadle_us for timing in timings) / len(timings)
        case.triton_us = sum(timing.triton_us for timing in timings) / len(timings)
        case.triton_tuned = any(timing.triton_tuned for timing in timings)
    return case


def _kernel(name: str, place: str, findings: dict[str, _Findings], settings: Settings) -> Kernel:
    cases = [_case(description, found) for description, found in findings.items()]
    kernel = Kernel(
        name,
        place,
        _outputs(case.outputs for case in cases),
        launches=sum(case.launches for case in cases),
        compared=sum(case.compared for case in cases),
        error=max(case.error for case in cases),
        notes=_notes(cases),
        cases=cases,
    )
    kernel.replays = [check.replay for found in findings.values() for check in found.checks if check.replay][:1]
    if timed := [case for case in cases if case.treadle_us and case.triton_us and case.launches]:
        kernel.treadle_us = ours = sum(case.launches * (case.treadle_us or 0) for case in timed)
        kernel.triton_us = theirs = sum(case.launches * (case.triton_us or 0) for case in timed)
        kernel.speedup = theirs / ours
        kernel.slower = settings.is_slower(ours, theirs, sum(case.launches for case in timed))
    replayed = [timing for found in findings.values() for timing in found.timings if timing.replay]
    if kernel.slower and replayed:
        kernel.replays.append(max(replayed, key=lambda timing: timing.treadle_us - timing.triton_us).replay)
    return kernel


def _notes(cases: list[Case]) -> list[str]:
    """The first difference, and each reason why launches were not compared."""
    notes = [case.detail for case in cases if case.outputs == "differs"][:1]
    reasons: Counter[str] = Counter()
    for case in cases:
        if case.outputs in ("not compared", "partly compared"):
            reasons[case.detail] += 1
    return notes + [f"{count} of {len(cases)} cases not compared: {reason}" for reason, count in reasons.items()]


def keep_replays(kernels: Iterable[Kernel], destination: Path) -> None:
    """Move those that the report names out of the comparison's own folder. Where there is none, a note says why."""
    for kernel in kernels:
        scripts, kernel.replays = kernel.replays, []
        for script in scripts:
            if script.startswith(records.NO_REPLAY):
                kernel.notes.append(script)
                continue
            try:
                kernel.replays.append(str(_moved(Path(script), destination)))
            except TreadleError as error:
                kernel.notes.append(f"{records.NO_REPLAY}{error}")


def _moved(script: Path, destination: Path) -> Path:
    try:
        destination.mkdir(parents=True, exist_ok=True)
        for path in script.with_suffix(".pt"), script:
            shutil.move(path, destination)  # which refuses to replace a file
    except OSError as error:
        raise TreadleError(f"cannot write to {destination}: {error.strerror or error}") from None
    return destination / script.name
