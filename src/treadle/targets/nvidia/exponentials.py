"""Spares `tl.exp` the three further instructions that keep a subnormal result, wherever that changes no bit."""

from __future__ import annotations

from treadle.analysis.queries import users_in
from treadle.ir import Function, Op, Value
from treadle.ir.types import f32, u32
from treadle.lower.builder import bit_pattern
from treadle.targets.nvidia.builder import PtxBuilder
from treadle.targets.nvidia.guarded_groups import Shortcut, each, take_shortcut

_KEEPING, _FLUSHING = "ex2.approx.f32 $0, $1;", "ex2.approx.ftz.f32 $0, $1;"
_ABSORBS_SUBNORMALS = 2.0**-100  # adding one to a number of this size or more leaves it as it is
# The two forms agree outside these exponents: above them the result is normal, and below them it rounds to zero.
_FIRST_BITS, _LAST_BITS = bit_pattern(-126.0, f32), bit_pattern(-152.0, f32)
_FEWEST = 8  # behind one test: fewer do not repay the branch


def _keeps(op: Op) -> bool:
    return op.opcode == "native" and op.attrs["text"] == _KEEPING


def flush_unseen(threads: Function) -> None:
    """Flush an exponential that is only added to a constant, as in a sigmoid. The sum has the same bits."""
    exponentials = list(filter(_keeps, threads.walk()))
    if not exponentials:
        return
    users = users_in(threads.body)
    for op in exponentials:
        if all(map(_adds_a_constant, users[op.result])):
            op.attrs["text"] = _FLUSHING


def _adds_a_constant(op: Op) -> bool:
    return op.opcode in ("add", "sub") and any(abs(value.constant or 0) >= _ABSORBS_SUBNORMALS for value in op.operands)


def flush_when_none_is_subnormal(threads: Function, capability: int) -> None:
    """Safe because each thread tests its exponents. From sm90 on, that takes one instruction for each."""
    shortcut = Shortcut(_KEEPING, _FEWEST, _none_is_subnormal, each(_FLUSHING), each(_KEEPING))
    take_shortcut(threads, shortcut, capability)


def _none_is_subnormal(builder: PtxBuilder, exponents: list[Value]) -> Value:
    distances = [builder.apply("add", builder.bitcast(exponent, u32), -_FIRST_BITS) for exponent in exponents]
    nearest = distances[0]
    for distance in distances[1:]:
        nearest = builder.emit("min", distance, nearest)
    return builder.apply("gt", nearest, _LAST_BITS - _FIRST_BITS)
