"""Remembers which files in the shared Hugging Face cache we fetched, so that we delete no other."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import field

from cortexlite.home import delete_file
from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.record import Record, Versioned


class _Ledger(Versioned):
    # From each path to its modification time, which tells our file from a later copy.
    blobs: dict[str, int] = field(default_factory=dict)


RECORD = Record("fetched.json", _Ledger, version=1)


def record(draft: Path, place: Path) -> None:
    """Record a finished download before it moves, so that a crash cannot leave it unrecorded."""
    with RECORD.editing() as ledger:
        ledger.blobs[str(place.parent.resolve() / place.name)] = draft.stat().st_mtime_ns


def fetched(files: Iterable[Path]) -> list[Path]:
    """The files among these that cortexlite downloaded."""
    blobs = RECORD.read().blobs
    present = (file for file in files if file.is_file())
    return [f for f in present if blobs.get(str(f.resolve())) == f.stat().st_mtime_ns]


def forget_deleted() -> None:
    """Drop the lines for files that something else has deleted."""
    with RECORD.editing() as ledger:
        ledger.blobs = {path: time for path, time in ledger.blobs.items() if Path(path).exists()}


def delete(files: Iterable[Path]) -> None:
    """Delete files of the cache, with their blobs and every other link to those."""
    for file, blob in [(file, file.resolve()) for file in files]:
        repo = next(folder for folder in file.parents if folder.name.startswith("models--"))
        links = [link for link in repo.glob("snapshots/**/*") if link.resolve() == blob]
        try:
            delete_file(blob)  # first: Windows keeps a loaded file, which must then keep its links
        finally:
            for link in links:
                if not link.exists():
                    delete_file(link)
        with suppress(InvalidInput), RECORD.editing() as ledger:  # a stale line does no harm
            ledger.blobs.pop(str(blob), None)
