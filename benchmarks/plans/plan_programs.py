"""The programs whose launches are timed under many plans. Each suite is imported only in the process that runs it."""

import sys
from functools import partial
from pathlib import Path

import torch

BENCHMARKS = Path(__file__).parents[1]
CONFIGS_OF_A_TUNED_KERNEL = 2


def _in_each_configuration(build):
    case = build()
    for config in case.configs:
        case.launch(**config)


def yardstick(_):
    sys.path.insert(0, str(BENCHMARKS / "yardstick"))
    from cases import CASES

    return {f"yardstick/{name}": partial(_in_each_configuration, build) for name, build in CASES.items()}


def styles(_):
    sys.path.insert(0, str(BENCHMARKS / "styles"))
    from measure_styles import CASES

    return {name: partial(_in_each_configuration, build) for name, build in CASES.items()}


def serving(options):
    sys.path.insert(0, str(BENCHMARKS))
    import serving_set

    return serving_set.steps(*options.serving, tiny=False) if options.serving else {}


def held_out(options):
    if not options.held_out:
        return {}
    sys.path[:0] = [str(BENCHMARKS / "held_out"), str(options.held_out)]
    from held_out_cases import builders

    def run(build):
        torch.set_default_device("cuda")
        case = build()
        case.reset()
        case.run()

    return {f"held-out/{name}": partial(run, build) for name, build in builders(tiny=False).items()}


def _library(name, _):
    sys.path.insert(0, str(BENCHMARKS))
    import library_cases
    from libraries import thin_out_configs

    def run(build):
        thin_out_configs(CONFIGS_OF_A_TUNED_KERNEL)
        library_cases.make_step(build)()

    cases = getattr(library_cases, f"{name}_cases")()
    cases.pop("cumsum", None)  # its programs wait for each other, so it cannot run in a part of its grid
    return {f"{name}/{case}": partial(run, build) for case, build in cases.items()}


SUITES = {
    "fla": partial(_library, "fla"),
    "inductor": partial(_library, "inductor"),
    "serving": serving,
    "yardstick": yardstick,
    "held-out": held_out,
    "styles": styles,
    "liger": partial(_library, "liger"),
}
