"""The models that a server offers: those on its command line, those pulled since, and the rest."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from cortexlite.ipc.errors import CortexliteError, InvalidInput
from cortexlite.models.catalog import CatalogEntry, path_or_name
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.resolve import Resolver, only_model, same_model, with_unique_name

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

    def install(self, report: Report) -> list[Model]:
        """Fetch the models on the command line, and return them. Any problem is raised."""
        return self._named(lambda: self.library.resolver(report), strict=True)

    def came_with_a_folder(self, model: Model) -> bool:
        """Whether it is one of several that a single argument gave."""
        several = (found for found in self._found.values() if len(found) > 1)
        return any(model.files == other.files for found in several for other in found)

    def offered(self) -> list[Model]:
        resolver = self.library.resolver()
        models = self._named(lambda: resolver, strict=False)
        models = [model for model in models if os.path.lexists(model.files[0])]
        others = []
        for name in self.pulled:
            with suppress(CortexliteError):
                others.append(resolver.as_listed(resolver.resolve(name)))
        everything = INSTALLED in self.arguments or not (self.arguments or self.adapters)
        others += resolver.installed if everything else self.library.scanner.in_folders()
        for other in (m for m in others if not self.library.catalog.mistake_in(m.name)):
            same = None if other.base or other.app else same_model(other, models)
            if same and not {same.name, other.name} <= self.library.catalog.keys():
                aliases = (*same.aliases, other.name, *other.aliases)
                models[models.index(same)] = replace(same, aliases=aliases)
            elif (other := with_unique_name(other, models)).name not in [m.name for m in models]:
                models.append(_on_served_base(other, models))
        return models

    def _named(self, resolver: Callable[[], Resolver], *, strict: bool) -> list[Model]:
        """The models on the command line. Unless `strict`, one that is gone is as it last was."""
        tolerated = () if strict else (CortexliteError,)

        def obtain(argument: str) -> list[Model]:
            with suppress(*tolerated):
                self._found[argument] = self.library.obtain(argument, resolver())
            return self._found[argument]

        models: list[Model] = []
        for argument in self.arguments:
            if argument != INSTALLED:
                for model in obtain(argument):
                    _append(models, with_unique_name(model, models), strict=strict)
        bases = list(filter(_can_be_base, models)) if self.draft or self.adapters else []
        if self.draft:
            if strict and not bases:
                raise InvalidInput("--draft needs a model that generates text to be named too.")
            draft = only_model(obtain(self.draft), self.draft)
            drafting = {m.name: _with_draft(m, draft) for m in bases}
            if strict and (why := next(iter(drafting.values())).why_no_draft):
                raise InvalidInput(why)
            models, bases = [drafting.get(m.name, m) for m in models], list(drafting.values())
        for argument in self.adapters:
            with suppress(*tolerated):
                self._found[argument] = [self._adapted(argument, models, bases, resolver())]
            _append(models, self._found[argument][0], strict=strict)
        return [_on_served_base(model, models) for model in models]

    def _adapted(
        self, argument: str, models: list[Model], bases: list[Model], resolver: Resolver
    ) -> Model:
        usage = f"--adapter is '{argument}'. Give NAME=ADAPTER[,base=MODEL][,scale=NUMBER]."
        if not (found := _ADAPTER.fullmatch(argument)):
            raise InvalidInput(usage)
        settings = dict(re.findall(r",(base|scale)=(.+?)(?=,(?:base|scale)=|$)", found[3]))
        if not re.fullmatch(r"-?(\d{1,2}\.?\d*|\.\d+)", scale := settings.get("scale", "1")):
            raise InvalidInput(usage)
        if "base" in settings:
            given = settings["base"]
            bases = [m for m in models if m.name == given] or self.library.obtain(given, resolver)
        if len(bases) != 1:
            raise InvalidInput(f"--adapter {found[1]} needs one base. Add ',base=MODEL' to it.")
        entry = CatalogEntry(
            base=bases[0].name, adapter=path_or_name(found[2], Path()), scale=float(scale)
        )
        return resolver.derive(found[1], entry, bases[0])


def _can_be_base(model: Model) -> bool:
    return not model.adapter and model.servable and model.header.task == "generation"


def _append(models: list[Model], model: Model, *, strict: bool) -> None:
    other = next((other for other in models if other.name.lower() == model.name.lower()), None)
    if other is None:
        models.append(model)
    elif strict and (other.files, other.adapter) != (model.files, model.adapter):
        raise InvalidInput(f"Two models are named '{model.name}'. Rename one with NAME=MODEL.")


def _with_draft(model: Model, draft: Model) -> Model:
    entry = structs.replace(model.entry, draft=draft.name)
    return replace(model, draft=draft, missing_draft=None, entry=entry)


def _on_served_base(model: Model, models: list[Model]) -> Model:
    """If the model's base is served under another name, share that one's worker."""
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
