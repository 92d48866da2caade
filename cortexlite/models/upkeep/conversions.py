"""converted-local/: which folder each conversion was made from, and whether it is still of use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from cortexlite.home import commit, delete_file, home, read_json, remove_empty_folders, writing
from cortexlite.ipc.errors import CortexliteError
from cortexlite.models.catalog import Catalog
from cortexlite.models.inventory import locations
from cortexlite.models.model import Model
from cortexlite.models.upkeep import cleanup
from cortexlite.models.weight_types import WEIGHT_TYPES

VERSION = 1
ORIGIN = "origin.json"
Kind = Literal["checkpoint", "adapter"]


class _Origin(msgspec.Struct):
    version: int
    kind: Kind
    folder: str
    stamp: str  # of the folder's files, when they were converted


@dataclass
class Conversion:
    """The folder of one checkpoint's or adapter's GGUF files."""

    folder: Path
    origin: _Origin | None  # an earlier cortexlite recorded none

    @property
    def source(self) -> Path | None:
        return Path(self.origin.folder) if self.origin else None

    @property
    def outdated(self) -> bool:
        """Whether its source has changed or gone, so that nothing will look for it again."""
        if self.origin is None:
            return False
        try:
            return _stamp(self.origin.kind, Path(self.origin.folder)) != self.origin.stamp
        except OSError:
            return True

    @property
    def files(self) -> list[Path]:
        weights = filter(cleanup.converted, sorted(self.folder.glob("*.gguf")))
        return [*weights, *self.folder.glob(ORIGIN)]

    def named_in(self, catalog: Catalog) -> bool:
        """Whether an entry has one of its GGUF files as a source, so that it must stay."""
        given = (path for e in catalog.values() for path in (e.origin, e.adapter, e.draft) if path)
        return any(Path(path).parent == self.folder for path in given)

    def delete(self, weight_type: str | None = None) -> int:
        """Delete it, or only one of its types. Returns the bytes that were freed."""
        weights = [file for file in self.files if file.name != ORIGIN]
        others = [f for f in weights if f.stem in WEIGHT_TYPES and f.stem != weight_type]
        if weight_type and others:
            return cleanup.delete([file for file in weights if file.stem == weight_type])
        freed = cleanup.delete([*weights, *filter(cleanup.converted, self.folder.glob("*.part"))])
        with writing(self.folder / ORIGIN):
            delete_file(self.folder / ORIGIN)
        remove_empty_folders(self.folder)
        return freed


def everything() -> Iterator[Conversion]:
    for folder in sorted((home() / "converted-local").glob("*/")):
        if (conversion := Conversion(folder, _read(folder))).files:
            yield conversion


def made_from(source: Path) -> list[Conversion]:
    """A folder's conversions, even if it has changed or gone."""
    source, current = Path(os.path.realpath(source)), None
    with suppress(OSError, RuntimeError):
        current = locations.converted_copy(source)
    return [c for c in everything() if c.source == source or c.folder == current]


def remove(model: Model, *, force: bool = False) -> int:
    """As `cleanup.remove`, but a local conversion goes with its record. Returns the bytes freed."""
    file = model.adapter or model.files[0]
    own = [conversion for conversion in everything() if conversion.folder == file.parent]
    if not own:
        return cleanup.remove(model, force=force)
    cleanup.check_removable(model)
    downloads = [other for other in cleanup.files_of(model) if not cleanup.converted(other)]
    return own[0].delete(None if model.adapter else file.stem) + cleanup.delete(downloads)


def record(folder: Path, kind: Kind, source: Path) -> None:
    """Note where a conversion comes from, before it is made."""
    origin, path = (
        _Origin(VERSION, kind, str(source.resolve()), _stamp(kind, source)),
        folder / ORIGIN,
    )
    if _read(folder) != origin:
        with writing(path):
            (draft := path.with_suffix(".part")).write_bytes(msgspec.json.encode(origin))
            commit(draft, path)


def delete_outdated(source: Path, catalog: Catalog) -> None:
    for conversion in made_from(source):
        if conversion.outdated and not conversion.named_in(catalog):
            with suppress(CortexliteError):  # Windows keeps a loaded file. `clean` frees it later.
                conversion.delete()


def _read(folder: Path) -> _Origin | None:
    with suppress(CortexliteError, msgspec.DecodeError):
        if (origin := read_json(folder / ORIGIN, _Origin)).version == VERSION:
            return origin
    return None


def _stamp(kind: Kind, source: Path) -> str:
    if kind == "checkpoint":
        return locations.converted_copy(source).name
    return repr(locations.adapter_stamps(source))
