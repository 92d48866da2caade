"""pull, add, list and show: the models on this machine."""

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.structs import asdict

from cortexlite.cli.load_flags import Devices, PlanFlags
from cortexlite.cli.options import AsJson, Catalogs, Folders, Lenders, flag, model_argument
from cortexlite.cli.output import print_result, printable, progress_bars, say
from cortexlite.cli.remote import Remote
from cortexlite.cli.search import capacity_of, in_words, show_repo
from cortexlite.ipc.devices import Neighbours
from cortexlite.ipc.errors import CortexliteError, InvalidInput, NotFound, format_size
from cortexlite.ipc.loading import LoadOptions, Profile
from cortexlite.models.catalog import OWN_KEYS, CatalogEntry
from cortexlite.models.catalog_loader import built_in_file
from cortexlite.models.inventory import checkpoints
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.reference import HubReference
from cortexlite.models.resolve import only_model
from cortexlite.models.upkeep import cleanup
from cortexlite.models.upkeep.health import by_name, in_models, plain_text
from cortexlite.pool.sizing import describe_load, wanted_context

_NONE_INSTALLED = "No model is installed. 'cortexlite list --all' shows some to pull."


def pull(
    model: Annotated[
        str, model_argument("A catalog name, owner/repo[:QUANT] or a checkpoint folder.")
    ],
    catalog: Catalogs = None,
    as_json: AsJson = False,
    *,
    remote: Remote,
) -> None:
    """Download a model, and convert it if it has no GGUF. A damaged one is fetched again."""
    from cortexlite.models.install.pull import pull_missing_projector

    library = Library(catalog)
    folder, _ = checkpoints.split_type(Path(model))
    is_checkpoint = library.is_path(model) and checkpoints.is_checkpoint(folder)
    if not is_checkpoint and not library.catalog.name_of(model) and os.path.exists(model):  # noqa: PTH110
        how = "add" if Path(model).is_file() else "serve"
        if how == "add" or "/" not in model:
            raise InvalidInput(
                f"{model} is on this machine already. Use 'cortexlite {how} {model}'."
            )
    with progress_bars() as report:
        if is_checkpoint:
            pulled = only_model(library.obtain(model, library.resolver(report)), model)
        else:
            pulled = library.pull(model, report)
        pulled = library.resolver().as_listed(pulled)
        pull_missing_projector(pulled, report)
    if pulled.name not in library.catalog:
        pulled = next((m for m in library.installed() if m.files == pulled.files), pulled)
    for finding in in_models(library.catalog, [pulled]):
        say(finding.text)
    if not (catalog or is_checkpoint):
        remote.offer(model)
    facts = summary(pulled)
    where, size = pulled.adapter or pulled.files[0], format_size(facts["disk"])
    print_result(
        facts, f"Installed {pulled.name} at {where}. It takes {size} on disk.", as_json=as_json
    )


def add(
    file: Annotated[
        Path, typer.Argument(help="A GGUF file or a checkpoint folder.", show_default=False)
    ],
    name: Annotated[
        str | None, typer.Option("--name", help="Default: the file's stem.", metavar="NAME")
    ] = None,
    as_json: AsJson = False,
    *,
    remote: Remote,
) -> None:
    """Put a local model in the library, where it lies. 'rm' takes it out, and leaves its files."""
    with progress_bars() as report:
        model = Library().add(file, name, report)
    remote.offer(model.name)
    print_result(
        summary(model),
        f"Added {model.name}, at {model.checkpoint or model.files[0]}",
        as_json=as_json,
    )


