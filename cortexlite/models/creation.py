"""Makes a model under a name of the user's: an entry in models.toml, and any files of its own.

Such an entry has `created = true`. No other is ever replaced or removed.
"""

import re
import secrets
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from cortexlite.home import delete_file, home, remove_empty_folders
from cortexlite.ipc.errors import CortexliteError, InvalidInput
from cortexlite.models import catalog_editor
from cortexlite.models.catalog import Catalog, CatalogEntry, path_or_name
from cortexlite.models.catalog_file import Table
from cortexlite.models.gguf.header import BITS
from cortexlite.models.inventory import locations
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.reference import HubReference
from cortexlite.models.resolve import Resolver
from cortexlite.models.upkeep import cleanup
from cortexlite.models.weight_types import WEIGHT_TYPES

_NAME = re.compile(r"\w[\w.:/@+-]{0,127}")
_FEWEST_BITS = 8  # of weights that are quantised again


def create(
    library: Library, name: str, source: Model, table: Table, quantise: str | None, report: Report
) -> Model:
    """`table` has the entry's own keys. A checkpoint, or `quantise`, gives it files of its own."""
    from cortexlite.models.install.quantise import checked_type

    name = free_name(library, name)
    kind = checked_type(quantise) if quantise else None
    source.check()
    before = own_folder(library, name)
    if before and (kind or source.name != name or not _is_entry(library, source)):
        _refuse_for(name, _entries_made_from(library, name))  # its weights would be deleted
    folder = locations.created_folder() / secrets.token_hex(6)
    try:
        if kind or (source.checkpoint and not _is_entry(library, source)):
            inherited = _table_of(source.entry.settings)
            inherited.pop("projector", None)
            _trial(library, name, _merged({"source": str(source.files[0])}, table))
            inherited["source"] = _write_files(source, kind, folder, report)
        else:
            inherited = _reference(library, name, source)
        table = _merged(inherited, table)
        trial = Resolver(_trial(library, name, table), library.resolver(report).inventory)
        trial.resolve(name).check()
        catalog_editor.save(name, table)
    finally:
        for unused in filter(None, (folder, before)):
            _delete_if_unused(unused)
    library.reload()
    return library.resolver().resolve(name)


def free_name(library: Library, given: str) -> str:
    """The entry's name for what a user typed. Raises if some other model has it."""
    name = given.strip().removesuffix(":latest")
    if not _NAME.fullmatch(name) or ".." in name or name.lower().endswith(".gguf"):
        raise InvalidInput(
            f"{given[:200]!r} cannot be a model's name. Use letters, digits and .:/@+-_", "model"
        )
    library.reload()
    if own := created_name(library, name):
        return own
    if library.is_taken(name):
        raise name_in_use(name)
    return name


def name_in_use(name: str) -> InvalidInput:
    return InvalidInput(
        f"There is a model '{name}' already, which 'create' did not make. Choose another name.",
        "model",
    )


def created_name(library: Library, given: str) -> str | None:
    """The name of the entry that `create` made, if `given` means one."""
    name = library.catalog.name_of(given) or given
    table = library.catalog.tables.get(catalog_editor.own_file(), {}).get(name, {})
    return name if table.get("created") else None


def own_folder(library: Library, name: str) -> Path | None:
    entry = library.catalog.get(name)
    folder = Path(entry.origin).parent if entry else None
    return folder if folder and folder.parent == locations.created_folder() else None


def remove(library: Library, name: str) -> int:
    """Remove a created entry, and the files that only it used. Returns the bytes freed."""
    _refuse_for(name, _entries_made_from(library, name))
    folder = own_folder(library, name)
    catalog_editor.save(name, None)
    library.reload()
    return _delete_if_unused(folder) if folder else 0


def check_no_model_is_made_from(model: Model, library: Library) -> None:
    """A created model has no copy of its source's weights, as it would have in Ollama."""
    if not model.base:
        made = (other for other in library.installed() if other.entry.created)
        _refuse_for(model.name, [m.name for m in made if m.real_files == model.real_files])


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*") if file.suffix in (".gguf", ".part", ".lock"))


def is_used(folder: Path) -> bool:
    """It goes by the file's text, so that an entry with a mistake keeps its weights."""
    try:
        return folder.name in catalog_editor.current_text()
    except InvalidInput:
        return True


def delete_folder(folder: Path) -> None:
    for file in files_in(folder):
        delete_file(file)
    remove_empty_folders(folder)


