"""Reads the blocks and commands out of the README and docs/.

A comment on the lines just before a block, which readers do not see, says how it is tested:

    <!-- not run: REASON -->    It needs a GPU, another tool or minutes. A file that REASON names need not exist.
    <!-- given:                 This Python runs first, to define the names that the block uses.
    CODE
    -->
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^(?:<!-- (not run|given):((?:(?!-->).)*)-->\n+)?```(\w*)\n(.*?)^```$", re.S | re.M)


@dataclass
class Block:
    language: str
    text: str
    excuse: str  # why it is not run
    given: str

    @property
    def commands(self):
        """Of a shell block, or those after `$ ` in one that shows output."""
        lines = self.text.replace("\\\n", "").splitlines()
        if self.language == "text":
            return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        return lines if self.language == "sh" else []

    @property
    def output(self):
        """The lines that the page's commands are said to print."""
        lines = self.text.splitlines() if self.language == "text" else []
        return [line for line in lines if not line.startswith("$ ") and line.strip() != "..."]


def blocks_of(page):
    found = _BLOCK.findall(page.read_text("utf-8"))
    return [
        Block(language, text, note if kind == "not run" else "", note if kind == "given" else "")
        for kind, note, language, text in found
    ]


def prose_of(page):
    return _BLOCK.sub("", page.read_text("utf-8"))


def inline_commands(page):
    quoted = re.findall(r"`([^`]+)`", prose_of(page))
    return [text for text in quoted if re.match(r"(\w+=\S+\s)*(python|pytest|treadle|make|pip)\s", text)]


def words_of(command):
    """The first program on a line, with its arguments: no variables, comment, redirection or pipe."""
    words = shlex.split(command, comments=True)
    while words and re.match(r"\w+=", words[0]):
        del words[0]
    return words[: next((at for at, word in enumerate(words) if word in (">", "|", "||", "&&")), None)]
