"""Turns the GGUF files on this machine into models, and answers where a source's files are."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from cortexlite.ipc.errors import CortexliteError, NotFound, Unservable
from cortexlite.models.inventory import checkpoints, locations
from cortexlite.models.inventory.other_apps import in_other_apps
from cortexlite.models.model import Model
from cortexlite.models.reference import (
    PEFT_FILES,
    HubReference,
    Variant,
    choose,
    named_file,
    unsplit,
)
from cortexlite.models.weight_types import QUANTISED_TYPES


class NotPulled(NotFound):
    """It is not here yet, and a pull would bring it."""


class DiskScanner:
    """Scans each repo and folder once, and again only when its GGUF files have changed."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._scans: dict[str | Path, tuple[object, list[Model]]] = {}

    def everything(self) -> list[Model]:
        in_repos = [
            model
            for repo in locations.repos()
            for model in self._cached(repo, locations.repo_folders(repo), partial(in_repo, repo))
        ]
        return [*in_repos, *self.in_folders(), *in_other_apps()]

    def in_folders(self) -> list[Model]:
        found = []
        for folder in self._folders:
            files = self._cached(folder, [folder], partial(_with_strays, folder))
            found += [*files, *_checkpoints_in(folder, files)]
        return found

    def _cached(
        self, key: str | Path, folders: list[Path], scan: Callable[[], list[Model]]
    ) -> list[Model]:
        fingerprint = locations.fingerprint(folders)
        known = self._scans.get(key)
        if known is None or known[0] != fingerprint:
            known = self._scans[key] = fingerprint, scan()
        return known[1]


@dataclass
class Inventory:
    """The disk at one moment. Each method raises NotFound for what is not here."""

    scan: Callable[[], list[Model]]

    @cached_property
    def models(self) -> list[Model]:
        return self.scan()

    def from_hub(self, reference: HubReference) -> Model:
        if model := self.pulled(reference):
            return model
        raise NotPulled(f"{reference.repo} has not been pulled.", "model", "model_not_found")

    def pulled(self, reference: HubReference) -> Model | None:
        wanted = str(reference).lower()
        for model in self.models:
            if model.repo and wanted in map(str.lower, (model.name, *model.aliases)):
                return model
        return None

    def at_path(self, path: Path) -> list[Model]:
        """A file's model, a folder's models, or a checkpoint, as ./tune or ./tune:F16."""
        path, weight_type = checkpoints.split_type(path)
        if not os.path.exists(path):  # noqa: PTH110  (pathlib raises for a name that is too long)
            raise NotFound(f"There is no file or folder {path}.")
        if path.is_file():
            return _in_file(path)
        models = [] if weight_type else _with_strays(path)
        if checkpoints.is_checkpoint(path) and not any(model.servable for model in models):
            return [self.prepared(checkpoints.model_of(path, path.resolve().name, weight_type))]
        if models := models or _checkpoints_in(path, []):
            return models
        raise NotFound(f"{path} holds no GGUF model and no safetensors checkpoint.")

    def projector(self, given: str) -> Path:
        reference = HubReference.parse(given)
        return self._hub_projector(reference) if reference else Path(given)

    def adapter(self, given: str, base: Model) -> Path:
        """An adapter's GGUF file. A PEFT folder has one once it has been converted."""
        reference = HubReference.parse(given)
        path = self._hub_adapter(reference) if reference else Path(given)
        if os.path.isfile(path):  # noqa: PTH113
            return path
        if not all(os.path.isfile(path / name) for name in PEFT_FILES):  # noqa: PTH113
            raise NotFound(
                f"{given} is no GGUF file, and no folder with {' and '.join(PEFT_FILES)}."
            )
        if not (target := self._converted_adapter(path, base)).exists():
            raise NotPulled(f"The adapter {given} has not been converted. Pull its entry.")
        return target

    # The Installer overrides these, and `from_hub`, to fetch or convert what is missing.

    def prepared(self, model: Model) -> Model:
        """A model that was asked for. Here a checkpoint stays as it is, converted or not."""
        return model

    def _converted_adapter(self, path: Path, base: Model) -> Path:
        if base.preview:  # the conversion depends on the base's own
            raise NotPulled(f"{base.checkpoint} has not been converted. Pull the adapter's entry.")
        return locations.converted_adapter(path, base.header)

    def _hub_projector(self, reference: HubReference) -> Path:
        if (found := next(cached_projectors(reference), None)) is None:
            raise NotPulled(f"The projector {reference} has not been pulled.")
        return found

    def _hub_adapter(self, reference: HubReference) -> Path:
        if (found := next(cached_adapters(reference), None)) is None:
            raise NotPulled(f"The adapter {reference.repo} has not been pulled.")
        return found[0]


