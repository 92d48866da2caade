"""Adds, replaces or removes one entry of the home's models.toml, and keeps every other line."""

import codecs
import os
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from cortexlite.home import commit, home, writing
from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.models import catalog_file
from cortexlite.models.catalog_file import VERSION, Table, heading_of, read_text


def own_file() -> Path:
    return home() / "models.toml"


def current_text() -> str:
    return read_text(own_file()) if own_file().exists() else ""


def edited(text: str, name: str, table: Table | None) -> str:
    """The text with this table as the entry `name`, or without that entry."""
    import tomlkit

    text = text if text.strip() else f"version = {VERSION}\n"
    expected = catalog_file.document(own_file(), text)
    models = expected.setdefault("models", {})
    entry = _written(name, table) if table else ""
    if name in models:
        document: Any = tomlkit.parse(text)
        _empty(document["models"][name])
        lines = document.as_string().split("\n")
        headings = [n for n, line in enumerate(lines) if heading_of(line) == name]
        for n in reversed(headings):
            lines[n : n + 1] = [entry.rstrip("\n")] if table and n == headings[0] else []
        text = "\n".join(lines).rstrip("\n") + "\n"
        del models[name]
    else:
        text = text.rstrip("\n") + f"\n\n{entry}"
    if table:
        models[name] = table
    if len(text.encode()) > limits.CATALOG_BYTES:
        raise InvalidInput(f"{own_file()} would be larger than {limits.CATALOG_BYTES} bytes.")
    with suppress(tomllib.TOMLDecodeError):
        if {"models": {}} | tomllib.loads(text) == expected:
            return text
    raise InvalidInput(
        f"{own_file()} cannot be edited safely. Write each model there as a table, [models.NAME]."
    )


def save(name: str, table: Table | None) -> None:
    """The file keeps its line endings, byte-order mark and permissions. A link stays a link."""
    path = Path(os.path.realpath(own_file()))
    with writing(own_file()):
        before = path.read_bytes() if path.exists() else b""
        text = edited(current_text(), name, table)
        draft = path.with_suffix(".part")
        encoding = "utf-8-sig" if before.startswith(codecs.BOM_UTF8) else "utf-8"
        draft.write_text(text, encoding, newline="\r\n" if b"\r\n" in before else "\n")
        if path.exists():
            shutil.copymode(path, draft)
        commit(draft, path)


def _written(name: str, table: Table) -> str:
    import tomlkit

    entry = tomlkit.table()
    for key, value in table.items():
        if isinstance(value, dict):
            entry[key] = inline = tomlkit.inline_table()
            inline.update(value)
        else:
            entry[key] = value
    return tomlkit.dumps({"models": {name: entry}})


def _empty(table: Any) -> None:
    """Delete its keys, and leave its headings and comments, which may be about the next entry."""
    from tomlkit.items import Table as Section

    for key, value in list(table.items()):
        if isinstance(value, Section) and not value.is_super_table():
            _empty(value)
        else:
            del table[key]
