"""Drops the acquiring half of atomics from which a program learns nothing."""

from __future__ import annotations

from treadle.analysis.queries import users_in
from treadle.ir import Function


def weaken_unused_atomics(function: Function) -> None:
    """Safe because a program that looks at no atomic or volatile value cannot tell what it would have acquired."""
    users = users_in(function.body)
    atomics = [op for op in function.walk() if op.opcode == "atomic"]
    polls = any(op.attrs.get("volatile") or op.opcode in ("while", "inline_asm") for op in function.walk())
    if polls or any(users[op.result] for op in atomics):
        return
    for op in atomics:
        if op.attrs["sem"] == "acq_rel":
            op.attrs["sem"] = "release"
