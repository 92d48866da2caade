"""cortexlite doctor."""

import platform
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from cortexlite import __version__
from cortexlite.cli import storage
from cortexlite.cli.options import AsJson, Catalogs, CpuKernels, Folders, Lenders
from cortexlite.cli.output import print_result, print_table, printable, say
from cortexlite.cli.remote import Remote
from cortexlite.home import home, home_digest, hub_cache
from cortexlite.ipc.devices import endpoints
from cortexlite.ipc.errors import CortexliteError, format_size, see
from cortexlite.ipc.loading import Build, Probe, Race
from cortexlite.models.catalog import Catalog
from cortexlite.models.library import Library
from cortexlite.models.upkeep import cleanup, health
from cortexlite.models.upkeep.health import BY_REPAIR, Finding
from cortexlite.pool import races
from cortexlite.pool.machine import default_threads, total_memory


def doctor(
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
    kernels: CpuKernels = "auto",
    repair: Annotated[
        bool, typer.Option("--repair", help="Set damaged stores aside, and save what is whole.")
    ] = False,
    rpc: Lenders = None,
    *,
    remote: Remote,
) -> None:
    """Show the build, the kernels, the devices, the memory, what is stored, and what is wrong."""
    import asyncio
    from importlib.metadata import version

    from cortexlite.pool.worker import ask_once

    problems, installed, entries = _examine(catalog, models_dir, repair=repair)
    problems += _known_to_the_server(remote, {problem["name"] for problem in problems})
    stored = storage.stored(entries)
    build = asyncio.run(ask_once(Probe(kernels, endpoints(rpc or ""), races.recall()), Build))
    loaded = {card["id"]: card["worker"] for card in remote.cards() if card["worker"]}
    facts = {
        "cortexlite": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "llama_cpp_python": version("llama-cpp-python"),
        "build": build.features,
        "kernels": build.kernels,
        "kernels_fallback": build.fallback,
        "races": list(map(_race_as_json, build.races)),
        "gpus": msgspec.to_builtins(build.gpus),
        "threads": default_threads(),
        "memory": total_memory(),
        "home": str(home()),
        "hub_cache": str(hub_cache()),
        "installed_models": installed,
    }
    if as_json:
        facts |= {"unused_cards": build.unused_cards, "loaded": loaded}
        facts |= {"problems": problems, "set_aside": list(map(str, storage.set_aside_files()))}
        facts |= {"stored": list(map(_as_json, stored))}
        facts |= {"your_files": list(map(str, storage.not_ours(stored)))}
        print_result(facts, [], as_json=True)
        return
    if fallback := facts.pop("kernels_fallback"):
        facts["kernels"] = f"llama (ours are off, because {fallback})"
    del facts["races"]
    gpus = [
        f"{gpu.name} ({gpu.description}, {format_size(gpu.free)} of {format_size(gpu.total)} free)"
        for gpu in build.gpus
    ]
    facts |= {
        "gpus": ", ".join(gpus) or "none that this build can use",
        "memory": format_size(total_memory()),
    }
    print_table([(key.replace("_", " "), value) for key, value in facts.items()])
    _print_races(build.races)
    for name, worker in loaded.items():
        where = f"{name} is loaded on {worker['device']}. {worker.get('why') or ''}"
        print(f"\n{printable(where.strip())}")
    for advice in build.unused_cards:
        print(f"\n{printable(advice)} {see('gpu')}")
    _print_stored(stored)
    print("" if problems else "\nNothing is wrong with the models or the stores.")
    for found in problems:
        print(printable(f"{found['name']}: {found['problem']} {found['remedy']}".strip()))
    print("If it is slow, does not fit or answers badly, 'cortexlite help' has the remedies.")


def _race_as_json(race: Race) -> dict[str, Any]:
    """The speeds are multiples of llama.cpp's."""
    return {
        "weights": race.kind,
        "threads": race.threads,
        "prefill": round(race.ours.prefill / race.theirs.prefill, 2),
        "decode": round(race.ours.decode / race.theirs.decode, 2),
        "generation": "llama" if race.lost("generation") else "ours",
        "embedding": "llama" if race.lost("embedding") else "ours",
    }


def _print_races(results: list[Race]) -> None:
    rows = [
        (
            *(row["weights"], row["threads"], f"{row['prefill']}x", f"{row['decode']}x"),
            *(row["generation"], row["embedding"]),
        )
        for row in map(_race_as_json, results)
    ]
    if rows:
        print("\nOur CPU kernels' speed as a multiple of llama.cpp's, and whose are used:")
        print_table([("WEIGHTS", "THREADS", "PREFILL", "DECODE", "TO GENERATE", "TO EMBED"), *rows])


def _print_stored(stored: list[storage.Stored]) -> None:
    rows = [
        (format_size(item.size), item.holds, shlex.join(["cortexlite", *item.freed_by]))
        for item in stored
    ]
    if others := storage.not_ours(stored):
        holds = f"Your own: {others[0].relative_to(home())}"
        if len(others) > 1:
            holds += f" and {len(others) - 1} more"
        rows.append((format_size(cleanup.size_of(others)), holds, "no command"))
    if rows:
        print()
        print_table([("SIZE", "STORED", "FREED BY"), *rows])


def _as_json(item: storage.Stored) -> dict[str, Any]:
    facts = {"name": item.name, "holds": item.holds, "size": item.size, "freed_by": item.freed_by}
    return facts | {"files": list(map(str, item.files))}


def _examine(
    catalogs: list[Path] | None, folders: list[Path] | None, *, repair: bool
) -> tuple[list[dict[str, str]], int, Catalog]:
    """The problems that are left, how many models are installed, and the catalog."""
    problems, installed, catalog = [], [], Catalog()

    def deal_with(findings: Iterable[Finding]) -> None:
        for name, problem, remedy, mend in findings:
            if repair and mend:
                say(mend())
            else:
                problems.append(
                    {"name": health.plain_text(name), "problem": problem, "remedy": remedy}
                )

    deal_with(health.in_records())
    deal_with(_in_response_store())
    try:
        library = Library(catalogs, folders)
        installed, catalog = library.installed(), library.catalog
        named = {problem["name"] for problem in problems}
        deal_with(finding for finding in library.findings(installed) if finding.name not in named)
        deal_with(health.unused_downloads(catalog, installed))
    except CortexliteError as error:
        deal_with([Finding("catalog", error.message, "Then run 'cortexlite doctor' again.")])
    return problems, len(installed), catalog


def _known_to_the_server(remote: Remote, named: set[str]) -> list[dict[str, str]]:
    """A running server has its own folders and flags, and has tried to load some models."""
    with suppress(CortexliteError, LookupError, TypeError):
        if (state := remote.call("library"))["home"] == home_digest():
            return [
                found | {"remedy": ""} for found in state["problems"] if found["name"] not in named
            ]
    return []


def _in_response_store() -> Iterator[Finding]:
    from cortexlite.server.response_store import ResponseStore

    store = ResponseStore(home() / "responses.sqlite3", 365)  # days, for rows that state none

    def salvage() -> str:
        kept, count = store.repair()
        return f"Kept the damaged store as {kept}, and saved {count} of its responses."

    try:
        if store.path.exists() and (problem := store.damage()):
            yield Finding(store.path.name, problem, BY_REPAIR, salvage)
    except CortexliteError as error:
        remedy = "Until that is put right, serve with --no-store."
        yield Finding(store.path.name, error.message, remedy)
