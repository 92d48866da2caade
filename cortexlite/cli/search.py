"""cortexlite search, and what `show` says of a repo on the hub."""

from typing import TYPE_CHECKING, Annotated

import typer

from cortexlite.cli.options import AsJson
from cortexlite.cli.output import print_result, printable
from cortexlite.ipc import limits
from cortexlite.ipc.errors import NotFound, format_size
from cortexlite.ipc.loading import LoadOptions

if TYPE_CHECKING:
    from cortexlite.pool.capacity import Capacity


def search(
    words: Annotated[list[str], typer.Argument(help="Words of its name.", show_default=False)],
    limit: Annotated[
        int, typer.Option("--limit", help="How many repos.", min=1, max=100, metavar="N")
    ] = limits.SEARCH_RESULTS,
    as_json: AsJson = False,
) -> None:
    """Find GGUF repos on Hugging Face, the most downloaded first."""
    from cortexlite.models.install import browse

    repos = browse.search(" ".join(words), limit)
    rows = [(r.id, f"{r.downloads:,}", f"{r.likes:,}", "gated" if r.gated else "") for r in repos]
    table = [("REPO", "DOWNLOADS", "LIKES", ""), *rows]
    none = "No GGUF repo has all those words in its name. Try fewer."
    print_result([repo._asdict() for repo in repos], table if repos else none, as_json=as_json)
    if repos and not as_json:
        print(printable(f"\n'cortexlite show {repos[0].id}' lists its sizes, and which fit."))


def show_repo(repo: str, options: LoadOptions, *, as_json: bool) -> None:
    from cortexlite.models.install import browse

    found = browse.contents(repo)
    if not found.quantisations and not found.checkpoint_size:
        raise NotFound(f"{found.repo} has no whole GGUF model and no safetensors checkpoint.")
    capacity = capacity_of(options)
    listed = [one._asdict() | {"fits": capacity.place(one.size)} for one in found.quantisations]
    facts = found._asdict() | {"installed": False, "quantisations": listed}
    if not listed:
        note = (
            f"{found.repo} has no GGUF file, and a checkpoint of "
            f"{format_size(found.checkpoint_size)}. 'cortexlite pull {found.repo}:Q4_K_M' converts "
            "and quantises it, or says how to."
        )
        return print_result(facts, note, as_json=as_json)
    rows = [
        (id, format_size(size), capacity.place(size), "the default" if is_default else "")
        for id, size, is_default in found.quantisations
    ]
    print_result(facts, [("PULL", "SIZE", "FITS", ""), *rows], as_json=as_json)
    if not as_json:
        print(f"\n{in_words(capacity)}")


def capacity_of(options: LoadOptions) -> "Capacity":
    import asyncio

    from cortexlite.pool.capacity import measure_capacity

    return asyncio.run(measure_capacity(options))


def in_words(capacity: "Capacity") -> str:
    cards = f", {format_size(capacity.gpu)} of it on GPUs" if capacity.gpu else ""
    return (
        f"Models may take {format_size(capacity.total)} here{cards}. FITS is an estimate for a "
        "short context."
    )
