"""The PTX of each scalar op. In a text, $0, $1, ... are the op's results and then its operands."""

from __future__ import annotations

from functools import cache

from treadle.analysis.queries import behind
from treadle.ir import DType, Op, Value
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, f64, i1
from treadle.targets.nvidia import caching

_SPECIAL = {
    "program_id": "%ctaid",
    "num_programs": "%nctaid",
    "block_id": "%ctaid",
    "num_blocks": "%nctaid",
    "thread_id": "%tid",
}
_OF_INTEGERS = {"mul": "mul.lo", "fma": "mad.lo"}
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
    dtype, operands = op.result.dtype, op.operands
    if op.opcode == "mul" and operands[1].constant == -1 and dtype in (f32, f64):
        return f"neg.{dtype} $0, $1;"
    if op.opcode == "sub" and str(operands[0].constant) == "-0.0" and dtype in (f32, f64):
        return f"neg.{dtype} $0, $2;"
    if op.opcode == "cast":
        return _cast(dtype, operands[0].dtype, op.attrs.get("rounding") == "rtz")
    if op.opcode == "unpack":
        by_move = dtype.bits > 16 or (dtype.bits == 16 and _is_in_every_thread(operands[0]))
        return _unpack(operands[0].dtype.bits, dtype.bits, op.attrs["index"], by_move)
    return _text(op.opcode, dtype, operands[0].dtype, len(operands))


@cache
def _text(opcode: str, dtype: DType, source: DType, count: int) -> str:
    if opcode == "pack":
        return _pack(source.bits, count)
    if opcode == "select" and dtype is i1:
        return "{ .reg .pred yes, no; and.pred yes, $1, $2; and.pred no, !$1, $3; or.pred $0, yes, no; }"
    if opcode == "select" and dtype is f32:
        return "selp.f32 $0, $2, $3, $1;"
    if opcode == "select":
        return f"selp.b{register_bits(dtype)} $0, $2, $3, $1;"
    name = _mnemonic(opcode, dtype, source)
    if opcode in ("shl", "shr") and dtype.bits != 32:  # the amount always has 32 bits
        return f"{{ .reg .b32 n; cvt.u32.u64 n, $2; {name} $0, $1, n; }}"
    return f"{name} {', '.join(f'${index}' for index in range(count + 1))};"


def _mnemonic(opcode: str, dtype: DType, source: DType) -> str:
    kind = type_name(source)
    match opcode:
        case "bitcast" | "copy":
            return move(dtype)
        case "funnel":
            return "shf.r.wrap.b32"
        case "ne" if source.is_float:
            return f"setp.neu.{kind}"
        case "lt" | "le" | "gt" | "ge" | "eq" | "ne":
            return f"setp.{opcode}.{kind}"
        case "and" | "or" | "xor" | "shl":
            return f"{opcode}.pred" if dtype is i1 else f"{opcode}.b{dtype.bits}"
        case "floor" | "ceil":
            return f"cvt.{'rmi' if opcode == 'floor' else 'rpi'}.{kind}.{kind}"
        case "mulhi":
            return f"mul.hi.u{dtype.bits}"
    if not source.is_float:
        return f"{_OF_INTEGERS.get(opcode, opcode)}.{kind}"
    # Without .rn, ptxas would fuse a product and a sum wherever the schedule happened to put them together.
    names = _OF_FLOATS | _OF_F32 if source is f32 else _OF_FLOATS
    return f"{names.get(opcode, f'{opcode}.rn')}.{kind}"


@cache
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
    conversion = f"cvt{rounding}.{type_name(dtype)}.{type_name(source)}"
    return _with_own_low_word(conversion) if source.bits == 64 > dtype.bits else f"{conversion} $0, $1;"


def _with_own_low_word(conversion: str) -> str:
    """ptxas 13.0 takes two narrowing conversions for the same if their operands' low words are in the same register.

    A shift across both words, by a zero that it cannot know, gives each operand a low word of its own.
    """
    return (
        "{ .reg .b32 low, high, zero; .reg .b64 own; mov.u32 zero, %nctaid.z; shr.u32 zero, zero, 16; "
        "mov.b64 {low, high}, $1; shf.r.wrap.b32 low, low, high, zero; mov.b64 own, {low, high}; "
        f"{conversion} $0, own; }}"
    )


def _pack(bits: int, count: int) -> str:
    if bits > 8:
        return f"mov.b{bits * count} $0, {{{', '.join(f'${index + 1}' for index in range(count))}}};"
    low = "{ .reg .b32 low, high; prmt.b32 low, $1, $2, 0x40; "
    if count == 2:
        return low + "cvt.u16.u32 $0, low; }"
    return low + "prmt.b32 high, $3, $4, 0x40; prmt.b32 $0, low, high, 0x5410; }"


