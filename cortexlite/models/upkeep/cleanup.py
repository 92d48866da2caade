"""What a model takes on disk: deleting it, setting aside its damaged files, and what pulls left."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from cortexlite.home import delete_file, home, hub_cache, remove_empty_folders, set_aside, writing
from cortexlite.ipc.errors import InvalidInput, Unservable
from cortexlite.models import added, ledger
from cortexlite.models.gguf.companions import projectors_beside
from cortexlite.models.gguf.header import Damaged, read_header
from cortexlite.models.inventory import locations
from cortexlite.models.model import Model
from cortexlite.models.reference import HubReference
from cortexlite.models.weight_types import WEIGHT_TYPES


def converted(file: Path) -> bool:
    """Whether the converter made this file. Another name in its folders is the user's."""
    inside = any(file.is_relative_to(home() / name) for name in ("converted", "converted-local"))
    return inside and file.stem in (*WEIGHT_TYPES, "mmproj-F16", "adapter")


def replaceable(file: Path) -> bool:
    """Whether a pull could make this file again."""
    return converted(file) or file.is_relative_to(hub_cache())


def size_of(files: Iterable[Path]) -> int:
    present = {file.resolve() for file in files if os.path.isfile(file)}  # noqa: PTH113
    return sum(file.stat().st_size for file in present)


def damage(file: Path) -> str | None:
    try:
        read_header(file)
    except Damaged as error:
        return error.problem
    except Unservable:  # it is gone, or is whole and of another version
        return None
    return None


def set_aside_damaged(files: Iterable[Path]) -> bool:
    """Rename the damaged files that a pull can replace, and say whether there were any."""
    damaged = [file for file in files if replaceable(file) and damage(file)]
    for file in damaged:
        with writing(home() / "repair"):
            if file.exists() and damage(file):  # another process may have done it already
                set_aside(file.resolve())
                file.unlink(missing_ok=True)
    return bool(damaged)


def files_of(model: Model) -> list[Path]:
    """The files that only this model uses. A repo's last model also owns what they shared."""
    if model.adapter and not model.app:
        fetched = (
            HubReference.parse(model.entry.adapter or "") if converted(model.adapter) else None
        )
        return [model.adapter, *(leftovers(fetched.repo) if fetched else ())]
    if model.preview:
        return []
    files, first = list(model.files), model.files[0]
    last = len(locations.in_repo(model.repo)) <= 1 if model.repo else converted(first)
    if last:
        files += projectors_beside(first)
        if model.repo and converted(first):
            files += leftovers(model.repo)
    return files


def check_removable(model: Model) -> None:
    if model.name in added.read():
        raise InvalidInput(
            f"{model.name} was added where it lies. 'cortexlite rm' takes it out of the library.",
            "model",
        )
    if model.app:
        raise InvalidInput(f"{model.name} belongs to {model.app}. Remove it there.", "model")
    if model.base and not model.adapter:
        raise InvalidInput(
            f"{model.name} has no files of its own. Take it out of the catalog, or remove "
            f"{model.base.name}.",
            "model",
        )
    if model.preview:
        raise InvalidInput(f"{model.name} has not been converted, so it takes no space.", "model")
    own = [model.adapter] if model.adapter else model.files
    if not converted(own[0]) and not (replaceable(own[0]) and ledger.fetched(own)):
        refusal = f"cortexlite did not fetch or make {own[0]}, so it will not delete it."
        if replaceable(own[0]):
            refusal += " If it did, and has lost its record, say 'cortexlite rm --force'."
        raise InvalidInput(refusal, "model")


def remove(model: Model, *, force: bool = False) -> int:
    """Delete those of a model's files that cortexlite fetched or made, and return their size."""
    if not (force and model.repo and not model.base):
        check_removable(model)
    files = files_of(model)
    if force and model.repo and converted(model.files[0]) and not model.base:
        for folder in locations.snapshots(model.repo):
            files += folder.rglob("*.safetensors")
    return delete(files, force=force)


def leftovers(repo: str) -> list[Path]:
    """Unfinished downloads and conversions, and each file of the repo that we fetched."""
    folder = locations.cache_folder(repo)
    unfinished = [
        *folder.glob(f"blobs/*{locations.PARTIAL_SUFFIX}"),
        *filter(converted, locations.converted_folder(repo).glob("*.part")),
    ]
    return unfinished + ledger.fetched([*folder.glob("blobs/*"), *folder.glob("snapshots/**/*")])


def stranded(repo: str, *, force: bool = False) -> list[Path]:
    """A repo's files that a pull left behind, and that no installed model uses."""
    if locations.in_repo(repo):
        return partials(repo)
    folder = locations.cache_folder(repo)
    # Where there are no symlinks, a file lies in its snapshot.
    unlinked = (f for f in folder.glob("snapshots/**/*") if f.is_file() and not f.is_symlink())
    cached = [*folder.glob("blobs/*"), *unlinked] if force else []
    return [*leftovers(repo), *cached, *locations.converted_folder(repo).glob("mmproj*.gguf")]


def partials(repo: str) -> list[Path]:
    return [file for file in leftovers(repo) if _is_partial(file)]


def delete(files: list[Path], *, force: bool = False) -> int:
    own = [file for file in files if converted(file) or _is_partial(file)]
    cached = [file for file in files if file not in own and replaceable(file)]
    cached = cached if force else ledger.fetched(cached)
    size = size_of([*own, *cached])
    for file in own:
        with writing(file.with_suffix(".gguf") if converted(file) else file, partial(_busy, file)):
            delete_file(file)
        if converted(file):
            remove_empty_folders(file.parent)
    ledger.delete(cached)
    return size


def _is_partial(file: Path) -> bool:
    return file.name.endswith((locations.PARTIAL_SUFFIX, ".part"))


def _busy(file: Path) -> None:
    raise InvalidInput(f"A pull is writing {file} now. Let it finish, or stop it first.", "model")