def list_models(
    everything: Annotated[
        bool, flag("--all", "Also list the catalog's other models, and which fit.")
    ] = False,
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
    device: Devices = None,
    rpc: Lenders = None,
) -> None:
    """List the installed models, your catalog's others, and what is wrong with any of them."""
    library = Library(catalog, models_dir)
    models = library.installed()
    summaries = {plain_text(model.name): summary(model) for model in models}
    problems = by_name(library.findings(models))
    for name, file in library.catalog.defined_in.items():
        # Programs take the rows of --json for installed models, unless they have a problem.
        own = file != built_in_file() and not as_json
        wanted = everything or own or name in problems
        if wanted and name in library.catalog and name not in summaries:
            summaries[name] = _pullable(library, name)
    for name, problem in problems.items():
        nothing = {"name": name, "description": "", "source": "", "installed": False}
        summaries.setdefault(name, nothing)["problem"] = problem
    heading = ["NAME", "SIZE", "FOR", "SOURCE"]
    rows = [[s["name"], _size(s), _purpose(s), s["source"]] for s in summaries.values()]
    advice = ""
    if everything:
        advice = _advise(summaries, library, PlanFlags(device=device, rpc=rpc).options())
        heading.insert(2, "FITS")
        for row, facts in zip(rows, summaries.values(), strict=True):
            row.insert(2, facts.get("fits", "-"))
    shown = [heading, *rows] if rows else _NONE_INSTALLED
    print_result(list(summaries.values()), shown, as_json=as_json)
    if not as_json:
        for name, problem in problems.items():
            print(printable(f"\n{name}: {problem}"))
        if advice:
            print(printable(f"\n{advice}"))


def _advise(summaries: dict[str, dict[str, Any]], library: Library, options: LoadOptions) -> str:
    """Add to each summary where it would run and what it is suggested for. Returns the advice."""
    try:
        capacity = capacity_of(options)
    except CortexliteError as error:
        return f"What fits is not known. {error.message}"
    suggested = capacity.suggestions(library.catalog)
    for name, facts in summaries.items():
        if size := facts.get("size") or facts.get("download_size"):
            facts["fits"] = capacity.place(size)
        if purposes := [purpose for purpose, best in suggested.items() if best == name]:
            facts["suggested_for"] = purposes
    lines = [f"For {purpose}: cortexlite pull {name}" for purpose, name in suggested.items()]
    return "\n".join([in_words(capacity), *lines])


def show(
    model: Annotated[str, model_argument("A model, a catalog name, a path or owner/repo.")],
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
    hub: Annotated[
        bool, typer.Option("--hub", help="List its repo's quantisations, even if one is installed.")
    ] = False,
    *,
    plan: PlanFlags,
    remote: Remote,
) -> None:
    """Describe a model and how it would be fitted here, or a repo's sizes and which fit."""
    library = Library(catalog, models_dir)
    name = library.catalog.name_of(model)
    reference = HubReference.parse(library.catalog[name].source if name else model)
    if hub:
        if reference is None:
            raise InvalidInput(f"{model} does not come from the hub. Give owner/repo.")
        return show_repo(reference.repo, plan.options(), as_json=as_json)
    try:
        found = library.locate(model)
    except NotFound:
        if name is None and reference:
            return show_repo(reference.repo, plan.options(), as_json=as_json)
        if name is None:
            raise
        entry = library.catalog[name]
        facts = _pullable(library, name) | {"aliases": entry.aliases} | _settings(entry)
    else:
        facts = _details(found, plan.options(), remote)
        if problems := by_name(in_models(library.catalog, [found])):
            facts["problem"] = " ".join(problems.values())
    for problem in library.catalog.unread.values():
        say(problem)
    rows = [
        (key.replace("_", " "), _plain(key, value))
        for key, value in facts.items()
        if value not in ("", [])
    ]
    print_result(facts, rows, as_json=as_json)


