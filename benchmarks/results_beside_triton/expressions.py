"""The expressions of the sweep, and the special values that they are given."""

import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

INTEGERS = {"int1": np.bool_} | {
    f"{sign}int{bits}": np.dtype(f"{sign}int{bits}").type for sign in ("", "u") for bits in (8, 16, 32, 64)
}
FLOATS = {
    "float8e4nv": ml_dtypes.float8_e4m3fn,
    "float8e5": ml_dtypes.float8_e5m2,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
}
TYPES = INTEGERS | FLOATS
LANES = 32


class Case(NamedTuple):
    """`x` has its type's special values along a tile, and `y` has one of its own in each program."""

    expression: str
    x: str
    y: str
    flush: bool = True  # the option `enable_reflect_ftz`


def special_values(type):
    if type == "int1":
        return np.arange(LANES) % 3 == 0
    if type in INTEGERS:
        low, high = np.iinfo(TYPES[type]).min, np.iinfo(TYPES[type]).max
        numbers = [0, 1, -1, 2, -2, 3, 5, 7, -7, 8, 15, 16, 31, 32, 63, 100, -100, 127, 128, 255, 256, 257, 2049]
        numbers += [65520, 2**24 + 1, 2**24 + 2**16 + 1, 2**53 + 1, low, low + 1, high, high - 1, high // 2 + 1]
        return np.array([number % 2**64 for number in numbers], np.uint64).astype(TYPES[type])
    limits = ml_dtypes.finfo(TYPES[type])
    least, tiny, most = float(limits.smallest_subnormal), float(limits.tiny), float(limits.max)
    sizes = [0.0, least, tiny - least, tiny, 0.1, 0.5, 1.0, 2.5, 90.0, 130.0, most, np.inf]
    numbers = [*sizes, *(-size for size in sizes), np.nan, tiny / 4, 0.3, 1 + 2**-8 + 2**-30, 3.0, 256.0, 1e5, most / 3]
    with np.errstate(over="ignore"):
        return np.array(numbers).astype(TYPES[type])


SIGNS = ("+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>", "<", ">=", "==", "!=")
OPERATORS = [f"x {sign} y" for sign in SIGNS]
OF_TWO = [
    *OPERATORS, "tl.maximum(x, y)", "tl.minimum(x, y)", "tl.maximum(x, y, tl.PropagateNan.ALL)", "min(x, y)",
    "tl.where(i % 2 == 0, x, y)", "tl.fdiv(x, y)", "tl.fdiv(x, y, True)", "tl.fdiv(x, y, approx=True)",
    "tl.div_rn(x, y)", "tl.umulhi(x, y)", "tl.fma(x, y, x)", "tl.fma(x, 0.1, y)", "tl.clamp(x, y, 300.0)",
    "tl.clamp(x, 0, y)", "tl.cdiv(x, y)",
]  # fmt: skip
LITERALS = ["True", "0", "3", "-3", "300", "2**31", "2**40", "0.0", "-0.0", "0.1", "1e5", "1e-40", "1e300"]
LITERALS += ["float('inf')", "1 + 2**-11 + 2**-40"]
OF_A_LITERAL = [
    "x + #", "# - x", "x * #", "x / #", "# / x", "x // #", "x % #", "x & #", "# >> x", "x < #", "# <= x", "x == #",
    "tl.maximum(x, #)", "tl.minimum(#, x)", "tl.clamp(x, #, #)", "tl.where(i % 2 == 0, x, #)", "tl.fma(x, #, 1)",
    "tl.fdiv(x, #)", "tl.div_rn(#, x)", "tl.umulhi(x, #)", "tl.full((32,), #, x.dtype)",
    "tl.load(xs + i, i % 2 == 0, #)", "stored(#, x.dtype, spare)",
]  # fmt: skip
OF_ONE = [
    "-x", "~x", "tl.abs(x)", "0 - x", "x * -1", "-x + x", "-(x * x)",
    *(f"tl.{name}(x)" for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "sqrt", "sqrt_rn", "rsqrt")),
    "tl.floor(x)", "tl.ceil(x)", "tl.sigmoid(x)", "tl.rand(7, x)", "tl.randn(7, x)", "tl.randint(x, i)",
    "tl.uint_to_uniform_float(x)", "tl.flip(x)", "tl.clamp(x, -1.0, 1.0)",
    *(f"x.to(tl.{type})" for type in TYPES), *(f"x.to(tl.{type}, 'rtz')" for type in FLOATS),
    *(f"stored(x, tl.{type}, spare)" for type in TYPES),
    "x.to(tl.float8e4b15).to(tl.float16)",
]  # fmt: skip
# On pairs, so that the order of the steps, which the language leaves open, cannot show.
OF_PAIRS = [
    *(f"tl.{name}(tl.join(x, y), 1)" for name in ("sum", "max", "min", "argmax", "argmin", "xor_sum", "reduce_or")),
    "tl.max(tl.join(x, y), 1, return_indices=True)[0]", "tl.topk(tl.join(x, y), 1).reshape(32)",
    *(f"{call}.split()[{side}]" for side in (0, 1) for call in (
        "tl.cumsum(tl.join(x, y), 1)", "tl.cumprod(tl.join(x, y), 1)", "tl.cumsum(tl.join(x, y), 1, reverse=True)",
        "tl.sort(tl.join(x, y))", "tl.sort(tl.join(x, y), descending=True)", "tl.softmax(tl.join(x, y), 1)",
    )),
    *(f"updated(tl.atomic_{kind}, x, y, spare)" for kind in ("add", "min", "max", "and", "xor", "xchg")),
]  # fmt: skip


def language_cases():
    for x, y in itertools.product(TYPES, TYPES):
        yield from (Case(expression, x, y) for expression in OF_TWO)
    for x in TYPES:
        with_literals = [form.replace("#", f"({literal})") for form in OF_A_LITERAL for literal in LITERALS]
        yield from (Case(expression, x, x) for expression in (*OF_ONE, *OF_PAIRS, *with_literals))
    yield from (Case(expression, "float32", "float32", flush=False) for expression in (*OF_ONE, *OF_TWO))


def library_cases():
    from treadle.language.extra.symbols import FUNCTIONS

    for flush in (True, False):
        for name, forms in FUNCTIONS.items():
            for parameters in forms:
                types = [type.codegen_name() for type in parameters]
                first = "x & 7" if name in ("jn", "yn") else "x"  # these take as many steps as their order
                arguments = [first, "y", *(f"x.to(tl.{type})" for type in types[2:])][: len(types)]
                yield Case(f"libdevice.{name}({', '.join(arguments)})", types[0], types[:2][-1], flush)
        for name, type in itertools.product(("isnan", "isinf", "finitef", "isfinited"), ("float32", "float64")):
            yield Case(f"libdevice.{name}(x)", type, type, flush)
