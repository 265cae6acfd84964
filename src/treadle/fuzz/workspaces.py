"""Draws accesses that meet each other: a program reads and writes one array, through several arguments and orders."""

from __future__ import annotations

import math

from treadle.fuzz import indices
from treadle.fuzz.builder import Builder, Workspace, cast
from treadle.fuzz.kernel import F16, F32, I32, I64, Buffer, Feature, Kind, Statement, Value
from treadle.fuzz.windows import offsets, own_part
from treadle.ir.types import Shape

_BOUND = 7  # of all that a workspace holds, which lets its tiles go into any dot
_SLACK = 64  # elements by which views are shifted, at most
_TILES = 4  # in each program's part


def _workspace(b: Builder, size: int, kind: Kind | None = None) -> Workspace:
    """One with room for tiles of `size`: an old one if there is one, so that accesses meet across the whole kernel."""
    fitting = [space for space in b.workspaces if space.tile >= size and kind in (None, space.kind)]
    if fitting and b.chance(0.85):
        return b.pick(*fitting)
    kind, tile = kind or b.pick(F32, F32, I32, F16, I64), max(size, _SLACK)
    part = _TILES * tile + 2 * _SLACK
    shifts = [0, *b.pick((), (0,), (0,), (16,), (0, 1), (_SLACK,))]
    storage, whole = b.name("w"), part * math.prod(b.grid)
    views = [b.argument("x", Buffer(kind.name, whole - shift, _BOUND, shift, storage=storage)) for shift in shifts]
    b.workspaces.append(Workspace(tuple(own_part(view, b.grid, part) for view in views), kind, tile))
    return b.workspaces[-1]


def _pointers(b: Builder, space: Workspace, shape: Shape, may_repeat: bool = False, tidy: bool = False) -> str:
    view = b.pick(*space.views)
    if view != space.views[0]:
        b.features.add(Feature.ALIASED)
    size = math.prod(shape)
    start = b.number(b.pick(0, 0, 16, _SLACK) if tidy else b.pick(0, 0, 0, 1, 16, size // 2, size))
    if b.loop_indices and b.chance(0.7):
        index = b.loop_indices[-1]
        step = size if tidy else b.pick(1, shape[-1] if shape else 1, size // 2, size, size)
        start += f" + {index.text if index.extent <= 3 else f'{index.text} % 3'} * {step}"
    place = f"({offsets(shape, reverse=b.chance(0.2))})"
    if shape and not tidy and b.chance(0.3):
        place = f"({place} % {max(size // 3, 1)})" if may_repeat and b.chance(0.3) else indices.permuted(b, place, size)
    return f"{view} + {start} + {place}"


def read(b: Builder, shape: Shape, kind: Kind | None = None) -> Value:
    """With a `kind`, it is aligned well enough for the fastest loads."""
    space = _workspace(b, math.prod(shape), kind)
    pointers = _pointers(b, space, shape, may_repeat=True, tidy=kind is not None)
    return b.define(Value(f"tl.load({pointers})", space.kind, shape, _BOUND))


def write(b: Builder, value: Value, kind: Kind | None = None) -> None:
    space = _workspace(b, value.size, kind)
    pointers = _pointers(b, space, value.shape, tidy=b.chance(0.3))
    stored = cast(value, space.kind, _BOUND)
    if space.kind in (I32, I64) and b.chance(0.2):
        operation = b.pick("max", "min", "xchg")
        b.emit(Statement(f"tl.atomic_{operation}({pointers}, {stored}, sem='relaxed')"))
    else:
        b.emit(Statement(f"tl.store({pointers}, {stored})"))


def exchange(b: Builder, value: Value) -> None:
    """A few accesses of one workspace, with no barrier but what the compiler adds."""
    for _ in range(b.pick(2, 2, 3, 4)):
        if b.chance(0.5):
            write(b, value)
            continue
        old = read(b, value.shape)
        value = old._replace(text=f"({old} + {cast(value, old.kind, _BOUND)})", bound=2 * _BOUND)
    write(b, value)
    if b.chance(0.1):
        b.emit(Statement("tl.debug_barrier()"))
