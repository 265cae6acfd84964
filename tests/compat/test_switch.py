"""`treadle enable`, `disable` and `status`, in an environment of their own; and `install()` after Triton's import."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import real_triton

import treadle
from treadle.compat.choice import SITE

WHICH = "import triton; print(triton.__version__)"


class Environment:
    """It has treadle as an editable install has it, and a Triton of its own."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = str(folder / "bin/python")
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        self.link = self.packages / "__editable__.treadle.pth"
        self.link.write_text(f"{Path(treadle.__file__).parents[1]}\n{sysconfig.get_path('purelib')}\n")
        shutil.copy(Path(SITE, "treadle.pth"), self.packages)
        (self.packages / "triton.py").write_text("__version__ = 'other'")

    def run(self, *arguments, **variables):
        settings = {"PATH": os.environ["PATH"], "TREADLE_AS_TRITON": "", **variables}
        done = subprocess.run([self.python, *arguments], env=settings, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "an énv")


def test_enable_and_disable(environment):
    run = environment.run
    before = set(environment.packages.glob("*.p*"))
    assert "gives treadle" in run("-m", "treadle", "enable")
    assert run("-c", WHICH) == run("-I", "-c", WHICH) == "3.9.0"
    assert run("-c", WHICH, TREADLE_AS_TRITON="0") == "other"
    imported = run("-c", "import sys; print(*sorted(name for name in sys.modules if 'treadle' in name))")
    assert imported == "treadle treadle.compat treadle.compat.choice treadle.compat.startup"
    status = json.loads(run("-m", "treadle", "status", "--json"))
    assert status["compiler"] == "treadle" and "enabled by" in status["reason"]
    assert str(environment.packages) in status["triton"] and status.keys() >= {"driver", "assembler", "chip"}

    assert "gives Triton" in run("-m", "treadle", "disable")
    assert run("-c", WHICH) == "other" and set(environment.packages.glob("*.p*")) == before


def test_uninstalling_while_enabled_gives_triton_in_silence(environment):
    environment.run("-m", "treadle", "enable")
    environment.link.unlink()
    (environment.packages / "treadle.pth").unlink()
    assert environment.run("-c", WHICH) == "other"


def test_a_shell_script_that_sets_the_path_anew_keeps_the_alias(environment):
    script = f'export PYTHONPATH=/nowhere; "$0" -c "{WHICH}"; "$0" -I -c "{WHICH}"'
    assert environment.run("-m", "treadle", "run", "sh", "-c", script, environment.python) == "3.9.0\n3.9.0"


def test_a_python_without_treadle_says_so(environment):
    environment.link.unlink()
    done = subprocess.run([environment.python, "-c", WHICH], env={}, capture_output=True, text=True)
    assert "is to give treadle, which" in done.stderr and not done.stdout


@real_triton.needed
def test_install_after_triton_was_imported(tmp_path):
    (tmp_path / "cell.py").write_text("""
import numpy, treadle, triton, triton.language as tl
from triton import jit
from triton.language import float32, store

treadle.install()

@jit
def late(x): store(x, tl.full((), 3, float32))

x = numpy.zeros(1, "f")
late[(1,)](x)
print(type(late).__module__, triton.language is tl is treadle.language, x)
""")
    done = real_triton.python(tmp_path, "cell.py")
    assert done.stdout == "treadle.runtime.jit True [3.]\n", done.stderr


@real_triton.needed
def test_install_refuses_while_triton_has_kernels(tmp_path):
    (tmp_path / "cell.py").write_text("import treadle, triton\n@triton.jit\ndef early(): pass\ntreadle.install()")
    assert "kernels, such as __main__.early" in real_triton.python(tmp_path, "cell.py").stderr
