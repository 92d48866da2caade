"""The models that a server offers: those on its command line, those pulled since, and the rest."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from cortexlite.ipc.errors import CortexliteError, InvalidInput
from cortexlite.models import sources
from cortexlite.models.catalog import CatalogEntry, located
from cortexlite.models.library import Library, apart, same_model
from cortexlite.models.model import Model
from cortexlite.models.progress import Report

INSTALLED = "@installed"
_ADAPTER = re.compile(r"([^=]+)=(.+?)((?:,(?:base|scale)=.+)?)")


@dataclass
class Selection:
    library: Library
    arguments: list[str]
    adapters: list[str] = field(default_factory=list)
    draft: str | None = None
    pulled: list[str] = field(default_factory=list)
    _found: dict[str, list[Model]] = field(default_factory=dict)  # by argument, when last seen

    def named(self, report: Report | None) -> list[Model]:
        """Those on the command line. Without a `report`, one that is gone is as it last was."""
        models: list[Model] = []
        for argument in self.arguments:
            if argument != INSTALLED:
                for model in self._obtain(argument, report):
                    _append(models, apart(model, models), strict=bool(report))
        writers = list(filter(_writes, models)) if self.draft or self.adapters else []
        if self.draft:
            if not writers and report:
                raise InvalidInput("--draft needs a model that generates text to be named too.")
            draft = sources.only(self._obtain(self.draft, report), self.draft)
            drafting = {m.name: _with_draft(m, draft) for m in writers}
            models, writers = [drafting.get(m.name, m) for m in models], list(drafting.values())
        for argument in self.adapters:
            try:
                self._found[argument] = [self._adapted(argument, models, writers, report)]
            except CortexliteError:
                if report:
                    raise
            _append(models, self._found[argument][0], strict=bool(report))
        return [_rehosted(model, models) for model in models]

    def offered(self) -> list[Model]:
        models = [model for model in self.named(None) if model.files[0].exists()]
        others = []
        for name in self.pulled:
            with suppress(CortexliteError):
                others.append(self.library.as_listed(self.library.pull(name, None)))
        everything = INSTALLED in self.arguments or not (self.arguments or self.adapters)
        others += self.library.installed() if everything else self.library.in_folders()
        for other in others:
            same = None if other.base or other.app else same_model(other, models)
            if same and not {same.name, other.name} <= self.library.catalog.keys():
                aliases = (*same.aliases, other.name, *other.aliases)
                models[models.index(same)] = replace(same, aliases=aliases)
            elif (other := apart(other, models)).name not in [model.name for model in models]:
                models.append(_rehosted(other, models))
        return models

    def _obtain(self, argument: str, report: Report | None) -> list[Model]:
        try:
            self._found[argument] = self.library.obtain(argument, report)
        except CortexliteError:
            if report:
                raise
        return self._found[argument]

    def _adapted(
        self, argument: str, models: list[Model], writers: list[Model], report: Report | None
    ) -> Model:
        usage = f"--adapter is '{argument}'. Give NAME=ADAPTER[,base=MODEL][,scale=NUMBER]."
        if not (found := _ADAPTER.fullmatch(argument)):
            raise InvalidInput(usage)
        settings = dict(re.findall(r",(base|scale)=(.+?)(?=,(?:base|scale)=|$)", found[3]))
        if not re.fullmatch(r"-?(\d{1,2}\.?\d*|\.\d+)", scale := settings.get("scale", "1")):
            raise InvalidInput(usage)
        if "base" in settings:
            given = settings["base"]
            bases = [m for m in models if m.name == given] or self.library.obtain(given, report)
        else:
            bases = writers
        if len(bases) != 1:
            raise InvalidInput(f"--adapter {found[1]} needs one base. Add ',base=MODEL' to it.")
        entry = CatalogEntry(
            base=bases[0].name, adapter=located(found[2], Path()), scale=float(scale)
        )
        return self.library.derive(found[1], entry, bases[0], report)


def _writes(model: Model) -> bool:
    return not model.adapter and model.readable and model.header.task == "generation"


def _append(models: list[Model], model: Model, *, strict: bool) -> None:
    other = next((other for other in models if other.name.lower() == model.name.lower()), None)
    if other is None:
        models.append(model)
    elif strict and (other.files, other.adapter) != (model.files, model.adapter):
        raise InvalidInput(f"Two models are named '{model.name}'. Rename one with NAME=MODEL.")


def _with_draft(model: Model, draft: Model) -> Model:
    return replace(model, draft=draft, entry=structs.replace(model.entry, draft=draft.name))


def _rehosted(model: Model, models: list[Model]) -> Model:
    """The model, on the worker of a served one that is its base by another name."""
    if model.host is not model:
        for other in models:
            own = structs.replace(model.entry, draft=other.entry.draft or model.entry.draft)
            if (
                other.host is other
                and other.real_files == model.real_files
                and other.entry.loading == own.loading
            ):
                return replace(model, base=other, entry=own)
    return model
