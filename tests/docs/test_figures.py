"""Each table of measured figures is made from committed results, by benchmarks/figures.py."""

import re
import runpy

import pytest
from pages import PAGES, ROOT

FIGURES = runpy.run_path(str(ROOT / "benchmarks/figures.py"))
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@every_page
def test_the_tables_match_the_results(page):
    text = page.read_text("utf-8")
    assert text == FIGURES["with_figures"](text), "run benchmarks/figures.py"


@every_page
def test_no_table_of_figures_is_typed_by_hand(page):
    typed = FIGURES["MARKED_TABLE"].sub("", page.read_text("utf-8"))
    assert not re.findall(r"^\|.*\| \d+\.\d+(?:x| m?s| MB)? \|.*", typed, re.M)
