"""What `doctor` finds wrong with the models and their records, and what it can do about it."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cortexlite.home import home
from cortexlite.ipc.errors import CortexliteError, format_size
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
    problem: str
    remedy: str
    repair: Callable[[], str] | None = None  # returns a sentence on what it did


def in_records() -> Iterator[Finding]:
    for record in (ledger.RECORD, added.RECORD):
        if damaged := record.damaged():
            yield Finding(f"{damaged[0]} is damaged.", BY_REPAIR, partial(_restore, record))


def in_models(catalog: Catalog, installed: list[Model]) -> Iterator[Finding]:
    seen = set()
    for model in installed:
        if model.lacks:
            yield Finding(model.lacks, f"Run 'cortexlite pull {model.name}'.")
        for file in filter(None, [*model.files, *projectors_beside(model.files[0]), model.adapter]):
            if file not in seen and file.exists() and (problem := cleanup.damage(file)):
                remedy = f"Replace it{f', in {model.app}' if model.app else ''}."
                if cleanup.replaceable(file):
                    remedy = f"Run 'cortexlite pull {model.name}', which sets it aside."
                yield Finding(problem, remedy)
            seen.add(file)
    for name, entry in catalog.items():
        if Path(entry.origin).is_absolute() and not Path(entry.origin).exists():
            remedy = f"Run 'cortexlite rm {name}'." if name in added.read() else "Edit the catalog."
            yield Finding(f"{name}'s file, {entry.origin}, is gone.", f"Put it back. Or: {remedy}")
    yield from _unused_downloads(catalog, installed)


def _unused_downloads(catalog: Catalog, installed: list[Model]) -> Iterator[Finding]:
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
            yield Finding(problem, remedy, partial(_free, repo))
        else:
            yield Finding(problem, f"Pull it again to go on, or run 'cortexlite rm {repo}'.")


def set_aside_files() -> list[Path]:
    folders = [home(), *map(locations.cache_folder, locations.cached_repos())]
    return sorted(file for folder in folders for file in folder.rglob("*.damaged-*"))


def _restore(record: Record[Any]) -> str:
    outcome = "restored it from its other copy" if (whole := record.repair()) else "began it afresh"
    if record is ledger.RECORD and not whole:
        outcome += ". Models fetched before now need 'cortexlite rm --force'"
    return f"Set the damaged {record.path.name} aside, and {outcome}."


def _free(repo: str) -> str:
    freed = cleanup.delete(cleanup.partials(repo))
    return f"Freed {format_size(freed)} of {repo}'s unfinished files."
