"""NVIDIA's assembler and device library, which need no GPU."""

import pytest

from treadle.errors import PTXASError, TreadleError
from treadle.targets.nvidia import assembler, libdevice

pytestmark = pytest.mark.skipif(not assembler.available(), reason="needs the extra `cuda`")


def module(body, before="", directives=""):
    return f""".version 8.7
.target sm_90a
.address_size 64
{before}
.visible .entry kernel(.param .u64 p) {directives} {{
.reg .b64 %rd<3>; .reg .b32 %r<3>;
ld.param.u64 %rd0, [p];
{body}
ret;
}}"""


def test_setmaxnreg_is_kept():
    built = assembler.assemble(module("setmaxnreg.dec.sync.aligned.u32 40;", "", ".reqntid 384 .maxnreg 168"), "sm_90a")
    assert built.image.startswith(b"\x7fELF")
    assert (built.registers, built.spills) == (168, 0)
    assert "ignored" not in built.log


def test_an_error_quotes_the_instruction():
    with pytest.raises(PTXASError, match=r"add\.s32 %r0, %nothing, 1;"):
        assembler.assemble(module("add.s32 %r0, %nothing, 1;"), "sm_90a")


def test_library_functions_expand_side_by_side():
    singles, doubles = (
        ["tanhf", "sinf", "cosf", "sinf", "powf", "isnanf", "j1f"],
        ["sin", "cos", "pow", "tan", "lgamma"],
    )
    body = []
    for names, bits, register in (singles, 32, "%r1"), (doubles, 64, "%rd1"):
        for name in names:
            text = libdevice.expansion(f"__nv_{name}").text
            for operand in "$0", "$1", "$2":
                text = text.replace(operand, register)
            body += [f"ld.global.b{bits} {register}, [%rd0];", text, f"st.volatile.global.b{bits} [%rd0], {register};"]
    declarations = libdevice.declarations(f"__nv_{name}" for name in singles + doubles)
    assert assembler.assemble(module("\n".join(body), declarations), "sm_90a").registers > 8
    assert "call" not in libdevice.expansion("__nv_tanhf").text


def test_an_unknown_library_function_is_named():
    with pytest.raises(TreadleError, match="__nv_nothing"):
        libdevice.expansion("__nv_nothing")
