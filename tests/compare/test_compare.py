"""`treadle compare` beside the real Triton, on the programs in `programs/`."""

import json
from pathlib import Path

import pytest
import real_triton

pytestmark = real_triton.needed
PROGRAMS = Path(__file__).parent / "programs"
VARIED = Path(__file__).parents[1] / "compat/programs/varied.py"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def compare(folder, *arguments, **variables):
    """The report, its kernels by name, and what the program printed."""
    variables |= {"TRITON_CACHE_DIR": str(folder / "cache"), "TREADLE_WORKERS": "1"}
    done = real_triton.python(folder, "-m", "treadle", "compare", "--json", *arguments, **variables)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["status"] == done.returncode
    return report, {kernel["name"]: kernel for kernel in report["kernels"]}, done.stderr


def test_launches_that_need_care(tmp_path):
    limits = "--max-copy", "1", "--max-cases", "3", "--strict"
    report, kernels, printed = compare(tmp_path, *limits, PROGRAMS / "awkward.py", **ON_CPU)
    assert printed.endswith("right\n") and printed.count("once") == 128  # by each thread of one launch
    assert (report["status"], report["program_status"], report["speedup"]) == (4, 0, None)
    expected = {
        "doubled": ("partly compared", 5, 8, "more cases than --max-cases"),
        "overlapping": ("identical", 1, 1, ""),
        "through_table": ("partly compared", 1, 2, "writes to addresses from `table`"),
        "to_cache": ("not compared", 0, 1, "storages of 4 MB"),
        "with_assembly": ("not compared", 0, 1, "Triton's interpreter cannot run it"),
        "printing": ("not compared", 0, 1, "it prints"),
        "in_bf16": ("identical", 1, 1, ""),
        "in_a_child": ("identical", 1, 1, ""),
    }
    assert kernels.pop("with_library")["outputs"] in ("identical", "close")
    assert kernels.keys() == expected.keys()
    for name, (outputs, compared, launches, note) in expected.items():
        kernel = kernels[name]
        assert (kernel["outputs"], kernel["compared"], kernel["launches"]) == (outputs, compared, launches), kernel
        assert note in "".join(kernel["notes"])
    assert not (tmp_path / "treadle-replays").exists()


def test_wrong_kernels_get_replays_that_show_the_same(tmp_path):
    names = ["named_things", "given_things", "described"]
    planted = PROGRAMS / "planted.py", "--wrong", ",".join(names)
    report, kernels, _ = compare(tmp_path, *planted, VARIED)
    assert report["status"] == 1 and {name for name in kernels if kernels[name]["outputs"] == "differs"} == set(names)
    scripts = [kernels[name]["replays"][0] for name in names]
    assert not any("import treadle" in (tmp_path / script).read_text() for script in scripts)
    (tmp_path / "all.py").write_text(f"import runpy\nfor script in {scripts}: runpy.run_path(script)")
    _, replayed, _ = compare(tmp_path, *planted, "all.py")
    assert [replayed[name]["notes"] for name in names] == [kernels[name]["notes"] for name in names]


def test_a_wrong_kernel_in_a_training_step(tmp_path):
    pytest.importorskip("liger_kernel")
    planted = PROGRAMS / "planted.py", "--wrong", "_swiglu_backward_kernel"
    report, kernels, _ = compare(tmp_path, "--html", "page.html", *planted, PROGRAMS / "liger_step.py")
    wrong = kernels.pop("_swiglu_backward_kernel")
    assert (report["status"], report["program_status"], wrong["outputs"]) == (1, 0, "differs")
    assert len(kernels) >= 4 and {kernel["outputs"] for kernel in kernels.values()} <= {"identical", "close"}
    assert "1 kernel differs" in (tmp_path / "page.html").read_text()


def test_inductors_kernels_count_without_their_tuning(tmp_path):
    _, kernels, _ = compare(tmp_path, PROGRAMS / "planted.py", "--wrong", "own", PROGRAMS / "compiled_step.py")
    assert len(kernels) == 3 and all(kernel["launches"] == kernel["compared"] == 1 for kernel in kernels.values())
    assert [name for name in kernels if kernels[name]["outputs"] == "differs"] == ["own"]
    report, replayed, _ = compare(tmp_path, "--strict", "--margin", "1e6", kernels["own"]["replays"][0])
    assert report["status"] == 0 and replayed["own"]["outputs"] == "identical"


def test_times_by_a_made_up_clock(tmp_path):
    report, kernels, printed = compare(tmp_path, PROGRAMS / "stand_in.py", **ON_CPU)
    facts = ("treadle_us", "triton_us", "share", "slower")
    assert {name: [kernel[fact] for fact in facts] for name, kernel in kernels.items()} == {
        "quick": [30, 60, 0.6, False],
        "slow": [45, 30, 0.3, True],
        "tuned": [9, 10, 0.1, False],  # Triton's time is that of the other configuration
    }
    assert (report["status"], report["speedup"], report["untimed_launches"]) == (3, 100 / 84, 1)
    assert kernels["quick"]["outputs"] == "partly compared" and "captured" in kernels["quick"]["notes"][0]
    assert "45.0 us under treadle" in (tmp_path / kernels["slow"]["replays"][0]).read_text()
    lines = printed.splitlines()
    assert lines.count("treadle slow own") == 1 and "Triton slow copy" in lines
    assert not any(line.startswith("Triton") and line.endswith("own") for line in lines)
    assert lines[-2:] == ["capturing", "treadle quick own"]


@pytest.mark.gpu
def test_a_slow_kernel_on_a_gpu(tmp_path):
    pytest.importorskip("liger_kernel")
    planted = PROGRAMS / "planted.py", "--slow", "_swiglu_forward_kernel"
    report, kernels, _ = compare(tmp_path, *planted, PROGRAMS / "liger_step.py")
    slow = kernels["_swiglu_forward_kernel"]
    assert report["status"] == 3 and slow["slower"] and slow["speedup"] < 0.5 and slow["replays"]
    assert sum(kernel["share"] for kernel in kernels.values()) == pytest.approx(1)


def test_a_program_that_fails_or_launches_nothing_is_no_pass(tmp_path):
    done = real_triton.python(tmp_path, "-m", "treadle", "compare", "sh", "-c", "exit 7")
    assert done.returncode == 4 and "No kernel was launched." in done.stdout and "status 7" in done.stdout


def test_the_page_replaces_no_other_file(tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    done = real_triton.python(tmp_path, "-m", "treadle", "compare", "--html", "notes.html", "true")
    assert done.returncode == 2 and (tmp_path / "notes.html").read_text() == "mine"