def summary(model: Model) -> dict[str, Any]:
    entry, place = model.entry, model.checkpoint or model.files[0]
    facts: dict[str, Any] = {
        "name": plain_text(model.name),
        "description": entry.description,
        "source": entry.adapter or entry.source or model.repo or model.app or str(place),
        "installed": True,
        "files": list(map(str, model.files)),
        "size": model.size,
        "disk": model.size,
    }
    with suppress(CortexliteError):
        shared = model.base and not model.adapter
        facts["disk"] = 0 if shared else cleanup.size_of(cleanup.files_of(model))
    if model.checkpoint:
        facts["converted"] = not (model.preview or model.problem)
    try:
        model.check()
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
    model.check()
    header = model.header
    if model.preview:
        planned = {
            "context": wanted_context(model, options.context),
            "plan": f"Its first use converts it, to about {format_size(model.preview.size)}. "
            f"'cortexlite pull {model.checkpoint}:{model.preview.target.stem}' does so now.",
        }
    else:
        planned = _plan(model, options, remote)
    return summary(model) | {
        "aliases": list(dict.fromkeys(alias for alias in model.aliases if alias != model.name)),
        "architecture": header.architecture,
        "quantisation": header.quantisation,
        "trained_context": header.number("context_length"),
        **planned,
        **_settings(model.entry),
        "sampling": model.sampling.given,
        **_companions(model),
    }


def _plan(model: Model, options: LoadOptions, remote: Remote) -> dict[str, Any]:
    import asyncio

    from cortexlite.pool.worker import ask_once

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
            "seed": f"It needs an otherwise idle server: {plan.seed_caveat}."
            if plan.seed_caveat
            else "It holds under any load.",
            "plan": plan.reason,
        }
        if plan.head:
            planned["head"] = "It drafts with its multi-token-prediction head."
        elif plan.why_no_head:
            planned["head"] = f"It does not draft with its head, because {plan.why_no_head}."
    except CortexliteError as error:
        planned = {"context": wanted_context(model, options.context), "plan": error.message}
        if error.code == "insufficient_memory":
            planned["memory"] = fitted(2**62).memory
    if own := workers.get(model.host.name):
        planned["loaded_on"] = ". ".join(filter(None, [own["device"], own["why"]]))
    return planned


def _companions(model: Model) -> dict[str, str]:
    try:
        projector = str(model.projector or "")
    except CortexliteError as error:
        projector = error.message
    found = {
        "projector": projector,
        "adapter": model.adapter,
        "base": model.base and model.base.name,
        "draft": model.usable_draft and model.usable_draft.name,
    }
    return {key: str(value) for key, value in found.items() if value}


def _settings(entry: CatalogEntry) -> dict[str, Any]:
    """All that an entry sets. Those for its load are apart, since the plan has the same names."""
    settings = entry.settings
    given = {key: value for key, value in asdict(settings).items() if value is not None}
    shown_elsewhere = {*OWN_KEYS, *settings.loading, "adapter"}
    facts = {key: value for key, value in given.items() if key not in shown_elsewhere}
    facts["sampling"] = entry.sampling.given
    return facts | ({"load_settings": settings.loading} if settings.loading else {})


def _size(facts: dict[str, Any]) -> str:
    if "problem" in facts and not facts.get("disk"):
        return "-"
    if facts.get("converted") is False:
        return "not converted"
    if facts["installed"]:
        return format_size(facts["disk"]) if facts["disk"] else "shared"
    size = facts.get("download_size")
    return f"not pulled ({format_size(size)})" if size else "not pulled"


def _purpose(facts: dict[str, Any]) -> str:
    if "problem" in facts and "capabilities" not in facts:
        return "nothing: see below"
    width = f" ({facts['dimensions']} dimensions)" if "dimensions" in facts else ""
    return ", ".join(facts.get("capabilities", [facts["description"]])) + width


def _plain(key: str, value: Any) -> str:
    if key in ("size", "disk", "download_size", "memory", "gpu_memory"):
        return format_size(value)
    if key == "cards":
        return ", ".join(f"{format_size(card['memory'])} of {card['device']}" for card in value)
    if key in ("stop", "system", "template", "chat_template_kwargs"):  # to show their line breaks
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return ", ".join(f"{name} {inner}" for name, inner in value.items()) or "OpenAI's defaults"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, list) else str(value)
