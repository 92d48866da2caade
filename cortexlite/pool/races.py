"""races.json: how our CPU products fared against llama.cpp's, timed at a machine's first load.

The file is a cache: if it cannot be read or written, they are timed again.
"""

from contextlib import suppress

import msgspec

from cortexlite.home import commit, home, read_json, writing
from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.loading import Race

VERSION = 1
_MOST_ENTRIES = 100


class _File(msgspec.Struct):
    version: int = VERSION
    races: list[Race] = []  # oldest first


def recall() -> list[Race]:
    with suppress(CortexliteError, msgspec.DecodeError):
        if (found := read_json(home() / "races.json", _File)).version == VERSION:
            return found.races
    return []


def lock() -> str:
    """The one that `remember` takes, and then deletes."""
    return f"{home() / 'races.json'}.lock"


def remember(race: Race) -> None:
    path = home() / "races.json"
    with suppress(CortexliteError), writing(path):
        others = [old for old in recall() if old.key != race.key]
        draft = path.with_suffix(".part")
        draft.write_bytes(msgspec.json.encode(_File(races=[*others, race][-_MOST_ENTRIES:])))
        commit(draft, path)
