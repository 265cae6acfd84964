"""The shortcut for launches on a GPU that are like an earlier one.

The general path (`Launchable.launch`) decides everything. Here its decision is remembered under a key that holds
all that it looked at, so that the next such launch reads its arguments once and calls the launcher. The code
that builds the key is generated for each combination of the arguments' classes. For `add(x, n, BLOCK)`:

    def add(grid, stream, usual, options, a0, a1, a2):
        p0 = a0.data_ptr()
        device = current_device()
        key = (device, ..., a0.get_device(), a0.dtype, p0 & 15, DIVISORS[a1 & 15] if 1 < a1 < 2**31 else ..., a2)
        launcher = launchers.get(key)
        ...
        return launcher(g0, g1, g2, current_stream(device), p0, a0, a1)
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import treadle.language as tl
from treadle.frontend import KernelSource
from treadle.runtime import drivers, knobs
from treadle.runtime.launch import arguments, grids
from treadle.runtime.launch.arguments import DIVISORS, Constant, Kind
from treadle.runtime.launch.arrays import is_tensor_class
from treadle.runtime.launch.launcher import Launcher, Memo, define
from treadle.tools.tensor_descriptor import TensorDescriptor

USUAL_OPTIONS = ("num_warps", "num_stages", "num_ctas")
"""These travel as a tuple, beside a dict of the other options: Python binds a declared keyword much sooner."""


class Outcome(NamedTuple):
    kernel: Any  # what the launch returns
    kinds: Sequence[Kind] = ()
    launcher: Callable[[Sequence[int]], Launcher] | None = None  # by the slots to ignore; None if it is not to be kept


class Launchable(Protocol):
    def kind_at(self, position: int, value: object) -> Kind: ...

    def launch(self, grid: Any, stream: int | None, options: dict[str, Any], values: Sequence[object]) -> Outcome: ...


_dispatchers: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()


def forget_launches() -> None:
    for reference in _dispatchers.valuerefs():  # a copy, since other threads may be adding to them
        if dispatcher := reference():
            dispatcher.clear()


knobs.shortcuts.append(forget_launches)
os.register_at_fork(after_in_child=forget_launches)


class Dispatcher(dict[tuple[type, ...], Callable[..., Any]]):
    """By the arguments' classes, a function of (grid, stream or None, usual, options, *arguments) that launches.

    The arguments at the positions `constant` are constexprs, and those at `unused` are not looked at.
    """

    def __init__(
        self,
        owner: Launchable,
        name: str,
        names: Sequence[str],
        constant: Sequence[int] = (),
        unused: Sequence[int] = (),
    ) -> None:
        self.owner, self.name, self.names = owner, name, names
        self.constant, self.unused = constant, unused
        self._guard: list[Callable[[], bool]] = [lambda: True]  # a list, which the generated functions share
        _dispatchers[id(self)] = self

    def guard(self, is_unchanged: Callable[[], bool]) -> None:
        """From here on, a launch takes the shortcut only while `is_unchanged()`."""
        self._guard[0] = is_unchanged

    def general(self, grid: Any, stream: int | None, usual: Any, options: dict[str, Any], *values: object) -> Any:
        return self._launch(grid, stream, usual, options, values).kernel

    def _launch(self, grid: Any, stream: int | None, usual: Any, options: dict[str, Any], values: Any) -> Outcome:
        return self.owner.launch(grid, stream, dict(zip(USUAL_OPTIONS, usual, strict=False), **options), values)

    def __missing__(self, classes: tuple[type, ...]) -> Callable[..., Any]:
        queries = drivers.torch_queries()
        if queries is None:
            return self.general
        function = self[classes] = self._generate(classes, *queries)
        return function

    def _generate(self, classes: tuple[type, ...], current_device: Any, current_stream: Any) -> Callable[..., Any]:
        values = [f"a{at}" for at in range(len(classes))]
        call = f"grid, stream, usual, options, {', '.join(values)}"
        reads, key, slots = [], [], []
        for at, (kind, a) in enumerate(zip(classes, values, strict=True)):
            if at in self.unused or kind is type(None):
                continue
            if at in self.constant:
                key.append(a if issubclass(kind, int | str | tl.dtype | KernelSource) else f"constant_key({a})")
            elif is_tensor_class(kind):
                reads.append(f"p{at} = {a}.data_ptr()")
                key += [f"{a}.get_device(), {a}.dtype", f"p{at} & 15"]
                slots += [f"p{at}", a]
            elif kind is int:
                key.append(f"DIVISORS[{a} & 15] if 1 < {a} < {2**31} else None if {a} == 1 else rare({a})")
                slots.append(a)
            elif kind in (float, bool):
                slots.append(a)
            elif kind is TensorDescriptor:
                reads.append(f"b{at} = {a}.base; p{at} = b{at}.data_ptr(); h{at} = {a}.shape")
                key += [f"b{at}.get_device(), b{at}.dtype, p{at} & 15, h{at}[-1] & 15, *{a}.block_shape, {a}.padding"]
                slots += [f"p{at}", f"b{at}", f"*h{at}", f"*{a}.strides[:-1]"]
            else:
                reads.append(f"k{at}, s{at} = summary({at}, {a})")
                key.append(f"k{at}")
                slots.append(f"*s{at}")
        launchers: dict[Hashable, Launcher] = {}

        def learn(found: Hashable, grid: Any, stream: int | None, usual: Any, options: Any, *given: object) -> Any:
            kernel, kinds, launcher = self._launch(grid, stream, usual, options, given)
            if launcher and found is not None:
                if len(launchers) >= Memo.SIZE:
                    launchers.clear()
                launchers[found] = launcher(self._ones(classes, kinds, given))
            return kernel

        scope = {
            "general": self.general, "learn": learn, "find": launchers.get, "guard": self._guard,
            "current_device": current_device, "current_stream": current_stream, "summary": self._summary,
            "DIVISORS": DIVISORS, "rare": _rare, "constant_key": arguments.constant_key,
            "grid_of": grids.grid_of, "names": self.names, "stat": os.stat,
            # os.environ.get takes a microsecond to miss.
            "variable": os.environ._data.get,  # type: ignore[attr-defined]
        }  # fmt: skip
        settings = "variable(b'TREADLE_TARGET'), variable(b'TREADLE_WITHOUT')"
        named = ", ".join(f"{name!r}: {a}" for name, a in zip(self.names, values, strict=True))
        body = [
            f"if not guard[0](): return general({call})",
            "device = current_device()",
            "try:",
            *(f"    {read}" for read in reads),
            f"    key = (device, usual, {settings}, {', '.join(key)})",
            "    if options: key += (*options, *options.values())",
            "    if options and options.get('schedule'): key += (stat(options['schedule']).st_mtime_ns,)",
            "    launcher = find(key)",
            "except Exception: key = launcher = None",  # the general path says what is wrong, if anything is
            f"if launcher is None: return learn(key, {call})",
            f"if callable(grid): grid = grid({{{named}}})",
            "match grid:",
            "    case (g0,): g1 = g2 = 1",
            "    case (g0, g1): g2 = 1",
            "    case (g0, g1, g2): pass",
            "    case _: g0, g1, g2 = grid_of(grid, (), ())",
            f"return launcher(g0, g1, g2, current_stream(device) if stream is None else stream, {', '.join(slots)})",
        ]
        return define(self.name, ["grid", "stream", "usual", "options", *values], body, scope)

    def _ones(self, classes: Sequence[type], kinds: Sequence[Kind], values: Sequence[object]) -> list[int]:
        """For each integer that was specialised away, though the shortcut passes it, the next parameter's position."""
        positions, count = [], 0
        for at, kind in enumerate(kinds):
            if classes[at] is int and isinstance(kind, Constant) and at not in (*self.constant, *self.unused):
                positions.append(count)
            count += len(list(arguments.leaves_of(values[at], kind)))
        return positions

    def _summary(self, position: int, value: object) -> tuple[Hashable, list[object]]:
        """The key and the slots of an argument of any other class."""
        kind = self.owner.kind_at(position, value)
        leaves = list(arguments.leaves_of(value, kind))
        places = [(array.ordinal, array.from_torch) for array in arguments.arrays_of(leaves)]
        return (kind, arguments.divisors_of(leaves), *places), arguments.slots_of(leaves)


def _rare(number: int) -> Hashable:
    """An integer's part of the key, outside the range that the generated code handles."""
    return number and (DIVISORS[number & 15], arguments.integer_type(number))
