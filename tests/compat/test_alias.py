"""`treadle run` and `treadle.install()`, in processes of their own."""

import os
import subprocess
import sys

import pytest

from treadle.compat.children import without_alias


@pytest.fixture
def python(tmp_path):
    """Runs Python with something else installed as Triton, in a folder with an awkward name."""
    other = tmp_path / "installed" / "triton"
    (other / "experimental" / "gluon").mkdir(parents=True)
    (other / "__init__.py").write_text("__version__ = 'other'")
    folder = tmp_path / 'it\'s "a" földer'
    folder.mkdir()
    plain = without_alias(os.environ)
    path = [str(other.parent), *map(os.path.abspath, filter(None, plain["PYTHONPATH"].split(os.pathsep)))]

    def run(*arguments, script=""):
        (folder / "script.py").write_bytes(script if isinstance(script, bytes) else script.encode())
        environment = {**plain, "PYTHONPATH": os.pathsep.join(path), "TREADLE_TARGET": "", "TREADLE_AS_TRITON": ""}
        environment["PATH"] = os.pathsep.join([str(tmp_path / "bin"), os.environ["PATH"]])
        return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_run_passes_on_arguments_status_and_alias(python, program):
    script = """
import importlib.metadata, os, subprocess, sys
print(importlib.metadata.version("triton"), __name__, sys.argv[1:], os.environ["TREADLE_TARGET"], flush=True)
subprocess.run([sys.executable, "-c", "import triton; print(triton.__version__, triton.jit.__module__)"])
sys.exit(3)
"""
    done = python("-m", "treadle", "run", "--target", "sm80", *program, "--target", "-m", "--help", script=script)
    assert done.stdout == "3.9.0 __main__ ['--target', '-m', '--help'] sm80\n3.9.0 treadle.runtime.jit\n"
    assert done.returncode == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nothing.py"], "no file 'nothing.py'"), (["--target", "sm9", "script.py"], "no target")],
)
def test_run_refuses_in_one_line(python, arguments, message):
    done = python("-m", "treadle", "run", *arguments)
    assert done.returncode == 2 and message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


WHICH = "import triton; print(triton.__version__)"


@pytest.mark.parametrize(
    ("name", "first_line", "command"),
    [
        ("serve", "#!/bin/sh", ["serve"]),
        ("serve", "#!/bin/sh", ["sh", "../bin/serve"]),
        ("serve", "#!/usr/bin/env sh\r", ["../bin/serve"]),
        ("serve.sh", "", ["../bin/serve.sh"]),
    ],
)
def test_run_takes_any_command(python, tmp_path, name, first_line, command):
    (tmp_path / "bin").mkdir()
    script = tmp_path / "bin" / name
    script.write_text(f'{first_line}\nyes | head -1; "{sys.executable}" -c "{WHICH}"; echo "$1"; exit 3\n')
    script.chmod(0o755 if command == ["serve"] else 0o644)
    (tmp_path / 'it\'s "a" földer' / "serve").mkdir()  # a folder does not hide a command
    done = python("-m", "treadle", "run", *command, "a b")
    assert (done.stdout, done.stderr, done.returncode) == ("y\n3.9.0\na b\n", "", 3)


@pytest.mark.parametrize("start", [["-m", "treadle", "run"], []], ids=["run", "install"])
def test_no_child_gets_triton_unless_it_is_asked_for(python, tmp_path, start):
    (tmp_path / "installed" / "sitecustomize.py").write_text("mine = True")
    script = f"""
import multiprocessing, os, subprocess, sys, sitecustomize
def child(): {WHICH}
if __name__ == "__main__":
    assert sitecustomize.mine
    if {not start}: import treadle; treadle.install()
    path = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
    asked = dict(os.environ, TREADLE_AS_TRITON="0")
    for changed in None, dict(os.environ, PYTHONPATH=path), dict(PYTHONPATH=path), asked:
        subprocess.run([sys.executable, "-c", "{WHICH}"], env=changed)
    worker = multiprocessing.get_context("spawn").Process(target=child)
    worker.start(), worker.join()
"""
    done = python(*start, "script.py", script=script)
    assert done.stdout.split() == ["3.9.0", "3.9.0", "3.9.0", "other", "3.9.0"], done.stderr


def test_nothing_changes_until_asked(python):
    script = """
import os, sys
before = dict(os.environ), list(sys.path), list(sys.meta_path)
import treadle
print("numpy" in sys.modules)
treadle.jit, treadle.testing
print("torch" in sys.modules, before == (dict(os.environ), sys.path, sys.meta_path))
import triton
print(triton.__version__)
"""
    done = python("script.py", script=script)
    assert done.stdout.split() == ["False", "False", "True", "other"]


def test_install(python):
    script = """
import importlib.util, treadle
treadle.install(), treadle.install()
import triton.language.extra.cuda.libdevice, triton.runtime.driver
from triton.runtime.driver import driver
assert triton.language is treadle.language and triton.runtime.driver is driver and importlib.util.find_spec("triton")
assert importlib.util.find_spec("triton.language.extra.tlx") is None
for name in "triton._C.libtriton", "triton.language.extra.tlx", "triton.tools.experimental_descriptor":
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        assert name.startswith(error.name)
        print(error)
"""
    done = python("script.py", script=script)
    native, tlx, _ = done.stdout.splitlines()
    assert "as jax-triton does, needs Triton" in native and "TLX" in tlx


def test_a_mistake_shows_the_kernel_and_not_the_compiler(python):
    script = (
        "\ufeffimport numpy, triton, triton.language as tl\r\n"
        "@triton.autotune([triton.Config({}), triton.Config({}, num_warps=8)], [])\r\n"
        "@triton.jit\r\ndef größe(x):\r\n\ttl.store(x, wért)\r\ngröße[(1,)](numpy.zeros(1))\r\n"
    )
    shown = python("-m", "treadle", "run", "script.py", script=script).stderr
    assert "script.py:5" in shown and "    tl.store(x, wért)\n                ^^^^" in shown
    assert not any(part in shown for part in ("frontend", "language/", "compiler/"))