def in_folder(folder: Path, pattern: str = "**/*") -> list[Model]:
    """Each is named after its file, or after its path in the folder if two would share a name."""
    contents = locations.models_only(locations.in_folder(folder.absolute(), pattern))
    names = [variant.name for variant in contents]
    return [
        Model(variant.name if names.count(variant.name) == 1 else variant.stem, files)
        for variant, files in contents.items()
    ]


def _with_strays(folder: Path) -> list[Model]:
    """A folder's GGUF models, and the files that look like one and are not, each with its fault."""
    folder = folder.absolute()
    strays = locations.strays(folder, locations.in_folder(folder))
    bad = [Model(unsplit(file.stem), (file,), problem=why) for file, why in strays.items()]
    return [*in_folder(folder), *bad]


def _checkpoints_in(folder: Path, others: list[Model]) -> list[Model]:
    """Each is named after its folder, or after its path if that name is not its alone."""
    found, top = checkpoints.below(folder), folder.absolute()
    names = [path.resolve().name if path == top else path.name for path in found]
    taken = [*names, *(model.name for model in others)]
    models = []
    for path, name in zip(found, names, strict=True):
        unique = name if taken.count(name) == 1 else path.relative_to(top.parent).as_posix()
        models += checkpoints.models_of(path, unique)
    return models


def in_repo(repo: str) -> list[Model]:
    """Each has the shortest reference that means it as its name, and the others as aliases."""
    contents = locations.in_repo(repo)

    def chosen_by(quant: str | None) -> Variant | None:
        # Quantising a checkpoint does not change what its repo's bare name means.
        unquantised = [] if quant else [v for v in contents if v.stem not in QUANTISED_TYPES]
        with suppress(CortexliteError):
            return choose(unquantised or list(contents), HubReference(repo, quant))
        return None

    models = []
    for variant, files in contents.items():
        tags = [variant.name, f"{variant.name}.gguf", variant.parts[0]]
        if variant.quant and chosen_by(variant.quant) == variant:
            tags.insert(0, variant.quant)
        names = [f"{repo}:{tag}" for tag in tags]
        if chosen_by(None) == variant:
            names.insert(0, repo)
        models.append(Model(names[0], files, aliases=tuple(names[1:]), repo=repo))
    return models


def cached_projectors(reference: HubReference) -> Iterator[Path]:
    for snapshot in locations.snapshots(reference.repo):
        files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.gguf")]
        if name := named_file(reference, files):
            yield snapshot / name


def cached_adapters(reference: HubReference) -> Iterator[tuple[Path, ...]]:
    """Each revision's GGUF files, or its PEFT folder."""
    for snapshot in locations.snapshots(reference.repo):
        with suppress(CortexliteError):
            if contents := locations.in_folder(snapshot):
                yield contents[choose(list(contents), reference)]
        if all((snapshot / name).exists() for name in PEFT_FILES):
            yield (snapshot,)


def _in_file(path: Path) -> list[Model]:
    stem = unsplit(path.stem)
    if stem == path.stem:
        return [Model(stem, (path.absolute(),))]
    if whole := in_folder(path.parent, f"{glob.escape(stem)}-?????-of-{path.stem[-5:]}"):
        return whole
    raise Unservable(f"{path} is one part of a split model, and other parts are missing.")
