"""A report as one page that needs nothing beside it. The template escapes all that it is given."""

from __future__ import annotations

from functools import partial

from treadle.compare import wording
from treadle.compare.report import Report
from treadle.support import pages

replacing = partial(pages.replacing, "compare")


def render(report: Report) -> str:
    environment = pages.templates_in("treadle.compare")
    longest = max((max(kernel.treadle_us or 0, kernel.triton_us or 0) for kernel in report.kernels), default=0)
    return environment.get_template("page.html").render(report=report, wording=wording, longest=longest)
