"""The catalog and the inventory of one home, kept up to date. Commands and servers start here."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, NotFound, Unservable
from cortexlite.models import added
from cortexlite.models.catalog import Catalog
from cortexlite.models.catalog_loader import catalog_files, load_catalog
from cortexlite.models.gguf.companions import identity
from cortexlite.models.install.installer import Installer
from cortexlite.models.inventory import checkpoints, locations
from cortexlite.models.inventory.scan import DiskScanner, Inventory
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.reference import HubReference
from cortexlite.models.resolve import Resolver, find, named, only_model, same_model
from cortexlite.models.upkeep import health


class Library:
    def __init__(
        self, catalogs: list[Path] | None = None, folders: list[Path] | None = None
    ) -> None:
        self._catalogs = catalogs or []
        self._stamps = _stamps(catalog_files(self._catalogs))
        self.catalog = load_catalog(self._catalogs)
        self._stamps |= _stamps(self.catalog.template_files)
        self._save_deadline: float | None = None  # while an emptied file's entries are kept
        self._reloading = threading.Lock()
        self.scanner = DiskScanner(folders or [])
        for folder in folders or []:
            if not os.path.isdir(folder):  # noqa: PTH112
                raise InvalidInput(f"--models-dir {folder} is not a folder.")

    @property
    def problem(self) -> str | None:
        """Why the catalog in use is not the one on disk."""
        return next(iter(self.catalog.problems), None)

    @property
    def stale(self) -> bool:
        return self._save_is_overdue() or _stamps(list(self._stamps)) != self._stamps

    def reload(self) -> None:
        """Read the catalog again. An entry or a file that is broken keeps what it last was."""
        with self._reloading:
            stamps = _stamps([*catalog_files(self._catalogs), *self.catalog.template_files])
            patient = not self._save_is_overdue()
            self.catalog = load_catalog(self._catalogs, self.catalog, await_saves=patient)
            self._stamps = _stamps(self.catalog.template_files) | stamps
            if not self.catalog.awaits_save:
                self._save_deadline = None
            elif self._save_deadline is None:
                self._save_deadline = time.monotonic() + limits.CATALOG_SAVE_SECONDS

    def catalog_with(self, own_text: str) -> Catalog:
        """The catalog as it would be if the user's own file had this text."""
        return load_catalog(self._catalogs, own_text=own_text)

    def is_taken(self, name: str) -> bool:
        """Whether an entry or a model has this name. The built-in catalog's offers give way."""
        resolver = self.resolver()
        entry = self.catalog.name_of(name)
        is_entry = entry is not None and not resolver.only_offers(entry)
        return is_entry or bool(self.catalog.mistake_in(name) or named(name, resolver.installed))

    def resolver(self, report: Report | None = None) -> Resolver:
        """Over the disk as it is now. With a `report`, it installs what is missing."""
        scan, catalog = self.scanner.everything, self.catalog
        return Resolver(catalog, Installer(scan, report, catalog) if report else Inventory(scan))

    def findings(self, models: list[Model]) -> list[health.Finding]:
        """What is wrong with the catalog, and with these models."""
        resolver = self.resolver()
        return [
            *health.in_catalog(resolver.catalog, resolver.dead_ends),
            *health.in_models(resolver.catalog, models),
        ]

    def check_entry(self, given: str) -> None:
        """Raise if the catalog has this name, and its entry is bad."""
        name = self.catalog.name_of(given) or given
        why = self.catalog.mistake_in(given)
        if name in self.catalog and (dead_end := self.resolver().dead_ends.get(name)):
            why = health.dead_end(self.catalog, name, dead_end).text
        if why:
            raise Unservable(why, "model")

    def installed(self) -> list[Model]:
        return self.resolver().installed

    def pull(self, given: str, report: Report) -> Model:
        """Install a catalog name or a repo. `given` is never taken as a path."""
        return self._resolve(given, self.resolver(report))

    def locate(self, given: str) -> Model:
        """An installed model by its name or its path."""
        resolver = self.resolver()
        if self.is_path(given):
            return only_model(resolver.inventory.at_path(_path(given)), given)
        if found := named(given, resolver.installed):
            return found
        self.check_entry(given)
        with suppress(NotFound):  # a checkpoint in a --models-dir, with a weight type
            return resolver.resolve(given)
        try:
            return find(given, resolver.installed, self.catalog)
        except NotFound as error:
            raise self._with_unread_files(error) from None

    def obtain(self, argument: str, resolver: Resolver) -> list[Model]:
        """The models that a command line's `[NAME=]MODEL` means."""
        name, equals, given = argument.partition("=")
        if not equals or _exists(argument):
            name, given = "", argument
        if self.is_path(given):
            models = resolver.inventory.at_path(_path(given))
        else:
            models = [self._resolve(given, resolver)]
        if name:
            return [
                resolver.inventory.prepared(
                    replace(only_model(models, name), name=name, aliases=())
                )
            ]
        return models

    def add(self, path: Path, name: str | None, report: Report) -> Model:
        """Put a GGUF file or a checkpoint in the catalog, where it lies."""
        path = _path(str(path)).absolute()
        if os.path.isdir(path) and not checkpoints.is_checkpoint(path):  # noqa: PTH112
            raise InvalidInput(
                f"{path} is a folder with no checkpoint. Add one GGUF file, or use --models-dir."
            )
        model = only_model(self.resolver().inventory.at_path(path), str(path))
        model.check()
        self.reload()
        installed = self.installed()
        known = same_model(model, [other for other in installed if other.name in self.catalog])
        if known and name is None:
            return known
        name = (model.name if name is None else name).strip()
        if not name or not name.isprintable() or "=" in name:
            raise InvalidInput(f"{name!r} cannot be a model's name. Choose one with --name.")
        others = [other for other in installed if other.real_files != model.real_files]
        self.resolver(report).inventory.prepared(model)
        with added.RECORD.editing() as record:
            earlier = [
                key
                for key, file in record.models.items()
                if key.lower() == name.lower() or file == str(path)
            ]
            entry = self.catalog.name_of(name)
            reserved = entry and entry not in earlier and not self.resolver().only_offers(entry)
            if reserved or name.lower() in (other.name.lower() for other in others):
                raise InvalidInput(f"There is a model '{name}' already. Choose another --name.")
            for key in earlier:
                del record.models[key]
            record.models[name] = str(path)
        self.reload()
        return self.resolver().resolve(name)

    def is_path(self, given: str) -> bool:
        if name := self.catalog.name_of(given):
            return _holds_a_model(given) and self.resolver().only_offers(name)
        if self.catalog.mistake_in(given):
            return False
        if _exists(given) or checkpoints.split_type(_path(given))[1]:
            return True
        spelled_as_one = given.startswith((".", "~")) or os.path.isabs(given)  # noqa: PTH117
        return spelled_as_one or (given.lower().endswith(".gguf") and not HubReference.parse(given))

    def _resolve(self, given: str, resolver: Resolver) -> Model:
        try:
            return resolver.resolve(given)
        except NotFound as error:
            self.check_entry(given)  # a bad entry's error also says where to put it right
            raise self._with_unread_files(error) from None

    def _with_unread_files(self, error: NotFound) -> NotFound:
        """The name that was not found may be in one of them."""
        error.message = " ".join([error.message, *self.catalog.unread.values()])
        return error

    def _save_is_overdue(self) -> bool:
        return self._save_deadline is not None and time.monotonic() >= self._save_deadline


def _holds_a_model(given: str) -> bool:
    path, _ = checkpoints.split_type(_path(given))
    return _exists(str(path)) and bool(checkpoints.is_checkpoint(path) or locations.in_folder(path))


def _stamps(files: list[Path]) -> dict[Path, str | None]:
    """None for a file that is not there."""
    stamps: dict[Path, str | None] = dict.fromkeys(files)
    for file in files:
        with suppress(Unservable):
            stamps[file] = identity(file)
    return stamps


# os.path, because pathlib raises for an unknown ~user, and for a name that is too long.


def _path(given: str) -> Path:
    return Path(os.path.expanduser(given))  # noqa: PTH111


def _exists(given: str) -> bool:
    return bool(given) and os.path.exists(_path(given))  # noqa: PTH110
