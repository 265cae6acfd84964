"""The phrases that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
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
    return f"{count} {noun}{'s' * (count != 1)}"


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
    own = [(name, value) for name, value in kernel.arguments.items() if any(x.get(name) != value for x in namesakes)]
    return " ".join(f"{name}={value}" for name, value in own[:2])


def figures(kernel: Kernel) -> list[tuple[str, str, str]]:
    """Each is a name, a figure and a remark."""
    limit = min(kernel.blocks, key=kernel.blocks.__getitem__)
    shares = ", ".join(f"{role.name} {role.registers}" for role in kernel.roles)
    handed_over = len({role.registers for role in kernel.roles}) > 1
    registers = (str(kernel.registers), shares if handed_over else "per thread")
    spills = size(kernel.spilled_bytes) if kernel.spilled_bytes else "none"
    return [
        ("warps", " + ".join(str(r.warps) for r in kernel.roles), " + ".join(r.name for r in kernel.roles)),
        ("registers", *(registers if kernel.registers else ("unknown", "no assembler is installed"))),
        ("spills", spills if kernel.registers else "unknown", ""),
        ("shared memory", size(kernel.shared_bytes), counted(len(kernel.buffers), "buffer") * bool(kernel.buffers)),
        ("occupancy", counted(kernel.blocks[limit], "block"), f"per processor, limited by {limit}"),
        ("grid", kernel.grid, f"launched {kernel.launches} times" if kernel.launches > 1 else ""),
    ]


def loop_title(loop: Loop) -> str:
    stages = counted(max(op.stage for op in loop.ops) + 1, "stage")
    return f"{loop.role}, {stages}{f', called from line {loop.called_from.line}' if loop.called_from else ''}"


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
    computes = "matrix" in strip.counts or "float" in strip.counts
    role = f"{roles[0 if computes else -1]}, " if len(set(roles)) > 1 else ""
    return f"{role}{counted(sum(strip.counts.values()), 'instruction')} from {strip.label}"


def modelled(strip: Strip) -> str:
    if not strip.cycles:
        return ""
    stalls = ", ".join(f"{cause} {cycles}" for cause, cycles in list(strip.stalls.items())[:3])
    busy = f"the matrix core is busy for {(strip.matrix_cycles or 0) / strip.cycles:.0%} of them"
    return f"modelled: {strip.cycles} cycles a trip; {busy}{f'; a wave waits for {stalls}' if stalls else ''}"
