"""Draws what the language has beyond Triton's: slices, lists and jumps. `Builder.extent` draws the odd extents."""

from __future__ import annotations

from treadle.fuzz.builder import Builder
from treadle.fuzz.kernel import Feature, Statement, Value

_JUMPS = {"break": Feature.BREAK, "continue": Feature.CONTINUE, "return": Feature.RETURN_IN_LOOP}


def draw_jumps(b: Builder) -> list[str]:
    """The keywords of one loop."""
    count = b.pick(0, 1, 1, 1, 2) if b.is_extended else 0
    return [b.pick("break", "break", "break", "continue", "continue", "continue", "return") for _ in range(count)]


def jump(b: Builder, keyword: str, condition: str) -> None:
    b.features.add(_JUMPS[keyword])
    b.emit(Statement(f"if {condition}:\n    {keyword}"))


def draw_slice(b: Builder, extent: int) -> slice:
    count = max(extent // b.pick(1, 2, 2, 4, 8), 1)
    aligned, anywhere = count * b.random.randrange(extent // count), b.random.randrange(extent)
    start = b.pick(aligned, aligned, anywhere)
    return b.pick(slice(start, start + count), slice(start, start + count), slice(start, None, b.pick(2, 4, 3, -1)))


def spelled(part: slice) -> str:
    return ":".join("" if bound is None else str(bound) for bound in (part.start, part.stop, part.step))


def sliced(b: Builder, x: Value) -> Value:
    b.features.add(Feature.SLICES)
    entries, shape = [], []
    for extent in x.shape:
        if b.chance(0.2):
            entries.append(str(b.random.randrange(-extent, extent)))
            continue
        part = draw_slice(b, extent) if b.chance(0.7) else slice(None)
        entries.append(spelled(part))
        shape.append(len(range(extent)[part]))
    return x._replace(text=f"{x}[{', '.join(entries)}]", shape=tuple(shape))


def through_a_list(b: Builder, x: Value, y: Value) -> Value:
    """One of two tiles of one type, by way of a list that a run-time loop or branch rotates."""
    b.features.add(Feature.LISTS)
    kept, index, count = b.name("t"), b.name("t"), b.pick(2, 3)
    chosen = x._replace(text=b.name("v"), bound=max(x.bound, y.bound))
    header = b.pick(f"for _ in range({b.number(b.pick(1, 2))} + row):", "if row == 0:")
    text = f"""
        {kept} = []
        for {index} in tl.static_range({count}):
            {kept}.append({y} if {index} else {x})
        {header}
            for {index} in tl.static_range({count - 1}):
                {kept}[{index}], {kept}[-1] = {kept}[-1], {kept}[{index}]
        {chosen} = {kept}[{b.random.randrange(count)}]
    """
    b.emit_lines(text, defines=(chosen,))
    return chosen
