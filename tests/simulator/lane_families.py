"""Instructions that work on registers alone, each on the same hard operands.

In a form, `=f32` stands for a result and a bare type for an operand. `small` is a u32 below 70.
"""

import itertools
import re
from functools import cache

import ml_dtypes
import numpy as np
from probes import Probe

THREADS = 512
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64, "tf32": np.float32}
FLOATS |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_OPERAND = re.compile(r"(?<![\w.%])(=?)(pred|small|[bsu](?:16|32|64)|(?:b?f16|e4m3|e5m2)(?:x2)?|t?f32|f64)\b")


def forms(template, **choices):
    """`template` for every combination. Choices are separated by spaces, and "-" is the empty one."""
    rows = itertools.product(*([word.strip("-") for word in words.split()] for words in choices.values()))
    return [template.format(**dict(zip(choices, row, strict=True))) for row in rows]


INTEGERS, SIGNED, BITS, HALVES = "s16 u16 s32 u32 s64 u64", "s16 s32 s64", "b16 b32 b64", "f16 f16x2 bf16 bf16x2"
ROUNDINGS, WHOLE = "rn rz rm rp", "rni rzi rmi rpi"

EXACT = {
    "integer arithmetic": [
        *forms("{o}.{t} ={t}, {t}, {t}", o="add sub mul.lo mul.hi min max", t=INTEGERS),
        *forms("or.b{n} %{r}15, {k}{n}, 1; {o}.{k}{n} ={k}{n}, {k}{n}, %{r}15", o="div rem", k="s u", n="32", r="r"),
        *forms("or.b64 %rd15, {t}, 1; {o}.{t} ={t}, {t}, %rd15", o="div rem", t="s64 u64"),
        *forms("{o}.{t} ={t}, {t}, {t}, {t}", o="mad.lo mad.hi sad", t=INTEGERS),
        *forms("{o}.{t} ={t}, {t}", o="abs neg", t=SIGNED),
        *forms("mul.wide.{k}32 ={k}64, {k}32, {k}32", k="s u"),
        *forms("mul.wide.{k}16 ={k}32, {k}16, {k}16", k="s u"),
        *forms("mad.wide.{k}32 ={k}64, {k}32, {k}32, {k}64", k="s u"),
        *forms("{o}.s32 =s32, s32, s32", o="add.sat sub.sat max.relu min.relu mul24.lo mul24.hi"),
        *forms("{o}.{a}.{b} =b32, b32, b32, b32", o="dp4a dp2a.lo dp2a.hi", a="s32 u32", b="s32 u32"),
        *forms("{o}.cc.{t} ={t}, {t}, {t}; {o}c.cc.{t} ={t}, {t}, {t}; {o}c.{t} ={t}, 0, 0", o="add sub", t="u32 u64"),
        "mad.lo.cc.u32 =u32, u32, u32, u32; madc.hi.cc.u32 =u32, u32, u32, u32; addc.u32 =u32, 0, 0",
    ],
    "bits": [
        *forms("{o}.{t} ={t}, {t}, {t}", o="and or xor", t=f"{BITS} pred"),
        *forms("{o}.{t} ={t}, {t}", o="not cnot", t=BITS),
        *forms("shl.{t} ={t}, {t}, {n}", t=BITS, n="small u32"),
        *forms("shr.{t} ={t}, {t}, {n}", t=INTEGERS, n="small u32"),
        *forms("shf.{d}.{m}.b32 =b32, b32, b32, small", d="l r", m="clamp wrap"),
        *forms("prmt.b32{m} =b32, b32, b32, b32", m="- .f4e .b4e .rc8 .ecl .ecr .rc16"),
        *forms("lop3.b32 =b32, b32, b32, b32, {n}", n="0x96 0xEA 0x1B"),
        *forms("bfe.{t} ={t}, {t}, small, small", t="u32 s32 u64 s64"),
        *forms("bfi.{t} ={t}, {t}, {t}, small, small", t="b32 b64"),
        *forms("{o}.{t} =u32, {t}", o="popc clz", t="b32 b64"),
        *forms("brev.{t} ={t}, {t}", t="b32 b64"),
        *forms("bfind{m}.{t} =u32, {t}", m="- .shiftamt", t="u32 s32 u64 s64"),
        *forms("bmsk.{m}.b32 =b32, small, small", m="clamp wrap"),
        *forms("szext.{m}.{t} ={t}, {t}, small", m="clamp wrap", t="s32 u32"),
        "mov.b32 =b32, {b16, b16}",
        "mov.b64 {=b16, =b16, =b16, =b16}, b64",
    ],
    "comparisons": [
        *forms("setp.{c}.{t} =pred, {t}, {t}", c="eq ne lt ge", t=INTEGERS),
        *forms("setp.{c}.{t} =pred, {t}, {t}", c="eq ne lt le gt ge equ neu ltu leu gtu geu num nan", t="f16 f32 f64"),
        *forms("setp.lt.{o}.{t} =pred|=pred, {t}, {t}, !pred", o="and or xor", t="s32 f32 f16x2 bf16x2"),
        *forms("set.le.{r}.{t} ={r}, {t}, {t}", r="u32 f32", t="s32 f32 f64"),
        *forms("set.gt.{t}.{t} ={t}, {t}, {t}", t="f16x2 bf16x2"),
        *forms("testp.{c}.{t} =pred, {t}", c="finite infinite number notanumber normal subnormal", t="f32 f64"),
        *forms("selp.{t} ={t}, {t}, {t}, pred", t=BITS),
        *forms("slct.b32.{t} =b32, b32, b32, {t}", t="s32 f32"),
        "setp.eq.ftz.f32 =pred, f32, f32",
    ],
    "single precision": [
        *forms("{o}.{r}{m}.f32 =f32, f32, f32", o="add sub mul div", r=ROUNDINGS, m="- .ftz"),
        *forms("fma.{r}{m}.f32 =f32, f32, f32, f32", r=ROUNDINGS, m="- .ftz .sat"),
        *forms("{o}.{r}{m}.f32 =f32, f32", o="sqrt rcp", r=ROUNDINGS, m="- .ftz"),
        *forms("{o}{m}.f32 =f32, f32, f32", o="min max", m="- .ftz .NaN .xorsign.abs"),
        *forms("{o}{m}.f32 =f32, f32", o="abs neg", m="- .ftz"),
        "copysign.f32 =f32, f32, f32",
    ],
    "double precision": [
        *forms("{o}.{r}.f64 =f64, f64, f64", o="add sub mul div", r=ROUNDINGS),
        *forms("fma.{r}.f64 =f64, f64, f64, f64", r=ROUNDINGS),
        *forms("{o}.{r}.f64 =f64, f64", o="sqrt rcp", r=ROUNDINGS),
        *forms("{o}.f64 =f64, f64, f64", o="min max copysign"),
    ],
    "half precision": [
        *forms("{o}.{t} ={t}, {t}, {t}", o="add.rn sub.rn mul.rn min max min.NaN max.xorsign.abs", t=HALVES),
        *forms("fma.rn{m}.{t} ={t}, {t}, {t}, {t}", m="- .relu", t=HALVES),
        *forms("{o}.rn.{m}.f16x2 =f16x2, f16x2, f16x2", o="add mul", m="ftz sat"),
        *forms("{o}.{t} ={t}, {t}", o="abs neg", t=HALVES),
    ],
    "conversions to integers": [
        *forms("cvt.{a}.{b} ={a}, {b}", a=INTEGERS, b=INTEGERS),
        *forms("cvt.{a}.{b} =b32, b32", a="s32 u32", b="s8 u8"),
        *forms("cvt.sat.{a}.s32 =b32, s32", a="s8 u8 s16 u32"),
        *forms("cvt.{r}.{a}.f32 ={a}, f32", r=WHOLE, a=INTEGERS),
        *forms("cvt.rzi.{a}.{b} ={a}, {b}", a=INTEGERS, b="f16 bf16 f64"),
        *forms("cvt.{r}.s8.f32 =b32, f32", r="rzi rpi.ftz"),
    ],
    "conversions to floats": [
        *forms("cvt.{r}.{a}.{b} ={a}, {b}", r=ROUNDINGS, a="f16 bf16 f32 f64", b="s32 u64 s64"),
        *forms("cvt.{r}.{a}.{b} ={a}, {b}", r=ROUNDINGS, a="f16 bf16", b="f32 f64"),
        *forms("cvt.{r}{m}.f32.f64 =f32, f64", r=ROUNDINGS, m="- .ftz"),
        *forms("cvt.{r}.{t}.{t} ={t}, {t}", r=WHOLE, t="f16 f32 f64"),
        *forms("cvt.{a}.{b} ={a}, {b}", a="f32 f64", b="f16 bf16"),
        *forms("cvt{m}.f64.f32 =f64, f32", m="- .ftz"),
        *forms("cvt.{r}{m}.{t}.f32 ={t}, f32, f32", r="rn rz", m="- .relu .satfinite", t="f16x2 bf16x2"),
        *forms("cvt.rn.satfinite{m}.{t}.f32 ={t}, f32, f32", m="- .relu", t="e4m3x2 e5m2x2"),
        *forms("cvt.rn.satfinite.{t}.f16x2 ={t}, f16x2", t="e4m3x2 e5m2x2"),
        *forms("cvt.rn.f16x2.{t} =f16x2, {t}", t="e4m3x2 e5m2x2"),
        *forms("cvt.{r}.tf32.f32 =tf32, f32", r="rna rn rz"),
        "cvt.sat.f32.f32 =f32, f32",
        "cvt.rn.bf16.f16 =bf16, f16",
        "cvt.rn.f16.bf16 =f16, bf16",
    ],
    "across lanes": [
        *forms(
            "shfl.sync.{m}.b32 =b32|=pred, b32, small, {c}, -1", m="up down bfly idx", c="0 31 0x181F 0x1000 0x0C07"
        ),
        *forms("vote.sync.{m}.pred =pred, pred, -1", m="all any uni"),
        *forms("redux.sync.{o}.{t} ={t}, {t}, -1", o="add min max", t="s32 u32"),
        *forms("redux.sync.{o}.b32 =b32, b32, -1", o="and or xor"),
        "vote.sync.ballot.b32 =b32, !pred, -1",
        "match.any.sync.b32 =b32, small, -1",
        "movmatrix.sync.aligned.m8n8.trans.b16 =b32, b32",
        "elect.sync _|%p15, -1; vote.sync.ballot.b32 %r15, %p15, -1; popc.b32 =u32, %r15",
        *forms("mov.u32 =u32, %{r}", r="laneid lanemask_eq lanemask_lt lanemask_le lanemask_gt lanemask_ge ntid.x"),
        "bar.red.popc.u32 =u32, 1, pred",
    ],
}

