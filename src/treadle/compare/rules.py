"""Which launches cannot be repeated safely, and which differences prove nothing. Such a launch is "not compared"."""

from __future__ import annotations

import sys

from treadle.compat.beside.launching import Call
from treadle.ir import Function, Op, Value
from treadle.runtime import drivers
from treadle.runtime.launch import accesses
from treadle.runtime.launch.arrays import Array


class NotCompared(Exception):
    """The text says why, as a clause about the launch."""


def is_capturing(call: Call) -> bool:
    """Whether this thread's launches go into a graph."""
    return bool(call.device and drivers.torch_queries() and sys.modules["torch"].cuda.is_current_stream_capturing())


def check_repeatable(function: Function, call: Call) -> None:
    """Raises unless all that the launch changes is in arrays that can be copied."""
    if is_capturing(call):
        raise NotCompared("it is captured in a graph, where nothing can run beside it")
    if tables := accesses.accessed_indirectly(function, *accesses.WRITES):
        raise NotCompared(f"it writes to addresses from `{call.leaf_names[min(tables)]}`, which lead to no copy")
    if any(op.opcode == "print" for op in function.walk()):
        raise NotCompared("it prints, and would do so again")
    if _has_peers() and any(map(_is_spin_wait, function.walk())):
        raise NotCompared("it may wait for another process, which would not answer a second time")
    for at in accesses.written(function):
        array, name = call.leaves[at], call.leaf_names[at]
        if not isinstance(array, Array) or not array.address:
            continue
        if not array.has_known_storage:
            raise NotCompared(f"it writes to `{name}`, whose size is not known")
        if call.device and (array.place != "gpu" or (array.from_torch and array.ordinal != call.device.ordinal)):
            raise NotCompared(f"it writes to `{name}`, which is not in this GPU's memory")


def _has_peers() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return False
    return bool(distributed.get_world_size() > 1)


def _is_spin_wait(op: Op) -> bool:
    """Impure assembly may have a loop of its own."""
    if op.opcode == "inline_asm":
        return op.attrs["pure"] is False and "bra" in op.attrs["text"]
    return op.opcode == "while" and any(inner.opcode == "atomic" or inner.attrs.get("volatile") for inner in op.walk())


def excuse_for_difference(function: Function, call: Call) -> str | None:
    """Why two right compilers may give other outputs."""
    used = {operand for op in function.walk() for operand in op.operands}
    for op in function.walk():
        # The result of a lock's compare-and-swap decides only when a program goes on.
        if op.opcode == "atomic" and op.attrs["kind"] == "add" and op.result in used:
            return "the outputs differ, but may depend on the order in which programs reach an atomic"
        if call.device is None and op.opcode in ("reduce", "scan", "atomic") and any(map(_is_narrow, op.results)):
            return "the outputs differ, but Triton's interpreter cannot sum in bf16 or fp8"
    return None


def _is_narrow(value: Value) -> bool:
    return value.dtype.is_float and value.dtype.name not in ("f16", "f32", "f64")
