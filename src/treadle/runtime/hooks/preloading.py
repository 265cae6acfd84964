"""A variant's description as JSON, from which `JITFunction.preload` compiles it again, in any process.

It holds what the launch knew of its arguments, and not the compiler's conclusions, so it outlives an edit of the
kernel. Reading it imports nothing and runs nothing.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

import treadle.language as tl
from treadle.abi.contract import Guard, Guards
from treadle.compiler import Widths
from treadle.errors import TreadleError
from treadle.frontend import KernelSource
from treadle.runtime.launch.arguments import Constant, Descriptor, Group, Kind, spelling_of
from treadle.runtime.launch.type_names import type_spelled
from treadle.runtime.specialization import Example, Specialization

FORMAT = "treadle 1"


class PreloadError(TreadleError, RuntimeError):
    """Specialisation data does not describe a variant of this kernel."""


class Description(NamedTuple):
    kinds: list[Kind]
    options: dict[str, Any]
    example: Example
    failed: Guards


class _Data(msgspec.Struct):
    """The JSON object."""

    format: str
    name: str
    kinds: list[Any]  # as `_encoded` gives them
    options: dict[str, Any]
    divisors: Sequence[int]
    lengths: list[tuple[int, int]]  # the position and the value of each parameter that had a say in the variant
    grid: Sequence[int] | None = None
    failed: Sequence[Guard] = ()


def describe(source: KernelSource, specialization: Specialization, widths: Widths, failed: Guards) -> str:
    example = specialization.examples[widths]
    data = _Data(
        format=FORMAT,
        name=_name_of(source),
        kinds=[_encoded(kind) for kind in specialization.kinds],
        options={name: value for name, value in vars(specialization.options).items() if name != "schedule"},
        divisors=example.divisors,
        lengths=list((example.values or {}).items()),
        grid=example.grid,
        failed=sorted(failed),
    )
    return json.dumps(msgspec.structs.asdict(data))


def read(source: KernelSource, text: str) -> Description:
    try:
        fields = json.loads(text)
        if fields["name"] != _name_of(source):
            raise PreloadError(f"Specialization data is for {fields['name']}, and not for {_name_of(source)}")
        data = msgspec.convert(fields, _Data)
        if data.format != FORMAT or len(data.kinds) != len(source.arg_names):
            raise ValueError
        kinds = [_decoded(kind) for kind in data.kinds]
    except (msgspec.ValidationError, ValueError, TypeError, KeyError):
        raise PreloadError(f"this is not what treadle's compile hooks give for {source.__name__}") from None
    values = defaultdict(int, data.lengths) if data.lengths or data.grid else None
    return Description(kinds, data.options, Example(data.divisors, values, data.grid), frozenset(data.failed))


def _name_of(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def _encoded(value: Any) -> Any:
    """A kind, or a constant's value. Whatever JSON has no type for becomes a list that starts with a tag."""
    match value:
        case Constant():
            return ["constant", _encoded(value.value)]
        case Group():
            return ["group", _encoded(value.items), _encoded(value.named)]
        case Descriptor():
            return ["descriptor", *map(_encoded, value)]
        case tl.constexpr():
            return ["constexpr", _encoded(value.value)]
        case tl.dtype():
            return ["type", spelling_of(value)]
        case KernelSource() | type():
            return ["global", value.__module__, value.__qualname__]
        case tuple() if hasattr(value, "_fields"):
            return ["named tuple", _encoded(type(value)), *map(_encoded, value)]
        case tuple():
            return ["tuple", *map(_encoded, value)]
        case list():
            return ["list", *map(_encoded, value)]
    if type(value) in (bool, int, float, str, type(None)):
        return value
    return ["other", type(value).__name__]


def _decoded(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    match [data[0], *map(_decoded, data[1:])]:
        case ["constant", value]:
            return Constant(value)
        case ["group", items, named]:
            return Group(items, named)
        case ["descriptor", *fields]:
            return Descriptor(*fields)
        case ["constexpr", value]:
            return tl.constexpr(value)
        case ["type", str(spelling)] if dtype := type_spelled(spelling):
            return dtype
        case ["global", str(module), str(name)]:
            return _global(module, name)
        case ["named tuple", named, *items] if hasattr(named, "_fields"):
            return tuple.__new__(named, items)
        case ["tuple", *items]:
            return tuple(items)
        case ["list", *items]:
            return items
        case ["other", name]:
            raise PreloadError(f"a kernel that takes a constant of type {name} cannot be preloaded")
    raise ValueError


def _global(module: str, name: str) -> Any:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, KernelSource) or (isinstance(found, type) and issubclass(found, tuple)):
        return found
    raise PreloadError(f"{module}.{name} is not a `jit` function or a tuple's class in an imported module")
