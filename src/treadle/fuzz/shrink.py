"""Makes a failing kernel smaller, for as long as it fails in the same way. Every step keeps it well-typed and exact."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from treadle.fuzz.kernel import BOOL, I32, NOT_A_NUMBER, Buffer, RandomKernel, Statement, Value, names_in
from treadle.fuzz.windows import offsets, own_part

Block = tuple[Statement, ...]


def shrink(kernel: RandomKernel, still_fails: Callable[[RandomKernel], bool], tries: int = 150) -> RandomKernel:
    tried = {kernel.script()}
    position = 0  # after a success, go on from the same place: what came before has just been tried
    while len(tried) <= tries:
        candidates = list(_candidates(kernel))
        for at in [*range(position, len(candidates)), *range(min(position, len(candidates)))]:
            script = candidates[at].script()
            if script not in tried and len(tried) <= tries:
                tried.add(script)
                if still_fails(candidates[at]):
                    kernel, position = candidates[at], at
                    break
        else:
            break
    return kernel


def _candidates(kernel: RandomKernel) -> Iterator[RandomKernel]:
    launch = kernel.launch
    arguments = dict(launch.arguments)

    def array(prefix: str, value: Value, size: int) -> str:
        name = prefix + value.text[1:]
        kind = I32 if value.kind == BOOL else value.kind
        arguments[name] = Buffer(kind.name, size, min(value.bound, 7))
        return name

    def plain_store(value: Value) -> Statement:
        place = own_part(array("o", value, value.size * math.prod(launch.grid)), launch.grid, value.size)
        return Statement(f"tl.store({place} + {offsets(value.shape)}, {value})")

    def plain_load(value: Value) -> Statement:
        text = f"{value} = tl.load({array('y', value, value.size)} + {offsets(value.shape)})"
        return Statement(f"{text} > 0" if value.kind == BOOL else text, (value,))

    def variants(block: Block) -> Iterator[Block]:
        for at, statement in reversed(list(enumerate(block))):
            before, after = block[:at], block[at + 1 :]
            yield *before, *after
            for value in _numbers(statement):
                if len(names_in(statement.text)) > 2:
                    yield *before, plain_load(value), *after
            for part in ("body", "orelse"):
                for inner in variants(getattr(statement, part) or ()):
                    yield *before, statement._replace(**{part: inner}), *after  # type: ignore[arg-type]

    stores = [at for at, statement in enumerate(kernel.body) if not statement.defines and statement.body is None]
    computing = tuple(statement for at, statement in enumerate(kernel.body) if at not in stores)
    values = [value for statement in kernel.body for value in _numbers(statement)]
    size = _size(kernel.body)
    # First, whether one early value is wrong already; then one statement at a time.
    early = (_tidied((*computing, plain_store(value))) for value in values)
    for body in [*(body for body in early if _size(body) < size), *map(_tidied, variants(kernel.body))]:
        yield replace(kernel, body=body, launch=launch._replace(arguments=arguments))
    for name in launch.options:
        others = {other: value for other, value in launch.options.items() if other != name}
        plain = {"num_stages": 1} if name == "num_stages" else {}  # for the rest, the default is plain
        yield replace(kernel, launch=launch._replace(options=others | plain))
    yield replace(kernel, launch=launch._replace(other_plan=None))


def _numbers(statement: Statement) -> list[Value]:
    """What it defines, but for pointers and descriptors."""
    return [value for value in statement.defines if value.bound != NOT_A_NUMBER]


def _walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        yield from _walk((statement.body or ()) + statement.orelse)


def _size(block: Block) -> int:
    return sum(1 for _ in _walk(block))


def _assigned(statement: Statement) -> set[str]:
    """The variables that it defines or updates."""
    return {value.text for value in statement.defines} or set(re.findall(r"^v\d+(?= = )", statement.text))


def _tidied(block: Block) -> Block:
    """Without the statements that use what is gone, and those whose values nothing uses."""
    statements = list(_walk(block))
    defined = {value.text for statement in statements for value in statement.defines}
    used = {name for statement in statements for name in set(names_in(statement.text)) - _assigned(statement)}

    def stays(statement: Statement) -> bool:
        variables = {name for name in names_in(statement.text) if name[0] in "vpd"}
        if statement.body is not None:
            return variables <= defined and bool(statement.body or statement.orelse)
        return variables <= defined and _assigned(statement) <= used

    def filtered(block: Block) -> Block:
        return tuple(s._replace(body=s.body and filtered(s.body), orelse=filtered(s.orelse)) for s in block if stays(s))

    smaller = filtered(block)
    return block if _size(smaller) == len(statements) else _tidied(smaller)
