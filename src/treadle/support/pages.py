"""What the commands' HTML pages have in common."""

from __future__ import annotations

import re

import jinja2

from treadle.errors import TreadleError


def templates_in(package: str) -> jinja2.Environment:
    """They escape all that they are given."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def replacing(command: str, page: str, old: bytes) -> bytes:
    """The content of a file that holds `old`, once a page of this command is saved in it."""
    start = rf"\s*<!doctype html>[^\0]{{,200}}<title>([^<]* )?treadle {command}</title>"
    if old.strip() and not re.match(start.encode(), old, re.IGNORECASE):
        raise TreadleError(f"it is no page of `treadle {command}`: name another file, or delete this one")
    return page.encode(errors="replace")  # a path may have bytes that are no UTF-8
