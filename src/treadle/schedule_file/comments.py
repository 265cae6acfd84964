"""The comments in an entry of a schedule file, by what they stand at, so that the entry's next version can have them.

    # try 5 again         above ("plan", "depth")
    depth = 4  # fastest  beside ("plan", "depth")

Loops and ops go by their names and not by their positions, so a comment follows an op that moves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tomlkit.items import AbstractTable, AoT, Array, Comment, Item, Table, Whitespace

from treadle.abi.wishes import Name, Wishes

Place = tuple[str | Name, ...]
Keys = tuple[Any, ...]  # that lead to an item: names in tables, and positions in lists


class Comments:
    """Each comment is handed out once."""

    def __init__(self) -> None:
        self._above: dict[Place, list[str]] = defaultdict(list)
        self._beside: dict[Place, str] = {}
        self.ending: list[str] = []  # the last lines, blank ones too: they are about the entry that follows

    @staticmethod
    def of(table: Item, entry: Wishes) -> Comments:
        """`entry` is what `table` says."""
        comments = Comments()
        waiting: list[str] = []
        for keys, text in walk(table):
            if keys is None:
                waiting.append(text)
                continue
            place = _place(keys, entry)
            comments._above[place] += filter(None, waiting)
            waiting = []
            if text and place in comments._beside:
                comments._above[place].append(text)
            elif text:
                comments._beside[place] = text
        comments.ending = waiting
        return comments

    def above(self, place: Place) -> list[str]:
        return self._above.pop(place, [])

    def beside(self, place: Place) -> str:
        return self._beside.pop(place, "")

    def homeless(self) -> list[str]:
        """Those that nobody has asked for, because what they stood at is gone."""
        found = []
        for place in list(self._above):
            found += self.above(place)
            if text := self.beside(place):
                found.append(text)
        return found


def walk(item: Item, keys: Keys = ()) -> Iterator[tuple[Keys | None, str]]:
    """In the file's order, each item's keys with the comment beside it. A comment or a blank line alone has no keys."""
    if isinstance(item, AoT):
        for position, table in enumerate(item.body):
            yield from walk(table, (*keys, position))
        return
    if not (isinstance(item, Table) and item.is_super_table()):
        yield keys, item.trivia.comment
    if isinstance(item, Array):
        yield from _walk_array(item, keys)
    elif isinstance(item, AbstractTable):
        for key, inner in item.value.body:
            if key is not None:
                yield from walk(inner, (*keys, key.key))
            elif isinstance(inner, Comment):
                yield None, inner.trivia.comment
            elif isinstance(inner, Whitespace) and "\n" in inner.s:
                yield None, ""


def _walk_array(array: Array, keys: Keys) -> Iterator[tuple[Keys | None, str]]:
    position, on_its_line = -1, False
    for inner in array._iter_items():  # tomlkit has no public way to the comments in a list
        if isinstance(inner, Comment):
            yield (*keys, position) if on_its_line else None, inner.trivia.comment
        elif isinstance(inner, Whitespace):
            on_its_line = on_its_line and "\n" not in inner.s
        elif inner.as_string():
            position, on_its_line = position + 1, True
            yield from walk(inner, (*keys, position))


def _place(keys: Keys, entry: Wishes) -> Place:
    match keys:
        case ["loop", int(loop), "ops", int(op), *_]:
            return entry.loops[loop].name, entry.loops[loop].rows[op].name
        case ["loop", int(loop), *rest]:
            return entry.loops[loop].name, *rest
        case ["when" | "widths" | "cautious" as key, *_]:  # which are written on one line
            return (key,)
        case ["lock", key, *_]:
            return "lock", key
    return keys
