"""The search runs in the simulator here, against a made-up clock. The tests marked `gpu` use the real one."""

import signal
import subprocess
import sys
from random import Random

import numpy as np
import pytest
import torch
from explained import ATTENTION, ROOT, attend, module_of, treadle_command

import treadle
import treadle.language as tl
from treadle import schedule_file
from treadle.runtime import drivers
from treadle.runtime.compiled import CompiledKernel, variant
from treadle.runtime.schedules import schedule_of, with_schedule
from treadle.tune.bench import Bench
from treadle.tune.moves import moves_from
from treadle.tune.session import Session


@treadle.jit
def accumulate(a, b, c, K, N: tl.constexpr):
    rows, acc = tl.arange(0, N), tl.zeros((N, N), tl.float32)
    for k0 in range(0, K, N):
        x = tl.load(a + rows[:, None] * K + k0 + rows[None, :])
        acc = tl.dot(x, tl.load(b + (k0 + rows[:, None]) * N + rows[None, :]), acc)
    tile = c + rows[:, None] * N + rows[None, :]
    tl.store(tile, tl.load(tile) + acc)


def launch(device="cpu", **options):
    """Gives whether the output is what one launch makes it."""
    a, b = (torch.randint(-2, 3, shape).half() for shape in ((16, 64), (64, 16)))
    c = torch.ones(16, 16, device=device)
    try:
        accumulate[(1,)](a.to(device), b.to(device), c, 64, 16, num_warps=1, **options)
    except KeyboardInterrupt:
        return bool((c == 1).all())
    return torch.equal(c.cpu(), 1 + a.float() @ b.float())


@pytest.fixture
def session(tmp_path, monkeypatch):
    """Its clock likes a depth of 2."""

    def clock(bench, kernels, repeats):
        plans = [dict(kernel.binary.summary.settings) for kernel in kernels]
        return [100.0 + 10 * abs(plan["depth"] - 2) for plan in plans]

    monkeypatch.setenv("TREADLE_TARGET", "sm80")
    monkeypatch.setenv("TREADLE_WORKERS", "1")
    monkeypatch.setattr(Bench, "microseconds", clock)
    monkeypatch.setattr(Session, "checked", lambda self, bench: bench)
    monkeypatch.setattr("treadle.tune.search.moves_from", lambda *given: moves_from(*given)[:12])
    made = Session(tmp_path / "best.toml", 600)
    monkeypatch.setattr(treadle.knobs.runtime, "launch_enter_hook", made)
    return made


def saved_depth(session):
    (entry,) = schedule_file.read(session.path)
    return dict(entry.plan)["depth"]


def test_the_search_climbs_and_leaves_tensors_as_one_launch_would(session, capsys):
    assert launch()
    assert saved_depth(session) == 2
    assert "120.0 -> 100.0 us (1.200x)" in capsys.readouterr().err
    treadle.knobs.runtime.launch_enter_hook = None
    assert launch(schedule=session.path)


OTHER = '# mine\nversion = 2\n\n[[kernel]]\nname = "other"  # by hand\ntarget = "sm80"\n'


def again(session, seconds):
    treadle.knobs.runtime.launch_enter_hook = Session(session.path, seconds)
    return launch()


def test_the_files_other_entries_stay_and_a_shorter_search_loses_no_gain(session):
    session.path.write_text(OTHER)
    assert launch()
    tuned = session.path.read_text()
    assert tuned.startswith(OTHER) and "depth = 2" in tuned
    assert again(session, 0) and session.path.read_text() == tuned


def test_an_entry_with_a_slip_in_it_is_kept(session, capsys):
    assert again(session, 0)
    session.path.write_text(slip := session.path.read_text().replace('op = "dot"', 'op = "dott"'))
    assert again(session, 0) and session.path.read_text() == slip
    assert "mend or delete the entry" in capsys.readouterr().err


def test_a_file_that_cannot_be_written_stops_neither_the_search_nor_the_program(session):
    session.path.write_text("something else")
    assert launch() and session.has_unsaved and session.path.read_text() == "something else"
    session.path.unlink()
    session.save()
    assert saved_depth(session) == 2


def test_each_candidate_is_unloaded_once_it_has_lost(session, monkeypatch):
    loaded, counts, run = set(), [], Bench.run

    def counting(bench, kernel):
        loaded.add(kernel)
        counts.append(len(loaded))
        return run(bench, kernel)

    monkeypatch.setattr(Bench, "run", counting)
    monkeypatch.setattr(CompiledKernel, "unload", lambda kernel: loaded.discard(kernel))
    assert launch()
    assert len(counts) > 5 and max(counts) == 3  # the program's own, the best, and the one being tried
    assert [kernel.specialization.options.schedule for kernel in loaded] == [()]


