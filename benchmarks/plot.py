"""Draw results of yardstick/measure.py: plot.py OUT.png TREADLE.json TRITON.json [ANOTHER-TRITON.json ...]"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(destination, *paths):
    own, *baselines = [json.loads(Path(path).read_text()) for path in paths]
    names = list(own["cases"])
    triton = [min(report["cases"][name]["us"] for report in baselines) for name in names]
    gains = [us / own["cases"][name]["us"] for name, us in zip(names, triton, strict=True)]
    figure, axes = plt.subplots(figsize=(8, 6.5), layout="constrained")
    bars = axes.barh(names, [gain - 1 for gain in gains], left=1, color="#2f6f9f", label="treadle")
    for bar, gain in zip(bars, gains, strict=True):
        axes.text(7.4, bar.get_center()[1], f"{gain:.2f}x", ha="right", va="center")
    library = {name: us / case["library_us"] for (name, case), us in zip(own["cases"].items(), triton, strict=True)
               if name.startswith("dot") and case["library_us"]}  # fmt: skip
    axes.scatter(library.values(), list(library), marker="|", s=160, color="#c8551b", label="cuBLAS or cuDNN", zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.9, 7.5), xlabel="speed, where the faster Triton is 1", title=own["device"])
    axes.set_xticks([1, 1.25, 1.5, 2, 3, 4], ["1", "1.25", "1.5", "2", "3", "4"])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.legend(loc="lower center", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(destination, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
