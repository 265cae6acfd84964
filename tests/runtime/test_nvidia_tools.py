"""NVIDIA's assembler and device library, which need no GPU."""

import resource
import subprocess
from functools import partial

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


def test_an_old_assembler_is_named():
    with pytest.raises(TreadleError, match=r"ptxas is too old, at version \d.*pip install"):
        assembler.assemble(module("").replace("8.7", "99.0"), "sm_90a")


@pytest.mark.parametrize("room", [10, 1000, -1], ids=["for no input", "for half of the output", "for all but a byte"])
def test_a_full_disk_never_gives_part_of_a_cubin(room, monkeypatch):
    """With SIGXFSZ ignored, a write past the limit on a file's size fails as one to a full disk does."""
    whole, limits = assembler.assemble(module(""), "sm_90a").image, resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, restore_signals=False))
    with pytest.raises(TreadleError, match="a temporary folder with room"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room % len(whole), limits[1]))
        try:
            assembler.assemble(module(""), "sm_90a")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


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
