"""The catalog and the inventory of one home, kept up to date. Commands and servers start here."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cortexlite.ipc.errors import CortexliteError, InvalidInput
from cortexlite.models import added
from cortexlite.models.catalog import catalog_files, load_catalog
from cortexlite.models.gguf.companions import identity
from cortexlite.models.install.installer import Installer
from cortexlite.models.inventory.scan import DiskScanner, Inventory
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.reference import HubReference
from cortexlite.models.resolve import Resolver, find, only_model, same_model


class Library:
    def __init__(
        self, catalogs: list[Path] | None = None, folders: list[Path] | None = None
    ) -> None:
        self._catalogs = catalogs or []
        self.problem: str | None = None  # why the catalog in use is not the one on disk
        self._stamps = self._stamp()
        self.catalog = load_catalog(self._catalogs)
        self.scanner = DiskScanner(folders or [])
        for folder in folders or []:
            if not folder.is_dir():
                raise InvalidInput(f"--models-dir {folder} is not a folder.")

    @property
    def stale(self) -> bool:
        return self._stamp() != self._stamps

    def reload(self) -> None:
        """Read the catalog again. A broken one leaves the last good one in use."""
        stamps = self._stamp()
        try:
            self.catalog = load_catalog(self._catalogs)
            self.problem = None
        except CortexliteError as error:
            self.problem = error.message
        self._stamps = stamps

    def resolver(self, report: Report | None = None) -> Resolver:
        """Over the disk as it is now. With a `report`, it installs what is missing."""
        scan = self.scanner.everything
        return Resolver(self.catalog, Installer(scan, report) if report else Inventory(scan))

    def installed(self) -> list[Model]:
        return self.resolver().installed

    def pull(self, given: str, report: Report) -> Model:
        """Install a catalog name or a repo. `given` is never taken as a path."""
        return self.resolver(report).resolve(given)

    def locate(self, given: str) -> Model:
        """An installed model by its name or its path."""
        if self._is_path(given):
            return only_model(self.resolver().inventory.at_path(Path(given).expanduser()), given)
        return find(given, self.installed(), self.catalog)

    def obtain(self, argument: str, resolver: Resolver) -> list[Model]:
        """The models that a command line's `[NAME=]MODEL` means."""
        name, equals, given = argument.partition("=")
        if not equals or _exists(argument):
            name, given = "", argument
        if self._is_path(given):
            models = resolver.inventory.at_path(Path(given).expanduser())
        else:
            models = [resolver.resolve(given)]
        return [replace(only_model(models, name), name=name, aliases=())] if name else models

    def add(self, path: Path, name: str | None) -> Model:
        """Put a local model in the catalog, where it lies."""
        path = path.expanduser().absolute()
        if path.is_dir():
            raise InvalidInput(f"{path} is a folder. Add one GGUF file, or use --models-dir.")
        (model,) = self.resolver().inventory.at_path(path)
        _ = model.header  # raises if it cannot be served
        self.reload()
        installed = self.installed()
        known = same_model(model, [other for other in installed if other.name in self.catalog])
        if known and name is None:
            return known
        name = (model.name if name is None else name).strip()
        if not name or not name.isprintable() or "=" in name:
            raise InvalidInput(f"{name!r} cannot be a model's name. Choose one with --name.")
        others = [other for other in installed if other.real_files != model.real_files]
        with added.RECORD.editing() as record:
            earlier = [
                key
                for key, file in record.models.items()
                if key.lower() == name.lower() or file == str(path)
            ]
            reserved = self.catalog.name_of(name) not in (None, *earlier)
            if reserved or name.lower() in (other.name.lower() for other in others):
                raise InvalidInput(f"There is a model '{name}' already. Choose another --name.")
            for key in earlier:
                del record.models[key]
            record.models[name] = str(path)
        self.reload()
        if self.problem:
            raise InvalidInput(self.problem)
        return self.resolver().resolve(name)

    def _stamp(self) -> list[str]:
        return [identity(file) if file.exists() else "" for file in catalog_files(self._catalogs)]

    def _is_path(self, given: str) -> bool:
        if self.catalog.name_of(given):
            return False
        return _exists(given) or (given.lower().endswith(".gguf") and not HubReference.parse(given))


def _exists(path: str) -> bool:
    with suppress(OSError, ValueError, RuntimeError):
        return bool(path) and Path(path).expanduser().exists()
    return False
