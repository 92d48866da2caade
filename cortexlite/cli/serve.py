"""cortexlite serve: builds the pool and the service, and runs the server."""

from typing import Annotated

from cortexlite.cli.load_flags import LoadFlags, parse_size
from cortexlite.cli.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    ApiKey,
    Catalogs,
    Folders,
    Host,
    Port,
    flag,
    model_argument,
)
from cortexlite.cli.output import progress_bars
from cortexlite.home import home
from cortexlite.ipc import limits
from cortexlite.models.library import Library
from cortexlite.models.selection import Selection


def serve(
    *,
    models: Annotated[
        list[str] | None,
        model_argument(
            "A catalog name, a .gguf path, a folder or owner/repo[:QUANT]. With none, or with "
            "@installed, every installed model is served, and loads on its first request.",
            metavar="[NAME=]MODEL",
            envvar="CORTEXLITE_MODELS",
            show_envvar=False,
        ),
    ] = None,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    catalog: Catalogs = None,
    models_dir: Folders = None,
    adapter: Annotated[
        list[str] | None,
        flag(
            "--adapter",
            "Serve a LoRA adapter under a name: a GGUF file, a PEFT folder or a repo. Add "
            "',base=MODEL' unless one chat model is named, and ',scale=N' to change its strength.",
            metavar="NAME=ADAPTER",
        ),
    ] = None,
    load: LoadFlags,
    idle_timeout: Annotated[
        float | None,
        flag(
            "--idle-timeout",
            "Unload a model after this long unused; 0 is never. Default: 300, and never for "
            "models named here.",
            min=0,
            metavar="SECONDS",
        ),
    ] = None,
    max_queue: Annotated[
        int,
        flag(
            "--max-queue",
            "Sequences that one model holds before it answers 429.",
            min=1,
            metavar="N",
        ),
    ] = limits.QUEUED_SEQUENCES,
    api_key: ApiKey = None,
    no_api_key: Annotated[
        bool, flag("--no-api-key", "Serve other machines without a key.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        flag("--allow-host", "Another name that clients call this server by.", metavar="NAME"),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        flag("--allow-origin", "Another web origin that may call it.", metavar="ORIGIN"),
    ] = None,
    store: Annotated[bool, flag("--store/--no-store", "Keep Responses on disk.")] = True,
    store_days: Annotated[
        float, flag("--store-days", "How long new Responses are kept.", min=0, metavar="DAYS")
    ] = 30,
    drain_timeout: Annotated[
        float,
        flag(
            "--drain-timeout",
            "How long running requests get when stopping.",
            min=0,
            metavar="SECONDS",
        ),
    ] = 30,
    sidecar: Annotated[
        bool, flag("--sidecar", "Print one JSON line when ready, and stop when stdin closes.")
    ] = False,
    log_json: Annotated[bool, flag("--log-json", "Log JSON lines.")] = False,
    verbose: Annotated[bool, flag("--verbose", "Also log what workers print.")] = False,
) -> None:
    """Serve models over the OpenAI API."""
    from cortexlite.pool.head_start import HeadStart
    from cortexlite.pool.pool import Pool, PoolOptions
    from cortexlite.server import lifecycle
    from cortexlite.server.http.access import Access
    from cortexlite.server.lifeline import Lifeline
    from cortexlite.server.logs import configure_logging
    from cortexlite.server.metrics import Metrics
    from cortexlite.server.response_store import ResponseStore
    from cortexlite.server.service import Service, load_tiktoken

    lifeline = Lifeline() if sidecar else None
    configure_logging(as_json=log_json, verbose=verbose)
    access = Access(host, api_key, no_api_key, tuple(allow_host or ()), tuple(allow_origin or ()))
    options, budget = load.options(), parse_size(load.memory, "--memory")
    lifecycle.listen(host, port).close()  # a port in use should not cost a download first
    library = Library(catalog, models_dir)
    selection = Selection(library, models or [], adapter or [], load.draft)
    with progress_bars() as report:
        named = selection.install(report)
    head_start = load.invocation.ensure_object(HeadStart)  # `__main__.py` has usually made it
    if not named:
        head_start.end_worker()
    pinned = frozenset(model.host.name for model in named)
    pool = Pool(PoolOptions(options, budget, idle_timeout, pinned, max_queue), head_start.worker)
    responses = ResponseStore(home() / "responses.sqlite3", store_days) if store else None
    service = Service(selection, pool, Metrics(pool), responses, load_tiktoken(library))
    head_start.runner.run(lifecycle.serve(service, named, access, port, drain_timeout, lifeline))
