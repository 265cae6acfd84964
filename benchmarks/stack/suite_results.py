"""The records of other projects' tests under both compilers, and the report on them."""

import json
import re
import sys
from collections import Counter, defaultdict

COMPILERS = {"treadle": [sys.executable, "-m", "treadle", "run"], "triton": [sys.executable]}  # how each runs Python
NOT_RUN = {"outcome": "not run"}
COLUMNS = ("Suite", "Tests", "Launch a kernel", "Pass under treadle", "Fail", "Run out of time")
OF_ALL = ("Pass under Triton", "Of those, pass under treadle")
OF_FAILURES = (
    *("Of those that do not pass, run under Triton", "Pass only under Triton", "Not reached by Triton"),
    "Of those that pass under either, pass under treadle",
)


def read_records(paths):
    """The last record of each test."""
    lines = [line for path in paths if path.exists() for line in path.read_text().splitlines()]
    return {record["test"]: record for record in map(json.loads, lines)}


def file_of(test):
    return test.partition("::")[0]


def outcomes_of(folder):
    """Each test's records under treadle and under Triton. A file that treadle does not load stands for its tests."""
    ours, theirs = (read_records(sorted(folder.glob(f"{compiler}-*.jsonl"))) for compiler in COMPILERS)
    return {
        test: (ours.get(test) or ours.get(file_of(test), NOT_RUN), theirs.get(test, NOT_RUN))
        for test in sorted(ours | theirs)
    }


def files_in_doubt(files, folder):
    """Those of which treadle has run no test, or has not passed one."""
    records = read_records(folder.glob("treadle-*.jsonl")).values()
    run, doubted = ({file_of(record["test"]) for record in some} for some in (records, not_passed(records)))
    return [file for file in files if file in doubted or file not in run]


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


def not_reached_by_triton(pairs):
    """treadle's records of those tests, if they do not pass."""
    return not_passed(ours for ours, theirs in pairs if theirs is NOT_RUN)


def print_causes_in(folder):
    outcomes = outcomes_of(folder)
    unloaded = {test: ours for test, (ours, _) in outcomes.items() if is_unloaded(test, ours)}
    pairs = [pair for test, pair in outcomes.items() if test not in unloaded]
    launching = list(filter(launches, pairs))
    print(f"\n# {folder.name}")
    print_causes("Pass only under Triton:", not_passed(passed_by_triton(launching)))
    idle = passed_by_triton(pair for pair in pairs if not launches(pair))
    print_causes("Pass only under Triton, and launch no kernel:", not_passed(idle))
    others = [ours for ours, theirs in launching if theirs["outcome"] not in ("passed", "not run")]
    print_causes("Pass under neither:", [ours for ours in not_passed(others) if ours is not NOT_RUN])
    print_causes("Do not pass under treadle, and were not run under Triton:", not_reached_by_triton(pairs))
    print_causes("Recorded only under Triton:", [theirs for ours, theirs in pairs if ours is NOT_RUN])
    print_causes("Files that do not load:", unloaded.values())


def is_unloaded(test, record):
    return record["outcome"] == "not collected" and record["test"] == test


def against_all(launching):
    """The figures under OF_ALL but the last, and the two terms of the share."""
    compared = passed_by_triton(launching)
    return [len(compared)], len(compared) - len(not_passed(compared)), len(compared)


def against_failures(launching):
    """The same for OF_FAILURES. A test that Triton has not reached is taken to pass there."""
    failures = [(ours, theirs) for ours, theirs in launching if ours["outcome"] not in ("passed", "not run")]
    passing = sum(ours["outcome"] == "passed" for ours, _ in launching)
    lost, unknown = len(passed_by_triton(failures)), len(not_reached_by_triton(failures))
    return [len(failures) - unknown, lost, unknown], passing, passing + lost + unknown


def print_row(folder, against):
    """The result is the share that passes under treadle, or None if there is nothing to compare with."""
    pairs = outcomes_of(folder).values()
    launching = list(filter(launches, pairs))
    counts = Counter(ours["outcome"] for ours, _ in launching)
    of_triton, agreeing, compared = against(launching)
    share = agreeing / compared if compared else None
    figures = [len(pairs), len(launching), counts["passed"], counts["failed"], counts["too long"], *of_triton]
    print("|", " | ".join(map(str, [folder.name, *figures, f"{agreeing} ({share:.1%})" if compared else "-"])), "|")
    return share


def report(folders, only_failures=False):
    """Prints the causes, and then the table. The result has each suite's share."""
    for folder in folders:
        print_causes_in(folder)
    columns, against = (COLUMNS + OF_FAILURES, against_failures) if only_failures else (COLUMNS + OF_ALL, against_all)
    print(f"\n| {' | '.join(columns)} |\n{'|-' * len(columns)}|")
    return [print_row(folder, against) for folder in folders]
