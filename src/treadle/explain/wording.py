"""The phrases that the terminal and the page share."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePath

from treadle.explain.executions import ASSUMED_TRIPS
from treadle.explain.model import Cost, Kernel, Loop, Note, Operation, Place, Strip
from treadle.targets.dialects import KINDS

_FAMILIES = {
    "matrix": ("dot", "start dot", "finish dot"),
    "global": ("push", "load", "store", "atomic", "prefetch"),
    "shared": ("wait", "release", "write shared", "read shared", "convert"),
    "sync": ("take turn", "give turn", "barrier", "directive"),
    "special": ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf", "extern"),
}


_BOUNDS = {
    "memory": "the bandwidth of memory",
    "matrix units": "the matrix units",
    "instructions": "the number of its instructions",
    "special functions": "the unit for exp, log and reciprocals",
    "shared memory": "the bandwidth of shared memory",
    "cache": "the bandwidth of the cache",
}
_LAUNCH_MICROSECONDS = 3  # about what the shortest kernel takes
_MOST_ITEMS = 20  # of an order
_LONGEST_REASON = 300  # characters
_LONGEST_PERIOD = 6  # of the runs that an order folds into a repetition


def kind_of(op: Operation) -> str:
    """The kind of instruction that an op mostly becomes, so that the two have one colour."""
    return next((kind for kind, words in _FAMILIES.items() if op.op in words), "float")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def runs_of(kinds: Sequence[str]) -> list[tuple[str, int]]:
    """Equal neighbours as one, with their count."""
    return [(kind, len(list(run))) for kind, run in groupby(kinds)]


def order_of(kinds: Sequence[str]) -> list[tuple[str, str]]:
    """Pieces of text, each with its kind, as in "sync, 4 x (2 shared, matrix), 64 float + 8 special".

    Moves and integers are left out, and kinds that are joined by + are mixed: arithmetic always, and in a long order
    the shortest stretches too.
    """
    shown = (kind for kind in kinds if kind != "other")
    runs = [Counter(run) for _, run in groupby(shown, lambda kind: "float" if kind == "special" else kind)]
    if len(folded := _folded(runs)) <= _MOST_ITEMS:
        return _joined(folded, ", ")
    while len(runs) > _MOST_ITEMS // 2:
        at = min(range(len(runs) - 1), key=lambda at: runs[at].total() + runs[at + 1].total())
        runs[at : at + 2] = [runs[at] + runs[at + 1]]
    return _joined(_folded(runs), ", ")


def _folded(runs: Sequence[Counter[str]]) -> list[list[tuple[str, str]]]:
    items = [
        _joined([[(f"{run[kind]} {kind}" if run[kind] > 1 else kind, kind)] for kind in KINDS if run[kind]], " + ")
        for run in runs
    ]
    folded = []
    while items:
        period, count = max(((n, _repeats(items, n)) for n in range(1, _LONGEST_PERIOD + 1)), key=_length_folded)
        pattern = _joined(items[:period], ", ")
        folded.append([(f"{count} x (", ""), *pattern, (")", "")] if count > 1 else pattern)
        del items[: period * count]
    return folded


def _joined(groups: Sequence[list[tuple[str, str]]], separator: str) -> list[tuple[str, str]]:
    return [piece for group in groups for piece in ((separator, ""), *group)][1:]


def _repeats(items: Sequence[object], period: int) -> int:
    count = 1
    while items[count * period : (count + 1) * period] == items[:period]:
        count += 1
    return count


def _length_folded(repetition: tuple[int, int]) -> int:
    period, count = repetition
    return period * (count - 1)


def time(microseconds: float) -> str:
    for unit, scale in ("s", 1e6), ("ms", 1e3), ("us", 1):
        if microseconds >= scale * 0.9995:
            return f"{microseconds / scale:.3g} {unit}"
    return f"{1000 * microseconds:.3g} ns" if microseconds < 0.01 else f"{microseconds:.2g} us"


def verdict(cost: Cost) -> list[str]:
    """What bounds the kernel, and how near it comes to its limit; then what qualifies that."""
    subject = "One program is bound" if cost.programs is None else "Bound"
    sentences = [
        f"{subject} by {_BOUNDS[next(iter(cost.units))]}: {time(cost.microseconds)}, modelled for {cost.card}."
    ]
    if cost.limit and cost.programs:
        what = "memory traffic alone takes" if cost.limit == cost.units.get("memory") else "dots alone take"
        share = cost.limit / cost.microseconds
        sentences.append(f"Its {what} {time(cost.limit)}, so it comes to {share:.0%} of that limit.")
    if cost.programs and cost.programs < cost.processors:
        sentences.append(
            f"With {counted(cost.programs, 'program')}, some of the {cost.processors} processors are idle."
        )
    if cost.programs and cost.microseconds < _LAUNCH_MICROSECONDS:
        sentences.append("The launch itself takes longer than this: try real sizes, with meta tensors.")
    if cost.assumed:
        places = ", ".join(map(where, cost.assumed))
        sentences.append(f"The trips at {places} depend on data, and are taken to be {ASSUMED_TRIPS}.")
    return sentences


def change(old: Cost, new: Cost) -> str:
    ratio = old.microseconds / new.microseconds
    speed = "as fast" if abs(ratio - 1) < 0.005 else f"{ratio:.2f} times as fast"
    return f"From {time(old.microseconds)} to {time(new.microseconds)}, modelled for {new.card}: {speed}."


def shortened(reason: str) -> str:
    return textwrap.shorten(reason, _LONGEST_REASON, placeholder=" ...")


def cause(note: Note) -> str:
    """What follows a finding's topic and choice."""
    if note.gain is None:
        return f", because {shortened(note.reason)}"
    return f": {note.reason}. The edit would save {note.gain:.0%} of the time"


