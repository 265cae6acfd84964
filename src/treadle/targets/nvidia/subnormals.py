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

from treadle.ir import Attributes

_FROM_LIBDEVICE = {
    "exp2": "ex2.approx", "sqrt": "sqrt.approx", "rsqrt": "rsqrt.approx", "__nv_sqrtf": "sqrt.approx",
    "__nv_exp2f": "ex2.approx", "__nv_fast_expf": "ex2.approx", "__nv_rsqrtf": "rsqrt.approx",
    "__nv_fsqrt_rn": "sqrt.rn", "__nv_fdiv_rn": "div.rn", "__nv_fast_fdividef": "div.approx",
}  # fmt: skip


def instruction_for(opcode: str, attrs: Attributes, flush: bool) -> str | None:
    """The instruction of an f32 op, if it has both forms. That of `exp` takes its operand times log2(e)."""
    if name := _FROM_LIBDEVICE.get(attrs.get("symbol", opcode)):
        return f"{name}.ftz.f32" if flush else f"{name}.f32"
    if opcode == "exp":
        return "ex2.approx.f32"
    return "div.approx.f32" if attrs.get("approx") else None
