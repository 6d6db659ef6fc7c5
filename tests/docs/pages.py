"""The manual, parsed."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page, kind):
    return [child for token in _tokens(page) for child in token.children or () if child.type == kind]


def blocks(*languages):
    return [
        Block(page, token.map[0] + 1, token.info, token.content)
        for page in PAGES
        for token in _tokens(page)
        if token.type == "fence" and token.info in languages
    ]


def block(page, text):
    """The one block of a page that holds the text."""
    [found] = [each for each in blocks("python", "sh", "") if each.page == page and text in each.code]
    return found


def spans(page):
    """All that stands between backticks."""
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    return [link.attrs["href"] for link in _inline(page, "link_open")] + [
        image.attrs["src"] for image in _inline(page, "image")
    ]


def anchors(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    headings = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
