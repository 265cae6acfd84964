"""Explains a kernel's spills, with advice for its author."""

from __future__ import annotations

from treadle.abi.binary import Code
from treadle.analysis.liveness import fullest, registers_of
from treadle.ir import Function
from treadle.planner.problem import Notes, Problem
from treadle.planner.warps import has_room_to_double


def note_spills(problem: Problem, function: Function, code: Code, notes: Notes) -> None:
    """Blame the tile that takes the most registers where the most are taken."""
    # Tiles count where they must be whole. Arithmetic goes a piece at a time.
    peak, live = fullest(function.body, "reduce", "scan", "dot", "dot_start", "for", "while", "convert")
    makers = {value: value.op for value in live if value.op}
    tiles = sorted(makers, key=lambda value: (makers[value].span or (), value.name))
    worst = max(tiles, key=lambda value: (registers_of(value), bool(value.name)), default=None)
    reason = f"a thread has {code.registers} registers"
    if worst:
        name = f"`{worst.name}`" if worst.name else "this tile"
        reason += f", and {name} takes {registers_of(worst)}"
        if peak > registers_of(worst):
            reason += f" of the {peak} that the live tiles need"
    advice = "use smaller tiles"
    if has_room_to_double(problem.facts.machine, problem.facts.warps):
        advice = "use more warps (num_warps), or smaller tiles"
    notes.add(makers[worst] if worst else function, "spills", f"{code.spills} bytes", reason, advice)
