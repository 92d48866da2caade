"""cortexlite help: a section of the troubleshooting page, which errors point to."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperGroup

from cortexlite.ipc.errors import InvalidInput

_PACKAGE = Path(__file__).parent.parent
_TOPIC_ROW = re.compile(r"^\| \[(.+)\]\(#.+\) \| `(\w+)` \|$", re.MULTILINE)


def help_with(
    context: typer.Context,
    topic: Annotated[
        str | None, typer.Argument(help="A topic or a command. Default: list the topics.")
    ] = None,
) -> None:
    """Say what to do when something goes wrong."""
    page = _page().read_text("utf-8")
    headings = {name: heading for heading, name in _TOPIC_ROW.findall(page)}
    if topic is None:
        for name, heading in headings.items():
            print(f"cortexlite help {name:10}{heading}")
        print("\n'cortexlite --help' lists the commands.")
        return
    if topic not in headings:
        _print_command(context, topic, list(headings))
        return
    (section,) = (part for part in page.split("\n## ") if part.startswith(headings[topic]))
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(f"## {section}"))
    else:
        print(section.rstrip())


def _print_command(context: typer.Context, name: str, topics: list[str]) -> None:
    root = context.find_root()
    assert isinstance(root.command, TyperGroup)
    if not (command := root.command.get_command(root, name)):
        raise InvalidInput(f"{name!r} is no command, and the topics are {', '.join(topics)}.")
    print(command.get_help(command.make_context(name, [], root, resilient_parsing=True)))


def _page() -> Path:
    packaged = _PACKAGE / "troubleshooting.md"  # in a checkout it lies with the other docs
    return packaged if packaged.exists() else _PACKAGE.parent / "docs/troubleshooting.md"
