"""What a mistake in a kernel looks like, wherever its source comes from, and the front end's limits."""

import ast
import importlib.util
import pickle
import traceback

import numpy as np
import pytest
from snippets import build, define, kernel

import treadle.language as tl
from treadle import CompilationError, OutOfResources
from treadle.abi.options import Options
from treadle.frontend import build_function
from treadle.ir import Span


def error_of(body, names=None):
    with pytest.raises(CompilationError) as caught:
        build(body, names, p=tl.pi32_t, n=tl.int32)
    return caught.value


def marked(error):
    """The text above the first caret."""
    line, carets = str(error).splitlines()[2:4]
    return line[carets.index("^") : len(carets)]


@pytest.mark.parametrize(
    ("body", "culprit", "message"),
    [
        ("x = 1 + (tl.arange(0, 4) + tl.arange(0, 8))", "tl.arange(0, 4) + tl.arange(0, 8)", "[4] and [8] do not"),
        ("count = 1\ntl.store(p, cuont)", "cuont", "not defined; did you mean `count`?"),
        ("tl.lod(p)", "tl.lod", "did you mean `load`?"),
        ("a = 0\nfor i in range(n):\n    a += 0.5\n    b = 1", "a += 0.5", "a run-time int32 and a run-time fp32"),
        ("a = n\nwhile a < 3:\n    a = a + tl.arange(0, 2)", "a = a + tl.arange(0, 2)", "must keep its type"),
        ("if n: a = 1\nelse: a = 1.0", "if n: a = 1", "type for a: the arms leave it as a run-time int32 and"),
        ("if n: a = tl.int8\nelse: a = tl.int16\nb = a", "a", "leave it as the type int8 and the type int16"),
        ("if n: a = 1\nb = a", "a", "only one arm"),
        ("for i in range(n): a = 1\nb = a", "a", "first bound inside the loop"),
        ("for i in range(n): pass\nb = i", "i", "which has ended"),
        ("tl.load(p, msk=True)", "tl.load(p, msk=True)", "unexpected keyword argument 'msk'"),
        ("tl.load(n)", "tl.load(n)", "must be a pointer or a tile of pointers, but is a run-time int32"),
        ("tl.load(p, other=0)", "tl.load(p, other=0)", "needs a mask"),
        ("tl.arange(4, 4)", "tl.arange(4, 4)", "must be positive"),
        ("tl.zeros((1025, 1000), tl.int8)", "tl.zeros((1025, 1000), tl.int8)", "held as [2048, 1024]"),
        ("tl.zeros((n,), tl.int8)", "tl.zeros((n,), tl.int8)", "must be a constexpr integer"),
        ("a = tl.zeros((4, 8), tl.float16)\ntl.dot(a, a)", "tl.dot(a, a)", "[4, 8] and [4, 8]"),
        ("tl.arange(0, 4)[n]", "tl.arange(0, 4)[n]", "tl.gather takes others"),
        ("tl.arange(0, 4)[:n]", "tl.arange(0, 4)[:n]", "each bound of a slice must be a constexpr"),
        ("tl.arange(0, 4)[4]", "tl.arange(0, 4)[4]", "out of range"),
        ("tl.arange(0, 4)[3:1]", "tl.arange(0, 4)[3:1]", "no tile is empty"),
        ("tl.arange(0, 4)[0, 0]", "tl.arange(0, 4)[0, 0]", "too many indices"),
        ("if tl.arange(0, 4) > 0: pass", "tl.arange(0, 4) > 0", "must be a scalar"),
        ("while 2 > 1: pass", "2 > 1", "never end"),
        ("a = tl.int8\nfor i in range(n):\n    n.to(a)\n    if i: a = tl.int16", "a", "the arms of the `if`"),
        ("while (a := n) > 0: pass", "(a := n) > 0", "cannot assign"),
        ("for i in tl.static_range(2):\n    if n: break\n    a = n\nb = a", "a", "only one arm"),
        ("for i in range(n):\n    if i: return 1\nreturn 1.5", "for i in range(n):", "Inconsistent return types"),
        ("with tl.range(n): pass", "tl.range(n)", "no attribute `__exit__`"),
        ("a, b = n, n, n", "a, b", "a tuple of 2"),
        ("a = 1 // 0", "1 // 0", "ZeroDivisionError"),
        ("tl.static_assert(2 < 1, f'{n.dtype}!')", "tl.static_assert(2 < 1, f'{n.dtype}!')", "failed: int32!"),
        ("a = SIZE", "SIZE", "SIZE = tl.constexpr(...)"),
        ("tl.arange(0, 2**21)", "tl.arange(0, 2**21)", "at most 1048576 elements"),
        ("a = tl.arange(0, 2048)\na[:, None] + a", "a[:, None] + a", "at most 1048576 elements"),
        ("a = 7 ** 7**12", "7 ** 7**12", "too large"),
        ("a = (1,) * 10**12", "(1,) * 10**12", "too large"),
        ("for i in tl.static_range(10**15): pass", "tl.static_range(10**15)", "more than 250000 statements"),
    ],
)
def test_the_caret_is_under_the_mistake(body, culprit, message):
    error = error_of(body, {"SIZE": 4})
    assert (marked(error), message in error.message) == (culprit, True), error


