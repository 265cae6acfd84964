"""The cache on disk: what its key covers, and that no accident gives a wrong kernel."""

import dataclasses
import math
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from click.testing import CliRunner

import treadle
import treadle.language as tl
from treadle.abi.binary import Binary
from treadle.abi.contract import Contract, TensorMapRecipe
from treadle.cli import main
from treadle.compiler import PreparedKernel
from treadle.ir import Decision, Span
from treadle.runtime.cache import store
from treadle.targets.nvidia import assembler

KEY, OTHER = store.digest(1), store.digest(2)
BINARY = Binary(
    "größe",
    "sm90",
    ("*f16", "i32"),
    "text\n",
    bytes(range(256)),
    128,
    0,
    contract=Contract((TensorMapRecipe(0, 2, (((2**70 + 1, (1,)),),), (), (64,), 128),)),
    decisions=[Decision(Span("a\udcff.py", 1, caller=Span("b.py", 2)), "topic", "choice")],
    listings={"llir": "text"},
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "new cache"))
    return tmp_path / "new cache"


def test_an_entry_comes_back_whole():
    store.write(KEY, BINARY)
    assert store.read(KEY, Binary) == BINARY and store.read(OTHER, Binary) is None
    assert type(store.read(KEY, Binary).decisions[0].span.caller) is Span


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_what_the_compiler_makes_fits_its_annotations(target, monkeypatch):
    """If it did not, no entry would ever be a hit."""

    @treadle.jit
    def product(a, b, c, n):
        at = tl.arange(0, 64)[:, None] * n + tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, n, 64):
            total += tl.dot(tl.load(a + at + k), tl.load(b + at + k * n))
        tl.store(c + at, total)

    monkeypatch.setenv("TREADLE_TARGET", target)
    kernel = product.warmup(torch.float16, torch.float16, torch.float32, 1024, grid=None)
    assert kernel.binary.summary.plan.loops
    assert repr(store.read(kernel.hash, Binary)) == repr(kernel.binary)


def test_the_time_of_a_configuration_that_does_not_fit_is_kept():
    store.write(KEY, [[1.5], [math.inf]])
    assert store.read(KEY, list[list[float]]) == [[1.5], [math.inf]]


def test_an_entry_of_another_shape_is_a_miss():
    for other in "text", {"name": "k"}, dataclasses.replace(BINARY, threads="128"):
        store.write(KEY, other)
        assert store.read(KEY, Binary) is None


def test_a_damaged_or_misplaced_entry_is_a_miss(folder):
    store.write(KEY, BINARY)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for damaged in (
        b"",
        whole[:40],
        whole[:-1],
        whole.replace(b"128", b"256"),
        whole.replace(b"treadle 1", b"treadle 0"),
    ):
        path.write_bytes(damaged)
        assert store.read(KEY, Binary) is None
    (folder / f"{OTHER}.entry").write_bytes(whole)
    assert store.read(OTHER, Binary) is None
    store.write(KEY, BINARY)
    assert store.read(KEY, Binary) == BINARY


def test_a_folder_that_cannot_be_made_is_only_a_miss(folder):
    folder.write_text("a file is in the way")
    store.write(KEY, BINARY)
    assert store.read(KEY, Binary) is None


@pytest.mark.parametrize(("of_folder", "of_entry"), [(0o700, 0o600), (0o750, 0o640), (0o777, 0o644)])
def test_whoever_may_read_the_folder_may_read_its_entries(folder, of_folder, of_entry):
    folder.mkdir()
    folder.chmod(of_folder)
    store.write(KEY, BINARY)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [of_entry]