# The manual bounds these only. Each form has the relative and absolute error that it allows, and the largest operand.
APPROXIMATE = {
    **dict.fromkeys(
        forms("{o}.approx{m}.f32 =f32, f32", o="rcp sqrt rsqrt ex2", m="- .ftz"), (2**-21, 2**-125, 2**100)
    ),
    **dict.fromkeys(forms("div.{o}.f32 =f32, f32, f32", o="approx full full.ftz"), (2**-21, 2**-125, 2**100)),
    **dict.fromkeys(forms("lg2.approx{m}.f32 =f32, f32", m="- .ftz"), (2**-21, 2**-22, np.inf)),
    **dict.fromkeys(forms("{o}.approx.f32 =f32, f32", o="sin cos"), (0, 2**-20, np.pi)),
    **dict.fromkeys(forms("{o}.approx.ftz.f64 =f64, f64", o="rcp rsqrt"), (2**-18, 2**-1000, 2**1000)),
    **dict.fromkeys(forms("{o}.approx.f16 =f16, f16", o="ex2 tanh"), (2**-9, 2**-10, np.inf)),
    **dict.fromkeys(forms("{o}.bf16 =bf16, bf16", o="ex2.approx.ftz tanh.approx"), (2**-6, 2**-7, np.inf)),
    "tanh.approx.f32 =f32, f32": (2**-10, 2**-125, np.inf),
}


