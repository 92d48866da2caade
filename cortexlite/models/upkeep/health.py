"""What `doctor` finds wrong with the models and their records, and what it can do about it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cortexlite.ipc.errors import CortexliteError, Unservable, format_size
from cortexlite.models import added, ledger
from cortexlite.models.catalog import Catalog
from cortexlite.models.gguf.companions import projectors_beside
from cortexlite.models.inventory import locations
from cortexlite.models.model import Model
from cortexlite.models.record import Record
from cortexlite.models.reference import HubReference
from cortexlite.models.upkeep import cleanup

BY_REPAIR = "Run 'cortexlite doctor --repair'."


class Finding(NamedTuple):
    name: str  # of the entry, the model or the file
    problem: str
    remedy: str
    repair: Callable[[], str] | None = None  # returns a sentence on what it did

    @property
    def text(self) -> str:
        return f"{self.problem} {self.remedy}"


def plain_text(text: str) -> str:
    """Without the bytes of a file's name that are not UTF-8, which JSON cannot hold."""
    return text.encode(errors="replace").decode()


def by_name(findings: Iterable[Finding]) -> dict[str, str]:
    """One text for each name."""
    texts: dict[str, str] = {}
    for finding in findings:
        name, text = plain_text(finding.name), plain_text(finding.text)
        texts[name] = f"{texts[name]} {text}" if name in texts else text
    return texts


def in_records() -> Iterator[Finding]:
    for record in (ledger.RECORD, added.RECORD):
        if damaged := record.damaged():
            problem = f"{damaged[0]} is damaged."
            yield Finding(record.path.name, problem, BY_REPAIR, partial(_restore, record))


def in_catalog(catalog: Catalog, dead_ends: dict[str, str]) -> Iterator[Finding]:
    for path, problem in catalog.unread.items():
        yield Finding(path.name, problem, "Put the file right, or delete it.")
    for name, problem in catalog.mistakes.items():
        yield Finding(name, problem, "Correct the entry, or delete it.")
    for name, reason in dead_ends.items():
        yield dead_end(catalog, name, reason)


def dead_end(catalog: Catalog, name: str, reason: str) -> Finding:
    return Finding(name, f"{name} cannot be served. {reason}", _by_its_entry(catalog, name))


def in_models(catalog: Catalog, models: list[Model]) -> Iterator[Finding]:
    projectors: dict[Path, Model] = {}  # several models may have one beside them
    for model in models:
        if refusal := model.refusal:
            yield _refused(catalog, model, refusal)
            continue
        if why := model.why_no_draft:
            problem = f"{model.name} is served without its draft model. {why}"
            yield Finding(model.name, problem, _for_companion(catalog, model, model.entry.draft))
        if model.named_projector or model.missing_projector:
            try:
                _ = model.projector
            except Unservable as error:
                problem = f"{model.name} is served without images. {error.message}"
                remedy = _for_companion(catalog, model, model.entry.projector)
                yield Finding(model.name, problem, remedy)
        projectors |= dict.fromkeys(projectors_beside(model.files[0]), model)
    for file, model in projectors.items():
        if file != model.named_projector and (damage := cleanup.damage(file)):
            yield Finding(file.name, damage, _for_damage(model, file))


def _refused(catalog: Catalog, model: Model, refusal: str) -> Finding:
    files = [] if model.preview or model.problem else [*model.files, model.adapter]
    for file in filter(None, files):
        if damage := cleanup.damage(file):
            return Finding(model.name, damage, _for_damage(model, file))
    if model.name in catalog and not model.repo:
        remedy = _by_its_entry(catalog, model.name)
    elif model.app:
        remedy = f"Or remove it in {model.app}."
    elif model.adapter:
        remedy = "Put the adapter right, or serve without it."
    elif model.repo:
        remedy = f"'cortexlite rm {model.name}' frees it."
    else:
        remedy = "Put it right, or move it away."
    return Finding(model.name, refusal, remedy)


def _for_damage(model: Model, file: Path) -> str:
    if cleanup.replaceable(file):
        return f"Run 'cortexlite pull {model.checkpoint or model.name}', which sets it aside."
    return f"Replace it, in {model.app}." if model.app else "Replace it, or delete it."


def _for_companion(catalog: Catalog, model: Model, given: str | None) -> str:
    if model.name not in catalog:
        return "Put the file back, or stop naming it."
    remedy = _by_its_entry(catalog, model.name)
    if given and (HubReference.parse(given) or given in catalog):
        return f"Run 'cortexlite pull {model.name}'. Or: {remedy}"
    return remedy


def _by_its_entry(catalog: Catalog, name: str) -> str:
    if name in catalog.tables.get(added.RECORD.path, {}):
        return f"Put the file back, or run 'cortexlite rm {name}'."
    return f"Put the file in place, or correct [models.{name}] in {catalog.defined_in[name]}."


def unused_downloads(catalog: Catalog, installed: list[Model]) -> Iterator[Finding]:
    used = {model.repo for model in installed}
    parts = (entry.adapter or entry.projector or "" for entry in catalog.values())
    used |= {reference.repo for reference in map(HubReference.parse, parts) if reference}
    for repo in locations.cached_repos():
        try:
            files = cleanup.partials(repo) if repo in used else cleanup.leftovers(repo)
        except CortexliteError:  # a damaged ledger is a finding of its own
            continue
        if not (size := cleanup.size_of(files)):
            continue
        problem = f"{repo} has {format_size(size)} that no installed model uses."
        if repo in used:
            remedy = "Pull it again to go on, or free that with 'cortexlite doctor --repair'."
            yield Finding(repo, problem, remedy, partial(_free, repo))
        else:
            yield Finding(repo, problem, f"Pull it again to go on, or run 'cortexlite rm {repo}'.")


def _restore(record: Record[Any]) -> str:
    outcome = "restored it from its other copy" if (whole := record.repair()) else "began it afresh"
    if record is ledger.RECORD and not whole:
        outcome += ". Models fetched before now need 'cortexlite rm --force'"
    return f"Set the damaged {record.path.name} aside, and {outcome}."


def _free(repo: str) -> str:
    freed = cleanup.delete(cleanup.partials(repo))
    return f"Freed {format_size(freed)} of {repo}'s unfinished files."
