"""Kernels made from a few lines of text, for tables of cases."""

import itertools
import linecache
import textwrap

import ml_dtypes
import numpy as np

import treadle
import treadle.language as tl
from treadle import ir
from treadle.abi.options import Options
from treadle.frontend import build_function
from treadle.language.extra import libdevice

bf16, e4m3, e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
_numbers = itertools.count()


def define(text, **names):
    """The globals of a module with this text, which is registered as a notebook registers a cell."""
    text, file = textwrap.dedent(text).lstrip("\n"), f"<cell {next(_numbers)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    scope = {"__name__": __name__, "tl": tl, "jit": treadle.jit, "treadle": treadle, "libdevice": libdevice, **names}
    exec(compile(text, file, "exec"), scope)
    return scope


def kernel(parameters, body, **names):
    """The first line of `body` is line 3."""
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return define(f"@jit\ndef kernel({', '.join(parameters)}):\n{lines}\n", **names)["kernel"]


def build(body, names=None, **arguments):
    """The verified IR of a kernel, whose arguments are given as types or constants."""
    function = build_function(kernel(arguments, body, **(names or {})), arguments, Options())
    ir.verify(function)
    return function


def type_of(expression, **types):
    """The type of `expression`, over tiles of 16 elements of `types`."""
    seen = []
    note = tl.core.builtin(lambda type: seen.append(type.value))
    lines = [f"{name} = tl.load({name}_p + tl.arange(0, 16))" for name in types]
    pointers = {f"{name}_p": tl.pointer_type(type) for name, type in types.items()}
    *setup, last = expression.split("; ")
    build("\n".join([*lines, *setup, f"note(({last}).dtype)"]), {"note": note}, **pointers)
    return seen[0]


def evaluate(expression, dtype=None, shape=None, names=None, **arrays):
    """The value of `expression` over whole arrays. It has the first one's type and shape, unless they are given."""
    first = next(iter(arrays.values()), None)
    out = np.zeros(first.shape if shape is None else shape, dtype or first.dtype)

    def at(name, array):
        return f"{name} + tl.arange(0, {array.size}).reshape({array.shape})"

    lines = [f"{name} = tl.load({at(name + '_p', array)})" for name, array in arrays.items()]
    *setup, last = expression.split("; ")
    body = "\n".join([*lines, *setup, f"tl.store({at('out', out)}, {last})"])
    launch = kernel(["out", *(f"{name}_p" for name in arrays)], body, **(names or {}))[(1,)]
    launched = launch(out, *map(np.ascontiguousarray, arrays.values()))
    ir.verify(launched.specialization.function)
    return out


def array(values, dtype):
    return np.array(values).astype(dtype)
