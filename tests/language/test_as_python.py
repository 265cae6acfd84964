"""With TRITON_INTERPRET=1, `print`, `assert` and `breakpoint` in a kernel are Python's."""

import io
import pdb
import sys
from pathlib import Path

import numpy as np
import pytest
from snippets import kernel

import treadle
from treadle.errors import KernelFault


@pytest.fixture(autouse=True)
def as_python(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def launch(statement, grid=(1,)):
    """The statement stands in line 4."""
    body = f"me = tl.program_id(0); x = tl.load(p + 2 * me + tl.arange(0, N))\n{statement}\ntl.store(p + 4 + me, 1)"
    data = np.array([1.5, 3e-8, 7, 8, 0, 0], "f4")
    kernel(["p", "N: tl.constexpr"], body, sys=sys)[grid](data, 2)
    return data


@pytest.mark.parametrize(
    ("statement", "shown"),
    [
        ("print(x)", "[1.5e+00 3.0e-08]\n"),
        ("print('me', me, 'sum', tl.sum(x))", "me 0 sum 1.5\n"),
        ("print(f'{me=} {x:.2f} {tl.max(x):>5} {N} {{}}')", "me=0 [1.50 0.00]   1.5 2 {}\n"),
        ("print(x.shape, x.dtype, (me, x > 1, None), sep='|', end='.')", "(2,)|fp32|(0, array([ True, False]), None)."),
        ("print((x + 1).to(tl.bfloat16), x.to(tl.float8e4b15), f'{me + 255:#x}')", "[2.5 1] [1.5 0. ] 0xff\n"),
        ("print(tl.make_block_ptr(p, (9,), (1,), (me + 3,), (2,), (0,)).offsets)", "(3,)\n"),
        ("for i in range(3):\n    if i != 1: print(i)", "0\n2\n"),
        ("print('{0} %s')", "{0} %s\n"),
        ("print()", "\n"),
    ],
)  # fmt: skip
def test_print(statement, shown, capsys):
    launch(statement)
    assert capsys.readouterr().out == shown


def test_each_program_prints_once(capsys):
    launch("print(me, file=sys.stderr)", (2,))
    assert capsys.readouterr() == ("", "0\n1\n")


def test_assert():
    launch("assert x < 9 and N == 2", (2,))
    with pytest.raises(KernelFault, match=r"`\[7. 8.\] is large` failed \(in program \(1, 0, 0\), at index \[1\]"):
        launch("assert x < 8, f'{x} is large'", (2,))
    with pytest.raises(KernelFault, match="`N == 3` failed"):
        launch("assert N == 3")


@pytest.mark.parametrize("statement", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_the_debugger_stops_at_the_kernels_line_with_its_values(statement, monkeypatch):
    output = io.StringIO()
    commands = io.StringIO("p x.sum(), me, N, program_id\n!x[:] = 0\nc\n" * 2)

    def hook():
        pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False).set_trace(sys._getframe(1))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    tracer = sys.gettrace()
    data = launch(f"{statement}\ntl.store(p + 2 * me, tl.sum(x))", (2,))
    sys.settrace(tracer)
    text = output.getvalue()
    assert text.count(">(4)kernel()") == text.count(f"-> {statement}") == 2 and "1, 2, (1, 0, 0))" in text
    assert data[2] == 15


@pytest.mark.parametrize("target", ["cpu", "sm90"])
def test_elsewhere_they_are_the_devices(target, monkeypatch, capsys):
    monkeypatch.setenv("TREADLE_TARGET", target)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(target != "cpu")))
    launch("print('x', x)\nassert me > 0")
    assert capsys.readouterr().out.splitlines()[0] == "pid (0, 0, 0) idx (0) x: 1.500000"
    for statement in "print(x)", "print(f'{me}')", "breakpoint()":
        with pytest.raises(treadle.CompilationError, match="set TRITON_INTERPRET=1"):
            launch(statement)


def test_a_kernel_is_traced_again_when_the_variable_changes(monkeypatch):
    checked = kernel(["n"], "assert n > 5")
    with pytest.raises(KernelFault):
        checked[(1,)](3)
    monkeypatch.delenv("TRITON_INTERPRET")
    checked[(1,)](3)


@pytest.mark.parametrize(("chip", "expected"), [("", 1 + 2**-12), ("gfx942", 1 + 2**-12), ("sm90", 1)])
def test_f32_dots_are_exact_unless_a_chip_is_named_that_rounds_them(chip, expected, monkeypatch):
    monkeypatch.setenv("TREADLE_DOTS_AS", chip)
    a, b = np.full((16, 16), 1 + 2**-12, "f4"), np.eye(16, dtype="f4")
    body = "at = tl.arange(0, 256).reshape(16, 16)\ntl.store(a + at, tl.dot(tl.load(a + at), tl.load(b + at)))"
    kernel(["a", "b"], body)[(1,)](a, b)
    assert (a == expected).all()


def test_a_function_of_libdevice_is_pointed_to():
    with pytest.raises(treadle.CompilationError, match=r"no attribute `tanh`; it is `libdevice\.tanh`"):
        launch("tl.tanh(x)")


def test_a_kernel_in_a_cell_whose_text_only_a_magic_has():
    """This is what IPython's `%%time` does."""
    magic = {"__name__": "IPython.core.magics.execution"}
    exec("def time(cell, scope): exec(compile(cell, '<timed exec>', 'exec'), scope)", magic)
    scopes = [{"treadle": treadle, "tl": treadle.language} for _ in range(2)]
    for offset, scope in enumerate(scopes):
        magic["time"](f"import math\n@treadle.jit\ndef fill(p):\n    tl.store(p + {offset}, 3)\n", scope)
    x = np.zeros(1, "i4")
    scopes[0]["fill"][(1,)](x)
    assert x[0] == 3
    with pytest.raises(KernelFault, match=r"tl\.store\(p \+ 1, 3\)"):
        scopes[1]["fill"][(1,)](x)


def test_a_constexpr_passes_a_type_checker(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    program = """
import treadle.language as tl
def clear(x, BLOCK: tl.constexpr = 128, AXIS: tl.constexpr = 0):
    HALF: tl.constexpr = BLOCK // 2
    tl.store(x + tl.program_id(AXIS) * BLOCK + tl.arange(0, HALF), tl.sum(tl.zeros([BLOCK], tl.float32), AXIS))
"""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(Path(treadle.__file__).parents[1]))
    shown, errors, status = api.run(["--follow-imports=silent", "-c", program])
    assert status == 0, shown + errors
