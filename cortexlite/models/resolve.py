"""Decides which model a name means, from the catalog and an inventory.

Nothing here writes a file. Given an `Installer` as its inventory, the same rules fetch
what is missing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from cortexlite.ipc.errors import CortexliteError, InvalidInput, NotFound, Unservable, did_you_mean
from cortexlite.models.catalog import Catalog, CatalogEntry
from cortexlite.models.inventory import checkpoints
from cortexlite.models.inventory.locations import created_folder
from cortexlite.models.inventory.scan import Inventory, NotPulled
from cortexlite.models.model import Model
from cortexlite.models.reference import HubReference, untagged

_NEAREST = 5
_FAULTS = (NotFound, InvalidInput, Unservable)  # of an entry, and not of the hub or the disk


@dataclass
class Resolver:
    catalog: Catalog
    inventory: Inventory

    @cached_property
    def _entries(self) -> dict[str, Model | CortexliteError]:
        # Not through an Installer, which would fetch the whole catalog.
        on_disk = Resolver(self.catalog, Inventory(lambda: self.inventory.models))
        outcomes: dict[str, Model | CortexliteError] = {}
        for name in self.catalog:
            try:
                outcomes[name] = on_disk._entry(name)
            except CortexliteError as error:
                outcomes[name] = error
        return outcomes

    @property
    def dead_ends(self) -> dict[str, str]:
        """The entries that lead to no model, and that no pull would help, each with the reason."""
        return {
            name: outcome.message
            for name, outcome in self._entries.items()
            if not isinstance(outcome, Model | NotPulled)
        }

    @cached_property
    def installed(self) -> list[Model]:
        """The catalog's entries whose files are here, and then the files that no entry names."""
        entries = [outcome for outcome in self._entries.values() if isinstance(outcome, Model)]
        taken = {model.real_files for model in entries if not model.base}
        others = (m for m in self.inventory.models if m.app or m.real_files not in taken)
        unique: dict[str, Model] = {}
        for model in (*entries, *others):
            if not self.catalog.mistake_in(model.name):  # it would answer without those settings
                unique.setdefault(model.name, model)
        return list(unique.values())

    def resolve(self, given: str) -> Model:
        """The model with this name or from this repo. `given` is never taken as a path."""
        if mistake := self.catalog.mistake_in(given):
            raise Unservable(mistake, "model")
        for model in self.inventory.models:
            if model.app and model.name.lower() == given.lower():
                return model
        if name := self.catalog.name_of(given):
            return self._users_own(given, name) or self._entry(name)
        if (reference := HubReference.parse(given)) is None:
            return self._in_inventory(given)
        model = self.inventory.from_hub(reference)
        aliases = (model.name, *model.aliases)
        return replace(model, name=reference.repo, entry=CatalogEntry(given), aliases=aliases)

    def only_offers(self, name: str) -> bool:
        """Whether this is an entry of the built-in catalog that has not been pulled."""
        if name not in self.catalog.built_in:
            return False
        reference = HubReference.parse(self.catalog[name].source)
        return not (reference and self.inventory.pulled(reference))

    def _users_own(self, given: str, name: str) -> Model | None:
        """A model on this machine keeps its name when a release adds an entry of that name."""
        own = named(given, self.inventory.models) if self.only_offers(name) else None
        return self.inventory.prepared(own) if own and own.servable else None

    def as_listed(self, model: Model) -> Model:
        """A repo's model under its catalog name, if it has one."""
        listed = same_model(model, [m for m in self.installed if not m.app and not m.base])
        if listed and listed.name in self.catalog and model.name not in self.catalog:
            return listed
        return model

    def derive(self, name: str, entry: CatalogEntry, base: Model) -> Model:
        """A model made from another one, with an entry's settings or its adapter."""
        inherited = entry.over(base.entry)
        model = replace(base, name=name, entry=inherited, aliases=tuple(entry.aliases), base=base)
        if entry.adapter:
            if base.adapter:
                raise InvalidInput(f"{name}'s base, {base.name}, has an adapter already.")
            model = replace(model, app=None, adapter=self.inventory.adapter(entry.adapter, base))
        return model

    def _entry(self, name: str, *, with_draft: bool = True) -> Model:
        entry = self.catalog[name]
        parent = self.catalog.parent_of(name)
        if parent and not self._users_own(entry.origin, parent):
            model = self.derive(name, entry, self._entry(parent, with_draft=with_draft))
        elif entry.base:
            base = self._adapter_base(entry.base, with_draft=with_draft)
            # The base was given as a source, so another entry's prompt and sampling do not apply.
            bare = base if base.app else replace(base, entry=CatalogEntry(**base.entry.loading))
            model = replace(self.derive(name, entry, bare), base=base)
        elif (found := self._source(entry.source)).app or _is_made_from(entry, found):
            model = self.derive(name, entry, found)
        elif entry.created:
            model = replace(found, name=name, entry=entry, aliases=tuple(entry.aliases))
        else:
            aliases = (*entry.aliases, found.name, *found.aliases)
            model = replace(found, name=name, entry=entry, aliases=aliases)
        return self._with_companions(model, entry, with_draft=with_draft)

    def _with_companions(self, model: Model, entry: CatalogEntry, *, with_draft: bool) -> Model:
        """A model is served without a projector or a draft model that cannot be found."""
        if entry.projector:
            try:
                projector = self.inventory.projector(entry.projector)
                model = replace(model, named_projector=projector, missing_projector=None)
            except _FAULTS as error:
                model = replace(model, named_projector=None, missing_projector=error.message)
        if entry.draft is not None and with_draft:
            try:
                model = replace(model, draft=self._draft(entry.draft), missing_draft=None)
            except _FAULTS as error:
                model = replace(model, draft=None, missing_draft=error.message)
        return model

    def _source(self, given: str) -> Model:
        if Path(given).is_absolute():
            return self.inventory.prepared(only_model(self.inventory.at_path(Path(given)), given))
        if reference := HubReference.parse(given):
            return self.inventory.from_hub(reference)
        return self._in_inventory(given)

    def _adapter_base(self, given: str, *, with_draft: bool) -> Model:
        """An entry with this source if there is one, so that the two share a worker."""
        for name, entry in self.catalog.items():
            if entry.source == given:
                return self._entry(name, with_draft=with_draft)
        return self._source(given)

    def _draft(self, given: str) -> Model | None:
        """An empty name turns off a draft that the entry would inherit."""
        if (name := self.catalog.names.get(given.lower())) and not self._users_own(given, name):
            return self._entry(name, with_draft=False)
        return self._source(given) if given else None

    def _in_inventory(self, name: str) -> Model:
        if self.catalog.mistake_in(name):
            raise Unservable(f"The entry {name} has a mistake.", "model")
        if found := named(name, self.inventory.models):
            return self.inventory.prepared(found)
        stem, _, weight_type = name.rpartition(":")
        if (found := named(stem, self.inventory.models)) and found.checkpoint:
            typed = checkpoints.model_of(found.checkpoint, found.name, weight_type)
            return self.inventory.prepared(replace(typed, name=(*typed.aliases, name)[0]))
        near = _nearest(name, [*self.catalog, *(m.name for m in self.inventory.models)])
        raise NotFound(
            f"{name[:200]!r} is not a catalog name, an installed model or owner/repo[:QUANT]."
            f"{near} 'cortexlite search' looks on the hub.",
            "model",
            "model_not_found",
        )


