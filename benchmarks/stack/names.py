"""Checks, without running them, what some packages' sources ask of Triton: treadle run names.py FOLDER ...

Every dotted name that they reach from `triton` must exist, and every call of one must fit its parameters. The exit
status is 1 if one does not, unless it is among those below, which the pinned vLLM and SGLang do without.
"""

import ast
import inspect
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path

REEXPORTS = {  # by the modules through which a package imports Triton
    "vllm.triton_utils": {"triton": "triton", "tl": "triton.language", "tldevice": "triton.language.extra.libdevice"},
}
EXPECTED = (
    # Of other vendors' forks of Triton, and of code that patches one of those.
    *("triton.language.extra.intel", "triton.language.extra.tlx", "triton.backends.amd.compiler."),
    *("triton.knobs.runtime.sanitize_overflow", "triton.runtime.driver.driver"),
    # Of older releases, behind a test of the version.
    *("triton.language._experimental_", "triton.language.math.log1p"),
    # Behind a `try`; and for the key of one tuner's cache on AMD.
    *("triton.tools.disasm", "triton._C.libtriton.get_cache_invalidating_env_vars"),
)


def files_using_triton(folder):
    for path in sorted(folder.rglob("*.py")):
        source = path.read_bytes()
        if b"triton" in source and imported_names(parsed(source)):
            yield path


def parsed(source):
    """A file that this Python cannot read counts as empty."""
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return ast.parse("")


def imported_names(tree):
    """What each of a file's names stands for, as in {"tl": "triton.language"}."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                plain = f"{node.module}.{alias.name}"
                names[alias.asname or alias.name] = REEXPORTS.get(node.module, {}).get(alias.name, plain)
    return {name: meaning for name, meaning in names.items() if meaning.partition(".")[0] == "triton"}


def dotted(node, names):
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value, names)
        return owner and f"{owner}.{node.attr}"
    return names.get(node.id) if isinstance(node, ast.Name) else None


def look_up(name):
    owner, _, attribute = name.rpartition(".")
    with suppress(AttributeError):
        if owner:
            return getattr(look_up(owner), attribute)
    return import_module(name)


def fault_of(name, call=None):
    try:
        found = look_up(name)
    except ImportError:
        return "is missing"
    if call is None or any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg not in (None, "_semantic")}
    try:
        inspect.signature(getattr(found, "fn", found)).bind_partial(*call.args, **keywords)
    except TypeError as error:
        return str(error)
    except ValueError:  # a class that Python has built in states no parameters
        pass
    return None


def faults_in(path):
    tree = parsed(path.read_bytes())
    names = imported_names(tree)
    uses = [(name, None) for name in names.values()]
    for node in ast.walk(tree):
        uses.append((dotted(node.func, names), node) if isinstance(node, ast.Call) else (dotted(node, names), None))
    return {(name, fault) for name, call in set(uses) if name and (fault := fault_of(name, call))}


def main(*folders):
    files, places = [path for folder in folders for path in files_using_triton(Path(folder))], defaultdict(list)
    for path in files:
        for name, fault in faults_in(path):
            if not name.startswith(EXPECTED):
                places[name, fault].append(path)
    for (name, fault), paths in sorted(places.items()):
        print(f"{name} {fault} ({len(paths)}, as {paths[0]})")
    print(f"{len(files)} files use Triton: {len(places)} faults")
    return bool(places) or not files


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
