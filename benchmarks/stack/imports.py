"""Imports every module of some packages that uses Triton: treadle run --target sm90 imports.py PACKAGE ...

Nothing is stubbed or patched. With no GPU, some modules fail for want of one, or of a library for it. Those are counted
by cause. The exit status is 1 if any module fails inside treadle, or on a name that it asks of Triton.
"""

import argparse
import importlib
import re
import sys
import traceback
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from names import EXPECTED, files_using_triton

import treadle

TREADLE = str(Path(treadle.__file__).parent)
OF_TRITON = re.compile(r"'(triton|treadle)[.']|\b(JITFunction|Autotuner|CompiledKernel|KernelMetadata)\b")
NOT_IMPORTED_BY_A_PROGRAM = {"test", "tests", "benchmark", "benchmarks", "__main__"}


def modules_of(package):
    (folder,) = map(Path, find_spec(package).submodule_search_locations)
    for path in files_using_triton(folder):
        parts = path.relative_to(folder.parent).with_suffix("").parts
        if NOT_IMPORTED_BY_A_PROGRAM.isdisjoint(parts):
            yield ".".join(parts).removesuffix(".__init__")


def is_our_fault(error):
    if isinstance(error, ModuleNotFoundError) and str(error.name).startswith(EXPECTED):  # as under Triton itself
        return False
    frames = traceback.extract_tb(error.__traceback__)
    return frames[-1].filename.startswith(TREADLE) or bool(OF_TRITON.search(str(error)))


def check(package, verbose):
    modules, ours, others = list(modules_of(package)), defaultdict(list), defaultdict(list)
    for module in modules:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            gist = str(error).strip().partition("\n")[0][:140]
            (ours if is_our_fault(error) else others)[f"{type(error).__name__}: {gist}"].append(module)
    for_us, for_others = (sum(map(len, causes.values())) for causes in (ours, others))
    print(
        f"| {package} | {len(modules)} | {len(modules) - for_us - for_others} | {for_others} | {for_us} |", flush=True
    )
    for cause, failed in [*ours.items(), *(others.items() if verbose else ())]:
        print(f"{'TREADLE' if cause in ours else 'other'}: {cause} ({len(failed)}, as {failed[0]})", file=sys.stderr)
    return for_us


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--verbose", action="store_true", help="list the other causes too")
    options = parser.parse_args()
    print("| Package | Modules | Imported | Need a GPU or another package | Fail on treadle |\n|-|-|-|-|-|")
    return sum(check(package, options.verbose) for package in options.packages) > 0


if __name__ == "__main__":
    sys.exit(main())
