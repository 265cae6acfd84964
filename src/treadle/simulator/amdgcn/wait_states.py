"""The one kind of wait state that LLVM is known to leave out: between different MFMAs on one accumulator."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.simulator.amdgcn.syntax import Statement
from treadle.simulator.faults import SimulationError, Site

_MIN_WAIT_STATES = 5  # after an MFMA of four passes, the fewest that any with 16 rows or more takes
_NEVER_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc_b64")


def _kind(mfma: Statement) -> tuple[str, bool]:
    """An `f8f6f4` MFMA is twice as fast if both of its formats are under 8 bits."""
    modifiers = dict(mfma.modifiers)
    return mfma.opcode, all(int(modifiers.get(name, "0")) > 1 for name in ("cbsz", "blgp"))


def check_accumulators(statements: Sequence[Statement]) -> None:
    """Along straight lines of code. It follows no branch."""
    now = 0
    written: dict[str, tuple[Statement, int]] = {}  # by their sums' registers, the last MFMAs and when each ended
    for statement in statements:
        if statement.opcode.startswith("v_mfma"):
            earlier, then = written.get(statement.operands[3], (statement, 0))
            if _kind(earlier) != _kind(statement) and now - then < _MIN_WAIT_STATES:
                sides = {"the reader": statement, "the writer": earlier}
                sites = [Site(role, side.span, side.text, side.line) for role, side in sides.items()]
                message = f"an MFMA reads the sums of another kind after {now - then} of {_MIN_WAIT_STATES} wait states"
                raise SimulationError("in flight", message, sites)
            if "_4x4x" not in statement.opcode:
                written[statement.operands[0]] = statement, now + 1
        elif statement.opcode in _NEVER_FALL_THROUGH:
            written.clear()
        now += int(statement.operands[0], 0) + 1 if statement.opcode == "s_nop" else 1
