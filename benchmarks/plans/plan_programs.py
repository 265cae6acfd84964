"""The programs whose launches are timed under many plans. Each suite is imported only in the process that runs it."""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

BENCHMARKS = Path(__file__).parents[1]
CONFIGS_OF_A_TUNED_KERNEL = 2
PROCESSES_OF_A_STEP = 2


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


def steps(options):
    """Several processes run each job, since it has dozens of kernels. The first to reach a kernel studies it."""
    if not options.steps:
        return {}
    sys.path.append(str(options.steps.parent))
    module = import_module(options.steps.stem)

    def run(job):
        build, mode = module.JOBS[job]
        import_module("torch._inductor.config").max_autotune_gemm_backends = "TRITON"
        loss, parameters = build()
        module.step(torch.compile(loss, mode=mode and f"{mode}-no-cudagraphs"), parameters)

    jobs = [job for job, (_, mode) in module.JOBS.items() if mode != "reduce-overhead"]
    return {f"steps/{job}#{copy}": partial(run, job) for copy in range(PROCESSES_OF_A_STEP) for job in jobs}


FUNCTIONS = {
    "sum of columns": lambda x: x.sum(0),
    "variance of rows": lambda x: x.var(1),
    "log-softmax": lambda x: x.log_softmax(1),
    "argmax": lambda x: x.argmax(1),
    "transposed": lambda x: x.T.contiguous().float(),
    "halves": lambda x: torch.cat([x[:, 1::2].sin(), x[:, :-1:2] * x[:, 1::2]], 1),
}
RAGGED_SHAPES = ((65536, 197), (3000, 5003), (40, 250_001))


def ragged(_):
    """Inductor's kernels for rows that no vector divides."""

    def run(function):
        for shape in RAGGED_SHAPES:
            torch.compile(function, dynamic=False)(torch.randn(shape, dtype=torch.bfloat16, device="cuda"))

    return {f"ragged/{name}": partial(run, function) for name, function in FUNCTIONS.items()}


SUITES = {
    "steps": steps,
    "ragged": ragged,
    "fla": partial(_library, "fla"),
    "inductor": partial(_library, "inductor"),
    "serving": serving,
    "yardstick": yardstick,
    "held-out": held_out,
    "styles": styles,
    "liger": partial(_library, "liger"),
}