def _delete_if_unused(folder: Path) -> int:
    size = cleanup.size_of(files_in(folder))
    if not is_used(folder):
        with suppress(CortexliteError):  # Windows keeps a loaded file. `clean` frees it later.
            delete_folder(folder)
    return size - cleanup.size_of(files_in(folder))


def _entries_made_from(library: Library, name: str) -> list[str]:
    return [other for other in library.catalog if library.catalog.parent_of(other) == name]


def _is_entry(library: Library, model: Model) -> bool:
    """A model at a path is named after its file, and an entry may have that name too."""
    if model.name not in library.catalog:
        return False
    same = (other for other in library.installed() if other.name == model.name)
    return any((m.real_files, m.adapter) == (model.real_files, model.adapter) for m in same)


def _refuse_for(name: str, dependants: list[str]) -> None:
    if dependants:
        raise InvalidInput(
            f"{name} is the source of {', '.join(dependants)}, which has no copy of it. "
            "Remove that first.",
            "model",
        )


def _reference(library: Library, name: str, source: Model) -> Table:
    """The keys by which an entry is made from `source`."""
    # In a catalog, such a name would be read as a repo's or as a path.
    is_ambiguous = "/" in source.name or path_or_name(source.name, home()) != source.name
    if _is_entry(library, source):
        if source.name == name or is_ambiguous:
            return _table_of(library.catalog[source.name])
        return {"source": source.name}
    if source.adapter and not source.app:
        raise InvalidInput(
            f"{source.name} is not in the catalog, so it cannot be a source.", "from"
        )
    if source.repo:
        return {"source": source.entry.source or source.name}
    if source.app and not is_ambiguous:
        return {"source": source.name}
    projector = {"projector": str(source.named_projector)} if source.named_projector else {}
    return {"source": str(source.files[0])} | projector | _table_of(source.entry.settings)


def _table_of(entry: CatalogEntry) -> Table:
    unset = CatalogEntry()
    keys = msgspec.to_builtins(entry) | {"sampling": entry.sampling.given}
    return {key: value for key, value in keys.items() if value not in ({}, getattr(unset, key))}


def _merged(inherited: Table, own: Table) -> Table:
    table = inherited | own
    if isinstance(own.get("sampling"), dict):
        table["sampling"] = inherited.get("sampling", {}) | own["sampling"]
    table.pop("created", None)
    origin = table.pop("source", None) or table.pop("base")
    return {"base" if "adapter" in table else "source": origin} | table | {"created": True}


def _trial(library: Library, name: str, table: Table) -> Catalog:
    """The catalog as it would be with this entry. Raises if the entry has a mistake."""
    text = catalog_editor.edited(catalog_editor.current_text(), name, table)
    catalog = library.catalog_with(text)
    fresh = {n: why for n, why in catalog.mistakes.items() if n not in library.catalog.mistakes}
    if mistake := catalog.mistakes.get(name) or next(iter(fresh.values()), None):
        raise InvalidInput(mistake.removeprefix(f"{catalog_editor.own_file()}: "))
    if unread := catalog.unread.get(catalog_editor.own_file()):
        raise InvalidInput(unread)
    return catalog


def _write_files(source: Model, kind: str | None, folder: Path, report: Report) -> str:
    """Returns the path of the weights, from the home."""
    from cortexlite.models.install import hub, pull
    from cortexlite.models.install.quantise import quantise

    if source.adapter:
        raise InvalidInput(f"{source.name} has an adapter. Quantise its base.", "quantize")
    checkpoint = source.checkpoint
    if source.repo and cleanup.converted(source.files[0]):
        checkpoint = pull.fetched_checkpoint(source.repo)
    if checkpoint:
        reference = HubReference(source.name, kind or source.real_files[0].stem)
        target = pull.convert(checkpoint, reference, folder, report)
    else:
        assert kind
        weights = source.header.weights
        if BITS.get(max(weights, key=weights.__getitem__, default=0), 0) < _FEWEST_BITS:
            raise InvalidInput(
                f"{source.name} is {source.header.quantisation} already, and quantising it again "
                "would lose much more. Start from F16, BF16 or Q8_0.",
                "quantize",
            )
        size = round(source.parameters * WEIGHT_TYPES[kind] / 8)
        hub.check_space(folder, size, f"Quantising {source.name}")
        write = partial(quantise, source.files[0], kind, source.name)
        target = pull.write_once(folder / f"{kind}.gguf", write, report)
    if source.media and not any(folder.glob("mmproj*")) and (projector := source.projector):
        pull.write_once(
            folder / "mmproj.gguf", lambda to, _: shutil.copyfile(projector, to), report
        )
    return target.relative_to(home()).as_posix()
