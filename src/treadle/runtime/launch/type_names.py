"""The tile language's types, by the names that other libraries and signatures have for them."""

from __future__ import annotations

import re
from functools import cache

import treadle.language as tl
from treadle.runtime.errors import ArgumentError

_SPELLINGS = {
    tl.int1: "bool u1", tl.int32: "int", tl.float16: "half", tl.float32: "float", tl.float64: "double",
    tl.float8e4nv: "float8_e4m3fn", tl.float8e5: "float8_e5m2",
    tl.float8e4b8: "float8_e4m3fnuz", tl.float8e5b16: "float8_e5m2fnuz",
}  # fmt: skip
_BY_SPELLING = {
    name: dtype
    for dtype in map(tl.dtype, tl.dtype.FP_TYPES + tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES)
    for name in (dtype.name, dtype.codegen_name(), dtype.ir.name, *_SPELLINGS.get(dtype, "").split())
}
_POINTER = re.compile(r"(?P<const>const[ _])?(?:pointer<(?P<enclosed>.*)>|\*(?P<k>k?)(?P<after>.*)|(?P<before>.*)\*)")


def type_spelled(text: str) -> tl.dtype | None:
    """A type as torch, NumPy, the tile language or a signature ("*fp16", "*ki32", "const float*") writes it."""
    if pointer := _POINTER.fullmatch(text.strip()):
        pointee = type_spelled(pointer["enclosed"] or pointer["after"] or pointer["before"] or "")
        return pointee and tl.pointer_type(pointee, const=bool(pointer["const"] or pointer["k"]))
    _, _, name = text.strip().rpartition(".")
    return _BY_SPELLING.get(name.removesuffix("_t"))


@cache
def element_type(dtype: object) -> tl.dtype:
    if found := type_spelled(getattr(dtype, "__name__", None) or str(dtype)):
        return found
    raise ArgumentError(f"a kernel cannot take elements of type {dtype}")
