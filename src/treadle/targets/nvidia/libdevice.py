"""Functions of NVIDIA's device library, and of the option `extern_libs`, as PTX."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from treadle.abi.options import ExternLibrary
from treadle.errors import TreadleError
from treadle.targets.nvidia import nvvm
from treadle.targets.nvidia.assembler import LIBDEVICE, LIBNVVM, installed

# libnvvm wants these lines in every text. The number is one that no other node is likely to have.
_HEADER = b"""
target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-\
v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
!nvvmir.version = !{!999999}
!999999 = !{i32 2, i32 0}
"""
# Naming a function in `llvm.used` keeps it, with its own signature, whatever type it is declared with here.
# `nvvm.reflection` answers the library's questions as Triton does. The option `-ftz=1` would give the same answer, but
# also flush in the steps that ask nothing, such as the one by which `log` scales a subnormal argument.
_KEEPER = """
declare void @SYMBOL()
@llvm.used = appending global [1 x i8*] [i8* bitcast (void ()* @SYMBOL to i8*)], section "llvm.metadata"
!nvvm.reflection = !{!1, !2, !3}
!1 = !{!"__CUDA_FTZ", i32 FLUSH}
!2 = !{!"__CUDA_PREC_DIV", i32 0}
!3 = !{!"__CUDA_PREC_SQRT", i32 0}
"""


class Linkage(NamedTuple):
    """The options that a function's code depends on."""

    flush: bool = True
    libraries: tuple[ExternLibrary, ...] = ()


_DEFAULT = Linkage()
_NEVER_FLUSHED = ("__nv_ldexpf", "__nv_scalbnf")  # CUDA 13's would, but the older ones in Triton keep subnormals


class Expansion(NamedTuple):
    """A function as inline assembly, because ptxas does not inline calls, and a call serialises `wgmma`."""

    text: str  # one braced block, in which $0 is the result's register, and $1, $2, ... are the operands'
    declarations: tuple[str, ...]  # tables and slow paths that it needs at module scope, once each and in order


@cache
def expansion(symbol: str, linkage: Linkage = _DEFAULT) -> Expansion:
    """A function of another library than libdevice is called, so it is all declarations."""
    items = _items(_compile(symbol, linkage))
    own = [item for item in items if re.match(rf"[^{{]*\b{symbol}\s*\([^;]*\{{", item)]
    if not own:
        others = "".join(f", nor has {library.path}" for library in linkage.libraries)
        raise TreadleError(f"libdevice has no function {symbol}{others}")
    if not symbol.startswith("__nv_"):
        return Expansion("", tuple(items))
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


def declarations(symbols: Iterable[str], linkage: Linkage = _DEFAULT) -> str:
    """What a module that expands these functions must hold before its kernel."""
    # Two copies of a helper differ in their labels, so they are told apart by their headers.
    items = [item for symbol in symbols for item in expansion(symbol, linkage).declarations]
    by_header = {item.partition("{")[0]: item for item in items}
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


def _compile(symbol: str, linkage: Linkage) -> str:
    """PTX for the oldest chip that treadle supports, which every later one accepts."""
    libnvvm = str(installed(*LIBNVVM))
    flush = linkage.flush and symbol not in _NEVER_FLUSHED
    keeper = _KEEPER.replace("FLUSH", str(int(flush))).replace("SYMBOL", symbol)
    modules = [_HEADER + keeper.encode(), *(_read(library.path) for library in linkage.libraries)]
    if all(library.name != "libdevice" for library in linkage.libraries):
        modules.append(installed(*LIBDEVICE).read_bytes())
    compile = nvvm.compile_apart if linkage.libraries else nvvm.compile_here
    compiled, text = compile(libnvvm, modules, "compute_80")
    if not compiled and linkage.libraries:  # libnvvm reads IR that is newer than LLVM 7's only for Blackwell
        as_llvm_7 = text
        compiled, text = compile(libnvvm, modules, "compute_100")
        if not compiled and "unsupported option" in text:
            text = f"{as_llvm_7.strip()}\nThis libnvvm reads only LLVM 7's IR; for newer, install CUDA 12.9's or later."
    if not compiled:
        files = "".join(f" with {library.path}" for library in linkage.libraries)
        raise TreadleError(f"libnvvm cannot compile {symbol}{files}: {text.strip()}")
    return text


def _read(path: str) -> bytes:
    """A text gets our header in place of its own, on one line so that errors keep their lines' numbers."""
    module = Path(path).read_bytes()
    if nvvm.is_bitcode(module):
        return module
    text = re.sub(rb"(?m)^[ \t]*(target|!nvvmir\.version) .*", b"", module.removeprefix(codecs.BOM_UTF8))
    return _HEADER.replace(b"\n", b" ") + text
