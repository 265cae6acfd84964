"""A report as one page that needs nothing beside it. The template escapes all that it is given."""

from __future__ import annotations

import re

import jinja2

from treadle.compare import wording
from treadle.compare.report import Report
from treadle.errors import TreadleError

_TITLE = re.compile(rb"\A\s*<!doctype html>[^\0]{,200}<title>treadle compare</title>", re.IGNORECASE)


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("treadle.compare", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    longest = max((max(kernel.treadle_us or 0, kernel.triton_us or 0) for kernel in report.kernels), default=0)
    return environment.get_template("page.html").render(report=report, wording=wording, longest=longest)


def replacing(page: str, old: bytes) -> bytes:
    """The content of a file that holds `old`, once `page` is saved in it."""
    if old.strip() and not _TITLE.search(old):
        raise TreadleError("it is no page of `treadle compare`: name another file, or delete this one")
    return page.encode(errors="replace")
