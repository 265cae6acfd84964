"""The phrases that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePath

from treadle.explain.model import Kernel, Loop, Operation, Place, Strip

_FAMILIES = {
    "matrix": ("dot", "start dot", "finish dot"),
    "global": ("push", "load", "store", "atomic", "prefetch"),
    "shared": ("wait", "release", "write shared", "read shared", "convert"),
    "sync": ("take turn", "give turn", "barrier", "directive"),
    "special": ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf", "extern"),
}


def kind_of(op: Operation) -> str:
    """The kind of instruction that an op mostly becomes, so that the two have one colour."""
    return next((kind for kind, words in _FAMILIES.items() if op.op in words), "float")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def runs_of(kinds: Sequence[str]) -> list[tuple[str, int]]:
    """Equal neighbours as one, with their count."""
    return [(kind, len(list(run))) for kind, run in groupby(kinds)]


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
