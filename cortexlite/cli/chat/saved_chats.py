"""Stores the terminal's chats, for /save and /load."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from cortexlite.home import commit, home, read_json, writing
from cortexlite.ipc.errors import InvalidInput

VERSION = 1


class SavedChat(msgspec.Struct):
    version: int
    model: str = ""
    system: str | None = None
    settings: dict[str, Any] = {}
    messages: list[dict[str, Any]] = []


def _path_of(name: str) -> Path | None:
    """Where a chat of this name is kept. None if the name is not a plain file name."""
    plain = re.fullmatch(r"\w[\w .-]{0,99}", name)
    return home() / "chats" / f"{name}.json" if plain else None


def save(name: str, chat: SavedChat) -> Path:
    if (path := _path_of(name)) is None:
        raise InvalidInput("A chat's name has letters, digits, spaces, dots and dashes.")
    with writing(path):
        draft = path.with_suffix(".part")
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(msgspec.to_builtins(chat), indent=1), "ascii")
        commit(draft, path)
    return path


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
