"""The errors of a launch, and how every error about a kernel is shown."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from treadle.errors import AutotunerError, InterpreterError, OutOfResources, PTXASError, TreadleError

__all__ = [
    "ArgumentError",
    "AutotunerError",
    "DriverError",
    "InterpreterError",
    "OutOfResources",
    "PTXASError",
    "shown_plainly",
]

P = ParamSpec("P")
R = TypeVar("R")


class ArgumentError(TreadleError, TypeError, ValueError):
    """A launch's arguments, grid or options are not what the kernel takes."""


# Callers that were written for Triton catch these by their second bases.


class IntegerTooLarge(ArgumentError, OverflowError):
    pass


class BrokenRule(ArgumentError, AssertionError):
    pass


class UnknownKeyword(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__  # KeyError's would add quotes


class DriverError(TreadleError, RuntimeError):
    """The GPU's driver is missing, or has refused a call."""


class Declined(TreadleError):
    """`jit_cache_hook` returned true. The launch of a `jit` function then does nothing, and gives None."""


def shown_plainly(entry: Callable[P, R]) -> Callable[P, R]:
    """Cut the compiler's frames out of the traceback of an error that is the user's to mend."""

    @wraps(entry)
    def launch(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return entry(*args, **kwargs)
        except TreadleError as error:
            raise error.with_traceback(None) from error.__cause__

    return launch
