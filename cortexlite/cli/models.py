"""pull, add, list, show and rm: the models on this machine."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from cortexlite.cli.load_flags import PlanFlags
from cortexlite.cli.options import AsJson, Catalogs, Folders, flag, model_argument
from cortexlite.cli.output import print_result, printable, progress_bars
from cortexlite.cli.remote import Remote
from cortexlite.ipc.devices import Neighbours
from cortexlite.ipc.errors import CortexliteError, InvalidInput, NotFound, format_size
from cortexlite.ipc.loading import LoadOptions, Profile
from cortexlite.models import added
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.reference import HubReference
from cortexlite.models.upkeep import cleanup
from cortexlite.pool.sizing import describe_load, wanted_context

_NONE_INSTALLED = "No model is installed. 'cortexlite list --all' shows some to pull."


def pull(
    model: Annotated[str, model_argument("A catalog name or owner/repo[:QUANT].")],
    catalog: Catalogs = None,
    as_json: AsJson = False,
    *,
    remote: Remote,
) -> None:
    """Download a model, and convert it if it has no GGUF. A damaged one is fetched again."""
    from cortexlite.models.install.pull import pull_missing_projector

    library = Library(catalog)
    if not library.catalog.name_of(model) and os.path.exists(model):  # noqa: PTH110
        how = "add" if Path(model).is_file() else "serve"
        if how == "add" or "/" not in model:
            raise InvalidInput(
                f"{model} is on this machine already. Use 'cortexlite {how} {model}'."
            )
    with progress_bars() as report:
        pulled = library.pull(model, report)
        pulled = library.resolver().as_listed(pulled)
        pull_missing_projector(pulled, report)
    if pulled.name not in library.catalog:
        pulled = next((m for m in library.installed() if m.files == pulled.files), pulled)
    if not catalog:
        remote.offer(model)
    facts = _summary(pulled)
    where, size = pulled.adapter or pulled.files[0], format_size(facts["disk"])
    print_result(
        facts, f"Installed {pulled.name} at {where}. It takes {size} on disk.", as_json=as_json
    )


def add(
    file: Annotated[Path, typer.Argument(help="A GGUF file.", show_default=False)],
    name: Annotated[
        str | None, typer.Option("--name", help="Default: the file's stem.", metavar="NAME")
    ] = None,
    as_json: AsJson = False,
    *,
    remote: Remote,
) -> None:
    """Put a local file in the library, where it lies. 'rm' takes it out, and leaves the file."""
    model = Library().add(file, name)
    remote.offer(model.name)
    print_result(_summary(model), f"Added {model.name}, at {model.files[0]}", as_json=as_json)


def list_models(
    everything: Annotated[bool, flag("--all", "Also list the catalog's other models.")] = False,
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
) -> None:
    """List the installed models."""
    library = Library(catalog, models_dir)
    summaries = [_summary(model) for model in library.installed()]
    if everything:
        installed = {summary["name"] for summary in summaries}
        summaries += [_pullable(library, name) for name in library.catalog if name not in installed]
    rows = [(s["name"], _size(s), s.get("problem") or _purpose(s), s["source"]) for s in summaries]
    shown = [("NAME", "SIZE", "FOR", "SOURCE"), *rows] if rows else _NONE_INSTALLED
    print_result(summaries, shown, as_json=as_json)


def show(
    model: Annotated[str, model_argument("An installed model, a catalog name or a .gguf path.")],
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
    *,
    plan: PlanFlags,
    remote: Remote,
) -> None:
    """Describe a model, and how it would be fitted to this machine."""
    library = Library(catalog, models_dir)
    try:
        facts = _details(library.locate(model), plan.options(), remote)
    except NotFound:
        if (name := library.catalog.name_of(model)) is None:
            raise
        facts = _pullable(library, name)
    rows = [
        (key.replace("_", " "), _plain(key, value))
        for key, value in facts.items()
        if value not in ("", [])
    ]
    print_result(facts, rows, as_json=as_json)


def rm(
    models: Annotated[list[str], model_argument("Installed models.", metavar="MODEL")],
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
    force: Annotated[
        bool, typer.Option("--force", help="Delete from the hub cache, whoever fetched it.")
    ] = False,
    *,
    remote: Remote,
) -> None:
    """Delete models that cortexlite fetched or made, or what an unfinished pull left."""
    library = Library(catalog, models_dir)
    found = [_removal(library, given, force) for given in models]  # refuse before deleting any
    removals = {removal.name: removal for removal in found}
    loaded = [card for card in remote.cards() if card["loaded"]]
    for _, model, remove in removals.values():
        if model and not model.adapter:
            for card in loaded:
                if card["files_digest"] == model.digests[0]:
                    remote.call("models/stop", {"model": card["id"]})
        outcome = remove()
        if not as_json:
            print(printable(outcome))
    print_result({"deleted": list(removals)}, [], as_json=as_json)


class _Removal(NamedTuple):
    name: str
    model: Model | None  # if it is installed
    remove: Callable[[], str]  # returns a sentence on what it did


def _removal(library: Library, given: str, force: bool) -> _Removal:
    name, model = library.catalog.name_of(given) or given, None
    stranded: list[Path] = []
    try:
        model = library.locate(given)
        name = model.name
    except NotFound:
        if name not in added.read():
            entry = library.catalog.get(name)
            reference = HubReference.parse(entry.adapter or entry.source if entry else given)
            if not (reference and (stranded := cleanup.stranded(reference.repo, force=force))):
                raise
    in_place = name in added.read()
    if model and not (in_place or force):
        cleanup.check_removable(model)

    def remove() -> str:
        if in_place:
            return f"Removed {name} from the library, and left {added.forget(name)}"
        if model:
            return f"Deleted {name}, and freed {format_size(cleanup.remove(model, force=force))}"
        freed = cleanup.delete(stranded, force=force)
        return f"Freed {format_size(freed)} that a pull of {name} left"

    return _Removal(name, model, remove)


def _summary(model: Model) -> dict[str, Any]:
    entry = model.entry
    facts: dict[str, Any] = {
        "name": model.name,
        "description": entry.description,
        "source": entry.adapter or entry.source or model.repo or model.app or str(model.files[0]),
        "installed": True,
        "files": list(map(str, model.files)),
        "size": model.size,
        "disk": model.size,
    }
    with suppress(CortexliteError):
        shared = model.base and not model.adapter
        facts["disk"] = 0 if shared else cleanup.size_of(cleanup.files_of(model))
    try:
        vectors = {"dimensions": model.dimensions} if model.dimensions else {}
        return facts | {"capabilities": model.capabilities} | vectors
    except CortexliteError as error:
        return facts | {"problem": error.message}


def _pullable(library: Library, name: str) -> dict[str, Any]:
    entry = library.catalog[name]
    return {
        "name": name,
        "description": entry.description,
        "source": entry.adapter or entry.source,
        "installed": False,
    } | ({"download_size": round(entry.download_gb * 1e9)} if entry.download_gb else {})


def _details(model: Model, options: LoadOptions, remote: Remote) -> dict[str, Any]:
    import asyncio

    from cortexlite.pool.worker import ask_once

    header = model.header
    workers = {w["model"]: w for card in remote.cards() if (w := card["worker"]) and "cards" in w}
    held: Counter[str] = Counter()  # by the running server. The plan is for cards without it.
    for worker in workers.values():
        held.update({card["device"]: card["memory"] for card in worker["cards"]})

    def fitted(budget: int | None) -> Profile:
        load = describe_load(model.host, options, budget)
        load.neighbours = Neighbours(leaving=dict(held))
        return asyncio.run(ask_once(load, Profile))

    try:
        plan = fitted(None)
        planned: dict[str, Any] = {
            "context": plan.max_length,
            "memory": plan.memory,
            "gpu_memory": plan.gpu_memory,
            "gpu_layers": plan.placement.layers,
            "device": plan.where,
            "cards": msgspec.to_builtins(plan.cards),
            "sequences": plan.slots,
            "plan": plan.reason,
        }
    except CortexliteError as error:
        planned = {"context": wanted_context(model, options.context), "plan": error.message}
        if error.code == "insufficient_memory":
            planned["memory"] = fitted(2**62).memory
    if own := workers.get(model.host.name):
        planned["loaded_on"] = ". ".join(filter(None, [own["device"], own["why"]]))
    return _summary(model) | {
        "architecture": header.architecture,
        "quantisation": header.quantisation,
        "trained_context": header.number("context_length"),
        **planned,
        "sampling": model.sampling.given,
        **_companions(model),
    }


def _companions(model: Model) -> dict[str, str]:
    try:
        projector = str(model.projector or "")
    except CortexliteError as error:
        projector = error.message
    found = {
        "projector": projector,
        "adapter": model.adapter,
        "draft": model.draft and model.draft.name,
    }
    return {key: str(value) for key, value in found.items() if value}


def _size(summary: dict[str, Any]) -> str:
    if summary["installed"]:
        return format_size(summary["disk"]) if summary["disk"] else "shared"
    size = summary.get("download_size")
    return f"not pulled ({format_size(size)})" if size else "not pulled"


def _purpose(summary: dict[str, Any]) -> str:
    width = f" ({summary['dimensions']} dimensions)" if "dimensions" in summary else ""
    return ", ".join(summary.get("capabilities", [summary["description"]])) + width


def _plain(key: str, value: Any) -> str:
    if key in ("size", "disk", "download_size", "memory", "gpu_memory"):
        return format_size(value)
    if key == "cards":
        return ", ".join(f"{format_size(card['memory'])} of {card['device']}" for card in value)
    if isinstance(value, dict):
        return ", ".join(f"{name} {inner}" for name, inner in value.items()) or "OpenAI's defaults"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, list) else str(value)
