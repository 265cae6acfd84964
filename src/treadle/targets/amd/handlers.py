"""The ops that CDNA lowers in its own way."""

from __future__ import annotations

from treadle.errors import CompilationError
from treadle.ir import Op, Value
from treadle.ir.types import i1, integer
from treadle.lower.context import Handler, thread_type
from treadle.lower.elementwise import define_from_packs, in_packs
from treadle.lower.kernel import COMMON_HANDLERS
from treadle.targets.amd.context import AmdLowering
from treadle.targets.amd.instructions import call


def _for(lowering: AmdLowering, op: Op) -> None:
    COMMON_HANDLERS["for"](lowering, op)
    loop = next(made for made in reversed(lowering.builder.block.ops) if made.opcode == "for")
    loop.attrs["recipe"] = op.attrs.get("recipe", "none")


def _labelled(lowering: AmdLowering, op: Op) -> None:
    """Lower `op` as usual, and tell the recipes which dot or operand its instructions belong to."""
    ops = lowering.builder.block.ops
    start = len(ops)
    COMMON_HANDLERS[op.opcode](lowering, op)
    for made in ops[start:]:
        if "mfma" in made.attrs:
            made.attrs["dot"] = op.attrs.get("level", 0), start
        elif made.opcode in ("load_global", "store_shared", "load_shared"):
            made.attrs.update({key: op.attrs[key] for key in ("operand", "prefetch") if key in op.attrs})


def _directive(lowering: AmdLowering, op: Op) -> None:
    lowering.builder.op("directive", **op.attrs)


def _from_shared(lowering: AmdLowering, op: Op) -> None:
    view, *prefetched = op.operands
    if len(buffers := lowering.buffers.behind(view)) == 1:  # even if it came round a loop, its address is a constant
        lowering.scalars[view] = lowering.builder.index(buffers.pop().offset)
    _labelled(lowering, op)
    for early in prefetched:  # the reads that this leaves unused are removed as dead code
        tile = lowering.tiles[early]
        lowering.tiles[op.result].update({at: value for at, value in tile.items() if not at & op.attrs["rest"]})


def _inline_asm(lowering: AmdLowering, op: Op) -> None:
    """As in Triton, narrow elements share 32-bit registers."""
    builder, pack = lowering.builder, op.attrs["pack"]

    def per_register(value: Value) -> int:
        return 1 if value.dtype is i1 else max(min(32 // value.dtype.bits, pack), 1)

    outputs = [value for value in op.results for _ in range(pack // per_register(value))]
    types = [
        (integer(v.dtype.bits * per_register(v)) if per_register(v) > 1 else thread_type(v.dtype)).scalar
        for v in outputs
    ]
    opcode, packs = "native_read" if op.attrs["pure"] else "native_effect", []
    for offsets, rows in in_packs(lowering, op, pack):
        steps = [(row, per_register(row[0])) for row in rows]
        words = [builder.pack(row[at : at + n]) if n > 1 else row[at] for row, n in steps for at in range(0, pack, n)]
        results = builder.op(opcode, words, types, assembly=(op.attrs["text"], op.attrs["constraints"])).results
        parts = (builder.unpack(word, thread_type(v.dtype)) for word, v in zip(results, outputs, strict=True))
        packs.append((offsets, [value for part in parts for value in part]))
    define_from_packs(lowering, op, packs)


def _assert(lowering: AmdLowering, op: Op) -> None:
    builder, fails = lowering.builder, lowering.builder.const(0, i1)
    for _, ((holds,),) in in_packs(lowering, op, 1):
        fails = builder.emit("or", fails, builder.negation(holds))

    def trap() -> None:
        builder.op("native_effect", [], [], text=call("void", "trap"))

    builder.branch(fails, trap, rare=(True, False))


def _print(lowering: AmdLowering, op: Op) -> None:
    raise CompilationError("a kernel cannot print on AMD's GPUs: run it with the target cpu to see its output", op.span)


HANDLERS: dict[str, Handler] = COMMON_HANDLERS | {
    **dict.fromkeys(("dot", "load", "to_shared"), _labelled),
    "for": _for, "from_shared": _from_shared, "inline_asm": _inline_asm, "assert": _assert,
    "print": _print, "directive": _directive,
}  # fmt: skip
