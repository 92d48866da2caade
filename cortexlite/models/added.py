"""added.json: the files that `cortexlite add` has put in the library, where they lie."""

from msgspec import Struct

from cortexlite.models.record import Record


class _Added(Struct):
    version: int
    models: dict[str, str] = {}  # name -> path


RECORD = Record("added.json", _Added, version=1)


def read() -> dict[str, str]:
    return RECORD.read().models


def forget(name: str) -> str:
    """Take a name out of the library, and return its file's path. The file stays."""
    with RECORD.editing() as added:
        return added.models.pop(name, "")
