"""Functions with a kernel's own parameters, so that Python itself binds the arguments of a launch.

For `add(x, n, BLOCK: tl.constexpr = 64)`, the entry that `add[grid]` calls is:

    def add(__grid, x, n, BLOCK=__default2, *, num_warps=None, num_stages=None, num_ctas=None, **__options):
        if __callable(__grid):
            __grid = __grid(__named := {"x": x, "n": n, "BLOCK": BLOCK})
            x = __named["x"]
            n = __named["n"]
        try: return __dispatcher[(x.__class__, n.__class__, BLOCK.__class__)](
            __grid, None, (num_warps, num_stages, num_ctas), __options, x, n, BLOCK)
        except ...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import TreadleError
from treadle.frontend import KernelSource
from treadle.runtime.errors import ArgumentError, Declined
from treadle.runtime.generated import define
from treadle.runtime.launch.dispatch import USUAL_OPTIONS, Dispatcher


def make_entry(source: KernelSource, dispatcher: Dispatcher) -> Callable[..., Any]:
    """It takes the grid, then the kernel's arguments and the options, and launches."""
    classes = "".join(f"{name}.__class__, " for name in source.arg_names)
    usual = ", ".join("None" if name in source.arg_names else name for name in USUAL_OPTIONS)
    call = f"__dispatcher[({classes})](__grid, None, ({usual}), __options, {', '.join(source.arg_names)})"
    scope = {"__dispatcher": dispatcher, "__callable": callable}
    return _with_parameters_of(source, ["__grid"], call, scope, _calling_the_grid(source, dispatcher.constant))


def _calling_the_grid(source: KernelSource, constant: Sequence[int]) -> list[str]:
    """Before any argument is read: as in Triton, a grid's function may resize a tensor, or put another in its place."""
    named = ", ".join(f"{name!r}: {name}" for name in source.arg_names)
    return [
        "if __callable(__grid):",
        f"    __grid = __grid(__named := {{{named}}})",
        *(f"    {name} = __named[{name!r}]" for at, name in enumerate(source.arg_names) if at not in constant),
    ]


def make_binder(source: KernelSource) -> Callable[..., Any]:
    """It takes the kernel's arguments and the options, and gives the options as a dict and the arguments as a list."""
    usual = "".join(f"{name!r}: {name}, " for name in _usual_options(source))
    return _with_parameters_of(source, [], f"{{{usual}**__options}}, [{', '.join(source.arg_names)}]", {})


def _usual_options(source: KernelSource) -> list[str]:
    return [name for name in USUAL_OPTIONS if name not in source.arg_names]


def _with_parameters_of(
    source: KernelSource, leading: Sequence[str], result: str, scope: dict[str, Any], first: Sequence[str] = ()
) -> Callable[..., Any]:
    positional, starred = list(leading), "*"
    keywords_only: list[str] = []
    for at, parameter in enumerate(source.signature.parameters.values()):
        declaration = parameter.name
        if parameter.default is not parameter.empty:
            scope[f"__default{at}"] = parameter.default
            declaration += f"=__default{at}"
        if parameter.kind is parameter.VAR_KEYWORD:
            raise ArgumentError(f"{source.__name__} cannot be launched, since it takes **{parameter.name}")
        if parameter.kind is parameter.VAR_POSITIONAL:
            starred = f"*{parameter.name}"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords_only.append(declaration)
        else:
            positional.append(declaration)
    keywords_only += [f"{name}=None" for name in _usual_options(source)]
    after_positional = [starred, *keywords_only]
    if after_positional == ["*"]:  # Python refuses a bare star with no name after it
        after_positional = []
    body = [
        *first,
        f"try: return {result}",
        "except __Declined: return None",
        "except __Error as __error: raise __error.with_traceback(None)",
    ]
    scope |= {"__Declined": Declined, "__Error": TreadleError}
    return define(source.__name__, [*positional, *after_positional, "**__options"], body, scope)