def size(count: int) -> str:
    return f"{round(count / 1024, 1):g} KB" if count >= 1024 else f"{count} B"


def where(at: Place) -> str:
    return f"{PurePath(at.file).name}:{at.line}"


def settings(kernel: Kernel) -> list[str]:
    """The constexprs and the options."""
    return [f"{name}={value}" for name, value in kernel.arguments.items() if name not in kernel.run_time]


def distinction(kernel: Kernel, kernels: Sequence[Kernel]) -> str:
    """The first arguments that tell a kernel from the others of its name."""
    namesakes = [other.arguments for other in kernels if other.name == kernel.name]
    telling = []
    for name, value in kernel.arguments.items():
        if any(arguments.get(name) != value for arguments in namesakes):
            telling.append(f"{name}={value}")
    return " ".join(telling[:2])


def figures(kernel: Kernel) -> list[tuple[str, str, str]]:
    """Each is a name, a figure and a remark."""
    limit = min(kernel.blocks, key=kernel.blocks.__getitem__)
    warps = " + ".join(str(role.warps) for role in kernel.roles)
    roles = " + ".join(role.name for role in kernel.roles)
    buffers = counted(len(kernel.buffers), "buffer") if kernel.buffers else ""
    launches = f"launched {kernel.launches} times" if kernel.launches > 1 else ""
    return [
        ("warps", warps, roles),
        *_register_figures(kernel),
        ("shared memory", size(kernel.shared_bytes), buffers),
        ("occupancy", counted(kernel.blocks[limit], "block"), f"per processor, limited by {limit}"),
        ("grid", kernel.grid, launches),
    ]


def _register_figures(kernel: Kernel) -> list[tuple[str, str, str]]:
    if not kernel.registers:
        return [("registers", "unknown", "no assembler is installed"), ("spills", "unknown", "")]
    are_reallocated = len({role.registers for role in kernel.roles}) > 1
    shares = ", ".join(f"{role.name} {role.registers}" for role in kernel.roles)
    spills = size(kernel.spilled_bytes) if kernel.spilled_bytes else "none"
    return [("registers", str(kernel.registers), shares if are_reallocated else "per thread"), ("spills", spills, "")]


def loop_title(loop: Loop) -> str:
    stages = counted(max(op.stage for op in loop.ops) + 1, "stage")
    caller = f", called from line {loop.called_from.line}" if loop.called_from else ""
    return f"{loop.role}, {stages}{caller}"


def iteration(stage: int) -> str:
    return f"i-{stage}" if stage else "i"


def instructions_by_place(kernel: Kernel) -> dict[Place, Counter[str]]:
    """The mnemonics that each source line became."""
    found: dict[Place, Counter[str]] = {}
    for line in kernel.assembly:
        if line.at and line.kind:
            found.setdefault(line.at, Counter())[line.mnemonic] += 1
    return found


def strip_title(kernel: Kernel, strip: Strip) -> str:
    """Of the roles that run a loop, only the computing one has arithmetic."""
    roles = [loop.role for loop in kernel.loops if loop.at == strip.at]
    title = f"{counted(sum(strip.counts.values()), 'instruction')} from {strip.label}"
    if len(set(roles)) <= 1:
        return title
    computes = "matrix" in strip.counts or "float" in strip.counts
    role = roles[0] if computes else roles[-1]
    return f"{role}, {title}"


def modelled(strip: Strip) -> str:
    if not strip.cycles:
        return ""
    stalls = ", ".join(f"{cause} {cycles}" for cause, cycles in list(strip.stalls.items())[:3])
    busy = f"the matrix core is busy for {(strip.matrix_cycles or 0) / strip.cycles:.0%} of them"
    waits = f"; a wave waits for {stalls}" if stalls else ""
    return f"modelled: {strip.cycles} cycles a trip; {busy}{waits}"
