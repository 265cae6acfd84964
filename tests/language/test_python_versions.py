"""Syntax, and ways of defining a kernel, that came with Pythons after 3.11."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

import treadle

HEADER = "import triton\nimport triton.language as tl\n"


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


@pytest.fixture
def defined(tmp_path):
    def kernel_of(text):
        (path := tmp_path / "kernels.py").write_text(HEADER + text)
        return runpy.run_path(str(path))["kernel"]

    return kernel_of


@since(12)
def test_type_parameters_and_nested_quotes(defined, capsys):
    kernel = defined("""
@triton.jit
def twice[T](value: T) -> T:
    return value * 2

@triton.jit
def kernel[T](x: T, N: tl.constexpr):
    tl.static_print(f"{"n"}={N:>{N}}")
    tl.store(x, twice(N))
""")
    kernel[(1,)](x := np.zeros(1), 3)
    assert x[0] == 6 and "n=  3" in capsys.readouterr().out


@pytest.mark.parametrize(
    "statement", [pytest.param("type Row = int", marks=since(12)), pytest.param("y = t'{x}'", marks=since(14))]
)
def test_new_statements_are_refused_at_their_line(defined, statement):
    with pytest.raises(treadle.CompilationError, match=r"kernels\.py:5"):
        defined(f"@triton.jit\ndef kernel(x):\n    {statement}\n")[(1,)](np.zeros(1))


@since(14)
def test_annotations_may_name_what_is_not_defined(defined):
    kernel = defined("""
Size = tl.constexpr

@tl.core._aggregate
class Pair:
    first: Tile
    second: Tile

    def __init__(self, first: Tile, second: Tile):
        self.first, self.second = first, second

@triton.jit
def total(pair: Pair) -> Tile:
    return pair.first + pair.second

@triton.autotune([triton.Config({})], ["n"])
@triton.jit
def kernel(x: list[Tensor], n: tl.int64, N: Size, M: language.constexpr) -> Nothing:
    at = tl.arange(0, N * M)
    tl.store(x + at, total(Pair(at, n << 32)))
""")
    kernel[(1,)](x := np.zeros(4, np.int64), 2, 2, 2)
    assert x.tolist() == [2**33 + at for at in range(4)]


@since(13)
def test_a_kernel_on_the_command_line():
    text = (
        HEADER
        + "import numpy\n@triton.jit\ndef fill(x):\n    tl.store(x, 5)\nfill[(1,)](x := numpy.zeros(1))\nprint(x)"
    )
    command = [sys.executable, "-c", f"import treadle\ntreadle.install()\n{text}"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[5.]\n"
