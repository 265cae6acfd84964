"""Decodes CDNA's assembly for the simulator's core. Each module of instructions registers its decoders on import.

A wave never diverges: the core runs it whole, and vector instructions obey EXEC, which is an ordinary register.
"""

from __future__ import annotations

from collections.abc import Mapping

from treadle.simulator.amdgcn import accesses, conversions, floats, integers, lds, matrices, scalars  # noqa: F401
from treadle.simulator.amdgcn.decoding import Decoding
from treadle.simulator.amdgcn.dispatch import Dispatch
from treadle.simulator.amdgcn.registers import LANES, fresh
from treadle.simulator.amdgcn.syntax import Module, Statement, parse
from treadle.simulator.amdgcn.wait_states import check_accumulators
from treadle.simulator.code import Instruction, Kernel, Machine, Mask
from treadle.simulator.decoding import Unknown, refusing
from treadle.simulator.faults import SimulationError, Site
from treadle.simulator.memory import host_buffer
from treadle.simulator.warp import Warp


def decode(text: str, entry_name: str) -> Kernel:
    module = parse(text)
    dispatch, variables = Dispatch(module, entry_name), host_buffer("the kernel's constants", bytes(module.data))
    addresses = module.labels | {name: variables[0].address + offset for name, offset in module.variables.items()}
    guesses = accesses.first_guesses(module.statements)
    instructions = [_instruction(each, module, addresses, each.line in guesses) for each in module.statements]
    check_accumulators(module.statements)
    entry = module.labels[entry_name]
    if dispatch.preloaded:  # firmware that preloads arguments skips the prologue that would fetch them
        entry = next(module.labels[s.operands[0]] for s in module.statements[entry:] if s.opcode == "s_branch")
    return Kernel(
        entry_name,
        Machine(LANES, banks=64 if module.chip == "gfx950" else 32, sector_bytes=64, lockstep=True),
        [*instructions, Instruction(_past_the_end, "(the end of the code)", text.count("\n"))],
        entry,
        fresh(),
        dispatch.start,
        dispatch.pack,
        dynamic_shared_start=dispatch.static_lds,
        local_bytes=dispatch.scratch_bytes,
        variables=[variables, (dispatch.printed.region, dispatch.printed.bytes)],
        finish=dispatch.printed.print,
    )


def _instruction(statement: Statement, module: Module, addresses: Mapping[str, int], guesses: bool) -> Instruction:
    decoding = Decoding(statement, module, addresses, guesses)
    with refusing(f"`{statement.opcode}`", Site("this", statement.span, statement.text, statement.line)):
        run = decoding.decode()
        if decoding.modifiers:
            raise Unknown(f"the simulator does not know it with {next(iter(decoding.modifiers))}")
    reads, writes = frozenset(decoding.reads), frozenset(decoding.writes)
    store = (statement.span or statement.line, statement.discriminator) if decoding.stores_globally else None
    instruction = Instruction(run, statement.text, statement.line, statement.span, reads, writes, store=store)
    instruction.may_have_users_line = statement.opcode.startswith(("buffer_load_sbyte", "buffer_load_sshort"))
    return instruction


def _past_the_end(warp: Warp, _: Mask) -> None:
    raise SimulationError("out of bounds", "a wave runs past the last instruction")
