"""Branches, calls, exits, and the functions that the system provides."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.simulator.code import Mask
from treadle.simulator.decoding import Unknown, trap
from treadle.simulator.faults import SimulationError
from treadle.simulator.printf import printf
from treadle.simulator.ptx.accesses import load
from treadle.simulator.ptx.decoding import Decoding, decodes, listed, plain
from treadle.simulator.ptx.symbols import LANES
from treadle.simulator.ptx.syntax import Function, Name, Operand, Variable
from treadle.simulator.waiting import Wait
from treadle.simulator.warp import Run, Warp

REGISTER_FILE = 65536


def _position(d: Decoding, label: str) -> int:
    position = d.statement.scope.label(label)
    if position is None:
        raise Unknown(f"there is no label {label}")
    return d.symbols.starts[d.function] + position


@decodes("bra")
def _branch(d: Decoding) -> Run:
    uniform, target = d.flag("uni"), _position(d, plain(d.expect(1)[0]).name)
    if not uniform or d.statement.guard is None:
        return lambda warp, mask: warp.jump(target, mask)
    condition_of = d.uniform(d.statement.guard, "pred")

    def run(warp: Warp, mask: Mask) -> None:
        if warp.block.checks:
            condition_of(warp, warp.mask)  # of all the lanes that have come here, and not only those that would jump
        warp.jump(target, mask)

    return run


@decodes("brx")
def _branch_by_index(d: Decoding) -> Run:
    """Only for an index on which the lanes agree."""
    d.need("idx")
    d.flag("uni")
    index, labels = d.expect(2)
    index_of = d.uniform(index, "u32")
    targets = [_position(d, label) for label in d.function.scope.branch_targets[plain(labels).name]]

    def run(warp: Warp, mask: Mask) -> None:
        if (chosen := index_of(warp, mask)) >= len(targets):
            raise SimulationError("undefined", f"a branch takes target {chosen} of {len(targets)}")
        warp.jump(targets[chosen], mask)

    return run


@decodes("ret exit")
def _return(d: Decoding) -> Run:
    d.flag("uni")
    if d.opcode == "exit" or d.function.is_entry:
        return lambda warp, mask: warp.exit(mask)
    link = d.symbols.register(d.function, "b32")

    def run(warp: Warp, mask: Mask) -> None:
        links, lanes = warp.registers[link], warp.everyone if mask is None else mask
        for target in set(links[lanes].tolist()):
            warp.jump(target, lanes & (links == target))

    return run


@decodes("call")
def _call(d: Decoding) -> Run:
    """Arguments and results are copied between the caller's and the callee's places in local memory."""
    d.flag("uni")
    at = next((at for at, operand in enumerate(d.operands) if isinstance(operand, Name)), None)
    callee = None if at is None else d.symbols.module.functions.get(plain(d.operands[at]).name)
    if at is None or callee is None or not (callee.defined or callee.name in _SYSTEM):
        raise Unknown("the module does not define that function")
    results = [item for group in d.operands[:at] for item in listed(group)]
    arguments = [item for group in d.operands[at + 1 :] for item in listed(group)]
    passed, returned = _pairs(d, arguments, callee.parameters), _pairs(d, results, callee.results)
    if not callee.defined:
        return _system_call(_SYSTEM[callee.name], [ours for ours, _ in passed])
    link, start = d.symbols.register(callee, "b32"), d.symbols.starts[callee]
    # The callee returns to this instruction, which then finds this flag set and fetches the results.
    returning = d.symbols.register(object(), "pred", 0)

    def run(warp: Warp, mask: Mask) -> None:
        lanes, memory = warp.everyone if mask is None else mask, warp.local.bytes
        back, going = lanes & warp.registers[returning], lanes & ~warp.registers[returning]
        warp.write(returning, going, mask)
        for ours, theirs in returned:
            memory[back, ours] = memory[back, theirs]
        for ours, theirs in passed:
            memory[going, theirs] = memory[going, ours]
        if going.any():
            warp.write(link, np.full(LANES, warp.pc - 1, np.uint32), going)
            warp.jump(start, going)

    return run


def _pairs(d: Decoding, operands: Sequence[Operand], formals: Sequence[Variable]) -> list[tuple[slice, slice]]:
    places = [d.place(plain(operand)) for operand in operands]
    if len(operands) != len(formals) or any(formal.space != "param" for formal in formals) or None in places:
        raise Unknown("each argument and result must be a .param variable that the function declares too")
    starts = [
        (place[1], d.symbols.places[formal][1], formal.size)
        for place, formal in zip(places, formals, strict=True)
        if place
    ]
    return [(slice(ours, ours + size), slice(theirs, theirs + size)) for ours, theirs, size in starts]


def _system_call(function: Callable[..., None], arguments: list[slice]) -> Run:
    def run(warp: Warp, mask: Mask) -> None:
        for lane in warp.active(mask).tolist():
            function(warp, lane, *(int.from_bytes(warp.local.bytes[lane, at].tobytes(), "little") for at in arguments))

    return run


def _print(warp: Warp, lane: int, format: int, values: int) -> None:
    def fetch(code: str) -> Any:
        nonlocal values
        size = struct.calcsize(code)
        address = values + -values % size  # each value is aligned to its size
        values = address + size
        data = load(warp, "generic", np.array([lane]), np.array([address]), size)
        return struct.unpack(code, data.tobytes())[0]

    printf(warp.block.memory.string(format), fetch, warp.block.memory.string)


def _fail(warp: Warp, lane: int, message: int, file: int, line: int, *_: int) -> None:
    text, where = (warp.block.memory.string(address).decode(errors="replace") for address in (message, file))
    raise SimulationError("assertion", f"{where}:{line}: {text} (thread {warp.index * LANES + lane})")


_SYSTEM: dict[str, Callable[..., None]] = {"vprintf": _print, "__assertfail": _fail}


@decodes("trap brkpt")
def _trap(d: Decoding) -> Run:
    return trap


@decodes("nanosleep")
def _sleep(d: Decoding) -> Run:
    d.need("u32")
    return lambda warp, mask: True


@decodes("griddepcontrol")
def _grid_dependency(d: Decoding) -> Run:
    """Launches never overlap here, but a dependent one is held to what it would need if they did."""
    d.require_architecture(90)
    waits = d.need("wait", "launch_dependents") == "wait"

    def run(warp: Warp, mask: Mask) -> None:
        warp.is_early &= not waits

    return run


@decodes("setmaxnreg")
def _move_registers(d: Decoding) -> Run:
    """A warp that asks for more registers waits until others have given them up."""
    d.require_architecture(90)
    grows, wanted = d.need("inc", "dec") == "inc", d.immediate(d.expect(1)[0])
    for modifier in ("sync", "aligned", "u32"):
        d.need(modifier)
    if wanted % 8 or not 24 <= wanted <= 256:
        raise Unknown("the count must be a multiple of 8, from 24 to 256")
    entry = d.symbols.entry

    def run(warp: Warp, mask: Mask) -> bool:
        if warp.converge(warp.everyone, mask):
            return True
        pool = warp.block.state
        more = wanted - warp.state.get("registers", _registers_at_launch(entry, warp.block.launch.threads))
        if more and (more > 0) != grows:
            raise SimulationError("undefined", f"a warp with {wanted - more} registers cannot go that way to {wanted}")
        if more > pool.setdefault("spare registers", 0):
            wait = Wait(lambda: more <= pool["spare registers"], lambda: f"{more} more registers for each thread")
            return warp.wait(wait, mask, again=True)
        pool["spare registers"] -= more
        warp.state["registers"] = wanted
        return False

    return run


def _registers_at_launch(entry: Function, threads: int) -> int:
    share = REGISTER_FILE // (threads * entry.directives.get("minnctapersm", 1)) // 8 * 8
    return min(share, entry.directives.get("maxnreg", 256), 256)
