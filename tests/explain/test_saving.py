"""Saving a schedule or a page never costs the user what a file held."""

import codecs
import json
import os
import stat
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from explained import edited, treadle_command

from treadle import schedule_file
from treadle.abi.wishes import LoopRows, Name, Row, Wishes
from treadle.support.files import CannotWrite

LOAD, DOT = Name("wait", "k", "x = tl.load(p)"), Name("start dot", "helper", "return tl.dot(x, x)", 2)


def entry(name="k", depth=3, pins=((LOAD, 0, 0), (DOT, 1, 1)), **fields):
    loop = LoopRows(Name("compute", "k", "for i in range(n)"), tuple(Row(*pin) for pin in pins))
    plan, source = (("depth", depth), ("roles", True)), ((name, f"def {name}(p, n):\n    pass"),)
    return Wishes(name, "sm90", (("p", "*fp16"), ("num_warps", 4)), (16,), False, plan, (loop,), source)._replace(
        **fields
    )


def entries_in(path):
    return [found._replace(origin="") for found in schedule_file.read(path)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mine.toml"


def test_an_entry_takes_the_place_of_the_one_for_the_same_launches_only(path):
    others = [entry("other"), entry(target="sm80"), entry(widths=(8,)), entry(cautious=True), entry(when=())]
    schedule_file.save(path, [*others[:2], entry(), *others[2:]])
    schedule_file.save(path, [entry(depth=5, when=entry().when[::-1]), entry("new")])
    assert entries_in(path) == [*others[:2], entry(depth=5), *others[2:], entry("new")]


def test_an_entry_that_spells_out_a_default_option_is_for_the_same_launches(path):
    when = (*entry().when, ("debug", False))
    schedule_file.save(path, [entry(when=when)])
    schedule_file.save(path, [entry(depth=5)])
    assert entries_in(path) == [entry(depth=5, when=when)]


def test_kernels_that_share_a_name_and_a_signature_keep_an_entry_each(path):
    twin = entry(source=(("k", "def k(p, n):\n    tl.store(p, n)"),))
    schedule_file.save(path, [entry(), twin])
    schedule_file.save(path, [twin._replace(loops=())])
    assert entries_in(path) == [entry(), twin._replace(loops=())]


def test_comments_stay_at_what_they_are_about(path):
    text = schedule_file.text_of([entry(), entry("other")])
    text = edited(text, "[[kernel]]\n", "# tuned in May\n[[kernel]]  # the hot one\n")
    text = edited(text, "depth = 3           # slots in each ring of tiles", "# 4 spills\ndepth = 3  # mine")
    text = edited(text, '(p)" },', '(p)" },  # early on purpose\n  # the slow one')
    text = edited(text, "[[kernel.loop]]", "# the main loop\n[[kernel.loop]]")
    text = edited(text, '\n[[kernel]]\nname = "other"', '\n# leave this alone\n[[kernel]]\nname   =   "other"')
    path.write_text(text)
    moved = entry(depth=2, pins=((DOT, 0, 0), (LOAD, 1, 1)))
    schedule_file.save(path, [moved])
    after = path.read_text()
    assert entries_in(path) == [moved, entry("other")]
    assert after.endswith(text[text.index("\n\n# leave this alone") :])
    assert after.startswith(text[: text.index("depth =")])
    assert "\ndepth = 2           # mine\n" in after and "# the main loop\n[[kernel.loop]]" in after
    assert '  # the slow one\n  { stage = 0, cluster = 0, op = "start dot"' in after
    assert '(p)" },  # early on purpose\n]' in after
    schedule_file.save(path, [entry(loops=())])
    assert all(f"\n# {words}\n" in path.read_text() for words in ("the main loop", "early on purpose", "the slow one"))


KEYS = 'name = "k"\ntarget = "sm90"\nwidths = [16]\n'
WHEN = 'when = { p = "*fp16", num_warps = 4 }\n'
OP = 'stage = 0\ncluster = 0\nop = "wait"\nat = "x = tl.load(p)"'
LAYOUTS = {
    "an inline plan": f"[[kernel]]\n{KEYS}{WHEN}plan = {{ depth = 1 }}  # note",
    "dotted keys": f'[[kernel]]\n{KEYS}when.p = "*fp16"\nplan.depth = 1  # note\nwhen.num_warps = 4\n',
    "a heading for when": f'[[kernel]]\n{KEYS}[kernel.when]  # note\np = "*fp16"  # a\nnum_warps = 4  # b\n',
    "a heading for each op": f'[[kernel]]\n{KEYS}{WHEN}[[kernel.loop]]\nrole = "a"\nat = "b"\n'
    f"[[kernel.loop.ops]]\n{OP}  # note\n[kernel.plan]\ndepth = 1\n",
    "indented": f"  [[kernel]]\n{KEYS}{WHEN}\t# note\n\t[kernel.plan]\n\t\tdepth = 1\n",
    "one list": f"kernel = [\n  {{ {', '.join((KEYS + WHEN).splitlines())} }},  # note\n]\n",
    "no entries": "# note",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_can_be_merged_into(layout, path):
    path.write_text(f"version = 1\n{LAYOUTS[layout]}")
    schedule_file.save(path, [entry(), entry("new")])
    assert entries_in(path) == [entry(), entry("new")] and "# note" in path.read_text()


def test_line_endings_and_a_byte_order_mark_stay(path):
    def as_on_windows(*entries):
        return codecs.BOM_UTF8 + schedule_file.text_of(entries).replace("\n", "\r\n").encode()

    path.write_bytes(as_on_windows(entry(), entry("other")))
    schedule_file.save(path, [entry(depth=4), entry("new")])
    assert path.read_bytes() == as_on_windows(entry(depth=4), entry("other"), entry("new"))


def test_any_text_comes_back(path):
    odd = entry(when=(("größe", 'a"\\\n\x1b\x7f'), ("big", 2**70), ("small", 1e-7), ("the key", True)))
    schedule_file.save(path, [odd])
    assert entries_in(path) == [odd]


@pytest.mark.parametrize(
    "content",
    [
        b"a,b\n1,2\n",
        b'[project]\nname = "x"\n',
        b"version = 3\n",
        b'version = 1\nrequires = "x"\n',
        b"\x80\x04",
        b"# a",
    ],
)
def test_what_is_no_schedule_file_is_refused(content, path):
    path.write_bytes(content)
    with pytest.raises(CannotWrite, match="no schedule file"):
        schedule_file.save(path, [entry()])
    assert path.read_bytes() == content


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_imported_source_is_refused_by_any_name(link, path, monkeypatch):
    source, module = path.with_name("settings.py"), types.ModuleType("settings")
    source.write_text("version = 1\n")  # which is a schedule file too
    module.__file__ = str(source)
    monkeypatch.setitem(sys.modules, "settings", module)
    link(source, path)
    with pytest.raises(CannotWrite, match="the source of the module settings"):
        schedule_file.save(path, [entry()])
    assert path.read_text() == "version = 1\n"


def test_a_link_stays_one_and_its_file_keeps_its_permissions(path):
    real = path.parent / "elsewhere" / "real.toml"
    real.parent.mkdir()
    path.symlink_to(real)
    schedule_file.save(path, [entry()])
    real.chmod(0o640)
    schedule_file.save(path, [entry("new")])
    assert path.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert entries_in(real) == [entry(), entry("new")] and os.listdir(real.parent) == ["real.toml"]


def test_a_failed_write_leaves_the_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    schedule_file.save(path, [entry()])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CannotWrite, match="No space left"):
        schedule_file.save(path, [entry(depth=9)])
    assert entries_in(path) == [entry()] and os.listdir(path.parent) == [path.name]


def test_writers_at_once_lose_nothing(path):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: schedule_file.save(path, [entry(f"k{number}")]), range(6)))
    assert sorted(found.kernel for found in entries_in(path)) == [f"k{number}" for number in range(6)]


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        schedule_file.save(path, [entry()])
        assert reader.read() == schedule_file.text_of([entry()]) and path.is_fifo()


