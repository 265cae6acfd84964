"""Draws the loops of attention and of recurrences, with many trips and with indices near the ends of their types."""

from __future__ import annotations

from treadle.fuzz.builder import Builder
from treadle.fuzz.extremes import result_store
from treadle.fuzz.kernel import BF16, F16, Buffer, Feature


def masked_scores(b: Builder) -> None:
    """A `where` on a dot, whose mask keeps some tiles whole, cuts others, and may wrap inside one."""
    b.features.add(Feature.MASKED_SCORES)
    kind, rows, keys, trips = b.pick(F16, BF16), b.pick(64, 64, 128), b.pick(64, 128), b.pick(1, 3, 4)
    total, trip, queries, positions, columns = (b.name("t") for _ in range(5))
    origin, wide = b.pick(0, 0, -100, 2**31 - 100, -(2**31) + 30), b.pick("", "", ".to(tl.int64)")

    def tile(count: int, start: str, length: int) -> str:
        array = b.argument("x", Buffer(kind.name, length * 16, 2))
        return f"tl.load({array} + ({start} + tl.arange(0, {count}))[:, None] * 16 + tl.arange(0, 16)[None, :])"

    def near(distance: int) -> str:
        return b.argument("n", (origin + distance + 2**31) % 2**32 - 2**31)

    reach = b.pick(0, keys - 1, keys, keys + 1, trips * keys)
    tests = [
        f"({columns}[None, :] {b.pick('<', '<=')} {positions}[:, None])",
        f"({positions}[:, None] - {columns}[None, :] < {b.number(reach + rows)})",
        f"({near(b.pick(keys, 2 * keys - 1, trips * keys))} {b.pick('>', '>=')} {columns})[None, :]",
        f"tl.where({positions} < {near(reach + rows - b.pick(0, 1))}, 1, 0).to(tl.int1)[:, None]",
    ]
    text = f"""
        {queries}, {total} = {tile(rows, "0", rows)}, tl.zeros(({rows}, {keys}), tl.float32)
        {positions} = ({near(reach)} + tl.arange(0, {rows}) // {b.pick(1, 1, 4)}){wide}
        for {trip} in range({b.number(trips)}):
            {columns} = ({b.number(origin)} + {trip} * {keys} + tl.arange(0, {keys})){wide}
            {total} += tl.where(
                {" & ".join(b.random.sample(tests, b.pick(1, 2, 3)))},
                tl.dot({queries}, tl.trans({tile(keys, f"{trip} * {keys}", keys * trips)})),
                -100.0,
            )
    """
    b.emit_lines(text, result_store(b, total, (rows, keys), Buffer("float32", 0, 0)))


def recurrence(b: Builder) -> None:
    """A state that each trip updates from what it loads, perhaps through a table and under a branch."""
    side, trips = b.pick(1, 32, 64, 256), b.pick(0, 1, 6, 11, 16, 23, 39)
    state, trip, at = b.name("t"), b.name("t"), f"tl.arange(0, {side})"
    terms = b.argument("x", Buffer("int32", (trips + 1) * side, 100))
    order = tuple(b.random.randrange(trips + 1) for _ in range(trips + 1))
    row = b.pick(trip, f"tl.load({b.argument('x', Buffer('int32', trips + 1, 0, contents=order))} + {trip})")
    term = f"tl.load({terms} + {row} * {side} + {at})"
    text = f"""
        {state} = {at}
        for {trip} in range({b.number(trips)} - {b.pick("0", "row")}):
            if {b.pick("True", "True", f"{trip} % 3 != {b.number(1)}")}:
                {state} = {state} * 3 + {b.pick(term, f"tl.sum({term})", f"{term} + tl.max({state})")}
    """
    b.emit_lines(text, result_store(b, state, (side,), Buffer("int32", 0, 0)))
