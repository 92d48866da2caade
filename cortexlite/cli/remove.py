"""cortexlite rm: deletes what cortexlite fetched or made for a model, and never a user's file."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from cortexlite.cli.options import AsJson, Catalogs, Folders, model_argument
from cortexlite.cli.output import print_result, printable
from cortexlite.cli.remote import Remote
from cortexlite.ipc.errors import InvalidInput, NotFound, Unservable, format_size
from cortexlite.models import added, creation
from cortexlite.models.inventory import checkpoints
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.reference import HubReference
from cortexlite.models.upkeep import cleanup, conversions


class _Removal(NamedTuple):
    name: str
    model: Model | None  # if it is installed
    remove: Callable[[], str]  # returns a sentence on what it did


def rm(
    models: Annotated[
        list[str], model_argument("Installed models, or converted folders.", metavar="MODEL")
    ],
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
    force: Annotated[
        bool, typer.Option("--force", help="Delete from the hub cache, whoever fetched it.")
    ] = False,
    *,
    remote: Remote,
) -> None:
    """Delete models that cortexlite fetched or made, or what an unfinished pull left."""
    library = Library(catalog, models_dir)
    found = [_removal(library, given, force) for given in models]  # refuse before deleting any
    removals = {removal.name: removal for removal in found}
    loaded = [card for card in remote.cards() if card["loaded"]]
    for _, model, remove in removals.values():
        if model and not model.adapter:
            for card in loaded:
                if card["files_digest"] == model.digests[0]:
                    remote.call("models/stop", {"model": card["id"]})
        outcome = remove()
        if not as_json:
            print(printable(outcome))
    print_result({"deleted": list(removals)}, [], as_json=as_json)


def _removal(library: Library, given: str, force: bool) -> _Removal:
    if created := creation.created_name(library, given):
        return _of_created(library, created)
    name = library.catalog.name_of(given) or given
    if name.lower() in (own := {key.lower(): key for key in added.read()}):
        return _of_added(library, own[name.lower()])
    try:
        model = library.locate(given)
    except (NotFound, Unservable):
        if removal := _of_remains(library, name, force):
            return removal
        raise
    if not force:
        creation.check_no_model_is_made_from(model, library)
    if model.name in added.read() and not library.is_path(given):
        return _of_added(library, model.name)
    if model.checkpoint and not model.base:
        return _of_checkpoint(model, model.checkpoint, given)
    if not force:
        cleanup.check_removable(model)

    def remove() -> str:
        freed = conversions.remove(model, force=force)
        return f"Deleted {model.name}, and freed {format_size(freed)}"

    return _Removal(model.name, model, remove)


def _of_created(library: Library, name: str) -> _Removal:
    model = None
    if creation.own_folder(library, name):
        with suppress(NotFound, Unservable):
            model = library.locate(name)

    def remove() -> str:
        freed = creation.remove(library, name)
        return f"Removed {name}" + (f", and freed {format_size(freed)}" if freed else "")

    return _Removal(name, model, remove)


def _of_added(library: Library, name: str) -> _Removal:
    model = None
    with suppress(NotFound, Unservable):
        model = library.locate(name)
    if model:
        creation.check_no_model_is_made_from(model, library)

    def remove() -> str:
        path = added.forget(name)
        outcome = f"Removed {name} from the library, and left {path}"
        folder, weight_type = checkpoints.split_type(Path(path))
        if not any(checkpoints.split_type(Path(p))[0] == folder for p in added.read().values()):
            weight_type = None  # no other name has this folder, so every type goes
        elif model and not weight_type:
            weight_type = model.real_files[0].stem
        if freed := sum(copy.delete(weight_type) for copy in conversions.made_from(folder)):
            outcome += f". Its conversion took {format_size(freed)}, which is free again"
        library.reload()
        if library.catalog.mistake_in(name):
            outcome += f". Your catalog still has [models.{name}]: delete it, or give it a source."
        return outcome

    return _Removal(name, model, remove)


def _of_checkpoint(model: Model, folder: Path, given: str) -> _Removal:
    """With a weight type, as in ./tune:F16, only that one goes."""
    typed = model.real_files[0].stem
    weight_type = typed if given.upper().endswith(f":{typed}") else None
    copies = conversions.made_from(folder)
    if not copies or (weight_type and model.preview):
        raise InvalidInput(f"{given} has not been converted, and cortexlite deletes no checkpoint.")
    return _Removal(
        given if weight_type else model.name, model, _deleter(copies, folder, weight_type)
    )


def _of_remains(library: Library, name: str, force: bool) -> _Removal | None:
    """What is left of a model that is not installed: conversions, or a pull's files."""
    entry = library.catalog.get(name)
    source = entry.adapter or entry.source if entry else name
    folder = Path(os.path.expanduser(source))  # noqa: PTH111  (pathlib raises for an unknown ~user)
    if copies := conversions.made_from(folder):
        return _Removal(name, None, _deleter(copies, folder, None))
    reference = HubReference.parse(source)
    if not (reference and (stranded := cleanup.stranded(reference.repo, force=force))):
        return None

    def remove() -> str:
        freed = cleanup.delete(stranded, force=force)
        return f"Freed {format_size(freed)} that a pull of {name} left"

    return _Removal(name, None, remove)


def _deleter(
    copies: list[conversions.Conversion], folder: Path, weight_type: str | None
) -> Callable[[], str]:
    def remove() -> str:
        freed = sum(copy.delete(weight_type) for copy in copies)
        return f"Deleted what was converted from {folder}, and freed {format_size(freed)}"

    return remove