PROGRAM = """
import numpy, triton, triton.language as tl

@triton.jit
def first(x):
    tl.store(x, 1)

@triton.jit
def second(x, n):
    for i in range(n):
        tl.store(x + i, tl.load(x + i) * 3)

first[(1,)](numpy.zeros(1))
second[(1,)](numpy.zeros(4), 4)
"""


@pytest.fixture
def explain(tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    return lambda *options: treadle_command("explain", *options, "main.py", cwd=tmp_path)


def test_the_command_keeps_an_entry_that_it_refuses_and_replaces_its_own_page(explain, path):
    outputs = "--save-schedule", path, "--html", "page.html"
    assert explain(*outputs).returncode == 0
    path.write_text(slip := edited(path.read_text(), 'op = "load"', 'op = "lod"'))
    done = explain("--schedule", path, *outputs)
    assert done.returncode == 1 and "Is it the load" in done.stderr and path.read_text() == slip
    assert "<title>first ·" in path.with_name("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--html", "sub/../main.py"], "it is the program"),
        (["--save-schedule", "notes.html"], "no schedule file"),
        (["--html", "notes.html"], "no page of"),
        (["--html", "new", "--save-schedule", "./new"], "both"),
    ],
)
def test_the_command_refuses_before_it_runs_the_program(options, reason, explain, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "notes.html").write_text(notes := "<!doctype html><title>Notes</title>")
    done = explain(*options)
    assert (done.returncode, done.stdout) == (2, "") and reason in done.stderr
    assert ((tmp_path / "notes.html").read_text(), (tmp_path / "main.py").read_text()) == (notes, PROGRAM)


def test_json_is_alone_whatever_the_program_does(explain, tmp_path):
    noise = """
import atexit, os, sys
atexit.register(print, "at exit")
print("direct", file=sys.__stdout__)
os.system("echo child")
if os.fork():
    os.wait()
"""
    (tmp_path / "main.py").write_text(PROGRAM + noise)
    done = explain("--json")
    assert [kernel["name"] for kernel in json.loads(done.stdout)["kernels"]] == ["first", "second"]
    assert all(words in done.stderr for words in ("at exit", "direct", "child"))


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
def test_a_reader_that_has_gone_costs_no_file(form, explain, path):
    command = [sys.executable, "-m", "treadle", "explain", *form, "--save-schedule", path, path.with_name("main.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert [found.kernel for found in entries_in(path)] == ["first", "second"]
