"""Compiles a corpus at a commit and in this checkout, and compares the assembly byte for byte: replay.py COMMIT

It needs no GPU. What differs is listed, and saved side by side under build/replay/differences. The commit's results and
the assemblers' are kept under build/replay, so a second run only takes the time of this checkout's own Python.
"""

import argparse
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import PARTS, add_corpus_options

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "build/replay"


def checkout_of(commit):
    name = subprocess.check_output(["git", "rev-parse", "--short=12", commit], cwd=ROOT, text=True).strip()
    folder = KEPT / name
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", name, "src", "benchmarks"], cwd=ROOT)
        tarfile.open(fileobj=io.BytesIO(archive)).extractall(folder, filter="data")  # noqa: SIM115
    return folder


def recorded(checkout, part, flags):
    out = KEPT / f"{checkout.name}-{part}-{hashlib.sha256(repr(flags).encode()).hexdigest()[:8]}.json.gz"
    if checkout == ROOT or not out.exists():
        command = [sys.executable, checkout / "benchmarks/replay/record.py", part, out, "--memory", KEPT / "assembled"]
        subprocess.run(command + flags, env=os.environ | {"PYTHONPATH": str(checkout / "src")}, check=True)
    return json.loads(gzip.decompress(out.read_bytes()))


def differences(old, new):
    """An assertion keeps the path of its source file as bytes, and that is another in each run."""

    def without_paths(texts, name):
        return re.sub(r"(\.b8 text_\d+)\[\d+\] = \{47,.*", r"\1", texts.get(name, ""))

    return [name for name in old | new if without_paths(old, name) != without_paths(new, name)]


def save(name, old, new):
    stem = KEPT / "differences" / re.sub(r"\W", "-", name)
    stem.parent.mkdir(exist_ok=True)
    stem.with_suffix(".old").write_text(old.get(name, ""))
    stem.with_suffix(".new").write_text(new.get(name, ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    add_corpus_options(parser)
    options = parser.parse_args()
    flags = ["--every", str(options.every), "--random", str(options.random)]
    if options.everything:
        flags.append("--everything")
    if options.serving:
        flags += ["--serving", *(str(path.resolve()) for path in options.serving)]
    parts = [part for part in options.parts if part != "serving" or options.serving]
    KEPT.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(KEPT / "differences", ignore_errors=True)
    base, count = checkout_of(options.commit), 0
    with ThreadPoolExecutor(options.jobs) as threads:
        results = threads.map(lambda part: [recorded(checkout, part, flags) for checkout in (base, ROOT)], parts)
        for part, (old, new) in zip(parts, results, strict=True):
            changed = differences(old["texts"], new["texts"])
            times = f"{old['seconds']:.1f} s of Python then, {new['seconds']:.1f} s now"
            print(f"{part}: {len(changed)} of {len(new['texts'])} differ; {times}", flush=True)
            for name in changed:
                print(f"  {name}")
                save(name, old["texts"], new["texts"])
            count += len(changed)
    return bool(count)


if __name__ == "__main__":
    sys.exit(main())
