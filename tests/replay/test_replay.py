"""A small part of the replay: a checkout gives the same assembly in every process, and a change is seen."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

RECORD = Path(__file__).parents[2] / "benchmarks/replay/record.py"


def record(folder, **variables):
    command = [sys.executable, RECORD, "yardstick", folder / "out.gz", "--memory", folder / "memory", "--every", "36"]
    subprocess.run(command, env=os.environ | variables, check=True)
    return json.loads(gzip.decompress((folder / "out.gz").read_bytes()))["texts"]


def test_the_replay_is_exact(tmp_path):
    first = record(tmp_path, PYTHONHASHSEED="1")
    assert len(first) == 8 and all(text.startswith("threads:") for text in first.values())
    changed = record(tmp_path, PYTHONHASHSEED="2", TREADLE_WITHOUT="tma")
    assert {name.split()[1] for name in first if first[name] != changed[name]} == {"sm90"}