def _is_in_every_thread(word: Value) -> bool:
    """Whether it comes from a load or from arithmetic on f16, neither of which writes a warp's uniform registers."""
    op = behind(word, "bitcast").op
    return op is not None and (op.opcode in ("load_global", "load_shared") or "f16x2" in op.attrs.get("text", ""))


@cache
def _unpack(whole: int, bits: int, index: int, by_move: bool) -> str:
    """ptxas folds a `mov` into what uses it, but may take a uniform register's high half from the next register."""
    if by_move:
        return f"mov.b{whole} {{{', '.join('$0' if at == index else '_' for at in range(whole // bits))}}}, $1;"
    if bits == 16 and index == 0:
        return f"cvt.u16.u{whole} $0, $1;"
    if bits == 16:
        return f"{{ .reg .b{whole} part; shr.b{whole} part, $1, {16 * index}; cvt.u16.u{whole} $0, part; }}"
    return f"shr.b32 $0, $1, {8 * index};" if whole == 32 else f"cvt.u32.u16 $0, $1; shr.b32 $0, $0, {8 * index};"


def access_suffix(op: Op, words: int, bits: int) -> str:
    """Of `ld` or `st`, in global or shared memory."""
    attrs, space = op.attrs, op.opcode.partition("_")[2]
    qualifiers = f".volatile.{space}" if attrs.get("volatile") else f".{space}{caching.of_access(attrs).qualifiers}"
    vector = f".v{words}" if words > 1 else ""
    return f"{qualifiers}{vector}.{'u' if bits == 8 else 'b'}{bits}"


def atomic_text(op: Op, capability: int) -> str:
    """The operands are the result, the predicate, the address and the values."""
    attrs, dtype = op.attrs, op.result.dtype
    kind, order, cleared = attrs["kind"], f"{attrs['sem']}.{attrs['scope']}.global", f"{move(dtype)} $0, 0;\n"
    if kind == "add" and attrs.get("packed", dtype) is bf16 and capability < 90:
        return cleared + _by_swapping(order, dtype.bits, _bf16_sum("packed" in attrs))
    if kind in ("min", "max") and dtype.bits == 16:
        return cleared + _by_swapping(order, dtype.bits, f"{kind}.{type_name(dtype)} new, seen, $3;")
    operation = _atomic_operation(kind, dtype, attrs.get("packed"))
    if attrs["unused"] and kind not in ("xchg", "cas") and attrs["sem"] in ("relaxed", "release"):
        return f"@$1 red.{order}.{operation} [$2], $3;"
    values = "$3, $4" if kind == "cas" else "$3"
    return cleared + f"@$1 atom.{order}.{operation} $0, [$2], {values};"


def _atomic_operation(kind: str, dtype: DType, packed: DType | None) -> str:
    if kind in ("xchg", "cas", "and", "or", "xor"):
        return f"{'exch' if kind == 'xchg' else kind}.b{dtype.bits}"
    if packed:
        return f"{kind}.noftz.{packed}x2"
    if dtype in (f16, bf16):
        return f"{kind}.noftz.{dtype}"
    return "add.u64" if kind == "add" and dtype.name == "i64" else f"{kind}.{type_name(dtype)}"


def _bf16_sum(in_pairs: bool) -> str:
    """Chips before Hopper have no addition of bf16, atomic or not."""
    bits, form, one = (32, "bf16x2", "0x3f803f80") if in_pairs else (16, "bf16", "0x3f80")
    return f"mov.b{bits} new, {one}; fma.rn.{form} new, seen, new, $3;"


def _by_swapping(order: str, bits: int, update: str) -> str:
    """An atomic that the chip lacks. `update` works out `new` from `seen`, of which the result is the first guess.

    The lanes that enter the loop leave it as one. ptxas lets those of a loop that retries run apart, but puts no join
    before the next barrier. They may be fewer than a warp, where inline assembly decides a branch.
    """
    return (
        f"{{ .reg .b{bits} seen, new; .reg .b32 lanes; .reg .pred pending, again;\n"
        "activemask.b32 lanes; mov.pred pending, $1;\n"
        f"RETRY: mov.b{bits} seen, $0; {update}\n"
        f"@pending atom.{order}.cas.b{bits} $0, [$2], seen, new;\n"
        f"setp.ne.b{bits} pending, $0, seen; vote.sync.any.pred again, pending, lanes; @again bra.uni RETRY; }}"
    )
