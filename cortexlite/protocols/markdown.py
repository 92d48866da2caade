"""Parses a model's Markdown for the page, into a tree that can hold no HTML and load nothing."""

import re
from functools import cache
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from cortexlite.ipc import limits

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_CELLS = 20_000  # past this, a reply's tables stay as they were written
_FOLLOWABLE = re.compile(r"https?://|mailto:", re.IGNORECASE)


class MarkdownRequest(Struct):
    text: Annotated[str, Meta(max_length=limits.MARKDOWN_CHARS)]


class Element(Struct, omit_defaults=True):
    tag: str
    children: "list[Element | str]" = []
    href: str | None = None  # of a link
    start: int | None = None  # of a numbered list
    align: str | None = None  # of a table's cell
    language: str | None = None  # of a block of code


def parse(text: str) -> Element:
    return Element("div", _tree(_parser(tables=_most_cells(text) <= _CELLS).parse(text)))


def _most_cells(text: str) -> int:
    """A short row is filled up to its table's width, so a small text can make very many."""
    cells = columns = 0
    for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n"):
        columns = max(columns, line.count("|")) if line.strip(" \t") else 0
        cells += columns
    return cells


@cache
def _parser(*, tables: bool) -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # A reference would repeat its address at each use.
    parser = MarkdownIt("commonmark", {"html": False}).enable("strikethrough").disable("reference")
    return parser.enable("table") if tables else parser


def _tree(tokens: "list[Token]") -> list[Element | str]:
    open_elements = [Element("div")]
    for token in (token for token in tokens if not token.hidden):  # a tight list's paragraphs
        children = open_elements[-1].children
        if token.nesting > 0:
            element = _opened(token)
            if len(open_elements) < limits.MARKDOWN_DEPTH:
                children.append(element)
            else:  # its content joins that of the element around it
                element = open_elements[-1]
            open_elements.append(element)
        elif token.nesting < 0:
            open_elements.pop()
        else:
            children += _whole(token)
    return open_elements[0].children


def _opened(token: "Token") -> Element:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    start, style = token.attrs.get("start"), str(token.attrs.get("style", ""))
    return Element(
        token.tag,
        start=None if start is None else int(start),
        align=style.removeprefix("text-align:") or None,
    )


def _whole(token: "Token") -> list[Element | str]:
    match token.type:
        case "inline":
            return _tree(token.children or [])
        case "fence" | "code_block":
            language = next(iter(token.info.split()), None)
            return [Element("pre", [token.content.removesuffix("\n")], language=language)]
        case "code_inline":
            return [Element("code", [token.content])]
        case "softbreak" | "hardbreak":  # models break a line where they mean to
            return ["\n"]
        case "hr":
            return [Element("hr")]
        case "image":
            link = _link(str(token.attrs["src"]))
            link.children = [f"[Image: {token.content}]" if token.content else "[Image]"]
            return [link]
    return [token.content] if token.content else []


def _link(address: str) -> Element:
    return Element("a", href=address) if _FOLLOWABLE.match(address) else Element("span")
