"""The PTX of each scalar op. In a text, $0, $1, ... are the op's results and then its operands."""

from __future__ import annotations

from functools import cache

from treadle.ir import DType, Op
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, f64, i1
from treadle.targets.nvidia import caching

_SPECIAL = {
    "program_id": "%ctaid",
    "num_programs": "%nctaid",
    "block_id": "%ctaid",
    "num_blocks": "%nctaid",
    "thread_id": "%tid",
}
_OF_F32 = {"div": "div.full", "min_nan": "min.NaN", "max_nan": "max.NaN"}
_OF_FLOATS = {"div_rn": "div.rn", "sqrt_rn": "sqrt.rn", "min": "min", "max": "max", "abs": "abs"}


def register_bits(dtype: DType) -> int:
    """An 8-bit value is the low byte of a 32-bit register, whose other bits mean nothing."""
    return 32 if dtype.bits == 8 else dtype.bits


def type_name(dtype: DType) -> str:
    return dtype.name if dtype.is_float else f"{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"


def move(dtype: DType) -> str:
    return "mov.pred" if dtype is i1 else f"mov.b{register_bits(dtype)}"


def scalar_text(op: Op) -> str:
    if op.opcode in _SPECIAL:
        return f"mov.u32 $0, {_SPECIAL[op.opcode]}.{'xyz'[op.attrs.get('axis', 0)]};"
    detail = op.attrs.get("index", op.attrs.get("rounding"))
    if op.opcode == "mul" and op.operands[1].constant == -1 and op.result.dtype in (f32, f64):
        return f"neg.{op.result.dtype} $0, $1;"
    if op.opcode == "sub" and str(op.operands[0].constant) == "-0.0" and op.result.dtype in (f32, f64):
        return f"neg.{op.result.dtype} $0, $2;"
    return _text(
        op.opcode, op.result.dtype, op.operands[-1 if op.opcode == "select" else 0].dtype, len(op.operands), detail
    )


@cache
def _text(opcode: str, dtype: DType, source: DType, count: int, detail: object) -> str:
    names, kind = ", ".join(f"${index}" for index in range(count + 1)), type_name(source)
    match opcode:
        case "cast":
            return _cast(dtype, source, detail == "rtz")
        case "bitcast" | "copy":
            return f"{move(dtype)} $0, $1;"
        case "pack":
            return _pack(source.bits, count)
        case "unpack":
            assert isinstance(detail, int)
            return _unpack(source.bits, dtype.bits, detail)
        case "funnel":
            return f"shf.r.wrap.b32 {names};"
        case "select" if dtype is i1:
            return "{ .reg .pred yes, no; and.pred yes, $1, $2; and.pred no, !$1, $3; or.pred $0, yes, no; }"
        case "select":
            return f"selp.b{register_bits(dtype)} $0, $2, $3, $1;"
        case "lt" | "le" | "gt" | "ge" | "eq" | "ne":
            return f"setp.{opcode}{'u' * (opcode == 'ne' and source.is_float)}.{kind} {names};"
        case "and" | "or" | "xor":
            return f"{opcode}.{'pred' if dtype is i1 else f'b{dtype.bits}'} {names};"
        case "shl" | "shr":
            name = f"shl.b{dtype.bits}" if opcode == "shl" else f"shr.{kind}"
            return (
                f"{name} {names};" if dtype.bits == 32 else f"{{ .reg .b32 n; cvt.u32.u64 n, $2; {name} $0, $1, n; }}"
            )
        case "floor" | "ceil":
            return f"cvt.r{'m' if opcode == 'floor' else 'p'}i.{kind}.{kind} {names};"
        case "mulhi":
            return f"mul.hi.u{dtype.bits} {names};"
    if not source.is_float:
        return f"{ {'mul': 'mul.lo', 'fma': 'mad.lo'}.get(opcode, opcode) }.{kind} {names};"
    # Without .rn, ptxas would fuse a product and a sum wherever the schedule happened to put them together.
    return f"{(source is f32 and _OF_F32.get(opcode)) or _OF_FLOATS.get(opcode, f'{opcode}.rn')}.{kind} {names};"


