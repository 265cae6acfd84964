"""Elementwise code from outside the language: inline assembly, and functions of a device library."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from treadle import ir
from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.conversion import together
from treadle.language.dtypes import dtype
from treadle.language.trace import current, emit, operation
from treadle.language.values import tensor


def elements_per_register(type: ir.DType, pack: int) -> int:
    """Narrow elements share a register of up to 32 bits."""
    return min(max(4 // type.bytes, 1), pack)


def operand_constraints(constraints: str) -> list[str]:
    """One for each result and then each argument: all but the clobbers."""
    return [each for each in constraints.split(",") if each and not each.startswith("~")]


def _registers(types: Iterable[dtype], pack: int) -> int:
    return sum(pack // elements_per_register(type.ir, pack) for type in types)


@operation
def inline_asm_elementwise(asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
    """Run assembly on `pack` elements at a time. `$0`, `$1`... are the results and then the arguments."""
    tiles = together(checks.sequence(args))
    types = [checks.element_type(type) for type in checks.sequence(dtype)]
    (pack,) = checks.shape(checks.power_of_two(pack, "`pack`"))
    constraints = "".join(checks.text(constraints, "`constraints`").split())
    operands = operand_constraints(constraints)
    outputs = sum(each.startswith("=") for each in operands)
    inputs = len(operands) - outputs
    needed_outputs = _registers(types, pack)
    needed_inputs = _registers((x.dtype for x in tiles), pack)
    if outputs != needed_outputs or inputs != needed_inputs:
        raise CompilationError(
            f"with pack={pack} the constraints must name {needed_outputs} outputs and {needed_inputs} inputs, "
            f"but {constraints!r} names {outputs} and {inputs}"
        )
    for number in re.findall(r"(?<!\$)\$\{?(\d+)", checks.text(asm, "the assembly")):
        if int(number) >= len(operands):
            raise CompilationError(f"the assembly uses ${number}, but there are only {len(operands)} operands")
    results = [ir.tile(type.ir, tiles[0].shape if tiles else ()) for type in types]
    attrs: ir.Attributes = {
        "text": asm,
        "constraints": constraints,
        "pack": pack,
        "pure": checks.flag(is_pure, "`is_pure`"),
    }
    op = current().op("inline_asm", [x.handle for x in tiles], results, (), **attrs)
    return tuple(map(tensor, op.results, types)) if isinstance(dtype, tuple) else tensor(op.result, types[0])


@operation
def extern_elementwise(
    lib_name: str,
    lib_path: str,
    args: Any,
    arg_type_symbol_dict: Mapping[tuple[dtype, ...], tuple[str, dtype]],
    is_pure: bool = True,
) -> tensor:
    """Call the function of libdevice, or of the option `extern_libs`, that is listed for the types of `args`."""
    tiles = together(checks.sequence(args))
    types = tuple(x.dtype for x in tiles)
    if not isinstance(arg_type_symbol_dict, Mapping):
        raise checks.expected("`arg_type_symbol_dict`", "a dict", arg_type_symbol_dict)
    if types not in arg_type_symbol_dict:
        accepted = " or ".join(f"({', '.join(map(str, each))})" for each in arg_type_symbol_dict)
        raise CompilationError(f"the arguments must be {accepted}, but are ({', '.join(map(str, types))})")
    symbol, result = arg_type_symbol_dict[types]
    if symbol.startswith("__nv_"):
        return emit("extern", result, tiles[0].shape if tiles else (), *tiles, symbol=symbol)
    return _call_linked(symbol, tiles, result, is_pure)


def _call_linked(symbol: str, tiles: list[tensor], result: dtype, is_pure: bool) -> tensor:
    """A call in inline PTX, which like the function may have effects."""
    trace = current()
    if not trace.options.extern_libs or not re.fullmatch(r"[A-Za-z_]\w*", symbol):
        raise CompilationError(f"{symbol} is not in libdevice, nor in a file that the option `extern_libs` names")
    if trace.backend.backend != "cuda":
        raise CompilationError(f"{symbol} is from `extern_libs`, which needs an NVIDIA target, such as sm90")
    widths = [result.primitive_bitwidth] + [x.dtype.primitive_bitwidth for x in tiles]
    if min(widths) < 32:
        raise CompilationError(f"{symbol} is from `extern_libs`, so its arguments and result need 32 or 64 bits")
    slots = [f"{symbol}_slot{at}" for at in range(len(widths))]
    lines = [f".param .b{bits} {slot};" for bits, slot in zip(widths, slots, strict=True)]
    lines += [f"st.param.b{widths[at]} [{slots[at]}], ${at};" for at in range(1, len(slots))]
    lines += [f"call ({slots[0]}), {symbol}, ({', '.join(slots[1:])});", f"ld.param.b{widths[0]} $0, [{slots[0]}];"]
    constraints = "=" + ",".join("r" if bits == 32 else "l" for bits in widths)
    value: tensor = inline_asm_elementwise("\n".join(lines), constraints, tuple(tiles), result, is_pure, 1)
    trace.block.ops[-1].attrs["symbol"] = symbol
    return value
