"""The installed models by name: find, obtain and add."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cortexlite.ipc.errors import CortexliteError, InvalidInput, NotFound, did_you_mean
from cortexlite.models import added, sources
from cortexlite.models.catalog import CatalogEntry, catalog_files, linked, load_catalog
from cortexlite.models.gguf.companions import identity
from cortexlite.models.inventory.other_apps import borrowed
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.reference import HubReference


def named(name: str, models: Sequence[Model]) -> Model | None:
    """The model of that name, in any letter case. It only compares names, and opens no path."""
    lower = name.lower()
    for matches in (
        lambda model: model.name == name,
        lambda model: model.name.lower() == lower,
        lambda model: lower in map(str.lower, model.aliases),
        lambda model: _untagged(lower) in map(str.lower, (model.name, *model.aliases)),
    ):
        if found := next(filter(matches, models), None):
            return found
    return None


def find(name: str, models: Sequence[Model], pullable: Iterable[str] = ()) -> Model:
    if found := named(name, models):
        return found
    near = did_you_mean(name, {*(model.name for model in models), *pullable} - {name})
    raise NotFound(
        f"There is no model {name[:200]!r}.{near} {listing(models)}",
        "model",
        "model_not_found",
    )


def _untagged(name: str) -> str:
    """A name as Ollama's users type it, in our spelling: llama3.2:3b is llama3.2-3b."""
    name = name.removesuffix(":latest").removeprefix("hf.co/")
    return name if "/" in name else name.replace(":", "-")


def apart(model: Model, others: Iterable[Model]) -> Model:
    """The model, under a longer name if another file has its own: owner/repo:Q8_0, say."""
    taken = {other.name.lower() for other in others if other.files != model.files}
    name = next((n for n in (model.name, *model.aliases) if n.lower() not in taken), model.name)
    return replace(model, name=name)


def listing(models: Sequence[Model]) -> str:
    names = ", ".join(model.name for model in models)
    return f"The models are: {names}." if names else "No model is installed."


def same_model(model: Model, others: Iterable[Model]) -> Model | None:
    """One with the same files, and with every setting that this one has."""
    for other in others:
        same_files = (other.real_files, other.adapter) == (model.real_files, model.adapter)
        if same_files and model.entry.settings in (CatalogEntry(), other.entry.settings):
            return other
    return None


