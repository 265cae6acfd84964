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
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import treadle.language as tl
from treadle.frontend import KernelSource
from treadle.runtime import drivers, knobs
from treadle.runtime.generated import Memo, define, getenv
from treadle.runtime.launch import arguments, grids
from treadle.runtime.launch.arguments import DIVISORS, Constant, Kind
from treadle.runtime.launch.arrays import Wrapped, holds, is_bare_pointer, is_tensor_class, tensor_behind
from treadle.runtime.launch.launcher import Launcher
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


_dispatchers: weakref.WeakValueDictionary[int, dict[Any, Any]] = weakref.WeakValueDictionary()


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

    def __init__(self, owner: Launchable, name: str, constant: Sequence[int] = (), unused: Sequence[int] = ()) -> None:
        self.owner, self.name = owner, name
        self.constant, self.unused = constant, unused
        self._is_unchanged: list[Callable[[], bool]] = [lambda: True]  # a list, which the generated functions share
        _dispatchers[id(self)] = self

    def hold_while(self, is_unchanged: Callable[[], bool]) -> None:
        """From here on, a launch takes the shortcut only while `is_unchanged()`."""
        self._is_unchanged[0] = is_unchanged

    def general(self, grid: Any, stream: int | None, usual: Any, options: dict[str, Any], *values: object) -> Any:
        return self._launch(grid, stream, usual, options, values).kernel

    def _launch(self, grid: Any, stream: int | None, usual: Any, options: dict[str, Any], values: Any) -> Outcome:
        return self.owner.launch(grid, stream, dict(zip(USUAL_OPTIONS, usual, strict=False), **options), values)

    def __missing__(self, classes: tuple[type, ...]) -> Callable[..., Any]:
        queries = drivers.torch_queries()
        if queries is None:
            return self.general

        def first(grid: Any, stream: int | None, usual: Any, options: dict[str, Any], *values: object) -> Any:
            function = self[classes] = self._generate(classes, values, *queries)
            return function(grid, stream, usual, options, *values)

        return first

    def _generate(
        self, classes: tuple[type, ...], examples: Sequence[Any], current_device: Any, current_stream: Any
    ) -> Callable[..., Any]:
        launchers: dict[Hashable, Launcher] = {}

        def learn(key: Hashable, grid: Any, stream: int | None, usual: Any, options: Any, *values: object) -> Any:
            kernel, kinds, launcher = self._launch(grid, stream, usual, options, values)
            if launcher and key is not None:
                if len(launchers) >= Memo.SIZE:
                    launchers.clear()
                launchers[key] = launcher(_ones(classes, kinds, values, (*self.constant, *self.unused)))
            return kernel

        scope = {
            "general": self.general,
            "learn": learn,
            "find": launchers.get,
            "is_unchanged": self._is_unchanged,
            "current_device": current_device,
            "current_stream": current_stream,
            "summary": self._summary,
            "DIVISORS": DIVISORS,
            "rare": _rare,
            "holds": holds,
            "constant_key": arguments.constant_key,
            "grid_of": grids.grid_of,
            "stat": os.stat,
            "getenv": getenv,
        }
        reading = _Reading()
        for at, kind in enumerate(classes):
            if at in self.unused or kind is type(None):
                continue
            if at in self.constant:
                reading.add_constant(at, kind)
            elif wrapped := _wrapped_by(examples[at]):
                reading.add_wrapper(at, wrapped)
            else:
                reading.add_value(at, kind)
        parameters = ["grid", "stream", "usual", "options", *(f"a{at}" for at in range(len(classes)))]
        return define(self.name, parameters, self._body(parameters, reading), scope)

    def _body(self, parameters: Sequence[str], reading: _Reading) -> list[str]:
        call, key, slots = ", ".join(parameters), ", ".join(reading.key), ", ".join(reading.slots)
        return [
            f"if not is_unchanged[0](): return general({call})",
            "device = current_device()",
            "try:",
            *(f"    {statement}" for statement in reading.statements),
            f"    key = (device, usual, getenv(b'TREADLE_TARGET'), getenv(b'TREADLE_WITHOUT'), {key})",
            "    if options:",
            "        key += (*options, *options.values())",
            "        if options.get('schedule'): key += (stat(options['schedule']).st_mtime_ns,)",
            "    launcher = find(key)",
            "except Exception: key = launcher = None",  # the general path says what is wrong, if anything is
            f"if launcher is None: return learn(key, {call})",
            "match grid:",
            "    case (g0,): g1 = g2 = 1",
            "    case (g0, g1): g2 = 1",
            "    case (g0, g1, g2): pass",
            "    case _: g0, g1, g2 = grid_of(grid)",
            f"return launcher(g0, g1, g2, current_stream(device) if stream is None else stream, {slots})",
        ]

    def _summary(self, position: int, value: Any) -> tuple[Hashable, list[object]]:
        """The key and the slots of an argument of any other class."""
        kind = self.owner.kind_at(position, value)
        leaves = list(arguments.leaves_of(value, kind))
        places = [(array.ordinal, array.from_torch) for array in arguments.arrays_of(leaves)]
        return (kind, arguments.divisors_of(leaves), *places), arguments.slots_of(leaves)


