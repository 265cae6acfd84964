"""Hands the alias down to child processes, whatever is done to their environment on the way.

| On the way to a child | What still reaches it |
| nothing | SITE, on PYTHONPATH |
| a shell script sets PYTHONPATH anew, or Python runs with -I or -E | VARIABLE, which `treadle.pth` reads |
| Python code passes an `env` of its own to `subprocess` | both, which are put back here |
"""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Mapping
from typing import Any

from treadle.compat.choice import SITE, VARIABLE

# What else decides who compiles a child's kernels.
_HANDED_DOWN = ("TREADLE_LEAVE_TO_TRITON", "TREADLE_COMPARISON")


def with_alias(environment: Mapping[str, str]) -> dict[str, str]:
    path = [SITE, *_own_path(environment)]
    return {**environment, VARIABLE: "1", "PYTHONPATH": os.pathsep.join(path)}


def without_alias(environment: Mapping[str, str]) -> dict[str, str]:
    """As it would be outside `treadle run`."""
    plain = {**environment, "PYTHONPATH": os.pathsep.join(_own_path(environment))}
    plain.pop(VARIABLE, None)
    return plain


def _own_path(environment: Mapping[str, str]) -> list[str]:
    return [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != SITE]


def inherit() -> None:
    """From here on, every child has the alias, unless it is started with VARIABLE set to 0."""
    os.environ.update(with_alias(os.environ))
    _watch_subprocess()


@functools.cache
def _watch_subprocess() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_with_alias(process: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("env") is not None:
            kwargs["env"] = _completed(kwargs["env"])
        start(process, *args, **kwargs)

    subprocess.Popen.__init__ = start_with_alias  # type: ignore[method-assign, assignment]


def _completed(given: Mapping[Any, Any]) -> Mapping[str, str]:
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    if environment.get(VARIABLE, os.environ.get(VARIABLE)) != "1":
        return environment
    settings = {name: os.environ[name] for name in _HANDED_DOWN if name in os.environ}
    return with_alias(settings | environment)
