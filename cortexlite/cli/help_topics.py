"""cortexlite help: a section of the troubleshooting page, which errors point to."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from cortexlite.ipc.errors import Topic

_PACKAGE = Path(__file__).parent.parent
_TOPIC_ROW = re.compile(r"^\| \[(.+)\]\(#.+\) \| `(\w+)` \|$", re.MULTILINE)


def help_with(
    topic: Annotated[Topic | None, typer.Argument(help="Default: list them.")] = None,
) -> None:
    """Say what to do when something goes wrong."""
    page = _page().read_text("utf-8")
    headings = {name: heading for heading, name in _TOPIC_ROW.findall(page)}
    if topic is None:
        for name, heading in headings.items():
            print(f"cortexlite help {name:10}{heading}")
        print("\n'cortexlite --help' lists the commands.")
        return
    (section,) = (part for part in page.split("\n## ") if part.startswith(headings[topic]))
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(f"## {section}"))
    else:
        print(section.rstrip())


def _page() -> Path:
    packaged = _PACKAGE / "troubleshooting.md"  # in a checkout it lies with the other docs
    return packaged if packaged.exists() else _PACKAGE.parent / "docs/troubleshooting.md"
