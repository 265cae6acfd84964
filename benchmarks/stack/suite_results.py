"""The records of other projects' tests under both compilers, and the report on them."""

import json
import re
import sys
from collections import Counter, defaultdict

COMPILERS = {"treadle": [sys.executable, "-m", "treadle", "run"], "triton": [sys.executable]}  # how each runs Python
NOT_RUN = {"outcome": "not run"}
COLUMNS = (
    *("Suite", "Tests", "Launch a kernel", "Pass under treadle", "Fail", "Run out of time"),
    *("Pass under Triton", "Of those, pass under treadle"),
)


def read_records(paths):
    """The last record of each test."""
    lines = [line for path in paths if path.exists() for line in path.read_text().splitlines()]
    return {record["test"]: record for record in map(json.loads, lines)}


def outcomes_of(folder):
    """Each test's records under treadle and under Triton."""
    ours, theirs = (read_records(sorted(folder.glob(f"{compiler}-*.jsonl"))) for compiler in COMPILERS)
    return {test: (ours.get(test, NOT_RUN), theirs.get(test, NOT_RUN)) for test in sorted(ours | theirs)}


def print_causes(heading, records):
    tests_by_cause = defaultdict(list)
    for record in records:
        cause = re.sub(r"\b\d[\d.]*\b", "N", record.get("cause", record["outcome"]))
        tests_by_cause[cause].append(record["test"])
    if tests_by_cause:
        print(f"\n{heading}")
    for cause, tests in sorted(tests_by_cause.items(), key=lambda pair: -len(pair[1])):
        print(f"{len(tests):5}  {cause}\n{'':7}as {tests[0]}")


def launches(pair):
    return any(record.get("launches") for record in pair)


def passed_by_triton(pairs):
    """treadle's records of those tests."""
    return [ours for ours, theirs in pairs if theirs["outcome"] == "passed" and ours is not NOT_RUN]


def not_passed(records):
    return [record for record in records if record["outcome"] != "passed"]


def print_causes_in(folder):
    pairs = outcomes_of(folder).values()
    launching = list(filter(launches, pairs))
    print(f"\n# {folder.name}")
    print_causes("Pass only under Triton:", not_passed(passed_by_triton(launching)))
    idle = passed_by_triton(pair for pair in pairs if not launches(pair))
    print_causes("Pass only under Triton, and launch no kernel:", not_passed(idle))
    others = [ours for ours, theirs in launching if ours["outcome"] == "failed" and theirs["outcome"] != "passed"]
    print_causes("Fail under treadle, and do not pass under Triton:", others)
    print_causes("Files that do not load:", [ours for ours, _ in pairs if ours["outcome"] == "not collected"])


def print_row(folder):
    """The result is the share that passes under treadle of what passes under Triton, or None if nothing does."""
    pairs = outcomes_of(folder).values()
    launching = list(filter(launches, pairs))
    counts = Counter(ours["outcome"] for ours, _ in launching)
    compared = passed_by_triton(launching)
    agreeing = len(compared) - len(not_passed(compared))
    share = agreeing / len(compared) if compared else None
    figures = [len(pairs), len(launching), counts["passed"], counts["failed"], counts["too long"], len(compared)]
    print("|", " | ".join(map(str, [folder.name, *figures, f"{agreeing} ({share:.1%})" if compared else "-"])), "|")
    return share


def report(folders):
    """Prints the causes, and then the table. The result has each suite's share."""
    for folder in folders:
        print_causes_in(folder)
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|-' * len(COLUMNS)}|")
    return [print_row(folder) for folder in folders]
