"""Makes the tables of figures in the README and docs/ from the results in benchmarks/results/: figures.py

A table follows a comment that names it, such as `<!-- figures: yardstick -->`. That is a function below, or else a file
in results/printed/ with what a benchmark printed. It runs no benchmark. A test checks that it would change nothing.
"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parent / "plans"))

import fit
import limits
import plan_records
from amd_loops import loop_tables

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKED_TABLE = re.compile(r"<!-- figures: ([\w-]+) -->\n(?:\|.*\n)*")
MAX_GAIN = 4  # in the serving kernels' mean, so that it rests on no one case
MECHANISMS = ("roles", "tma", "persistent", "overlap", "prefetch", "realign")
LIBRARIES = {"liger": "Liger, {} operations", "fla": "FLA, {} operations", "inductor": "Inductor, for {} functions"}


def load(name, results=RESULTS):
    return json.loads((results / f"{name}.json").read_text())


def table(heading, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|" + "-|" * len(heading), *lines[1:]]) + "\n"


def number(value, digits):
    return "" if value is None else f"{value:.{digits}f}"


class Comparison:
    """One run of one suite under treadle and one or more versions of Triton."""

    def __init__(self, suite, results=RESULTS):
        self.results = results
        self.own = load(f"{suite}/treadle", results)
        self.tritons = [load(f"{suite}/{path.stem}", results) for path in sorted(results.glob(f"{suite}/triton*.json"))]
        self.cases = self.own["cases"]

    def rivals(self, name, figure="us"):
        return [report["cases"].get(name, {}).get(figure) for report in self.tritons]

    def gain(self, name):
        """None where no Triton runs the case."""
        times = list(filter(None, self.rivals(name)))
        return min(times) / self.cases[name]["us"] if times else None

    def on_library(self, name):
        case = self.cases[name]
        return case["library_us"] and case["library_us"] / case["us"]

    def names(self, prefix=""):
        return [name for name in self.cases if name.startswith(prefix)]

    def mean(self, names, limit=float("inf")):
        return geometric_mean(min(self.gain(name), limit) for name in names)

    def ceilings(self):
        has_yardstick = (self.results / "yardstick/treadle.json").exists()
        return limits.ceilings_of(self.own["device"], load("yardstick/treadle", self.results) if has_yardstick else {})

    def limit(self, name):
        return self.ceilings().limit(limits.WORK[name])

    def share(self, name):
        return self.limit(name).us / self.cases[name]["us"]

    def case_table(self, names, with_limits=True):
        versions = [report["compiler"].capitalize() for report in self.tritons]
        heading = ["Case", "treadle", *versions, "On the faster Triton"]
        if with_limits:
            heading += ["Limit", "Set by", "Share of limit"]
        rows = []
        for name in names:
            times = [number(us, 1) for us in (self.cases[name]["us"], *self.rivals(name))]
            row = [name, *times, number(self.gain(name), 2)]
            if with_limits:
                limit = self.limit(name)
                row += [number(limit.us, 1), limit.set_by, f"{self.share(name):.0%}"]
            rows.append(row)
        return table(heading, rows)

    def first_calls(self):
        own = sum(case["first_call_s"] for case in self.cases.values())
        return own, sum(min(self.rivals(name, "first_call_s")) for name in self.cases)

    def table(self):
        heading = ["Case", "treadle", "TFLOP/s", "Triton 3.6", "Triton 3.9", "Library"]
        rows = []
        for name, case in self.cases.items():
            rate = number(case["flops"] / case["us"] / 1e6, 0) if case["flops"] > 1e6 * case["us"] * 20 else ""
            times = [number(us, 1) for us in (*self.rivals(name), case["library_us"])]
            rows.append(
                [
                    name,
                    number(case["us"], 1),
                    rate,
                    *times,
                    number(self.gain(name), 2),
                    number(self.on_library(name), 2),
                ]
            )
        return table([*heading, "On the faster Triton", "On the library"], rows)


def yardstick():
    return Comparison("yardstick").table()


def yardstick_means():
    run = Comparison("yardstick")
    usual = [name for name in run.names("dot/") if name not in ("dot/matmul-ragged", "dot/matmul-int4")]
    groups = {
        "`dot/`": run.names("dot/"),
        "`dot/` without `matmul-ragged` and `matmul-int4`": usual,
        "`memory/`": run.names("memory/"),
    }
    return table(["Geometric mean", "On the faster Triton"], [[k, number(run.mean(v), 2)] for k, v in groups.items()])


def styles():
    return Comparison("styles").table()


def shapes():
    run, rows = Comparison("shapes"), []

    def mean_and_worst(speed, names):
        worst = min(names, key=speed)
        return [number(geometric_mean(map(speed, names)), 2), f"{speed(worst):.2f} ({worst.partition('/')[2]})"]

    for group in dict.fromkeys(name.partition("/")[0] for name in run.cases):
        names = run.names(f"{group}/")
        on_triton = mean_and_worst(lambda name: min(run.gain(name), MAX_GAIN), names)
        on_library = mean_and_worst(run.on_library, names) if all(map(run.on_library, names)) else ["", ""]
        rows.append([group, len(names), *on_triton, *on_library])
    return table(["Group", "Cases", "On the faster Triton", "Worst", "On the library", "Worst"], rows)


def serving():
    run, rows = Comparison("serving"), []
    for prefix in (*dict.fromkeys(name.partition("/")[0] + "/" for name in run.cases), ""):
        names = run.names(prefix)
        ends = (f"{pick(names, key=run.gain)}" for pick in (min, max))
        cells = [f"{run.gain(name):.3g} ({name.removeprefix(prefix)})" for name in ends]
        mean, share = number(run.mean(names, MAX_GAIN), 2), geometric_mean(map(run.share, names))
        rows.append([prefix.removesuffix("/") or "All", len(names), mean, *cells, f"{share:.0%}"])
    return table(["Group", "Cases", "Geometric mean", "Worst", "Best", "Share of limit"], rows)


def serving_cases():
    run = Comparison("serving")
    return run.case_table(run.names())


def held_out():
    run = Comparison("held-out")
    return run.case_table(run.names(), with_limits=False)


def sm120_on_hopper():
    roles, plain = (load(f"sm120/{name}")["cases"] for name in ("roles", "plain"))
    gains = {name: plain[name]["us"] / roles[name]["us"] for name in roles}
    rows = [
        [name, number(roles[name]["us"], 1), number(plain[name]["us"], 1), number(gains[name], 2)] for name in roles
    ]
    mean = ["Geometric mean", "", "", number(geometric_mean(gains.values()), 2)]
    return table(["Case", "sm120's schedule, µs", "With no producer and no TMA, µs", "Gain"], [*rows, mean])


def ceilings():
    run = Comparison("serving")
    card = run.ceilings()
    rows = [["Memory", f"{card.bytes_per_second / 1e12:.2f} TB/s"]]
    for operands, rate in card.operations_per_second.items():
        rows.append([f"Tensor cores, with operands of {operands}", f"{rate / 1e12:,.0f} TFLOP/s"])
    return table(["Ceiling", run.own["device"]], rows)


def first_calls():
    own, theirs = Comparison("cold").first_calls()
    return table(
        ["treadle, s", "The faster Triton, s", "Ratio"], [[number(own, 1), number(theirs, 1), number(own / theirs, 2)]]
    )


def mechanisms():
    rows = []
    for name, times in load("mechanisms")["us_without"].items():
        ratios = [number(times[off] / times["nothing"], 2) if off in times else "" for off in (*MECHANISMS, "all")]
        rows.append([name, number(times["nothing"], 1), *ratios[:-1], ratios[-1] if any(ratios[:-1]) else ""])
    return table(["Case", "With all, µs", *(f"`{name}`" for name in MECHANISMS), "All"], rows)


def library_rows():
    """By operation: its kernels' time under each compiler, the three speeds, and the two first steps."""
    for name, case in load("libraries")["cases"].items():
        own, theirs = (sum(case[compiler]["kernels_us"].values()) for compiler in ("treadle", "triton"))
        first_steps = [case[compiler]["first_step_s"] for compiler in ("treadle", "triton")]
        yield (
            name,
            case["difference"],
            (own, theirs),
            (theirs / own, case["device_speedup"], case["speedup"]),
            first_steps,
        )


