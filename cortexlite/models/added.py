"""added.json: the files that `cortexlite add` has put in the library, where they lie."""

from msgspec import field

from cortexlite.models.record import Record, Versioned


class _Added(Versioned):
    models: dict[str, str] = field(default_factory=dict)  # name -> path


RECORD = Record("added.json", _Added, version=1)


def read() -> dict[str, str]:
    return RECORD.read().models


def forget(name: str) -> str:
    """Take a name out of the library, and return its file's path. The file stays."""
    with RECORD.editing() as added:
        return added.models.pop(name, "")
