"""The LLVM instruction of each scalar op. In a text, `{type}` is an operand, and `{=type}` its bare name."""

from __future__ import annotations

from functools import cache

from treadle.ir import DType, Op
from treadle.ir.types import f32

_FLOATS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}
_INTRINSICS = {
    "fma": "fma", "abs": "fabs", "min": "minnum", "max": "maxnum", "min_nan": "minimum", "max_nan": "maximum",
    "floor": "floor", "ceil": "ceil", "sqrt": "sqrt", "sqrt_rn": "sqrt", "log": "log", "log2": "log2",
}  # fmt: skip
# These flush subnormal numbers, as they do in Triton.
_OF_F32 = {"exp2": "amdgcn.exp2", "sqrt": "amdgcn.sqrt", "rsqrt": "amdgcn.rsq"}
SCOPES = {"cta": 'syncscope("workgroup")', "gpu": 'syncscope("agent")', "sys": ""}


def type_of(dtype: DType) -> str:
    """An fp8 number is a byte, and a pointer an integer."""
    return _FLOATS.get(dtype.name) or f"i{dtype.bits}"


def call(gives: str, function: str, *arguments: str) -> str:
    return f"call {gives} @llvm.{function}({', '.join(arguments)})"


def scalar_text(op: Op) -> str:
    if op.opcode in ("thread_id", "program_id"):
        unit = "workitem" if op.opcode == "thread_id" else "workgroup"
        return call("i32", f"amdgcn.{unit}.id.{'xyz'[op.attrs.get('axis', 0)]}")
    if op.opcode == "mul" and op.operands[1].constant == -1 and op.result.dtype.is_float:
        return f"fneg {{{type_of(op.result.dtype)}}}"
    return _text(op.opcode, op.result.dtype, op.operands[0].dtype, len(op.operands))


@cache
def _text(opcode: str, dtype: DType, source: DType, count: int) -> str:
    kind, given = type_of(dtype), type_of(source)
    one, two = f"{{{given}}}", f"{{{given}}}, {{={given}}}"
    sign = "s" if source.kind == "int" else "u"
    match opcode:
        case "cast" | "bitcast" | "copy":
            return f"{_conversion(dtype, source) if opcode == 'cast' else 'bitcast'} {one} to {kind}"
        case "select":
            return f"select {{i1}}, {{{kind}}}, {{{kind}}}"
        case "lt" | "le" | "gt" | "ge" | "eq" | "ne" if source.is_float:
            return f"fcmp {'u' if opcode == 'ne' else 'o'}{opcode} {two}"
        case "lt" | "le" | "gt" | "ge" | "eq" | "ne":
            return f"icmp {'' if opcode in ('eq', 'ne') else sign}{opcode} {two}"
        case "add" | "sub" | "mul" | "div" | "div_rn" | "rem" if source.is_float:
            return f"f{opcode[:3]} {two}"
        case _ if source.is_float:
            return call(kind, (source is f32 and _OF_F32.get(opcode)) or _INTRINSICS[opcode], *[one] * count)
        case "div" | "rem":
            return f"{sign}{opcode} {two}"
        case "shr":
            return f"{'a' if sign == 's' else 'l'}shr {two}"
        case "min" | "max":
            return call(kind, f"{sign}{opcode}", one, one)
        case "abs":
            return call(kind, "abs", one, "i1 false")
    return f"{opcode} {two}"


def _conversion(dtype: DType, source: DType) -> str:
    if source.is_float and dtype.is_float:
        return "fpext" if dtype.bits > source.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if dtype.kind == "int" else "fptoui"
    if dtype.is_float:
        return "sitofp" if source.kind == "int" else "uitofp"
    if dtype.bits <= source.bits:
        return "trunc" if dtype.bits < source.bits else "bitcast"
    return "sext" if source.kind == "int" else "zext"


def atomic_ordering(op: Op) -> str:
    sem = op.attrs.get("sem", "acq_rel")
    return f"{SCOPES[op.attrs.get('scope', 'gpu')]} {'monotonic' if sem == 'relaxed' else sem}"


def atomic_operation(op: Op) -> tuple[str, str]:
    """The name and the operand type of an `atomicrmw`."""
    kind, dtype = op.attrs["kind"], op.result.dtype
    if "packed" in op.attrs:
        return "fadd", f"<2 x {type_of(op.attrs['packed'])}>"
    if kind == "add":
        return "fadd" if dtype.is_float else "add", type_of(dtype)
    unsigned = kind in ("min", "max") and dtype.kind != "int"
    return f"u{kind}" if unsigned else kind, f"i{dtype.bits}"
