"""A kernel runs its own code, with the values that its names have at the launch."""

import importlib.util

import numpy as np
import pytest

import treadle
import treadle.language as tl

PRELUDE = """\
import os, types
import treadle, treadle.language as tl

settings = types.ModuleType("settings")
settings.inner = types.ModuleType("inner")
settings.N = settings.inner.N = tl.constexpr(1)
PLAIN, TABLE, CALLS, ROUND = 1, {"sizes": [1]}, [], tl.floor

class Limits:
    n = 1
    def get(self): return self.n

limits = Limits()

@treadle.jit
def one(): return 1
@treadle.jit
def two(): return 2
@treadle.jit
def outer(): return one()

def helper(): return PLAIN

def enclosed():
    n = 1
    def change():
        nonlocal n
        n = 2
    @treadle.constexpr_function
    def get(): return n
    return get, change

from_cell, change_cell = enclosed()

@treadle.constexpr_function
def computed():
    CALLS.append(None)
    return COMPUTED

@treadle.jit
def kernel(x, given: tl.constexpr):
    tl.store(x, STORED)
"""


def imported(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def result(kernel, *rest):
    kernel[(1,)](x := np.zeros(1), *rest)
    return x[0]


@pytest.mark.parametrize(
    ("stored", "computed", "change"),
    [
        ("settings.N", "0", "settings.N = tl.constexpr(2)"),
        ("settings.inner.N", "0", "settings.inner.N = 2"),
        ("settings.N", "0", "settings = types.ModuleType('other'); settings.N = 2"),
        ("outer()", "0", "one = two"),
        ("outer()", "0", "one._unsafe_update_src(two.src)"),
        ("ROUND(tl.full([], 1.5, tl.float32))", "0", "ROUND = tl.ceil"),
        ("from_cell()", "0", "change_cell()"),
        ("given.n", "0", "limits.n = 2"),
        ("computed()", "PLAIN", "PLAIN = 2"),
        ("computed()", "helper()", "PLAIN = 2"),
        ("computed()", "helper()", "helper = lambda: 2"),
        ("computed()", "TABLE['sizes'][0]", "TABLE['sizes'][0] = 2"),
        ("computed()", "limits.get()", "Limits.n = 2"),
        ("computed()", "getattr(settings, 'N').value", "settings.N = tl.constexpr(2)"),
        ("computed()", "getattr(settings, 'LATER', 1)", "settings.LATER = 2"),
        ("computed()", "int(os.getenv('A_KERNELS_SETTING', '1'))", "os.environ['A_KERNELS_SETTING'] = '2'"),
    ],
)
def test_a_change_is_followed_and_nothing_else_traces_again(stored, computed, change, tmp_path, monkeypatch):
    monkeypatch.setenv("A_KERNELS_SETTING", "1")
    module = imported(tmp_path / "kernels.py", PRELUDE.replace("STORED", stored).replace("COMPUTED", computed))
    assert result(module.kernel, module.limits) == 1
    variants = module.kernel.variants()
    module.x = module.store = "names that the kernel has, but not as globals"
    assert result(module.kernel, module.limits) == 1 and module.kernel.variants() == variants
    exec(change, vars(module))
    assert result(module.kernel, module.limits) == 2


def test_a_function_that_is_passed_in_is_watched_too(tmp_path):
    module = imported(tmp_path / "kernels.py", PRELUDE.replace("STORED", "given()"))
    assert result(module.kernel, module.outer) == 1
    module.one = module.two
    assert result(module.kernel, module.outer) == 2


FACTORIES = """\
import treadle, treadle.language as tl

def make_one():
    @treadle.jit
    def kernel(x):
        tl.store(x, 1)
    return kernel

def make_two():
    @treadle.jit
    def kernel(x):
        tl.store(x, 2)
    return kernel
"""


@pytest.mark.parametrize(
    "text",
    ["\n" * 6 + FACTORIES, "\n" + FACTORIES, FACTORIES.replace(", 2)", ",  # as before\n 2)").replace(", 1)", ", 3)")],
    ids=["a namesake takes its lines", "one line down", "another function changes"],
)
def test_a_kernel_that_has_moved_in_its_file_is_found(text, tmp_path):
    module = imported(tmp_path / "factories.py", FACTORIES)
    (tmp_path / "factories.py").write_text(text)
    assert result(module.make_two()) == 2


@pytest.mark.parametrize(
    "text", [FACTORIES.replace(", 2)", ", 2.0)"), FACTORIES.replace("(x, 2)", "(x + 2, 2)"), FACTORIES + "def", "\n"]
)
def test_a_kernel_whose_text_is_gone_is_refused(text, tmp_path):
    module = imported(tmp_path / "factories.py", FACTORIES)
    (tmp_path / "factories.py").write_text(text)
    with pytest.raises(ValueError, match=r"has been edited|cannot be read"):
        module.make_two()


def test_code_that_an_import_hook_has_rewritten_is_taken(monkeypatch):
    monkeypatch.setattr("treadle.language.definitions._RECENT", 0)

    @treadle.jit
    def asserting(x):
        assert tl.load(x) == 0
        tl.store(x, 1)

    assert result(asserting) == 1
