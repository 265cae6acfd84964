"""Printing and asserting, at compile time and on the device."""

from __future__ import annotations

from typing import Any

from treadle.errors import CompileTimeAssertionFailure
from treadle.language import checks
from treadle.language.arithmetic import boolean, compare
from treadle.language.conversion import as_tensor, convert
from treadle.language.dtypes import float16, int1
from treadle.language.target_info import num_threads
from treadle.language.trace import current, operation
from treadle.language.values import constexpr, tensor


@operation
def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    """Print while compiling. A tensor shows its type, as Triton spells it."""
    shown = [f"{x.dtype}{list(map(constexpr, x.shape))}" if isinstance(x, tensor) else x for x in values]
    print(*shown, sep=checks.text(sep, "`sep`"), end=checks.text(end, "`end`"), file=file, flush=bool(flush))


@operation
def static_assert(cond: Any, msg: Any = "") -> None:
    """Refuse to compile unless `cond` holds."""
    if isinstance(cond, tensor):
        raise checks.expected("the condition of tl.static_assert", "a constexpr", cond)
    if not cond:
        detail = f": {msg}" if str(msg) else ""
        raise CompileTimeAssertionFailure(f"static assertion failed{detail}")


@operation
def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Print a line for each element of a tile. As in Triton, every thread prints a scalar, or a prefix alone."""
    prefix = checks.text(prefix, "the first argument of a print")
    if args:
        prefix = prefix.removesuffix(" ").removesuffix(":") + ": "
    if len(prefix) > 2 and not prefix.startswith(" "):
        prefix = " " + prefix
    hex = checks.flag(hex, "`hex`")
    values = [convert(x, float16) if x.dtype.is_fp8() and not hex else x for x in map(as_tensor, args)]
    threads = num_threads()  # those that the launch asks for, however many the compiler uses
    current().op("print", [x.handle for x in values], prefix=prefix, hex=hex, threads=threads)


@operation
def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """Stop the kernel unless `cond` holds wherever `mask` does. It is dropped unless the option `debug` is set."""
    if current().options.debug:
        holds = convert(as_tensor(cond), int1)
        if mask is not None:
            holds = holds | ~boolean(mask, "the mask")
        current().op("assert", [holds.handle], message=checks.text(msg, "the message"))


@operation
def expect_zero(x: Any, mask: Any) -> Any:
    """`x`, which is asserted to be 0 wherever `mask` holds."""
    device_assert(compare("eq", x, 0), "the value is 0 where the mask holds", mask)
    return x