def _is_made_from(entry: CatalogEntry, found: Model) -> bool:
    """Whether `create` made the entry from files that keep a name of their own."""
    return entry.created and not found.files[0].is_relative_to(created_folder())


def named(name: str, models: Sequence[Model]) -> Model | None:
    """The model of that name. An exact match beats another letter case, which beats an alias."""
    lower = name.lower()
    for matches in (
        lambda model: model.name == name,
        lambda model: model.name.lower() == lower,
        lambda model: lower in map(str.lower, model.aliases),
        lambda model: untagged(lower) in map(str.lower, (model.name, *model.aliases)),
    ):
        if found := next(filter(matches, models), None):
            return found
    return None


def find(name: str, models: Sequence[Model], pullable: Iterable[str] = ()) -> Model:
    if found := named(name, models):
        return found
    near = did_you_mean(name, {*(model.name for model in models), *pullable} - {name})
    raise NotFound(
        f"There is no model {name[:200]!r}.{near} {listing(models)}", "model", "model_not_found"
    )


def _nearest(name: str, known: list[str]) -> str:
    """As `did_you_mean`, and then the others of its family, such as gemma3-4b for gemma3:2b."""
    wanted = untagged(name[:200].lower())
    family = [other for other in known if other.lower().startswith(wanted.partition("-")[0])]
    close = get_close_matches(wanted, known, _NEAREST)
    found = list(dict.fromkeys([*get_close_matches(wanted, family, _NEAREST, 0), *close]))
    if not found:
        return ""
    others = f" Others are: {', '.join(found[1:_NEAREST])}." if found[1:] else ""
    return f" Did you mean '{found[0]}'?{others}"


def listing(models: Sequence[Model]) -> str:
    names = ", ".join(model.name for model in models)
    return f"The models are: {names}." if names else "No model is installed."


def only_model(models: list[Model], name: str) -> Model:
    if len(models) > 1:
        models = [model for model in models if model.servable] or models
    if len(models) > 1:
        raise InvalidInput(f"'{name}' must be one model, and it holds several. {listing(models)}")
    return models[0]


def with_unique_name(model: Model, others: Iterable[Model]) -> Model:
    """The model, under an alias such as owner/repo:Q8_0 if another file has taken its name."""
    taken = {other.name.lower() for other in others if other.files != model.files}
    name = next((n for n in (model.name, *model.aliases) if n.lower() not in taken), model.name)
    return model if name == model.name else replace(model, name=name)


def same_model(model: Model, others: Iterable[Model]) -> Model | None:
    """One with the same files, and with every setting that this one has."""
    for other in others:
        if other.entry.created and other.name != model.name:  # it never stands in for its source
            continue
        same_files = (other.real_files, other.adapter) == (model.real_files, model.adapter)
        if same_files and model.entry.settings in (CatalogEntry(), other.entry.settings):
            return other
    return None
