"""The LLVM instruction of each scalar op. In a text, `{type}` is an operand, and `{=type}` its bare name."""

from __future__ import annotations

from functools import cache

from treadle.ir import DType, Op
from treadle.ir.types import f32

_FLOATS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}
_OF_FLOATS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "div_rn": "fdiv", "rem": "frem",
    "lt": "fcmp olt", "le": "fcmp ole", "gt": "fcmp ogt", "ge": "fcmp oge", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
_INTRINSICS = {
    "fma": "fma", "abs": "fabs", "min": "minnum", "max": "maxnum", "min_nan": "minimum", "max_nan": "maximum",
    "floor": "floor", "ceil": "ceil", "sqrt": "sqrt", "sqrt_rn": "sqrt", "log": "log", "log2": "log2",
}  # fmt: skip
# These flush subnormal numbers, as they do in Triton.
_OF_F32 = {"exp2": "amdgcn.exp2", "sqrt": "amdgcn.sqrt", "rsqrt": "amdgcn.rsq"}
CONSTANT_POINTER = "ptr addrspace(4)"
_MAX_LOADS, _OTHER_COUNTERS = 63, 0x0F70  # the greatest values of the fields of a wait
SCOPES = {"cta": 'syncscope("workgroup")', "gpu": 'syncscope("agent")', "sys": ""}


def type_of(dtype: DType) -> str:
    """An fp8 number is a byte, and a pointer an integer."""
    return _FLOATS.get(dtype.name) or f"i{dtype.bits}"


def hole(type: str) -> str:
    """The place of an operand in a text."""
    return f"{{{type}}}"


def call(gives: str, function: str, *arguments: str) -> str:
    return f"call {gives} @llvm.{function}({', '.join(arguments)})"


def wait_for_loads(left: int) -> str:
    """Until so many are on their way, at most. They arrive in order."""
    high, low = divmod(min(left, _MAX_LOADS), 16)
    return call("void", "amdgcn.s.waitcnt", f"i32 {high << 14 | _OTHER_COUNTERS | low}")


def scalar_text(op: Op) -> str:
    if op.opcode in ("thread_id", "program_id"):
        unit = "workitem" if op.opcode == "thread_id" else "workgroup"
        axis = "xyz"[op.attrs.get("axis", 0)]
        return call("i32", f"amdgcn.{unit}.id.{axis}")
    if op.opcode == "mul" and op.operands[1].constant == -1 and op.result.dtype.is_float:
        return f"fneg {hole(type_of(op.result.dtype))}"
    return _text(op.opcode, op.result.dtype, op.operands[0].dtype, len(op.operands))


@cache
def _text(opcode: str, dtype: DType, source: DType, count: int) -> str:
    gives = type_of(dtype)
    if opcode in ("cast", "bitcast", "copy"):
        conversion = _conversion(dtype, source) if opcode == "cast" else "bitcast"
        return f"{conversion} {hole(type_of(source))} to {gives}"
    if opcode == "select":
        return f"select {{i1}}, {hole(gives)}, {hole(gives)}"
    if source.is_float:
        return _float_text(opcode, gives, source, count)
    return _integer_text(opcode, gives, source)


def _binary(instruction: str, source: DType) -> str:
    type = type_of(source)
    return f"{instruction} {hole(type)}, {hole('=' + type)}"


def _float_text(opcode: str, gives: str, source: DType, count: int) -> str:
    if opcode in _OF_FLOATS:
        return _binary(_OF_FLOATS[opcode], source)
    intrinsic = _OF_F32[opcode] if source is f32 and opcode in _OF_F32 else _INTRINSICS[opcode]
    operands = [hole(type_of(source))] * count
    return call(gives, intrinsic, *operands)


def _integer_text(opcode: str, gives: str, source: DType) -> str:
    operand = hole(type_of(source))
    is_signed = source.kind == "int"
    sign = "s" if is_signed else "u"
    match opcode:
        case "eq" | "ne":
            return _binary(f"icmp {opcode}", source)
        case "lt" | "le" | "gt" | "ge":
            return _binary(f"icmp {sign}{opcode}", source)
        case "div" | "rem":
            return _binary(f"{sign}{opcode}", source)
        case "shr":
            return _binary("ashr" if is_signed else "lshr", source)
        case "min" | "max":
            return call(gives, f"{sign}{opcode}", operand, operand)
        case "abs":
            return call(gives, "abs", operand, "i1 false")
    return _binary(opcode, source)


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
    scope = SCOPES[op.attrs.get("scope", "gpu")]
    ordering = "monotonic" if sem == "relaxed" else sem
    return f"{scope} {ordering}"


def atomic_operation(op: Op) -> tuple[str, str]:
    """The name and the operand type of an `atomicrmw`."""
    kind, dtype = op.attrs["kind"], op.result.dtype
    if "packed" in op.attrs:
        return "fadd", f"<2 x {type_of(op.attrs['packed'])}>"
    if kind == "add" and dtype.is_float:
        return "fadd", type_of(dtype)
    if kind in ("min", "max") and dtype.kind != "int":
        return f"u{kind}", f"i{dtype.bits}"
    return kind, f"i{dtype.bits}"
