"""Compiles one part of the corpus with this checkout's treadle: record.py PART OUT.json.gz [options]

Each commit has its own copy of this file, so it may use that commit's internals. Only its output must stay comparable.
"""

import argparse
import gzip
import hashlib
import json
import os
import pickle
import re
import tempfile
import time
from pathlib import Path

import treadle

treadle.install()

import corpus  # noqa: E402  (its programs import triton)

from treadle.abi.options import MECHANISMS  # noqa: E402
from treadle.targets.amd.codegen import llvm  # noqa: E402
from treadle.targets.nvidia import assembler  # noqa: E402

PARTS = ("yardstick", "styles", "libraries", "serving", "random")
MAIN_TARGETS, OTHER_TARGETS = ["sm90", "gfx942"], ["sm80", "gfx950", "sm80", "gfx90a", "sm120"]
CHANGES = [(target, "fallback") for target in MAIN_TARGETS]
CHANGES += [("sm90", mechanism) for mechanism in MECHANISMS] + [("gfx942", "overlap"), ("gfx942", "prefetch")]
_PATH = re.compile(r"/[\w./-]*/(?:benchmarks|src/treadle|treadle-replay-\w+)\b")


def builds_of(number, everything):
    """Each launch is compiled for the main targets, and in turn for the others and with each mechanism off."""
    plain = [(target, "") for target in MAIN_TARGETS]
    others = [(target, "") for target in OTHER_TARGETS]
    if everything:
        return list(dict.fromkeys(plain + others + CHANGES))
    return [*plain, others[number % len(others)], CHANGES[number // len(others) % len(CHANGES)]]


def remember(module, name, folder, clock):
    """Keep what an assembler makes of each text, since most texts are the same at both commits."""
    assemble = getattr(module, name)

    def remembered(text, *rest):
        start, key = time.process_time(), repr((_PATH.sub("", text), rest))
        path = folder / hashlib.sha256(key.encode()).hexdigest()
        if not path.exists():
            scratch = path.with_suffix(f".{os.getpid()}")
            scratch.write_bytes(gzip.compress(pickle.dumps(assemble(text, *rest)), 1))
            scratch.replace(path)
        result = pickle.loads(gzip.decompress(path.read_bytes()))
        clock["assemblers"] += time.process_time() - start
        return result

    setattr(module, name, remembered)


def without_guards(kernel):
    """The variant that asks nothing of a launch's arguments. Older commits have only that fallback."""
    if not hasattr(kernel, "fallback"):
        return kernel._careful()
    from treadle.abi.contract import guards_on

    return kernel.fallback(guards_on([at for at, name in enumerate(kernel.binary.parameters) if name[0] == "*"]))


def describe(launch, target, change):
    """The assembly, and all that a launch takes from the compiler."""
    os.environ["TREADLE_TARGET"] = target
    keywords = launch.keywords | ({"without": change} if change in MECHANISMS else {})
    try:
        kernel = launch.kernel.run(*launch.arguments, grid=None, warmup=True, **keywords)
        binary = (without_guards(kernel) if change == "fallback" else kernel).binary
    except treadle.TreadleError as error:
        return f"refused: {type(error).__name__}"
    contract = getattr(binary, "contract", binary)  # older commits have its fields in the binary
    launch_fields = {
        "threads": binary.threads,
        "shared bytes": binary.shared_bytes,
        "registers": binary.registers,
        "spills": binary.spills,
        "resident blocks": contract.resident_blocks,
        "disjoint": sorted(contract.disjoint),
        "reach": sorted(contract.reach),
        "tensor maps": [(m.base, m.extents, m.strides, m.box, m.swizzle_bytes) for m in contract.tensor_maps],
    }
    header = "".join(f"{name}: {value}\n" for name, value in launch_fields.items())
    return header + _PATH.sub("", binary.assembly)


def launches_of(options):
    if options.part == "serving":
        return corpus.serving(*options.serving)
    return corpus.random_kernels(options.random) if options.part == "random" else getattr(corpus, options.part)()


def add_corpus_options(parser):
    parser.add_argument("--every", type=int, default=1, help="take only every n-th launch")
    parser.add_argument("--everything", action="store_true", help="each launch for every target and change")
    parser.add_argument("--random", type=int, default=300, help="how many random kernels")
    parser.add_argument("--serving", type=Path, nargs=2, metavar=("CASES", "SOURCES"), help="the serving set's folders")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--memory", type=Path, required=True, help="a folder for the assemblers' results")
    add_corpus_options(parser)
    options, clock = parser.parse_args(), {"assemblers": 0.0}
    options.memory.mkdir(parents=True, exist_ok=True)
    remember(assembler, "assemble", options.memory, clock)
    remember(llvm, "generate", options.memory, clock)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TREADLE_CACHE_DIR"] = cache
        launches, texts = list(enumerate(launches_of(options)))[:: options.every], {}
        start = time.process_time()
        for number, launch in launches:
            for target, change in builds_of(number, options.everything):
                texts[f"{launch.name} {target} {change}".strip()] = describe(launch, target, change)
    seconds = time.process_time() - start - clock["assemblers"]
    options.out.write_bytes(gzip.compress(json.dumps({"seconds": seconds, "texts": texts}).encode(), 1))


if __name__ == "__main__":
    main()
