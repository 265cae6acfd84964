"""Functions of NVIDIA's device library as PTX, compiled by libnvvm from the installed bitcode."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.targets.nvidia.assembler import LIBDEVICE, LIBNVVM, installed

# Naming a function in `llvm.used` keeps it, with its own signature, whatever type it is declared with here.
_KEEPER = """
target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-\
v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
declare void @SYMBOL()
@llvm.used = appending global [1 x i8*] [i8* bitcast (void ()* @SYMBOL to i8*)], section "llvm.metadata"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""


class Expansion(NamedTuple):
    """A function as inline assembly, because ptxas does not inline calls, and a call serialises `wgmma`."""

    text: str  # one braced block, in which $0 is the result's register, and $1, $2, ... are the operands'
    declarations: tuple[str, ...]  # tables and slow paths that it needs at module scope, once each and in order


@cache
def expansion(symbol: str) -> Expansion:
    items = _items(_compile(symbol))
    own = [item for item in items if re.match(rf"[^{{]*\b{symbol}\s*\([^;]*\{{", item)]
    if not own:
        raise TreadleError(f"libdevice has no function {symbol}")
    body = own[0][own[0].index("{") + 1 : own[0].rindex("}")]
    # Private names must not hide the caller's registers, which stand in for the operands.
    body = re.sub(r"%(rd|rs|fd|r|f|p)(?=[<\d])", r"%_\1", body).replace("$L__", "_L")
    body = re.sub(
        rf"ld\.param\.\w(\d+)\s+(\S+), \[{symbol}_param_(\d+)\]",
        lambda m: f"mov.b{m[1]} {m[2]}, ${int(m[3]) + 1}",
        body,
    )
    body = re.sub(r"st\.param\.\w(\d+)\s+\[func_retval0(?:\+0)?\]", r"mov.b\1 $0", body)
    body = re.sub(r"\bret;", "bra _Lreturn;", body.rstrip().removesuffix("ret;"))
    text = "{" + body + "_Lreturn:\n" * ("_Lreturn" in body) + "}"
    return Expansion(text, tuple(item for item in items if not re.match(rf"[^{{]*\b{symbol}\b", item)))


def declarations(symbols: Iterable[str]) -> str:
    """What a module that expands these functions must hold before its kernel."""
    # Two copies of a helper differ in their labels, so they are told apart by their headers.
    by_header = {item.partition("{")[0]: item for symbol in symbols for item in expansion(symbol).declarations}
    return "\n".join(by_header.values())


def _items(ptx: str) -> list[str]:
    """The module's variables, prototypes and functions, without comments or blank lines."""
    bare = re.sub(r"\s*\n", "\n", re.sub(r"//.*", "", ptx.partition(".address_size 64")[2]))
    items, start, depth = [], 0, 0
    for mark in re.finditer(r"[{};]", bare):
        depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        if depth == 0 and not bare.startswith("};", mark.start()):
            items.append(bare[start : mark.end()].strip())
            start = mark.end()
    return items


def _compile(symbol: str) -> str:
    """PTX for the oldest chip that treadle supports, which every later one accepts."""
    nvvm = ctypes.CDLL(str(installed(*LIBNVVM)))
    library = installed(*LIBDEVICE).read_bytes()
    keeper = _KEEPER.replace("SYMBOL", symbol).encode()
    options = [b"-arch=compute_80", b"-ftz=1"]  # Triton, too, lets the library flush subnormals
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvvm.nvvmCreateProgram(ctypes.byref(program))
    try:
        nvvm.nvvmAddModuleToProgram(program, keeper, ctypes.c_size_t(len(keeper)), b"keeper")
        nvvm.nvvmLazyAddModuleToProgram(program, library, ctypes.c_size_t(len(library)), b"libdevice")
        failed = nvvm.nvvmCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        getter = "nvvmGetProgramLog" if failed else "nvvmGetCompiledResult"
        nvvm[f"{getter}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvvm[getter](program, text)
    finally:
        nvvm.nvvmDestroyProgram(ctypes.byref(program))
    if failed:
        raise TreadleError(f"libnvvm cannot compile {symbol}: {text.value.decode()}")
    return text.value.decode()
