"""Reads a models.toml into a table for each model. A mistake costs only the entry that it is in."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, did_you_mean

VERSION = 1
Table = dict[str, Any]

_Lines = list[tuple[int, str]]  # each with its number in the file
# An entry's first line, even a mistyped one. Group 1 is the name, with any quotes.
_HEADING = re.compile(r"""\s*\[+\s*models?\b[\s.]*("[^"]*"|'[^']*'|[^.\]]*)""", re.IGNORECASE)


@dataclass
class CatalogFile:
    tables: dict[str, Table] = field(default_factory=dict)
    mistakes: dict[str, str] = field(default_factory=dict)  # by name, for entries with no table


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > limits.CATALOG_BYTES:
            raise InvalidInput(f"{path} is larger than {limits.CATALOG_BYTES} bytes. Shorten it.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse(path: Path, text: str) -> CatalogFile:
    """Raises only for a mistake that leaves every entry in doubt."""
    found = CatalogFile()
    lines = list(enumerate(text.split("\n"), 1))
    try:
        documents = [_document(path, lines)]
    except InvalidInput:
        opening, entries = _sections(lines)
        documents = [_document(path, opening)]
        for name, section in entries.items():
            try:
                documents.append(_document(path, section))
            except InvalidInput as error:
                found.mistakes[name] = error.message
    for part in documents:
        _collect(path, part, found)
    return found


def document(path: Path, text: str) -> Table:
    """The whole file's TOML. Raises for any mistake in that."""
    return _document(path, list(enumerate(text.split("\n"), 1)))


def heading_of(line: str) -> str | None:
    """The name of the entry that this line opens, if it opens one."""
    if heading := _HEADING.match(line):
        return heading[1].strip().strip("\"'“”‘’") or line.strip()
    return None


def unknown_key(key: str, valid: Iterable[str], hint: str = "") -> str:
    near = hint or did_you_mean(key, valid)
    return f"has the unknown key '{key}'.{near} The keys are: {', '.join(valid)}."


def _sections(lines: _Lines) -> tuple[_Lines, dict[str, _Lines]]:
    """The lines before the first entry, and each entry's, in a file that TOML refuses whole."""
    opening: _Lines = []
    entries: dict[str, _Lines] = {}
    section = opening
    for number, line in lines:
        if name := heading_of(line):
            section = entries.setdefault(name, [])
        section.append((number, line))
    return opening, entries


def _document(path: Path, lines: _Lines) -> Table:
    text = "\n".join(line for _, line in lines)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error)
    hint = " Put a Windows path in 'single quotes'." if "\\" in text else ""
    hint += " Use straight quotes, not curly ones." if set(text) & set("“”‘’") else ""
    if at := re.search(r"at line (\d+)", reason):
        number, line = lines[int(at[1]) - 1]
        reason = reason.replace(at[0], f"at line {number}")
        hint += f" The line is {line[:200]!a}."  # in ASCII, which shows invisible characters
    raise InvalidInput(f"{path} is not valid TOML: {reason}.{hint}")


def _collect(path: Path, document: Table, found: CatalogFile) -> None:
    if (version := document.pop("version", VERSION)) != VERSION:
        raise InvalidInput(
            f"{path} has version {version!r}, and this cortexlite reads version = {VERSION}."
        )
    models = document.pop("models", {})
    if not isinstance(models, dict):
        raise InvalidInput(f"{path}: write each model as a table, [models.NAME].")
    for key, value in document.items():
        # With [model.coder], the entry that is lost is coder.
        inner = value.items() if isinstance(value, dict) else ()
        for name in [name for name, table in inner if isinstance(table, dict)] or [key]:
            found.mistakes[name] = (
                f"{path}: the top level {unknown_key(key, ('version', 'models'))}"
            )
    for name, table in models.items():
        if not isinstance(table, dict):
            found.mistakes[name] = f"{path}: write each model as a table, [models.{name}]."
        elif name not in found.mistakes:
            found.tables[name] = table
