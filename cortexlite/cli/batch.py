"""cortexlite batch."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from cortexlite.cli.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    ApiKey,
    Catalogs,
    ContextLength,
    CpuKernels,
    Draft,
    Folders,
    GpuLayers,
    Host,
    KVCache,
    KVCells,
    Memory,
    Port,
    Threads,
    loading_flags,
    open_library,
)
from cortexlite.cli.output import progress_bars, say
from cortexlite.cli.remote import Remote
from cortexlite.ipc.errors import CortexliteError, ModelFailure, NotFound
from cortexlite.sidecar import Server, ServerError

if TYPE_CHECKING:
    from cortexlite.models.library import Library


def batch(
    invocation: typer.Context,
    requests: Annotated[
        Path, typer.Argument(help="Requests in OpenAI's batch format.", metavar="IN.jsonl")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The results.", metavar="OUT.jsonl")
    ],
    context: ContextLength = None,
    catalog: Catalogs = None,
    models_dir: Folders = None,
    draft: Draft = None,
    gpu_layers: GpuLayers = None,
    threads: Threads = None,
    kv_cache: KVCache = None,
    kv_cells: KVCells = 0,
    kernels: CpuKernels = "auto",
    memory: Memory = None,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    api_key: ApiKey = None,
) -> None:
    """Run a file of requests. If it is cut off, the same command goes on.

    A running server that has the models is used, unless a flag here says how to load them.
    """
    import asyncio
    import secrets

    from cortexlite.batch.input_file import InputFile
    from cortexlite.batch.results import Results
    from cortexlite.batch.sending import send_all
    from cortexlite.cli.output import batch_progress

    with InputFile(requests) as source, Results(output, source) as results, ExitStack() as stack:
        if results.count:
            say(f"{results.count} of {source.count} requests were done before.")
        remote, flags = Remote(host, port, api_key), [*loading_flags(invocation).values()]
        flags += [f"--catalog={path}" for path in catalog or []]
        flags += [f"--models-dir={path}" for path in models_dir or []]
        url, key, wanted = remote.url, api_key, source.models()
        library, named = open_library(catalog, models_dir), []
        if wanted and (flags or not _serves(remote, library, wanted)):
            for name in wanted:  # it fetches a catalog's names, and no repo that a file names
                with progress_bars() as report, suppress(NotFound):
                    model = library.resolver(
                        report if library.catalog.name_of(name) else None
                    ).resolve(name)
                    named += [name] * bool(draft and "completion" in model.capabilities)
            key = secrets.token_hex(16)
            flags += ["--drain-timeout=0"]
            try:
                own = Server(*named, "@installed", api_key=key, options=flags)
                url = stack.enter_context(own).url
            except ServerError as error:
                raise ModelFailure(str(error)) from None
        with batch_progress(source.count, results.count) as advance:
            asyncio.run(send_all(url, key, source, results, advance))
        say(f"{output} has {results.count} results, and {results.failures} of them are errors.")


def _serves(remote: Remote, library: "Library", names: list[str]) -> bool:
    """Whether it is running, and has each of these that a server of our own would have."""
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