def libraries():
    heading = ["Operation", "Difference", "treadle's kernels, µs", "Triton's, µs", "Kernels", "Device", "Step"]
    rows = [
        [
            name,
            f"{gap:.0e}" if gap else 0,
            *(number(us, 0) for us in times),
            *(number(x, 2) for x in speeds),
            *(number(s, 1) for s in first),
        ]
        for name, gap, times, speeds, first in library_rows()
    ]
    return table([*heading, "First step, s", "Triton's, s"], rows)


def library_means():
    """By library: its operations, the three mean speeds, and the two sums of first steps."""
    for library in LIBRARIES:
        _, _, _, speeds, first_steps = zip(*(row for row in library_rows() if row[0].startswith(library)), strict=True)
        means, sums = map(geometric_mean, zip(*speeds, strict=True)), map(sum, zip(*first_steps, strict=True))
        yield LIBRARIES[library].format(len(speeds)), list(means), list(sums)


def library_summary():
    rows = [
        [name, *(number(x, 2) for x in means), *(number(s, 0) for s in sums)] for name, means, sums in library_means()
    ]
    return table(
        ["Speed, relative to Triton's: geometric mean", "Kernels", "Device", "Step", "First steps, s", "Triton's, s"],
        rows,
    )


def training_steps():
    rows = []
    for job, result in load("training-steps").items():
        own, theirs = result["treadle"], result["triton"]
        speeds = [number(theirs[figure] / own[figure], 2) for figure in ("step_ms", "compiled_kernels_us")]
        starts = [number(each["compile_s"], 0) for each in (own, theirs)]
        rows.append([f"`{job}`", "Yes" if own["right"] else "No", number(own["step_ms"], 2), *speeds, *starts])
    return table(
        ["Job", "Right", "Step, ms", "On Triton", "Its kernels, on Triton's", "Cold start, s", "Triton's"], rows
    )


