"""The tables of docs/amd.md, from what `measure_loops.py` has saved."""

from statistics import geometric_mean

CHIPS = ("gfx942", "gfx950")
HINTS = ("none", "local-prefetch", "attention", "small-gemm", "ping-pong")


def _row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def _table(heading, rows):
    return "\n".join([_row(*heading), "|" + "-|" * len(heading), *(_row(*row) for row in rows)]) + "\n"


def _per_trip(figures, measure, ours):
    """For the work of one of our trips. A loop that LLVM has unrolled has that many times the MFMAs, in fewer trips."""
    unrolling = min(ours["trips"] / figures["trips"], figures["mfma_cycles"] / ours["mfma_cycles"])
    return figures[measure] / max(round(unrolling), 1)


def _with_spills(figures):
    return f"{figures['registers']} ({figures['spills']})".removesuffix(" (0)")


def beside_triton(results, chip):
    """For each measure, Triton has the settings that do best by it. Its registers are those of the model's choice."""
    rows, gains, seconds = [], [], []
    for name, (ours,) in results[chip]["auto"].items():
        attempts = [each for each in results[chip]["triton"][name] if "error" not in each]
        theirs = min(attempts, key=lambda each: _per_trip(each, "cycles", ours))
        cycles, by_mca = (
            min(_per_trip(each, measure, ours) for each in attempts) for measure in ("cycles", "mca_cycles")
        )
        gains.append((cycles / ours["cycles"], by_mca / ours["mca_cycles"]))
        seconds.append((theirs["seconds"], ours["seconds"]))
        rows.append(
            [
                name + "*" * ours["held_out"],
                f"{_with_spills(theirs)} / {_with_spills(ours)}",
                f"{theirs['waves']:g} / {ours['waves']:g}",
                f"{cycles:.0f} / {ours['cycles']}",
                *(f"{gain:.2f}" for gain in gains[-1]),
                "{:.2f} / {:.2f}".format(*seconds[-1]),
            ]
        )
    means = (f"**{geometric_mean(column):.2f}**" for column in zip(*gains, strict=True))
    totals = "**{:.1f} / {:.1f}**".format(*map(sum, zip(*seconds, strict=True)))
    rows.append(["**Geometric mean, or sum**", "", "", "", *means, totals])
    heading = [chip, "Registers (spills)", "Waves on a SIMD", "Modelled", "Gain", "By `llvm-mca`", "Compiling, s"]
    return _table(heading, rows)


def _gain_of_hint(runs, hint, name):
    """None where the hint does not apply, or the kernel is not for this chip."""
    if name not in runs["none"]:
        return None
    (unhinted,), (hinted,) = runs["none"][name], runs[hint][name]
    if hint != "auto" and hint not in hinted["recipes"]:
        return None
    return _per_trip(unhinted, "cycles", hinted) / hinted["cycles"]


def _on_each_chip(gains):
    return " / ".join(f"{gain:.2f}" if gain else "-" for gain in gains) if any(gains) else ""


def hints(results):
    names = sorted({name for chip in CHIPS for name in results[chip]["none"]})
    columns = {
        hint: [[_gain_of_hint(results[chip], hint, name) for name in names] for chip in CHIPS]
        for hint in ("auto", *HINTS[1:])
    }
    rows = [
        [name, *(_on_each_chip([gains[at] for gains in by_chip]) for by_chip in columns.values())]
        for at, name in enumerate(names)
    ]
    means = ([geometric_mean([*filter(None, gains)] or [1]) for gains in by_chip] for by_chip in columns.values())
    rows.append(["**Geometric mean**", *(f"**{_on_each_chip(each)}**" for each in means)])
    return _table([" / ".join(CHIPS), *(f"`{hint}`" for hint in columns)], rows)


def tables(results):
    made = [beside_triton(results, chip) for chip in CHIPS]
    return "\n".join([*made, *([hints(results)] if "none" in results[CHIPS[0]] else [])])
