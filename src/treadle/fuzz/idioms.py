"""Draws whole pieces of real kernels, whose parts must agree with each other. All stand at a kernel's top level."""

from __future__ import annotations

import math

from treadle.fuzz import indices
from treadle.fuzz.builder import Builder
from treadle.fuzz.extremes import law_store, result_store
from treadle.fuzz.kernel import BF16, F16, F32, Buffer, Feature
from treadle.fuzz.windows import Axis, own_part


def matmul_with_moved_rows(b: Builder) -> None:
    """Rows beyond the matrix are wrapped or clamped, and the store may use either the moved rows or the plain ones.

    A moved row repeats another, so it does not matter which of the two a store writes last.
    """
    kind, (m, n, k) = b.pick(F16, BF16), (b.pick(32, 64, 64, 128), b.pick(16, 32, 64), b.pick(16, 32, 64))
    axis = Axis(m, b.program_indices)
    axis.extent, depth = axis.cover - b.pick(0, 1, 8, m // 2, m - 1), k * b.pick(1, 3, 4)
    left = b.argument("x", Buffer(kind.name, axis.extent * depth, 3))
    right = b.argument("x", Buffer(kind.name, depth * n, 3))
    result = b.argument("x", Buffer("float32", axis.extent * n, 3))
    moved, total, step = b.name("t"), b.name("t"), b.name("t")
    plain, stride = axis.position(), b.number(depth)
    stored, masked = b.pick((plain, plain), (moved, plain), (moved, moved))
    ks, columns = f"({step} + tl.arange(0, {k}))", f"tl.arange(0, {n})[None, :]"
    text = f"""
        {moved} = {b.pick(indices.wrapped, indices.wrapped, indices.clamped)(b, axis)}
        {total} = tl.zeros(({m}, {n}), tl.float32)
        for {step} in range(0, {b.argument("n", depth)}, {k}):
            {total} += tl.dot(
                tl.load({left} + {moved}[:, None] * {stride} + {ks}[None, :]),
                tl.load({right} + {ks}[:, None] * {n} + {columns}),
            )
    """
    mask = f"{masked}[:, None] < {b.number(axis.extent)}"
    store = f"tl.store({result} + {stored}[:, None] * {n} + {columns}, {total}, mask={mask})"
    b.emit_lines(text, store)


def rows_wrapped_with_hint(b: Builder) -> None:
    """Inductor's hint, which is false where the columns wrap. Rows that are not aligned keep Triton from using it."""
    b.features.add(Feature.HINTS)
    kind, rows, axis = b.pick(F16, BF16, F32), b.pick(2, 8, 16), Axis(b.pick(32, 64, 128), [])
    axis.extent = axis.side - b.pick(3, 5, 11)
    array = b.argument("x", Buffer(kind.name, rows * axis.extent, 100))
    starts = f"tl.arange(0, {rows})[:, None] * {b.number(axis.extent)}"
    tile = f"tl.load({array} + {starts} + {indices.wrapped_with_hint(b, axis)}[None, :])"
    b.emit_lines(result_store(b, tile, (rows, axis.side), Buffer(kind.name, 0, 0)))


def head_in_two_parts(b: Builder) -> None:
    """As attention has it where a head is no power of two: dots of two lengths add to one accumulator."""
    kind, rows, (main, tail) = b.pick(F16, BF16), b.pick(16, 16, 32, 64), b.pick((64, 16), (32, 16), (64, 32))
    left, right = (b.argument("x", Buffer(kind.name, rows * (main + tail), 3)) for _ in range(2))
    total, starts = b.name("t"), f"tl.arange(0, {rows}) * {main + tail}"

    def factors(part: str) -> str:
        row_major = f"{left} + ({starts})[:, None] + {part}[None, :]"
        return f"tl.load({row_major}), tl.load({right} + ({starts})[None, :] + {part}[:, None])"

    first = f"{total} = tl.dot({factors(f'tl.arange(0, {main})')})"
    second = f"{total} = tl.dot({factors(f'({main} + tl.arange(0, {tail}))')}, {total})"
    b.emit_lines(first, second, result_store(b, total, (rows, rows), Buffer("float32", 0, 0)))


def padded_head(b: Builder) -> None:
    """Attention's two dots, with a head that masks cut short. Sometimes one of the masks is longer than the others."""
    b.features.add(Feature.PADDING)
    kind, (head, side) = b.pick(F16, BF16), b.pick((24, 32), (40, 64), (48, 64), (80, 128), (96, 128))
    rows, keys, trips = b.pick(16, 64, 64), b.pick(16, 32, 64), b.pick(1, 3)
    dims, queries, total, trip, scores = f"tl.arange(0, {side})", *(b.name("t") for _ in range(4))

    def mask() -> str:
        inside = f"({dims} < {b.pick(*[head] * 7, head + 8, head - 3)})[None, :]"
        return b.pick(inside, inside, f"tl.where({inside}, 1, 0).to(tl.int1)")

    def tile(count: int, start: str, length: int) -> str:
        array = b.argument("x", Buffer(kind.name, length * side, 1))
        pointers = f"{array} + ({start} + tl.arange(0, {count}))[:, None] * {side} + {dims}[None, :]"
        return f"tl.load({pointers}, mask={mask()}, other={b.pick(*[0.0] * 9, 1.0)})"

    result = own_part(b.argument("x", Buffer("float32", rows * side * math.prod(b.grid), 3)), b.grid, rows * side)
    text = f"""
        {queries}, {total} = {tile(rows, "0", rows)}, tl.zeros(({rows}, {side}), tl.float32)
        for {trip} in range({b.number(trips)}):
            {scores} = tl.dot({queries}, tl.trans({tile(keys, f"{trip} * {keys}", keys * trips)})).to({kind})
            {total} = tl.dot({scores}, {tile(keys, f"{trip} * {keys}", keys * trips)}, {total}{b.pick("", " * 2")})
        tl.store({result} + tl.arange(0, {rows})[:, None] * {side} + {dims}[None, :], {total}, mask={mask()})
    """
    b.emit_lines(text)


def loop_with_signed_step(b: Builder) -> None:
    """A sweep whose step is known only at run time, and which a test of that step may guard."""
    b.features.add(Feature.NEGATIVE_STEPS)
    side, count = b.pick(32, 128, 512), b.pick(0, 2, 5)
    step = b.pick(-1, -1, 1) * b.pick(3, 6, side)
    source = b.argument("x", Buffer("float32", count * abs(step) + side, 7, count * abs(step)))
    name, stop = b.argument("n", step), b.argument("n", count * step)
    total, trips, index = b.name("t"), b.name("t"), b.name("t")
    is_guarded = b.chance(0.5)
    text = f"""
        {total}, {trips} = tl.zeros(({side},), tl.float32), 0
        if {f"{name} > 0" if is_guarded else "True"}:
            for {index} in range(0, {stop}, {name}):
                {total} += tl.load({source} + {index} + tl.arange(0, {side}))
                {trips} += 1
    """
    later = b.pick(f"{name} // 4", f"{name} % 4", f"({name} < 0)", f"({name} >> 1)")
    law = law_store(b, f"{trips} == {0 if is_guarded and step < 0 else count}")
    result = result_store(b, f"{total} + {later}", (side,), Buffer("float32", 0, 0))
    b.emit_lines(text, law, result)


def one_hot_sweep(b: Builder) -> None:
    """As a cross entropy has it: wide labels meet narrow columns, under a mask that the loop may or may not decide."""
    rows, side, trips = b.pick(1, 2, 8), b.pick(32, 256), b.pick(1, 3)
    length, shift = trips * side - b.pick(0, 0, 1, 16), b.pick(0, 0, -5)
    given = tuple(b.random.randrange(-8, length) + b.pick(0, 0, 1 << 32, -1 << 32) for _ in range(rows))
    table = b.argument("x", Buffer("int64", rows, 0, contents=given))
    labels, total, start, columns = (b.name("t") for _ in range(4))
    is_label = f"({columns} + {shift}).to({b.pick('tl.int32', 'tl.uint32')}) {b.pick('==', '!=')} {labels}"
    text = f"""
        {labels}, {total} = tl.load({table} + tl.arange(0, {rows}))[:, None], tl.zeros(({rows}, {side}), tl.float32)
        for {start} in range(0, {length}, {side}):
            {columns} = {start} + tl.arange(0, {side})[None, :]
            {total} += tl.where({columns} < {length}, tl.where({is_label}, 1, 2), 0)
    """
    b.emit_lines(text, result_store(b, total, (rows, side), Buffer("float32", 0, 0)))


def microscaled_matmul(b: Builder) -> None:
    """All numbers are halves up to 6, and all scales are near 1, so every sum is exact."""
    (m, n), k, trips = (b.pick(16, 32, 64) for _ in range(2)), b.pick(64, 128, 256), b.pick(1, 3)
    total, trip = b.name("t"), b.name("t")

    def rows(buffer: Buffer, count: int, step: int) -> str:
        array = b.argument("x", buffer._replace(size=count * step * trips))
        starts = f"tl.arange(0, {count})[:, None] * {step * trips} + {trip} * {step}"
        return f"tl.load({array} + {starts} + tl.arange(0, {step}))"

    def operand(count: int, view: str) -> str:
        format = b.pick("e2m1", "e2m1", "e4m3")
        codes = range(256) if format == "e2m1" else (0x00, 0x30, 0x38, 0x44, 0xB8, 0xC0, 0xCC)
        stored = Buffer("uint8", 0, 0, contents=tuple(b.random.choices(codes, k=61)))
        exponents = Buffer("uint8", 0, 0, contents=tuple(b.random.choices((126, 127, 128), k=13)))
        scales = rows(exponents, count, k // 32) if b.chance(0.8) else None
        return f"{rows(stored, count, k // 2 if format == 'e2m1' else k)}{view}, {scales}, '{format}'"

    text = f"""
        {total} = tl.zeros(({m}, {n}), tl.float32)
        for {trip} in range({b.number(trips)}):
            {total} = tl.dot_scaled({operand(m, "")}, {operand(n, ".T")}, {total})
    """
    b.emit_lines(text, result_store(b, total, (m, n), Buffer("float32", 0, 0)))


def long_row(b: Builder) -> None:
    """A row that is too long for the registers of a few warps."""
    side = 8192 * b.warps
    length = b.pick(side, side - 16, side // 2 + 5)
    array, row = b.argument("x", Buffer("float32", length * math.prod(b.grid), 100)), b.name("t")
    pointers = f"{own_part(array, b.grid, length)} + tl.arange(0, {side})"
    mask = f"tl.arange(0, {side}) < {b.number(length)}"
    load = f"{row} = tl.load({pointers}, mask={mask}, other=0.0)"
    b.emit_lines(load, f"tl.store({pointers}, {row} - tl.max({row}), mask={mask})")


def count_threads(b: Builder) -> None:
    """Inline PTX finds as many threads as the launch asked for."""
    b.features.add(Feature.ASSEMBLY)
    seen, threads = b.name("t"), 32 * b.warps
    tally = own_part(b.argument("x", Buffer("int32", math.prod(b.grid), 0, is_scratch=True)), b.grid, 1)
    by_register = f"""
        if PTX:
            {seen} = tl.inline_asm_elementwise("mov.u32 $0, %ntid.x;", "=r", [], tl.int32, True, 1)
    """
    by_effect = f"""
        if PTX:
            text: tl.constexpr = "red.global.add.u32 [$1], 1; mov.u32 $0, 0;"
            tl.inline_asm_elementwise(text, "=r,l", [{tally}], tl.int32, False, 1)
            tl.debug_barrier()
            {seen} = tl.load({tally}, volatile=True)
    """
    b.emit_lines(f"{seen} = row * 0 + {threads}", b.pick(by_register, by_effect), law_store(b, f"{seen} == {threads}"))
