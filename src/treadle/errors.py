"""The errors that users see."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir import Span


class TreadleError(Exception):
    """The base of every error that is about the user's kernel or launch, and not a fault of the compiler."""


class CompilationError(TreadleError):
    """A kernel cannot be compiled, because of what stands at `span`."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message, span)
        self.message, self.span = message, span


class OutOfResources(TreadleError):
    """A kernel needs more of `name` than the chip has. `users` lists (what, how much, where)."""

    def __init__(
        self, required: int, limit: int, name: str, users: Sequence[tuple[str, int, Span | None]] = ()
    ) -> None:
        super().__init__(required, limit, name, users)
        self.required, self.limit, self.name, self.users = required, limit, name, users