def test_an_output_that_is_read_through_another_tensor_is_not_poisoned(session, monkeypatch):
    @treadle.jit
    def increment(x, y):
        tl.store(y + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + 1)

    memory, seen, run = np.zeros(8, np.int32), set(), Bench.run
    monkeypatch.setattr(Bench, "run", lambda *given: seen.add(int(memory[4])) or run(*given))
    session.seconds = 0
    increment[(1,)](torch.from_numpy(memory[2:]), torch.from_numpy(memory[4:]))
    assert seen == {0} and memory.tolist() == [0] * 4 + [1] * 4


def test_an_interrupt_keeps_the_best_so_far_and_puts_the_tensors_back(session, monkeypatch):
    clock = Bench.microseconds

    def impatient(bench, kernels, repeats):
        if dict(kernels[0].binary.summary.settings)["depth"] == 2:
            raise KeyboardInterrupt
        return clock(bench, kernels, repeats)

    monkeypatch.setattr(Bench, "microseconds", impatient)
    assert launch()
    assert saved_depth(session) == 2


def test_a_candidate_with_another_output_is_dropped(session, monkeypatch, capsys):
    run = Bench.run

    def faulty(bench, kernel):
        ran = run(bench, kernel)
        if dict(kernel.binary.summary.settings)["depth"] == 3:
            bench.arguments[2][3, 3] += 2**-10
        return ran

    monkeypatch.setattr(Bench, "run", faulty)
    assert launch()
    assert saved_depth(session) == 2
    assert "gave another output" in capsys.readouterr().err


def test_a_fault_of_the_compiler_costs_one_candidate(session, monkeypatch, capsys):
    def faulty(candidate, *rest):
        if dict(candidate.options.schedule[0].plan)["depth"] == 3:
            raise KeyError("inside")
        return variant(candidate, *rest)

    monkeypatch.setattr("treadle.tune.search.variant", faulty)
    assert launch()
    assert saved_depth(session) == 2
    assert "failed to compile a legal schedule, depth = 3: KeyError('inside')" in capsys.readouterr().err


def test_a_kernel_whose_writes_cannot_be_undone_runs_once_untuned(session, capsys):
    @treadle.jit
    def bump(table):
        target = tl.load(table).to(tl.pointer_type(tl.int32))
        tl.store(target, tl.load(target) + 1)

    counter = torch.zeros(1, dtype=torch.int32)
    bump[(1,)](torch.tensor([counter.data_ptr()]))
    assert counter.item() == 1
    assert "bump is not tuned: it reads pointers from memory" in capsys.readouterr().err
    assert not session.path.exists()


@pytest.mark.parametrize("target", ["sm90", "sm80", "gfx942"])
def test_every_move_that_the_checker_allows_gives_the_same_bits(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    kernel, expected = attend(module_of(tmp_path, ATTENTION), run=True)
    shifts = [move for move in moves_from(schedule_of(kernel), (), Random(1)) if move.schedule.loops]
    codes, refused = {kernel.binary.assembly}, 0
    while len(codes) < 4 or not refused:
        try:
            candidate = variant(with_schedule(kernel.specialization, shifts.pop().schedule), kernel.src, kernel.widths)
        except treadle.CompilationError:
            refused += 1
            continue
        codes.add(candidate.binary.assembly)
        q, k, v, out = np.random.default_rng(0).standard_normal((4, 256, 32)).astype(np.float16)
        candidate[(1,)](q, k, v, out, 256, 0.25, 32, 64, 32)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.skipif(drivers.has_gpu(), reason="there is a GPU")
def test_without_a_gpu_the_command_says_so():
    result = treadle_command("tune", "examples/matmul.py")
    assert result.returncode == 1
    assert "there is none here" in result.stderr


@pytest.mark.gpu
def test_on_the_gpu_a_kernel_that_accumulates_counts_once(tmp_path, monkeypatch):
    pytest.importorskip("tomlkit")
    monkeypatch.setattr(treadle.knobs.runtime, "launch_enter_hook", Session(tmp_path / "best.toml", 2))
    assert launch("cuda")
    treadle.knobs.runtime.launch_enter_hook = None
    assert launch("cuda", schedule=tmp_path / "best.toml")


@pytest.mark.gpu
def test_on_the_gpu_ctrl_c_leaves_a_usable_file(tmp_path):
    pytest.importorskip("tomlkit")
    path = tmp_path / "best.toml"
    command = [sys.executable, "-m", "treadle", "tune", "-o", path, ROOT / "examples/matmul.py"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as tuning:
        while not path.exists() and tuning.poll() is None:
            with pytest.raises(subprocess.TimeoutExpired):
                tuning.wait(2)
        tuning.send_signal(signal.SIGINT)
    assert tuning.returncode == 130
    assert [entry.kernel for entry in schedule_file.read(path)] == ["matmul"]
