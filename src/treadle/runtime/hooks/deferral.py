"""Lets `warmup` put off its compiling, so that many variants can be compiled side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from treadle.compiler import Widths
from treadle.errors import TreadleError
from treadle.runtime.cache.workers import Job
from treadle.runtime.specialization import Specialization
from treadle.support import workers

Taker = Callable[[Specialization, Widths, Callable[[], Any]], Any]
"""Takes a variant, and the call that finishes it. `warmup` returns whatever this does."""

taker: ContextVar[Taker | None] = ContextVar("taker", default=None)

is_for_one_launch: ContextVar[bool] = ContextVar("is_for_one_launch", default=False)
"""Whether a warm-up's grid is that of the launch to come. A program's own is often a dummy."""


@contextmanager
def ahead_of_its_launch() -> Iterator[None]:
    token = is_for_one_launch.set(True)
    try:
        yield
    finally:
        is_for_one_launch.reset(token)


@contextmanager
def deferring_to(take: Taker | None) -> Iterator[None]:
    token = taker.set(take)
    try:
        yield
    finally:
        taker.reset(token)


class NestedMode(TreadleError, RuntimeError):
    pass


class AsyncCompileMode:
    """Inside, `warmup` returns a future, whose `result()` is the compiled kernel. Leaving waits for all of them.

    The executor's threads only wait: worker processes do the compiling.
    """

    def __init__(self, executor: Executor, *, ignore_errors: bool = False) -> None:
        self.executor, self.ignore_errors = executor, ignore_errors
        self._futures: dict[tuple[Specialization, Widths], Future[Any]] = {}
        self._jobs: list[Job] = []
        self._entered = ExitStack()

    def _take(self, specialization: Specialization, widths: Widths, finish: Callable[[], Any]) -> Future[Any]:
        if (specialization, widths) not in self._futures:
            if job := specialization.order(widths):
                self._jobs.append(job)
            self._futures[specialization, widths] = self.executor.submit(finish)
        return self._futures[specialization, widths]

    def __enter__(self) -> AsyncCompileMode:
        if taker.get():
            raise NestedMode("another AsyncCompileMode is already active")
        self._entered.enter_context(deferring_to(self._take))
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._entered.close()
        errors: list[BaseException] = []
        try:
            if kind is None or issubclass(kind, Exception):
                errors = [error for future in self._futures.values() if (error := future.exception())]
        finally:  # after Ctrl-C, the executor's threads would keep the program waiting
            workers.cancel([*self._futures.values(), *self._jobs])
        if errors and not self.ignore_errors:
            raise errors[0]