def cost_model():
    return fit.table(fit.timed_launches(plan_records.read()))


def amd_gfx942():
    return loop_tables.beside_triton(load("amd-loops"), "gfx942")


def amd_gfx950():
    return loop_tables.beside_triton(load("amd-loops"), "gfx950")


def amd_hints():
    return loop_tables.hints(load("amd-loops"))


def random_kernels():
    """From what three runs of the fuzzer printed."""
    runs = {"An H200": "gpu", "The PTX simulator": "ptx", "The AMD simulator": "amd"}
    columns = []
    for name in runs.values():
        text = (RESULTS / f"printed/random-kernels-{name}.txt").read_text()
        total, failed = re.search(r"(\d+) kernels for .*: (\d+) failed", text).groups()
        features = {f"With {what}": count for count, what in re.findall(r"^ *(\d+) (?!kernels for)(.*)", text, re.M)}
        columns.append({"Kernels": total, "Failed": failed, **features})
    return table(["", *runs], [[key, *(f"{int(column[key]):,}" for column in columns)] for key in columns[0]])


def headline():
    run, real, unseen = map(Comparison, ("yardstick", "serving", "held-out"))
    dots, streams = run.names("dot/"), run.names("memory/")
    on_library = geometric_mean(filter(None, map(run.on_library, dots)))
    swept = Comparison("shapes")
    drawn = swept.names("matmul/") + swept.names("attention/")
    drawn_on_library = geometric_mean(map(swept.on_library, drawn))
    launches = [float(row.split("|")[-2]) for row in made("launch").splitlines()[2:]]
    own_seconds, their_seconds = Comparison("cold").first_calls()
    liger, fla, inductor = (means[0] for _, means, _ in library_means())
    rows = [
        [
            f"{len(dots)} matmul and attention kernels that it was tuned on",
            f"{run.mean(dots):.2f}x as fast, and {on_library:.2f}x cuBLAS and cuDNN",
        ],
        [
            f"Two of those at {len(drawn)} other shapes, most drawn at random",
            f"{swept.mean(drawn):.2f}x, and {drawn_on_library:.2f}x cuBLAS and cuDNN",
        ],
        [f"{len(streams)} memory-bound kernels that it was tuned on", f"{run.mean(streams):.2f}x"],
        [
            f"**{len(real.cases)} kernels of vLLM, SGLang, Mamba and others**, also tuned on",
            f"**{real.mean(real.cases, MAX_GAIN):.2f}x**",
        ],
        [
            f"{len(unseen.cases)} cases of ten kernels of other packages, which it was not tuned on",
            f"{unseen.mean(unseen.cases, MAX_GAIN):.2f}x",
        ],
        [
            "Liger, FLA and Inductor's kernels, against 3.6 ([method](docs/libraries.md))",
            f"{liger:.2f}x, {fla:.2f}x and {inductor:.2f}x",
        ],
        ["Time to compile", f"{own_seconds / their_seconds:.2f} of Triton's"],
        ["Host time of a launch, against 3.6", f"{min(launches):.2f} to {max(launches):.2f} of Triton's"],
    ]
    return table(
        [
            "Geometric means on an H200, on the same source ([method](docs/performance.md))",
            "Against the faster of Triton 3.6 and 3.9",
        ],
        rows,
    )


def table_in(text):
    return "".join(f"{line}\n" for line in text.splitlines() if line.startswith("|"))


def made(name):
    printed = RESULTS / f"printed/{name}.md"
    return table_in(printed.read_text("utf-8")) if printed.exists() else globals()[name.replace("-", "_")]()


def with_figures(text):
    return MARKED_TABLE.sub(lambda found: f"<!-- figures: {found[1]} -->\n{made(found[1])}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_figures(page.read_text("utf-8")), "utf-8")