def test_a_full_disk_keeps_the_old_entry_and_leaves_no_temporary_file(folder):
    store.write(KEY, "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        store.write(KEY, BINARY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.read(KEY, str) == "old" and len(list(folder.iterdir())) == 1


def test_writers_that_race_and_are_killed_never_show_half_an_entry():
    script = f"""
import os, sys
from treadle.runtime.cache import store
for number in range(1, 16):
    if os.fork() == 0:
        break
while True:
    store.write({KEY!r}, str(os.getpid()) * 20000)
"""
    writers = subprocess.Popen([sys.executable, "-c", script], start_new_session=True)
    try:
        seen, deadline = set(), time.monotonic() + 60
        while len(seen) < 8 and time.monotonic() < deadline:
            text = store.read(KEY, str)
            assert text is not None or not seen
            seen |= {text} - {None}
    finally:
        os.killpg(writers.pid, signal.SIGKILL)
        writers.wait()
    assert len(seen) == 8
    assert all(text == text[: len(text) // 20000] * 20000 for text in (*seen, store.read(KEY, str)))


def test_the_size_is_bounded_and_a_command_clears_only_what_is_ours(folder, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "0.1")
    store.write(KEY, "in use")
    (folder / "notes.entry").write_text("the user's")
    for number in range(3, 100):
        store.write(store.digest(number), "x" * 5000)
        assert store.read(KEY, str) == "in use"
    assert 0.08 < sum(path.stat().st_size for path in folder.iterdir()) / 2**20 < 0.107
    assert ": 0 entries" in CliRunner().invoke(main, ["cache", "--clear"]).output
    assert [path.name for path in folder.iterdir()] == ["notes.entry"]


@pytest.mark.parametrize("size", ["1GB", "-1", "inf", "nan"])
def test_a_size_that_is_no_number_is_named(size, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", size)
    shown = CliRunner().invoke(main, ["cache"]).output
    assert shown == f"Error: TREADLE_CACHE_MB must be a number from 0 up, not {size!r}\n"


def test_the_key_covers_all_that_decides_the_code(monkeypatch, tmp_path):
    compiled = []

    def fake(program, target, widths, failed=()):
        compiled.append(target)
        return dataclasses.replace(BINARY, target=target)

    monkeypatch.setattr(PreparedKernel, "compile", fake)

    def is_compiled(step=1, body="x + STEP", dtype=torch.float32, n=16, target="sm90", **options):
        """Each call defines the kernel anew, as a new process would."""
        STEP = tl.constexpr(step)

        @treadle.jit
        def helper(x):
            return x + STEP

        @treadle.jit
        def kernel(x, n):
            tl.store(x + n + tl.arange(0, 4), helper(tl.load(x)))

        helper._unsafe_update_src(helper.src.replace("x + STEP", body))
        monkeypatch.setenv("TREADLE_TARGET", target)
        compiled.clear()
        kernel.warmup(dtype, n, grid=None, **options)
        return bool(compiled)

    changes = [{}, {"step": 2}, {"body": "x - STEP"}, {"dtype": torch.float16}, {"n": 3}, {"target": "sm80"}]
    changes += [{"num_warps": 8}, {"enable_fp_fusion": False}, {"without": "tma"}]
    assert all(is_compiled(**change) for change in changes)
    assert not any(is_compiled(**change) for change in changes)
    monkeypatch.setattr(store, "source_digest", lambda: "another treadle")
    assert is_compiled()
    monkeypatch.setattr(assembler, "available", lambda: True)
    monkeypatch.setattr(assembler, "version", lambda: "another assembler")
    assert is_compiled()
    monkeypatch.setattr(assembler, "LIBDEVICE", (__file__,))
    assert is_compiled()
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", str(tmp_path))
    for library in "one ROCm's", "another ROCm's":
        (tmp_path / "ocml.bc").write_text(library)
        assert is_compiled(target="gfx942") and not is_compiled(target="gfx942")


@pytest.mark.parametrize(("variable", "inside"), [("TREADLE_CACHE_DIR", "a"), ("XDG_CACHE_HOME", "a/treadle")])
def test_a_tilde_is_the_home_folder(variable, inside, monkeypatch, tmp_path):
    monkeypatch.delenv("TREADLE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/a")
    store.write(KEY, 1)
    assert len(list((tmp_path / inside).glob("*.entry"))) == 1


@pytest.mark.parametrize("is_there", [False, True])
def test_the_default_folder_is_its_owners_alone(is_there, monkeypatch, tmp_path):
    monkeypatch.delenv("TREADLE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if is_there:
        (tmp_path / "treadle").mkdir()
        (tmp_path / "treadle").chmod(0o755)
    store.write(KEY, 1)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


def test_a_size_beyond_all_bounds(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "1e308")
    store.write(KEY, 1)
    assert store.read(KEY, int) == 1
