"""The README and docs/ are true: their commands and code run, print what is shown, and their links lead somewhere."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

import click
import pytest
from pages import PAGES, ROOT, blocks_of, inline_commands, prose_of, words_of

import treadle.language as tl
from treadle import cli

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
INSTALLERS = ("pip", "make")  # .ci/run does what these do


@pytest.fixture
def run(tmp_path):
    """Runs a program in a folder that stands for a checkout, as on a machine with neither torch nor a GPU."""
    for name in "examples", "benchmarks":
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    path = [str(tmp_path / "site"), *map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))]
    settings = {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONIOENCODING": "utf-8",
        "PYTHON": sys.executable,
        "CUDA_VISIBLE_DEVICES": "",
        "TREADLE_TARGET": "",
        "TREADLE_CACHE_DIR": str(tmp_path / "cache"),
    }

    def run(*command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, **pipes)
        assert done.returncode == 0, done.stdout
        return done.stdout.replace(f"{tmp_path}/", "").splitlines()

    return run


@every_page
def test_commands_run_and_print_what_is_shown(page, run, tmp_path):
    blocks = [block for block in blocks_of(page) if not block.excuse]
    commands = [line for block in blocks for line in block.commands if line.partition(" ")[0] not in INSTALLERS]
    programs = ['python() { "$PYTHON" "$@"; }', 'treadle() { python -m treadle "$@"; }']
    printed = run("sh", "-ec", "\n".join(programs + commands))
    assert [line for block in blocks for line in block.output if line not in printed] == []
    if page.stem == "tutorial":  # what its prose says that the edit does
        before, after = (int(found[1]) for line in printed if (found := re.match(r"  order +(\d+) sync", line)))
        assert after == before + 1
        assert "compute, 2 stages" in (tmp_path / "after.txt").read_text("utf-8")
        assert "<h2>Pipeline" in (tmp_path / "attention.html").read_text("utf-8")
    if page.stem == "kernel-tutorial":
        assert any(re.search(r"1\.[4-6]\d times as fast", line) for line in printed) and printed.count("wrong") == 3


@every_page
def test_python_runs(page, run, tmp_path):
    for block in blocks_of(page):
        if block.excuse.strip().startswith("quoted from "):
            assert block.text in (ROOT / block.excuse.split()[-1]).read_text("utf-8")
        elif block.language == "python" and block.excuse:
            check_names(ast.parse(block.text))
        elif block.language == "python":
            (tmp_path / "block.py").write_text(block.given + block.text, "utf-8")
            run(sys.executable, "block.py")


def check_names(fragment):
    """Its imports work, and so does each dotted name that starts at one of them or at `tl`."""
    scope = {"tl": tl}
    imports = [node for node in fragment.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(ast.unparse(imports), scope)
    for node in ast.walk(fragment):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
            first, *rest = name.split(".")
            if first in scope:
                reduce(getattr, rest, scope[first])


@every_page
def test_every_command_is_well_formed(page):
    """Also those that are not run, and those in the prose."""
    written = " ".join(re.findall(r"> (\S+\.py)$", page.read_text("utf-8"), re.M))  # by the page's own commands
    for block in blocks_of(page):
        folder = ROOT
        for program, *arguments in filter(None, map(words_of, block.commands)):
            if program == "cd":
                folder /= arguments[0]
            elif not any(word.endswith(".py") and word in block.excuse + written for word in arguments):
                check_command(program, arguments, folder)
    for program, *arguments in map(words_of, inline_commands(page)):
        if arguments != ["-m"]:
            check_command(program, arguments, ROOT)


def check_command(program, arguments, folder):
    match program, arguments:
        case "treadle", [name, *rest]:
            command = cli.main.commands[name]
            given, surplus, _ = command.make_parser(click.Context(command, **command.context_settings)).parse_args(rest)
            assert not surplus
            words = given["program"] if isinstance(given.get("program"), tuple) else ()
            if words and given.get("module") is True:
                check_command("python", ["-m", *words], folder)
            elif words and words[0].endswith(".py"):  # any other is a command of the reader's
                check_command("python", list(words), folder)
        case "python", ["-m", "treadle", *rest]:
            check_command("treadle", rest, folder)
        case "python", ["-m", module, *rest]:
            spec = find_spec(module)
            check_script(
                Path((find_spec(f"{module}.__main__") if spec.submodule_search_locations else spec).origin), rest
            )
        case "python" | "pytest", [script, *rest]:
            check_script(folder / script.partition("::")[0], rest if program == "python" else [])
        case "make", targets:
            assert set(targets) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M))
        case "pip", ["install", requirement]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", requirement.partition("[")[2])) <= extras.keys()


def check_script(path, arguments):
    """It parses, and it spells out each flag that it is given."""
    if not path.is_dir():
        texts = {node.value for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Constant)}
        assert {word.partition("=")[0] for word in arguments if word.startswith("--")} <= texts, path


@pytest.mark.parametrize(
    "command",
    [
        "treadle run --traget sm90 examples/matmul.py",
        "treadle tune examples/nothing.py",
        "treadle cache everything",
        "python -m treadle.fuzz --cuont 3",
        "A=1 python benchmarks/nothing.py > out.txt",
        "make nothing",
        "pip install '.[nothing]'",
    ],
)
def test_a_wrong_command_would_be_noticed(command):
    program, *arguments = words_of(command)
    with pytest.raises((AssertionError, click.UsageError, FileNotFoundError)):
        check_command(program, arguments, ROOT)


@every_page
def test_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))
    for link in re.findall(r"\]\((?!http)([^)]+)\)", without_code):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@every_page
def test_the_files_that_a_page_names_exist_and_have_their_functions(page):
    for name, path in re.findall(r"(?:`(\w+)` in )?`((?:\w+/)+[\w.-]+\.(?:py|ir))`", prose_of(page)):
        found = [root / path for root in (ROOT, ROOT / "src/treadle") if (root / path).exists()]
        is_ours = any((root / path.partition("/")[0]).is_dir() for root in (ROOT, ROOT / "src/treadle"))
        assert found or not is_ours, path
        assert not (name and found) or re.search(rf"\b{name}\b", found[0].read_text("utf-8")), (name, path)
