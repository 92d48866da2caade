"""cortexlite doctor."""

import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from cortexlite import __version__
from cortexlite.cli.options import AsJson, Catalogs, CpuKernels, Lenders
from cortexlite.cli.output import print_result, print_table, printable, say
from cortexlite.cli.remote import Remote
from cortexlite.home import home, hub_cache
from cortexlite.ipc.devices import endpoints
from cortexlite.ipc.errors import CortexliteError, format_size
from cortexlite.ipc.loading import Build, Probe
from cortexlite.models.library import Library
from cortexlite.models.upkeep.health import (
    BY_REPAIR,
    Finding,
    in_models,
    in_records,
    set_aside_files,
)
from cortexlite.pool.machine import default_threads, total_memory


def doctor(
    catalog: Catalogs = None,
    as_json: AsJson = False,
    kernels: CpuKernels = "auto",
    repair: Annotated[
        bool, typer.Option("--repair", help="Set damaged stores aside, and save what is whole.")
    ] = False,
    rpc: Lenders = None,
    *,
    remote: Remote,
) -> None:
    """Show the build, the kernels, the devices, the memory, the paths, and what is damaged."""
    import asyncio
    from importlib.metadata import version

    from cortexlite.pool.worker import ask_once

    problems, installed = _examine(catalog, repair=repair)
    build = asyncio.run(ask_once(Probe(kernels, endpoints(rpc or "")), Build))
    loaded = {card["id"]: card["worker"] for card in remote.cards() if card["worker"]}
    facts = {
        "cortexlite": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "llama_cpp_python": version("llama-cpp-python"),
        "build": build.features,
        "kernels": build.kernels,
        "kernels_fallback": build.fallback,
        "gpus": msgspec.to_builtins(build.gpus),
        "threads": default_threads(),
        "memory": total_memory(),
        "home": str(home()),
        "hub_cache": str(hub_cache()),
        "installed_models": installed,
    }
    if as_json:
        facts |= {"unused_cards": build.unused_cards, "loaded": loaded}
        facts |= {"problems": problems, "set_aside": list(map(str, set_aside_files()))}
        print_result(facts, [], as_json=True)
        return
    if fallback := facts.pop("kernels_fallback"):
        facts["kernels"] = f"llama (ours are off, because {fallback})"
    gpus = [
        f"{gpu.name} ({gpu.description}, {format_size(gpu.free)} of {format_size(gpu.total)} free)"
        for gpu in build.gpus
    ]
    facts |= {
        "gpus": ", ".join(gpus) or "none that this build can use",
        "memory": format_size(total_memory()),
    }
    print_table([(key.replace("_", " "), value) for key, value in facts.items()])
    for name, worker in loaded.items():
        where = f"{name} is loaded on {worker['device']}. {worker.get('why') or ''}"
        print(f"\n{printable(where.strip())}")
    for advice in build.unused_cards:
        print(f"\n{printable(advice)}")
    print("" if problems else "\nNo store is damaged.")
    for found in problems:
        print(printable(f"{found['problem']} {found['remedy']}"))
    for file in set_aside_files():
        size = format_size(file.stat().st_size)
        print(printable(f"{file} ({size}) was set aside. Delete it when you no longer want it."))


def _examine(catalogs: list[Path] | None, *, repair: bool) -> tuple[list[dict[str, str]], int]:
    """The problems that are left, and how many models are installed."""
    problems, installed = [], []

    def deal_with(findings: Iterable[Finding]) -> None:
        for finding in findings:
            if repair and finding.repair:
                say(finding.repair())
            else:
                problems.append({"problem": finding.problem, "remedy": finding.remedy})

    deal_with(in_records())
    deal_with(_in_response_store())
    try:
        library = Library(catalogs)
        installed = library.installed()
        deal_with(in_models(library.catalog, installed))
    except CortexliteError as error:
        problems.append({"problem": error.message, "remedy": "Then run 'cortexlite doctor' again."})
    return problems, len(installed)


def _in_response_store() -> Iterator[Finding]:
    from cortexlite.server.response_store import ResponseStore

    store = ResponseStore(home() / "responses.sqlite3", 365)  # days, for rows that state none

    def salvage() -> str:
        kept, count = store.repair()
        return f"Kept the damaged store as {kept}, and saved {count} of its responses."

    try:
        if store.path.exists() and (problem := store.damage()):
            yield Finding(problem, BY_REPAIR, salvage)
    except CortexliteError as error:
        yield Finding(error.message, "Until that is put right, serve with --no-store.")
