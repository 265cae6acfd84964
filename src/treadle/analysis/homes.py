"""The tensors that each access may touch: those of the parameters from which its pointer was computed."""

from __future__ import annotations

from treadle.analysis.flow import Flow
from treadle.analysis.queries import ACCESSES
from treadle.ir import Function, Value

Home = frozenset[str] | None
"""The names of some parameters. A pointer that was made from data has None, and may point anywhere."""

Lines = dict[tuple[str, int, bool], Home]
"""By file, line, and whether the accesses write."""


def homes_of(function: Function) -> dict[Value, Home]:
    """By the pointer of each access. Where a branch or a `where` chooses among pointers, all of them count."""
    flow, homes = Flow(function.body), dict[Value, Home]()
    for op in function.walk():
        if op.opcode in ACCESSES and (pointer := op.operands[0]) not in homes:
            roots = flow.roots(pointer)
            homes[pointer] = None if roots is None else frozenset(function.params[at].name for at in roots)
    return homes


def homes_by_line(function: Function) -> Lines:
    """For assembly, whose instructions know only their lines."""
    homes, lines = homes_of(function), Lines()
    for op in function.walk():
        if op.span is None:
            continue
        if op.opcode == "inline_asm":
            home: Home = None
        elif op.opcode in ACCESSES:
            home = homes[op.operands[0]]
        else:
            continue
        for writes in {"load": (False,), "store": (True,)}.get(op.opcode, (False, True)):
            key = op.span.file, op.span.line, writes
            others = lines.get(key, frozenset())
            lines[key] = None if home is None or others is None else home | others
    return lines