def _wrapped_by(value: Any) -> Wrapped | None:
    if is_tensor_class(type(value)) or not is_bare_pointer(value):
        return None
    return tensor_behind(value, value.data_ptr())


def _ones(classes: Sequence[type], kinds: Sequence[Kind], values: Sequence[object], unread: Sequence[int]) -> list[int]:
    """For each integer that was specialised away, though the shortcut passes it, the next parameter's position."""
    positions, count = [], 0
    for at, kind in enumerate(kinds):
        if classes[at] is int and isinstance(kind, Constant) and at not in unread:
            positions.append(count)
        count += len(list(arguments.leaves_of(values[at], kind)))
    return positions


class FixedSignature(dict[Hashable, Launcher]):
    """The shortcut for a caller that always passes tensors of the signature's types, on one device.

    Inductor's generated code does, as its guards have tested. So only alignments and sizes are left to tell apart.
    `run` takes what `CompiledKernel.run` does, and `kinds` are types and constants.
    """

    def __init__(self, owner: Launchable, name: str, kinds: Sequence[Kind]) -> None:
        self.owner, reading = owner, _Reading(knows_tensors=True)
        for at, kind in enumerate(kinds):
            if isinstance(kind, tl.pointer_type):
                reading.add_tensor(f"a{at}", f"p{at}")
            elif isinstance(kind, tl.dtype):
                reading.add_value(at, float if kind.is_floating() else int)
        values = [f"a{at}" for at in range(len(kinds))]
        body = [
            "try:",
            *(f"    {statement}" for statement in reading.statements),
            f"    launcher = find(key := ({''.join(f'{part}, ' for part in reading.key)}))",
            "except Exception: key = launcher = None",
            f"if launcher is None: learn(key, (g0, g1, g2), stream, {', '.join(values)})",
            f"else: launcher(g0, g1, g2, stream, {', '.join(reading.slots)})",
        ]
        scope = {"find": self.get, "learn": self._learn, "DIVISORS": DIVISORS, "rare": _rare}
        self.run = define(name, ["g0, g1, g2, stream", *(f"unused{at}" for at in range(5)), *values], body, scope)
        _dispatchers[id(self)] = self

    def _learn(self, key: Hashable, grid: Any, stream: int | None, *values: object) -> None:
        launcher = self.owner.launch(grid, stream, {}, values).launcher
        if launcher and key is not None and stream is not None:
            self[key] = launcher(())


@dataclass
class _Reading:
    """The code that reads the arguments `a0`, `a1`, ..., each in the quickest way for its class."""

    knows_tensors: bool = False  # their types and their device
    statements: list[str] = field(default_factory=list)
    key: list[str] = field(default_factory=list)  # expressions for all that the general path looks at
    slots: list[str] = field(default_factory=list)  # and for what the launcher takes

    def add_constant(self, at: int, kind: type) -> None:
        is_its_own_key = issubclass(kind, int | str | tl.dtype | KernelSource)
        self.key.append(f"a{at}" if is_its_own_key else f"constant_key(a{at})")

    def add_value(self, at: int, kind: type) -> None:
        value, pointer = f"a{at}", f"p{at}"
        if is_tensor_class(kind):
            self.add_tensor(value, pointer)
        elif kind is int:
            usual = f"DIVISORS[{value} & 15] if 1 < {value} < {2**31}"
            self.key.append(f"{usual} else None if {value} == 1 else rare({value})")
            self.slots.append(value)
        elif kind in (float, bool):
            self.slots.append(value)
        elif kind is TensorDescriptor:
            base, shape = f"b{at}", f"h{at}"
            self.statements += [f"{base} = {value}.base", f"{shape} = {value}.shape"]
            self.add_tensor(base, pointer)
            self.key += [f"{shape}[-1] & 15", f"*{value}.block_shape", f"{value}.padding"]
            self.slots += [f"*{shape}", f"*{value}.strides[:-1]"]
        else:
            self.statements.append(f"k{at}, s{at} = summary({at}, {value})")
            self.key.append(f"k{at}")
            self.slots.append(f"*s{at}")

    def add_wrapper(self, at: int, example: Wrapped) -> None:
        """Its tensor is looked for where the first of its class kept one."""
        wrapper, pointer, tensor = f"a{at}", f"p{at}", f"t{at}"
        self.statements += [
            f"{pointer} = {wrapper}.data_ptr()",
            f"{tensor} = {wrapper}.__dict__[{example.attribute!r}]{'.__self__' if example.by_method else ''}",
            f"if not holds({tensor}, {pointer}): raise LookupError",
        ]
        self.key += [f"{tensor}.__class__", f"{tensor}.get_device()", f"{wrapper}.dtype", f"{pointer} & 15"]
        self.slots += [pointer, tensor]

    def add_tensor(self, tensor: str, pointer: str) -> None:
        self.statements.append(f"{pointer} = {tensor}.data_ptr()")
        self.key += [] if self.knows_tensors else [f"{tensor}.get_device()", f"{tensor}.dtype"]
        self.key.append(f"{pointer} & 15")
        self.slots += [pointer, tensor]


def _rare(number: int) -> Hashable:
    """An integer's part of the key, outside the range that the generated code handles."""
    if number == 0:
        return 0
    return (DIVISORS[number & 15], arguments.integer_type(number))