def _cast(dtype: DType, source: DType, toward_zero: bool) -> str:
    if dtype in (e4m3, e5m2):
        return f"{{ .reg .b16 pair; cvt.rn.satfinite.{dtype}x2.f32 pair, $1, $1; cvt.u32.u16 $0, pair; }}"
    if source in (e4m3, e5m2):
        return (
            f"{{ .reg .b16 pair; .reg .b32 both; cvt.u16.u32 pair, $1; cvt.rn.f16x2.{source}x2 both, pair; "
            "cvt.u16.u32 $0, both; }"
        )
    if source is bf16:
        return "mov.b32 $0, {0, $1};"
    if dtype.is_integer and source.is_integer and dtype.bits <= source.bits:
        same = register_bits(dtype) == register_bits(source)
        return f"{move(dtype)} $0, $1;" if same else f"cvt.u{register_bits(dtype)}.u{source.bits} $0, $1;"
    rounding = ""
    if source.is_float and dtype.is_integer:
        rounding = ".rzi"
    elif dtype.is_float and (source.is_integer or dtype.bits < source.bits):
        rounding = ".rz" if toward_zero else ".rn"
    return f"cvt{rounding}.{type_name(dtype)}.{type_name(source)} $0, $1;"


def _pack(bits: int, count: int) -> str:
    if bits > 8:
        return f"mov.b{bits * count} $0, {{{', '.join(f'${index + 1}' for index in range(count))}}};"
    low = "{ .reg .b32 low, high; prmt.b32 low, $1, $2, 0x40; "
    if count == 2:
        return low + "cvt.u16.u32 $0, low; }"
    return low + "prmt.b32 high, $3, $4, 0x40; prmt.b32 $0, low, high, 0x5410; }"


def _unpack(whole: int, bits: int, index: int) -> str:
    if bits > 8:
        return f"mov.b{whole} {{{', '.join('$0' if at == index else '_' for at in range(whole // bits))}}}, $1;"
    return f"shr.b32 $0, $1, {8 * index};" if whole == 32 else f"cvt.u32.u16 $0, $1; shr.b32 $0, $0, {8 * index};"


def access_suffix(op: Op, words: int, bits: int) -> str:
    """Of `ld` or `st`, in global or shared memory."""
    attrs, space = op.attrs, op.opcode.partition("_")[2]
    qualifiers = f".volatile.{space}" if attrs.get("volatile") else f".{space}{caching.of_access(attrs).qualifiers}"
    return f"{qualifiers}{f'.v{words}' * (words > 1)}.{'u' if bits == 8 else 'b'}{bits}"


def atomic_text(op: Op, capability: int) -> str:
    """The operands are the result, the predicate, the address and the values."""
    attrs, dtype = op.attrs, op.result.dtype
    kind, sem, element = attrs["kind"], attrs.get("sem", "acq_rel"), attrs.get("packed", dtype)
    order = f"{sem}.{attrs.get('scope', 'gpu')}.global"
    start = f"{move(dtype)} $0, 0;\n"
    if kind in ("xchg", "cas", "and", "or", "xor"):
        operation = f"{'exch' if kind == 'xchg' else kind}.b{dtype.bits}"
    else:
        name = "u64" if kind == "add" and dtype.name == "i64" else type_name(element)
        operation = f"{kind}{'.noftz' * (element in (f16, bf16))}.{name}{'x2' * ('packed' in attrs)}"
    if kind == "add" and element is bf16 and capability < 90:
        bits, form, one = (32, "bf16x2", "0x3f803f80") if "packed" in attrs else (16, "bf16", "0x3f80")
        return start + (
            f"{{ .reg .b{bits} seen, sum, one; .reg .pred again; mov.b{bits} one, {one};\n@!$1 bra DONE;\n"
            f"RETRY: mov.b{bits} seen, $0; fma.rn.{form} sum, seen, one, $3;\n"
            f"atom.{order}.cas.b{bits} $0, [$2], seen, sum;\n"
            f"setp.ne.b{bits} again, $0, seen; @again bra RETRY;\nDONE: }}"
        )
    if attrs["unused"] and kind not in ("xchg", "cas") and sem in ("relaxed", "release"):
        return f"@$1 red.{order}.{operation} [$2], $3;"
    return start + f"@$1 atom.{order}.{operation} $0, [$2], $3{', $4' * (kind == 'cas')};"