def size_of(type):
    if type.endswith("x2"):
        return 2 * size_of(type[:-2])
    return {"pred": 4, "small": 4, "e4m3": 1, "e5m2": 1}.get(type) or int(re.sub(r"\D", "", type)) // 8


def _edges(type):
    size = size_of(type)
    if type not in FLOATS:
        top = 2 ** (8 * size - 1)
        values = [0, 1, 2, 3, 31, 32, 255, 256, top - 1, top, top + 1, -1, -2, -129, top // 2 + 1]
        return np.array([value % (2 * top) for value in values], f"u{size}")
    facts = ml_dtypes.finfo(FLOATS[type])
    tiny, eps, most, least = (float(value) for value in (facts.tiny, facts.eps, facts.max, facts.smallest_subnormal))
    values = [
        0.0,
        -0.0,
        1,
        -1,
        1 + eps,
        eps / 2,
        0.5,
        2.5,
        -1.5,
        tiny,
        -least,
        tiny - least,
        most,
        np.inf,
        -np.inf,
        np.nan,
    ]
    return np.array(values).astype(FLOATS[type]).view(f"u{size}")


@cache
def operand(type, position):
    """The bits of each thread's operand: every pair of edge cases, then random bits, then ordinary numbers."""
    if type.endswith("x2"):
        low, high = operand(type[:-2], position), operand(type[:-2], position)[::-1]
        return low | high << np.uint64(4 * size_of(type))
    # SeedSequence's words are the same in every version of NumPy, and the recorded results depend on them.
    bits = np.random.SeedSequence([position, *type.encode()]).generate_state(THREADS, np.uint64)
    if type in ("pred", "small"):
        return (
            bits % np.uint64(70)
            if type == "small"
            else np.where(np.arange(THREADS) < 64, np.arange(THREADS) < 32, bits % 2 == 1).astype(np.uint64)
        )
    if type in FLOATS:
        # Few significant bits make ties; the last quarter has all of its bits.
        digits = np.where(np.arange(192) < 128, 2 ** (np.arange(192) % 4 * 4 + 2), 2**52)
        signed = (bits[-192:] >> np.uint64(8)).astype(np.int64) % (2 * digits) - digits
        ordinary = np.ldexp(signed / digits, (bits[-192:] % np.uint64(18)).astype(int) - 6)
        with np.errstate(over="ignore"):
            bits[-192:] = ordinary.astype(FLOATS[type]).view(f"u{size_of(type)}")
    edges = _edges(type)
    pair = np.arange(len(edges) ** 2)
    bits[pair] = edges[(pair // len(edges), pair, pair // len(edges) + 3 * pair)[position % 3] % len(edges)]
    return bits & np.uint64(256 ** size_of(type) - 1)


def operands_of(form):
    types = [type for result, type in _OPERAND.findall(form) if not result]
    return [(type, operand(type, position)) for position, type in enumerate(types)]


def results_of(form):
    return [type for result, type in _OPERAND.findall(form) if result]


def _register(type, number):
    return f"%p{number}" if type == "pred" else {2: "%h", 4: "%r", 8: "%rd"}[size_of(type)] + str(number)


def probe(family):
    """One kernel for all the forms. `out` gets one row for each of their results in turn."""
    rows, lines, stored = {}, ["mad.wide.u32 %x, %t, 8, %x; mad.wide.u32 %out, %t, 8, %out;"], 0
    for form in family:
        before, after, text = [], [], form
        for number, match in reversed(list(enumerate(_OPERAND.finditer(form)))):
            result, type, register = match[1], match[2], _register(match[2], number)
            text = text[: match.start()] + register + text[match.end() :]
            earlier = [bool(sign) for sign, _ in _OPERAND.findall(form[: match.start()])]
            wide = f"%r{number}" if type == "pred" else register
            if result:
                after.append(f"selp.b32 {wide}, 1, 0, {register};" * (type == "pred"))
                after.append(f"st.global.b{8 * size_of(type)} [%out+{(stored + sum(earlier)) * THREADS * 8}], {wide};")
            else:
                row = rows.setdefault((type, earlier.count(False)), len(rows))
                before.append(f"ld.global.b{8 * size_of(type)} {wide}, [%x+{row * THREADS * 8}];")
                before.append(f"setp.ne.b32 {register}, {wide}, 0;" * (type == "pred"))
        stored += len(results_of(form))
        lines.append(" ".join([*before, f"{text};", *after]))
    arrays = {"x": np.array([operand(*key) for key in rows]), "out": np.zeros((stored, THREADS), np.uint64)}
    return Probe("\n".join(lines), arrays, THREADS)


def values_of(bits, type):
    """As float64, with one column for each half of a packed type."""
    dtype = FLOATS[type.removesuffix("x2")]
    with np.errstate(invalid="ignore"):
        return bits.astype(f"u{size_of(type)}").view(dtype).astype(np.float64).reshape(len(bits), -1)


def canonical(bits, type):
    """With all NaNs made alike, for the manual does not say which NaN an instruction gives."""
    if type.removesuffix("x2") not in FLOATS:
        return bits
    parts = bits.astype(f"u{size_of(type)}").view(f"u{size_of(type.removesuffix('x2'))}").copy()
    parts[np.isnan(values_of(bits, type)).ravel()] = np.iinfo(parts.dtype).max
    return parts.view(f"u{size_of(type)}").astype(np.uint64)


def results(family, out):
    """Each result's form, type and bits."""
    labels = [(form, type) for form in family for type in results_of(form)]
    return [(form, type, canonical(row, type)) for (form, type), row in zip(labels, out, strict=True)]
