"""races.json: how our CPU products fared against llama.cpp's, timed at a machine's first load."""

import msgspec

from cortexlite.ipc.loading import Race
from cortexlite.pool.timings_file import TimingsFile

_MOST_ENTRIES = 100


class _Races(msgspec.Struct):
    version: int = 1
    races: list[Race] = []  # oldest first


_FILE = TimingsFile("races.json", _Races)


def recall() -> list[Race]:
    return _FILE.read().races


def lock() -> str:
    """The one that `remember` takes, and then deletes."""
    return f"{_FILE.path}.lock"


def remember(race: Race) -> None:
    def with_race(stored: _Races) -> _Races:
        others = [old for old in stored.races if old.key != race.key]
        return _Races(races=[*others, race][-_MOST_ENTRIES:])

    _FILE.update(with_race)
