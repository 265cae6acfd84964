"""A report as one page that needs nothing beside it. The template escapes all that it is given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count, groupby

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from treadle.explain import wording
from treadle.explain.model import Kernel, Line, Place, Source, Strip
from treadle.explain.timeline import timeline
from treadle.support import pages

replacing = partial(pages.replacing, "explain")


def render(kernels: Sequence[Kernel]) -> str:
    environment = pages.templates_in("treadle.explain")
    numbers: dict[Place | None, int] = defaultdict(count().__next__)
    environment.filters["at"] = lambda at: Markup(' data-at="{}"').format(numbers[at]) if at else ""
    environment.filters["percent"] = lambda share: f"{share * 100:.3f}%"
    page = environment.get_template("page.html").render(
        kernels=kernels,
        wording=wording,
        timeline=timeline,
        highlighted=_highlighted,
        runs=_runs,
        same_runs=wording.runs_of,
    )
    return page.encode(errors="replace").decode()  # a path may have bytes that are no UTF-8


def _highlighted(source: Source) -> list[tuple[Place, Markup]]:
    html = highlight("\n".join(source.lines), get_lexer_by_name("python", stripnl=False), HtmlFormatter(nowrap=True))
    numbered = enumerate(html.split("\n")[: len(source.lines)], source.at.line)
    return [(Place(source.at.file, number), Markup(line)) for number, line in numbered]  # Pygments has escaped it


def _runs(kernel: Kernel, strip: Strip) -> list[tuple[Line, int]]:
    """A strip's instructions; neighbours of one kind and from one source line as one."""
    lines = (line for line in kernel.assembly[strip.first : strip.last + 1] if line.kind)
    runs = (list(run) for _, run in groupby(lines, lambda line: (line.kind, line.at)))
    return [(run[0], len(run)) for run in runs]
