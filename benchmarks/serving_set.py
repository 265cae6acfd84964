"""Loads the serving set, which is not in this repository."""

import sys
from functools import partial


def recipes(folder, sources, tiny):
    """By name. `folder` has the cases, and `sources` the kernels that its `fetch` brought. Tiny ones need no GPU."""
    sys.path.insert(0, str(folder))
    import stubs
    from cases import CASES

    stubs.install(sources.resolve())
    if tiny:
        stubs.pretend_gpu(sources.resolve())
    return CASES


def steps(folder, sources, tiny):
    """By name, a function that builds the case and runs it once."""

    def run(recipe):
        case = recipe.build(tiny)
        case.reset()
        case.run()

    return {f"serving/{name}": partial(run, recipe) for name, recipe in recipes(folder, sources, tiny).items()}
