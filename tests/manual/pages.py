"""The manual's pages, taken apart into their code, commands, links and headings."""

import re
import shlex
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt

from scripts.doc_tables import PAGES

# The only reasons why code is not run. One stands in a comment: on a line of its own for the
# whole block, or after a command for that command. CI has one environment with PyTorch.
LACKING = "a GPU|a cluster" if find_spec("torch") else "a GPU|a cluster|PyTorch"
NEEDS = rf"# .*\b[Nn]eeds ({LACKING})\b"
EXITS = r"# exits (\d+)$"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Command(NamedTuple):
    text: str
    excused: bool

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def status(self):
        found = re.search(EXITS, self.text)
        return int(found[1]) if found else 0


class Block(NamedTuple):
    """The reader saves it as `file`, if its fence reads ```LANGUAGE file=NAME."""

    language: str
    file: str
    text: str

    @property
    def excused(self):
        return bool(re.search(f"^{NEEDS}", self.text, re.MULTILINE))

    @property
    def commands(self):
        lines = self.text.replace("\\\n", "").splitlines() if self.language == "sh" else []
        return [
            Command(line, self.excused or bool(re.search(NEEDS, line)))
            for line in lines
            if line.strip() and not line.startswith("#")
        ]


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def _inline(page, *kinds):
    return [x for token in _tokens(page) for x in token.children or () if x.type in kinds]


def blocks_of(page):
    fences = (token for token in _tokens(page) if token.type in ("fence", "code_block"))
    return [Block(*fence.info.partition(" file=")[::2], fence.content) for fence in fences]


def commands_of(page):
    return [command for block in blocks_of(page) for command in block.commands]


def spans_of(page):
    """The code within its sentences and tables."""
    return [span.content for span in _inline(page, "code_inline")]


def links_of(page):
    return [x.attrGet("href") or x.attrGet("src") for x in _inline(page, "link_open", "image")]


def anchors_of(page):
    """As GitHub spells them."""
    tokens = _tokens(page)
    titles = (tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
