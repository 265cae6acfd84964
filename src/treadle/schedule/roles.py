"""Splits a kernel in two: a producer that fills the rings, and the warps that compute."""

from __future__ import annotations

from treadle.analysis.aliasing import AliasAnalysis, Pairs
from treadle.analysis.queries import blocks_in, deciders_of, is_arithmetic, releases
from treadle.hardware.machine import Machine
from treadle.ir import Block, Builder, Effect, Function, Op, effect_of
from treadle.ir.opcodes import CONTROL
from treadle.layout.conversions import assign_layouts
from treadle.passes.dead_code import has_effect, remove_dead_code
from treadle.schedule.kernel import Role


def producible(load: Op, ordering: AliasAnalysis) -> tuple[Pairs, set[Op]] | str:
    """The parameters that must be apart, and the loads to repeat, for a producer to make `load`; or why it cannot.

    The producer redoes all that decides the address, and runs ahead of the computing warps or behind them.
    """
    if blocker := ordering.obstacle(load, ordering.before(load)):
        return f"it must stay behind the {blocker.opcode} at {blocker.span}"
    pairs, repeated = ordering.passing(load, ordering.before(load)), set()
    deciders = [value for op in ordering.nesting[load] for value in deciders_of(op)]
    for op in {value.op: None for value in ordering.flow.upstream([*load.operands, *deciders]) if value.op}:
        if op.opcode == "load" and effect_of(op) is Effect.READ:
            writes = [other for other, effect in ordering.effects.items() if effect is not Effect.READ]
            # The producer may make it late, when a release has already told others that it is done.
            if blocker := ordering.obstacle(op, writes) or next(filter(releases, ordering.after(op)), None):
                return f"its address comes from a load that cannot pass the {blocker.opcode} at {blocker.span}"
            pairs |= ordering.passing(op, writes)
            repeated.add(op)
        elif op.opcode not in CONTROL and not _gives_same_bits_anywhere(op):
            return f"its address depends on the {op.opcode} at {op.span}"
    return pairs, repeated


def _gives_same_bits_anywhere(op: Op) -> bool:
    """Whether `op` is cheap, and its result does not depend on the layout."""
    if op.opcode in ("reduce", "scan"):
        return not any(value.dtype.is_float for value in op.operands)
    return is_arithmetic(op) or op.opcode in ("convert", "program_id", "num_programs", "join", "split")


def split_roles(function: Function, machine: Machine, computing: Role, producer: Role) -> list[Block]:
    """Afterwards the function is one `roles` op, whose blocks are returned."""
    body = Block((), function.body.ops)
    filling = body.clone({})
    remove_dead_code(body, lambda op: has_effect(op) and op.opcode != "ring_push")
    remove_dead_code(filling, lambda op: op.opcode == "ring_push")
    _forget_layouts(filling)
    assign_layouts(function, filling, machine, producer.warps)
    builder = Builder(Block(function.params), function.span)
    builder.op("roles", blocks=[body, filling], roles=(computing, producer))
    builder.op("yield")
    function.body = builder.block
    return [body, filling]


def _forget_layouts(body: Block) -> None:
    for op in body.walk():
        op.attrs.pop("layout", None)
        op.opcode = "hint" if op.opcode == "convert" else op.opcode
    for block in blocks_in(body):
        for value in (*block.args, *(value for op in block.ops for value in op.results)):
            value.layout = None
