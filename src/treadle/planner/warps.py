"""Decides how many warps compute.

That fixes the layouts, and so the order of sums. It therefore looks at no schedule: switching a mechanism off can never
change a result.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle.abi.options import Options
from treadle.analysis.liveness import fullest
from treadle.analysis.threads import counts_computing_warps
from treadle.errors import OutOfResources
from treadle.hardware.machine import Machine
from treadle.ir import Decision, Function
from treadle.planner.registers import registers_at_dots

_MOST_ON_ANY_CHIP = 32


def choose_warps(
    machine: Machine, options: Options, lay_out: Callable[[int], Function], may_change: bool
) -> tuple[Function, int]:
    """The kernel with its layouts, and its warps: `num_warps`, doubled while the tiles cannot fit in their registers.

    A chip with wider warps runs as many of them as a block can hold.

    Safe because only inline assembly can tell how many warps there are, and a kernel with such keeps `num_warps`.
    """
    asked, notes = options.num_warps, []
    warps = min(asked, machine.max_warps)
    function = lay_out(warps)
    _refuse_oversized_dots(function, machine)
    if warps < asked:
        if asked > _MOST_ON_ANY_CHIP or not may_change or counts_computing_warps(function):
            raise OutOfResources(asked * machine.lanes, machine.max_threads, "threads")
        reason = f"a block has at most {machine.max_threads} threads"
        notes.append(Decision(function.span, "warps", f"{warps} computing warps", reason))
    may_add = may_change and not options.maxnreg
    while may_add and has_room_to_double(machine, warps) and not counts_computing_warps(function):
        # Loads count only where there are no dots, whose operands may well never pass through registers.
        at_dots = registers_at_dots(function.body, with_loaded_operands=not machine.has_async_copies)
        needed = at_dots or fullest(function.body, "load")[0]
        if needed <= machine.max_registers:
            break
        warps *= 2
        reason = f"with half as many, the tiles that are live at once need {needed} registers in each thread"
        notes.append(Decision(function.span, "warps", f"{warps} computing warps", reason))
        function = lay_out(warps)
    function.decisions += notes
    return function, warps


def _refuse_oversized_dots(function: Function, machine: Machine) -> None:
    """Tiles that registers and shared memory together cannot hold would spill, after minutes in the assembler."""
    room = 4 * machine.registers_per_sm + machine.shared_per_block
    for dot in function.walk():
        if dot.opcode == "dot" and (needed := sum(x.type.bytes for x in dot.operands[:3])) > room:
            roles = "first operand", "second operand", "accumulator"
            users = [(role, x.type.bytes, dot.span) for role, x in zip(roles, dot.operands, strict=False)]
            raise OutOfResources(needed, room, "registers and shared memory", users)


def has_room_to_double(machine: Machine, warps: int) -> bool:
    """Whether twice the warps would each still have all the registers that a thread can have."""
    return 2 * warps * machine.lanes * machine.max_registers <= machine.registers_per_sm
