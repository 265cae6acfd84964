"""What tells one specialisation of a kernel from the others, in terms that a person can read and write."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.abi.options import Options
from treadle.abi.wishes import Setting, Settings
from treadle.language.source import fingerprint
from treadle.runtime.launch.arguments import Constant, Kind, Parameter, spelling_of

_DEFAULTS = {name: value for name, value in vars(Options()).items() if name not in ("num_warps", "num_stages")}
_PATHS = ("schedule", "extern_libs")  # these differ from machine to machine


def facts_of(parameters: Sequence[Parameter], kinds: Sequence[Kind], options: Options) -> Settings:
    """Each parameter's type or constant value, then the warps, the stages, and whichever other options are set."""
    facts = {
        parameter.name: _plain(kind.value) if isinstance(kind, Constant) else str(spelling_of(kind))
        for parameter, kind in zip(parameters, kinds, strict=True)
    }
    for name, value in vars(options).items():
        if name not in _PATHS and _DEFAULTS.get(name) != value:
            facts.setdefault(name, _plain(value))
    return tuple(facts.items())


def _plain(value: object) -> Setting:
    if type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value  # type: ignore[return-value]
    return getattr(value, "__name__", None) or fingerprint(value)
