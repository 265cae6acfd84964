"""Compares two files of `record.py`, bit for bit: `python compare.py triton.pickle treadle.pickle`.

It lists each case that Triton runs and treadle refuses, or gives another type or other bits. Elements that the language
leaves open are counted apart, by the reason.
"""

import pickle
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from expressions import FLOATS, LANES, LITERALS, TYPES, special_values


def numbers(values):
    return values.astype(np.float64)


def differing(theirs, ours):
    """A NaN's sign and payload are not compared."""
    unlike = theirs.view(f"u{theirs.itemsize}") != ours.view(f"u{ours.itemsize}")
    return unlike & ~(np.isnan(numbers(theirs)) & np.isnan(numbers(ours)))


def steps_apart(theirs, ours):
    """In units of the last place."""
    return np.abs(numbers(theirs) - numbers(ours)) / numbers(np.spacing(np.abs(ours)))


def operands(case, x, y):
    """Those of a binary operator, or of a function of `x` and a literal."""
    literal = next((eval(text) for text in LITERALS if f"({text})" in case.expression), None)
    if literal is None:
        return numbers(x), numbers(y)
    same = np.full(len(x), float(literal))
    return (same, numbers(x)) if case.expression.startswith("(") else (numbers(x), same)


def undefined_elements(case, type, x, y):
    """Where the language gives an integer no value."""
    expression, (left, right) = case.expression, operands(case, x, y)
    if re.search(r"//|%|cdiv", expression.replace("i % 2", "")):
        yield "undefined: a division by zero, or one that overflows", (right == 0) | (right == -1) & (left < -127)
    if re.search("<<|>>", expression):
        width = 1 if type == "int1" else np.dtype(TYPES[type]).itemsize * 8
        yield "undefined: a shift by the width or more", (right < 0) | (right >= width)
    casts_x = case.x in FLOATS and re.match(r"x\.to|stored\(x", expression)
    if type != "int1" and (casts_x or re.match(r"stored\(\(|tl\.load", expression)):
        value, limits = np.trunc(left if casts_x else right), np.iinfo(TYPES[type])
        yield "undefined: a float that the integer type cannot hold", ~((limits.min <= value) & (value <= limits.max))


def open_elements(case, type, x, y, theirs, ours):
    """Each reason why elements may differ, with those that it covers."""
    if case.x == "bfloat16" and "1e-40" in case.expression:
        yield "Triton makes a tiny bf16 literal 0", True
    if case.x == "int1" and case.expression == "(-3) >> x":
        yield "Triton shifts a negative number by a boolean as unsigned", True
    if type in FLOATS:
        yield from open_floats(case, type, x, y, theirs, ours)
    else:
        yield from undefined_elements(case, type, x, y)


def open_floats(case, type, x, y, theirs, ours):
    expression, (left, right) = case.expression, operands(case, x, y)
    if re.search(r" / |fdiv|softmax", expression) and type == "float32":
        yield "approximate: a quotient within 2 ulps", steps_apart(theirs, ours) <= 2
    if expression.startswith("libdevice") and not re.search(r"_r[nzdu]\(|abs|fma|ldexp|scalbn", expression):
        yield "approximate: another release of libdevice, within 4 ulps", steps_apart(theirs, ours) <= 4
    if re.search(r"[x)] % ", expression):
        exact = np.fmod(left.astype(ours.dtype), right.astype(ours.dtype))
        yield "treadle's remainder is exact, and Triton's is not", ~differing(exact, ours)
    if re.search("ldexp|scalbn", expression):
        yield "treadle's ldexp is exact, and Triton's is not", ~differing(np.ldexp(x, y), ours)
    if re.search(r"floor|ceil|libdevice\.(abs|fma)", expression) and case.flush:
        sizes = np.abs([left, right, numbers(ours)])
        yield "treadle keeps a subnormal number that Triton flushes", ((sizes > 0) & (sizes < 2**-126)).any(0)
    if re.search("sort|topk|clamp", expression):
        yield "open: which of two zeros is chosen", (numbers(theirs) == 0) & (numbers(ours) == 0)
    if re.search("sort|clamp", expression):
        yield "open: where a NaN is sorted, or clamped to", np.isnan(numbers(x)) | np.isnan(numbers(y))
    if case.x == "float8e5" and type == "bfloat16":
        yield "Triton makes an infinity or NaN of e5m2 finite in bf16", ~np.isfinite(numbers(x))
    if case.x == type == "float8e5" and re.search(r"x [+*] ", expression):
        yield "arithmetic in e5m2 saturates, and Triton has only what it folds away", np.isinf(numbers(x))


def main(triton, treadle):
    counts = Counter()
    for case, (type, ours) in treadle.items():
        their_type, theirs = triton[case]
        if their_type == "refused":
            counts["refused by Triton"] += 1
            continue
        if type != their_type:
            counts["DIFFERENT"] += 1
            print(f"{case}: {type} for {their_type}", ours if type == "refused" else "")
            continue
        x, y = np.tile(special_values(case.x), LANES), special_values(case.y).repeat(LANES)
        left, verdict = differing(theirs, ours), "the same bits"
        for reason, where in open_elements(case, type, x, y, theirs, ours):
            if (left & where).any():
                left, verdict = left & ~where, reason
        if left.any():
            verdict, at = "DIFFERENT", left.argmax()
            print(f"{case}: {left.sum()} differ, as {ours[at]} for {theirs[at]} at x = {x[at]}, y = {y[at]}")
        counts[verdict] += 1
    for verdict, count in counts.most_common():
        print(f"{count:6} {verdict}")
    return counts["DIFFERENT"] > 0


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        sys.exit(main(*(pickle.loads(Path(path).read_bytes()) for path in sys.argv[1:])))
