"""Stores the terminal's chats, for /save and /load."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from cortexlite.home import commit, home, is_reserved, read_json, writing
from cortexlite.ipc.errors import InvalidInput

VERSION = 1


class SavedChat(msgspec.Struct):
    version: int
    model: str = ""
    system: str | None = None
    settings: dict[str, Any] = {}
    messages: list[dict[str, Any]] = []
    context: int | None = None  # if it was set


def _path_of(name: str) -> Path | None:
    """Where a chat of this name is kept. None if the name is not a plain file name."""
    plain = re.fullmatch(r"\w[\w .-]{0,99}", name) and not is_reserved(f"{name}.json")
    return home() / "chats" / f"{name}.json" if plain else None


def files() -> list[Path]:
    """Each saved chat, even a damaged one. A user's own JSON file there does not start so."""

    def is_saved(path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return bool(re.match(rb'{\s*"version":\s*\d+,\s*"model"', file.read(100)))
        return False

    return sorted(filter(is_saved, (home() / "chats").glob("*.json")))


def save(name: str, chat: SavedChat) -> Path:
    if (path := _path_of(name)) is None:
        if is_reserved(f"{name}.json"):
            raise InvalidInput(f"Windows allows no file named {name!r}. Choose another name.")
        raise InvalidInput("A chat's name has letters, digits, spaces, dots and dashes.")
    with writing(path):
        draft = path.with_suffix(".part")
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(msgspec.to_builtins(chat), indent=1), "ascii")
        commit(draft, path)
    return path


def exists(name: str) -> bool:
    return (path := _path_of(name)) is not None and path.exists()


def load(name: str) -> SavedChat | None:
    if (path := _path_of(name)) is None or not path.exists():
        return None
    try:
        chat = read_json(path, SavedChat)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"{path} is damaged: {error}.") from None
    if chat.version != VERSION:
        raise InvalidInput(f"{path} was written by a newer cortexlite.")
    return chat
