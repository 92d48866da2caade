"""cortexlite batch: chooses a server, and runs a file of requests through it."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from cortexlite.cli.load_flags import LoadFlags
from cortexlite.cli.options import Catalogs, Folders
from cortexlite.cli.output import batch_progress, progress_bars, say
from cortexlite.cli.remote import Remote, own_server
from cortexlite.ipc.errors import CortexliteError, NotFound
from cortexlite.models.library import Library
from cortexlite.models.model import Model


def batch(
    *,
    requests: Annotated[
        Path, typer.Argument(help="Requests in OpenAI's batch format.", metavar="IN.jsonl")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The results.", metavar="OUT.jsonl")
    ],
    catalog: Catalogs = None,
    models_dir: Folders = None,
    load: LoadFlags,
    remote: Remote,
) -> None:
    """Run a file of requests. If it is cut off, the same command goes on.

    A running server that has the models is used, unless a flag here says how to load them.
    """
    import asyncio

    from cortexlite.batch.input_file import InputFile
    from cortexlite.batch.results import Results
    from cortexlite.batch.sending import send_all

    with InputFile(requests) as source, Results(output, source) as results, ExitStack() as stack:
        if results.count:
            say(f"{results.count} of {source.count} requests were done before.")
        library, wanted = Library(catalog, models_dir), source.models()
        for problem in library.catalog.unread.values():
            say(problem)
        flags = list(load.typed().values())
        if wanted and (flags or catalog or models_dir or not _serves(remote, library, wanted)):
            found = _install(library, wanted)
            # --draft applies to the models that are named.
            named = [n for n in found if load.draft and "completion" in found[n].capabilities]
            remote = stack.enter_context(
                own_server([*named, "@installed"], catalog, models_dir, flags)
            )
        with batch_progress(source.count, results.count) as advance:
            asyncio.run(send_all(remote.url, remote.api_key, source, results, advance))
        say(f"{output} has {results.count} results, and {results.failures} of them are errors.")


def _install(library: Library, names: list[str]) -> dict[str, Model]:
    """Fetch the names that are in the catalog. A file of requests may not fetch any other repo."""
    found = {}
    for name in names:
        with progress_bars() as report, suppress(NotFound):
            resolver = library.resolver(report if library.catalog.name_of(name) else None)
            found[name] = resolver.resolve(name)
    return found


def _serves(remote: Remote, library: Library, names: list[str]) -> bool:
    """Whether a server is running, and lacks none of these models that our own would have."""
    if not remote.cards():
        return False
    for name in names:
        try:
            remote.call(f"models/{quote(name)}")
        except CortexliteError:
            with suppress(CortexliteError):
                if library.catalog.name_of(name) or library.resolver().resolve(name):
                    return False
    return True