class Library:
    """Methods that take a `report` fetch what is missing. Given None, they only look."""

    def __init__(self, catalogs: Iterable[Path] = (), folders: Iterable[Path] = ()) -> None:
        self._catalogs = list(catalogs)
        self._folders = list(folders)
        self.problem: str | None = None  # why the catalog is not the one on disk
        self._stamps = self._stamp()
        self._adopt(load_catalog(self._catalogs))
        for folder in self._folders:
            if not folder.is_dir():
                raise InvalidInput(f"--models-dir {folder} is not a folder.")

    @property
    def stale(self) -> bool:
        return self._stamp() != self._stamps

    def reload(self) -> None:
        """Read the catalog again. A broken one leaves the last good one in use."""
        stamps = self._stamp()
        try:
            self._adopt(load_catalog(self._catalogs))
            self.problem = None
        except CortexliteError as error:
            self.problem = error.message
        self._stamps = stamps

    def catalog_name(self, given: str) -> str | None:
        return self._names.get(given.lower()) or self._names.get(_untagged(given.lower()))

    def locate(self, given: str) -> Model:
        """An installed model by its name or its path."""
        if self._is_path(given):
            return sources.only(sources.at_path(Path(given).expanduser(), None), given)
        return find(given, self.installed(), self.catalog)

    def in_folders(self) -> list[Model]:
        return [model for folder in self._folders for model in sources.in_folder(folder)]

    def installed(self) -> list[Model]:
        here = self._here()
        entries = []
        for name in self.catalog:
            with suppress(CortexliteError):
                entries.append(self._entry(name, here, None))
        taken = {model.real_files for model in entries if not model.base}
        unique: dict[str, Model] = {}
        for model in (*entries, *(m for m in here if m.app or m.real_files not in taken)):
            unique.setdefault(model.name, model)
        return list(unique.values())

    def obtain(self, argument: str, report: Report | None) -> list[Model]:
        """The models that `[NAME=]MODEL` means."""
        name, equals, given = argument.partition("=")
        if not equals or _exists(argument):
            name, given = "", argument
        if self._is_path(given):
            models = sources.at_path(Path(given).expanduser(), report)
        else:
            models = [self.pull(given, report)]
        return [replace(sources.only(models, name), name=name, aliases=())] if name else models

    def pull(self, given: str, report: Report | None) -> Model:
        """The model with this name or from this repo. It opens no path that `given` names."""
        here, name = self._here(), self.catalog_name(given)
        lent = [model for model in here if model.app and model.name.lower() == given.lower()]
        if lent:
            return lent[0]
        if name:
            return self._entry(name, here, report)
        if (reference := HubReference.parse(given)) is None:
            return self._named(given, here)
        model = sources.from_hub(reference, here, report)
        aliases = (model.name, *model.aliases)
        return replace(model, name=reference.repo, entry=CatalogEntry(given), aliases=aliases)

    def as_listed(self, model: Model) -> Model:
        """A repo's model under its catalog name, if it has one."""
        listed = same_model(model, [m for m in self.installed() if not m.app and not m.base])
        if listed and listed.name in self.catalog and model.name not in self.catalog:
            return listed
        return model

    def derive(self, name: str, entry: CatalogEntry, base: Model, report: Report | None) -> Model:
        """The model that an entry makes of one that has a name of its own."""
        inherited = entry.over(base.entry)
        model = replace(base, name=name, entry=inherited, aliases=tuple(entry.aliases), base=base)
        if entry.adapter:
            if base.adapter:
                raise InvalidInput(f"{name}'s base, {base.name}, has an adapter already.")
            model = replace(model, app=None, adapter=sources.adapter(entry.adapter, base, report))
        return model

    def add(self, path: Path, name: str | None) -> Model:
        """Put a local model in the catalog, where it lies."""
        path = path.expanduser().absolute()
        if path.is_dir():
            raise InvalidInput(f"{path} is a folder. Add one GGUF file, or use --models-dir.")
        (model,) = sources.at_path(path, None)
        _ = model.header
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
            models = record.models
            earlier = [
                key
                for key, file in models.items()
                if key.lower() == name.lower() or file == str(path)
            ]
            reserved = self.catalog_name(name) not in (None, *earlier)
            if reserved or name.lower() in (other.name.lower() for other in others):
                raise InvalidInput(f"There is a model '{name}' already. Choose another --name.")
            for key in earlier:
                del models[key]
            models[name] = str(path)
        self.reload()
        if self.problem:
            raise InvalidInput(self.problem)
        return self.pull(name, None)

    def _stamp(self) -> list[str]:
        return [identity(file) if file.exists() else "" for file in catalog_files(self._catalogs)]

    def _adopt(self, catalog: dict[str, CatalogEntry]) -> None:
        self.catalog = catalog
        self._names = {n.lower(): name for name, e in catalog.items() for n in (name, *e.aliases)}

    def _here(self) -> list[Model]:
        return [*sources.in_repos(), *self.in_folders(), *borrowed()]

    def _entry(
        self, name: str, here: list[Model], report: Report | None, *, drafts: bool = True
    ) -> Model:
        entry = self.catalog[name]
        if other := linked(name, entry, self._names):
            base = self._entry(other, here, report, drafts=drafts)
            model = self.derive(name, entry, base, report)
        elif entry.base:
            base = self._base(entry.base, here, report, drafts)
            bare = replace(
                base, entry=CatalogEntry(**base.entry.loading)
            )  # it was not asked for by name
            model = replace(self.derive(name, entry, base if base.app else bare, report), base=base)
        elif (found := self._source(entry.source, here, report)).app:
            model = self.derive(name, entry, found, report)
        else:
            aliases = (*entry.aliases, found.name, *found.aliases)
            model = replace(found, name=name, entry=entry, aliases=aliases)
        try:
            if entry.projector:
                model = replace(model, named_projector=sources.projector(entry.projector, report))
            if entry.draft is not None and drafts:
                model = replace(model, draft=self._draft(entry.draft, here, report))
        except NotFound as error:
            if report:
                raise
            model = replace(model, lacks=f"{name} lacks its projector or its draft model. {error}")
        return model

    def _source(self, given: str, here: list[Model], report: Report | None) -> Model:
        if Path(given).is_absolute():
            return sources.only(sources.at_path(Path(given), report), given)
        if reference := HubReference.parse(given):
            return sources.from_hub(reference, here, report)
        return self._named(given, here)

    def _base(self, given: str, here: list[Model], report: Report | None, drafts: bool) -> Model:
        """An entry with this source if there is one, so that they share a worker."""
        for name, entry in self.catalog.items():
            if entry.source == given:
                return self._entry(name, here, report, drafts=drafts)
        return self._source(given, here, report)

    def _draft(self, given: str, here: list[Model], report: Report | None) -> Model | None:
        if name := self._names.get(given.lower()):
            return self._entry(name, here, report, drafts=False)
        return self._source(given, here, report) if given else None

    def _is_path(self, given: str) -> bool:
        if self.catalog_name(given):
            return False
        return _exists(given) or (given.lower().endswith(".gguf") and not HubReference.parse(given))

    def _named(self, name: str, here: list[Model]) -> Model:
        with suppress(NotFound):
            return find(name, here)
        near = did_you_mean(name, [*self.catalog, *(model.name for model in here)])
        raise NotFound(
            f"{name[:200]!r} is not a catalog name, an installed model or "
            f"owner/repo[:QUANT].{near}",
            "model",
            "model_not_found",
        )


def _exists(path: str) -> bool:
    with suppress(OSError, ValueError, RuntimeError):
        return bool(path) and Path(path).expanduser().exists()
    return False