def test_the_chain_of_calls_is_shown_and_no_frame_of_the_compiler():
    helpers = define("@jit\ndef inner(x):\n    return x + oops\n@jit\ndef outer(x):\n    return inner(x) * 2\n")
    source = kernel(["n"], "outer(n)", outer=helpers["outer"])
    with pytest.raises(CompilationError) as caught:
        source[(1,)](3)
    library = helpers["inner"].file
    assert str(caught.value).splitlines() == [
        "`oops` is not defined",
        f"  at {library}:3:16, in inner",
        "    return x + oops",
        "               ^^^^",
        f"  called from {library}:6:12, in outer",
        "    return inner(x) * 2",
        "           ^^^^^^^^",
        f"  called from {source.file}:3:5, in kernel",
        "    outer(n)",
        "    ^^^^^^^^",
    ]
    assert "frontend" not in "".join(traceback.format_exception(caught.value))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_error_names_its_function_and_node():
    helper = define("@jit\ndef helper(x):\n    return 1 + tl.arange(0, 0)\n")["helper"]
    for error in (first := error_of("helper(n)", {"helper": helper})), pickle.loads(pickle.dumps(first)):
        assert (error.src, ast.unparse(error.node), error.node.lineno) == (helper.src, "tl.arange(0, 0)", 2)


def test_the_cause_is_what_a_call_raised():
    error = error_of("tl.program_id(3)")
    assert str(error.__cause__) == error.error_message and error.__cause__.__traceback__ is None
    assert error_of("oops").__cause__ is error_of("tl.static_assert(False)").__cause__ is None

    pick = define("@treadle.constexpr_function\ndef pick(key):\n    return {}[key]\n")["pick"]
    cause = error_of("pick(4)", {"pick": pick}).__cause__
    assert isinstance(cause, KeyError)
    assert [frame.line for frame in traceback.extract_tb(cause.__traceback__)] == ["return {}[key]"]


def test_a_wrong_call_names_the_parameters():
    helper = define("@jit\ndef helper(x, y):\n    return x\n")["helper"]
    assert error_of("helper(n)", {"helper": helper}).message == "helper(x, y): missing a required argument: 'y'"


def test_endless_recursion_is_refused_briefly():
    forever = define("@jit\ndef forever(x):\n    return forever(x + 1)\n")["forever"]
    error = error_of("forever(n)", {"forever": forever})
    assert "more than 48 deep" in error.message and len(str(error).splitlines()) < 50


def test_out_of_resources_lists_the_buffers_largest_first():
    file = kernel([], "x = tl.load(a)\ny = tl.load(b)").file
    error = OutOfResources(300, 200, "shared memory", [("x", 100, Span(file, 3)), ("y", 200, Span(file, 4))])
    assert str(pickle.loads(pickle.dumps(error))).splitlines()[:3] == [
        "out of resource: shared memory. The kernel needs 300 bytes, and the limit is 200.",
        f"      200 bytes  y at {file}:4: y = tl.load(b)",
        f"      100 bytes  x at {file}:3: x = tl.load(a)",
    ]


def test_too_many_threads_are_not_blamed_on_the_tiles():
    assert str(OutOfResources(2048, 1024, "threads")).endswith("Lower num_warps.")


SCRIPT = '''import treadle
import treadle.language as tl

class Holder:
    @staticmethod
    @treadle.jit(
        debug=True,
    )
    def größe(aus, FEHLER: tl.constexpr):
        """Text
at the margin."""
# a comment at the margin
        länge = (tl.arange(0, 4) +
    1)
        if FEHLER:
            länge = länge + übel
        tl.store(aus + länge - 1, länge)
'''


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode(),
        SCRIPT.encode("utf-8-sig"),
        SCRIPT.replace("    ", "\t").encode(),
        SCRIPT.rstrip().encode(),
        SCRIPT.replace("import treadle\n", "import treadle  # coding: utf-8\n\f", 1).encode(),
    ],
    ids=["plain", "crlf", "bom", "tabs", "no final newline", "form feed"],
)
def test_files_as_people_save_them(saved, tmp_path):
    path = tmp_path / 'it\'s a "kernel" ü.py'
    path.write_bytes(saved)
    spec = importlib.util.spec_from_file_location("saved", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    out = np.zeros(4, "i4")
    module.Holder.größe[(1,)](out, False)
    assert out.tolist() == [1, 2, 3, 4]
    with pytest.raises(CompilationError) as caught:
        module.Holder.größe[(1,)](out, True)
    assert (caught.value.span[:2], marked(caught.value)) == ((str(path), 16), "übel")


def test_replaced_source_is_compiled_and_quoted():
    source = kernel([], "a = PLACEHOLDER")
    before = source.cache_key
    source._unsafe_update_src(source.src.replace("PLACEHOLDER", "1 + missing"))
    with pytest.raises(CompilationError) as caught:
        build_function(source, {}, Options())
    assert marked(caught.value) == "missing" and source.cache_key != before


def test_the_cache_key_follows_called_functions_and_globals():
    def key(factor=2, operator="*"):
        text = f"@jit\ndef g(x):\n    return g(x) {operator} FACTOR\n@jit\ndef f(x):\n    return g(x)\n"
        return define(text, FACTOR=tl.constexpr(factor))["f"].cache_key

    assert key() == key() and len({key(), key(factor=2.0), key(factor=3), key(operator="+")}) == 4
