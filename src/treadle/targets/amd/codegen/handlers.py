"""The ops that CDNA lowers in its own way."""

from __future__ import annotations

from treadle.abi.contract import within_reach
from treadle.analysis.queries import is_innermost_loop
from treadle.ir import Op
from treadle.ir.attributes import only
from treadle.lower.context import Handler
from treadle.lower.elementwise import all_hold
from treadle.lower.kernel import COMMON_HANDLERS
from treadle.targets.amd.codegen import direct, printf
from treadle.targets.amd.codegen.context import AmdLowering
from treadle.targets.amd.codegen.inline import lower_inline_assembly
from treadle.targets.amd.codegen.instructions import call


def _for(lowering: AmdLowering, op: Op) -> None:
    outside = lowering.barriers_wait_for_copies
    has_own_waits = any(inner.opcode == "copy_in" for inner in op.blocks[0].ops) and is_innermost_loop(op)
    lowering.barriers_wait_for_copies &= not has_own_waits
    COMMON_HANDLERS["for"](lowering, op)
    if has_own_waits:
        direct.relax_waits(lowering, op)
    lowering.barriers_wait_for_copies = outside
    loop = next(made for made in reversed(lowering.builder.block.ops) if made.opcode == "for")
    loop.attrs["recipe"] = op.attrs.get("recipe", "none")


def _labelled(lowering: AmdLowering, op: Op) -> None:
    """Lower `op` as usual, and tell the recipes which dot or operand its instructions belong to."""
    ops = lowering.builder.block.ops
    start = len(ops)
    (direct.copy_in if op.opcode == "copy_in" else COMMON_HANDLERS[op.opcode])(lowering, op)
    for made in ops[start:]:
        if "mfma" in made.attrs:
            made.attrs["of_dot"] = op.attrs.get("level", 0), start
        elif made.opcode in ("load_global", "copy_global", "store_shared", "load_shared"):
            made.attrs.update(only(op.attrs, "operand", "read_ahead"))


def _access(lowering: AmdLowering, op: Op) -> None:
    """Only offsets from one parameter stay near it. A pointer that was made of integers may lead anywhere."""
    # Safe because `roots` proves the pointer's origin at compile time
    # (test_a_pointer_made_of_integers_reaches_other_memory).
    roots = op.attrs.get("roots", ())
    is_near = len(roots) == 1 and within_reach(roots[0]) not in lowering.kernel.waived
    lowering.builder.base = roots[0] if is_near else None
    _labelled(lowering, op)


def _directive(lowering: AmdLowering, op: Op) -> None:
    lowering.builder.op("directive", **op.attrs)


def _from_shared(lowering: AmdLowering, op: Op) -> None:
    view, *prefetched = op.operands
    # Even if it came round a loop, its address is a constant. Safe because `behind` gives every buffer that it can be.
    buffers = lowering.buffers.behind(view)
    if len(buffers) == 1 and (buffer := buffers.pop()).bytes == view.type.bytes:
        lowering.scalars[view] = lowering.builder.index(buffer.offset)
    _labelled(lowering, op)
    # Safe because both reads are of one view, in one layout, and the checker keeps the next write after both.
    for early in prefetched:  # the reads that this leaves unused are removed as dead code
        tile = lowering.tiles[early]
        first_part = {at: value for at, value in tile.items() if not at & op.attrs["rest"]}
        lowering.tiles[op.result].update(first_part)


def _assert(lowering: AmdLowering, op: Op) -> None:
    builder = lowering.builder

    def trap() -> None:
        builder.op("native_effect", [], [], text=call("void", "trap"))

    builder.branch(builder.negation(all_hold(lowering, op)), trap, keeps=(True, False))


HANDLERS: dict[str, Handler] = COMMON_HANDLERS | {
    "dot": _labelled,
    "to_shared": _labelled,
    "load": _access,
    "copy_in": _access,
    "copy_wait": direct.copy_wait,
    "store": _access,
    "for": _for,
    "from_shared": _from_shared,
    "inline_asm": lower_inline_assembly,
    "assert": _assert,
    "print": printf.print_,
    "directive": _directive,
}
