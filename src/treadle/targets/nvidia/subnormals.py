"""Which f32 instructions flush subnormal numbers to zero: those that do in Triton's code, and no others.

| In a kernel | PTX |
|-|-|
| `tl.exp` | `ex2.approx`, which ptxas makes four instructions in order to keep them |
| `tl.exp2`, `tl.sqrt`, `tl.rsqrt` | `.approx.ftz`, since Triton takes them from libdevice |
| `/`, `tl.fdiv`, `tl.div_rn`, `tl.sqrt_rn` | Never `.ftz` |
| libdevice | `.ftz` where its source asks whether it may |

`enable_reflect_ftz=False` answers libdevice's question with no.
"""

from __future__ import annotations

from treadle.analysis.queries import users_in
from treadle.ir import Attributes, Function, Op

_FROM_LIBDEVICE = {
    "exp2": "ex2.approx", "sqrt": "sqrt.approx", "rsqrt": "rsqrt.approx", "__nv_sqrtf": "sqrt.approx",
    "__nv_exp2f": "ex2.approx", "__nv_fast_expf": "ex2.approx", "__nv_rsqrtf": "rsqrt.approx",
    "__nv_fsqrt_rn": "sqrt.rn", "__nv_fdiv_rn": "div.rn", "__nv_fast_fdividef": "div.approx",
}  # fmt: skip
_KEEPING_EXP2, _FLUSHING_EXP2 = "ex2.approx.f32 $0, $1;", "ex2.approx.ftz.f32 $0, $1;"
_ABSORBS_SUBNORMALS = 2.0**-100  # adding one to a number of this size or more leaves it as it is


def instruction_for(opcode: str, attrs: Attributes, flush: bool) -> str | None:
    """The instruction of an f32 op, if it has both forms. That of `exp` takes its operand times log2(e)."""
    if name := _FROM_LIBDEVICE.get(attrs.get("symbol", opcode)):
        return f"{name}.ftz.f32" if flush else f"{name}.f32"
    if opcode == "exp":
        return "ex2.approx.f32"
    return "div.approx.f32" if attrs.get("approx") else None


def flush_unseen(threads: Function) -> None:
    """Flush an exponential that is only added to a constant, as in a sigmoid. The sum has the same bits."""
    exponentials = [op for op in threads.walk() if op.opcode == "native" and op.attrs["text"] == _KEEPING_EXP2]
    if not exponentials:
        return
    users = users_in(threads.body)
    for op in exponentials:
        if all(map(_adds_a_constant, users[op.result])):
            op.attrs["text"] = _FLUSHING_EXP2


def _adds_a_constant(op: Op) -> bool:
    return op.opcode in ("add", "sub") and any(abs(value.constant or 0) >= _ABSORBS_SUBNORMALS for value in op.operands)
