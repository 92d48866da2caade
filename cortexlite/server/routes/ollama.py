"""Ollama's API."""

import asyncio
from functools import partial
from typing import NoReturn

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.models import creation
from cortexlite.models.model import Model
from cortexlite.models.resolve import named
from cortexlite.protocols.ollama import models
from cortexlite.protocols.ollama.create import CopyRequest, CreateRequest
from cortexlite.protocols.ollama.failures import OLLAMA, line
from cortexlite.protocols.ollama.models import (
    NamedModel,
    OllamaPullRequest,
    RunningTags,
    ShowRequest,
    ShowResponse,
    Tags,
)
from cortexlite.protocols.ollama.reply import (
    Embedded,
    Generated,
    OldEmbedded,
    OllamaReply,
    embedded,
)
from cortexlite.protocols.ollama.request import (
    EmbedRequest,
    GenerateRequest,
    Generation,
    ModelUse,
    OldEmbedRequest,
    OllamaChatRequest,
)
from cortexlite.protocols.ollama.tools import ToolNames
from cortexlite.server.http.exchange import Exchange, off_loop
from cortexlite.server.http.relay import generate, pull_model, run_job
from cortexlite.server.pulls import Install
from cortexlite.server.routes.table import Table

table = Table(OLLAMA, "/api/")


@table.route("POST", "/api/chat", body=OllamaChatRequest, reply=Generated)
async def chat(exchange: Exchange, request: OllamaChatRequest) -> Generated | None:
    """Reply to a conversation, in Ollama's dialect. With no messages, load or unload the model."""
    names = ToolNames(request.tools or [])
    reply = OllamaReply(request.model, chat=True, names=names)
    if not request.messages:
        return reply.empty(await _load_or_unload(exchange, request))
    model = await exchange.service.model(request.model, "generation")
    await _grow(exchange, model, request)
    job = request.to_job(names, exchange.service.pool.context_of(model), model.entry.truncate)
    stream = request.stream is not False
    await generate(exchange, model, job, reply, stream=stream, keep_alive=request.idle_seconds)
    return None


@table.route("POST", "/api/generate", body=GenerateRequest, reply=Generated)
async def complete(exchange: Exchange, request: GenerateRequest) -> Generated | None:
    """Reply to one prompt. With none, load or unload the model."""
    reply = OllamaReply(request.model, chat=False)
    if not (request.prompt or request.suffix or request.images):
        return reply.empty(await _load_or_unload(exchange, request))
    model = await exchange.service.model(request.model, "generation")
    await _grow(exchange, model, request)
    job = request.to_job(has_template=bool(model.template))
    stream = request.stream is not False
    await generate(exchange, model, job, reply, stream=stream, keep_alive=request.idle_seconds)
    return None


@table.route("POST", "/api/embed", body=EmbedRequest, reply=Embedded)
async def embed(exchange: Exchange, request: EmbedRequest) -> Embedded:
    """Turn texts into unit vectors. Long ones are cut, unless `truncate` is false."""
    model = await exchange.service.model(request.model, "embedding")
    if not request.input:
        await _load_or_unload(exchange, request)
        return Embedded(request.model, [])
    job = request.to_job(model.dimensions)
    accumulator = await run_job(exchange, model, job, request.idle_seconds)
    return await off_loop(accumulator.size, embedded, request.model, accumulator)


@table.route("POST", "/api/embeddings", body=OldEmbedRequest, reply=OldEmbedded)
async def embed_one(exchange: Exchange, request: OldEmbedRequest) -> OldEmbedded:
    """Turn one text into a unit vector."""
    newer = EmbedRequest(model=request.model, input=request.prompt, keep_alive=request.keep_alive)
    vectors = (await embed(exchange, newer)).embeddings
    return OldEmbedded(vectors[0] if vectors else ())


@table.route("GET", "/api/tags", reply=Tags)
async def tags(exchange: Exchange) -> Tags:
    """List the models."""
    found = await exchange.service.servable_models()
    return Tags(await asyncio.to_thread(lambda: list(map(models.installed, found))))


@table.route("POST", "/api/show", body=ShowRequest, reply=ShowResponse)
async def show(exchange: Exchange, request: ShowRequest) -> ShowResponse:
    """Describe a model."""
    model = await exchange.service.listed_model(request.wanted)
    return await asyncio.to_thread(
        models.show_response, request, model, exchange.service.pool.context_of(model)
    )


@table.route("GET", "/api/ps", reply=RunningTags)
async def running(exchange: Exchange) -> RunningTags:
    """List the loaded models."""
    return RunningTags(
        [
            models.running(r.model, r.memory, plan.gpu_memory, plan.max_length, r.seconds_left)
            for r in exchange.service.pool.residents
            if (plan := r.profile) and r.takes_requests and r.model.files[0].exists()
        ]
    )


@table.route("POST", "/api/pull", body=OllamaPullRequest, reply=dict[str, str])
async def pull(exchange: Exchange, request: OllamaPullRequest) -> dict[str, str] | None:
    """Fetch a catalog name or hf.co/owner/repo[:QUANT]. Ollama's own registry is not used."""
    return await _install(exchange, request.wanted, stream=request.stream)


@table.route("POST", "/api/create", body=CreateRequest, reply=dict[str, str])
async def create(exchange: Exchange, request: CreateRequest) -> dict[str, str] | None:
    """Make a model from one that is served, with a system prompt and parameters of its own."""
    name, library = request.wanted, exchange.service.library
    source, table = request.to_entry()
    model = await exchange.service.listed_model(source)
    served = named(name, await exchange.service.models())  # the library knows no NAME=MODEL
    if served and not served.entry.created:
        raise creation.name_in_use(served.name)
    quantise = request.quantize or request.quantization
    install = partial(creation.create, library, name, model, table, quantise)
    return await _install(exchange, name, install, stream=request.stream)


@table.route("POST", "/api/copy", body=CopyRequest, reply=dict[str, str])
async def copy(exchange: Exchange, request: CopyRequest) -> dict[str, str] | None:
    """Give a served model a second name. The two share their weights."""
    same = CreateRequest(model=request.destination, source=request.source, stream=False)
    return await create(exchange, same)


@table.route("DELETE", "/api/delete", body=NamedModel, reply=dict[str, str])
async def delete(exchange: Exchange, request: NamedModel) -> dict[str, str]:
    """Unload a model and delete its files, if cortexlite fetched or made them."""
    await exchange.service.delete(request.wanted)
    return {"status": "success"}


@table.route("GET", "/api/version", reply=dict[str, str])
async def version(exchange: Exchange) -> dict[str, str]:
    """The version of Ollama whose API this server follows."""
    return {"version": models.VERSION}


@table.route("POST", "/api/blobs/{id}")
@table.route("POST", "/api/push")
async def not_offered(exchange: Exchange, id: str | None = None) -> NoReturn:
    """Not offered. 'cortexlite create' installs a file."""
    raise InvalidInput(
        "cortexlite takes no uploads, and pushes to no registry. To install a file, run "
        "'cortexlite create' on the server's machine."
    )


async def _install(
    exchange: Exchange, name: str, install: Install | None = None, *, stream: bool | None
) -> dict[str, str] | None:
    frame = None if stream is False else models.progress_line
    await pull_model(exchange, name.strip().removesuffix(":latest"), frame, install)
    if frame is None:
        return {"status": "success"}
    await exchange.write(line({"status": "success"}), last=True)
    return None


async def _load_or_unload(exchange: Exchange, request: ModelUse) -> str:
    """A request without input unloads the model if `keep_alive` is 0, and otherwise loads it.

    Returns the `done_reason` of the reply.
    """
    service = exchange.service
    if request.idle_seconds == 0:
        exchange.model, _ = await service.stop(request.model)
        return "unload"
    model = await service.model(request.model)
    exchange.model = model.name
    await _grow(exchange, model, request)
    await service.pool.start(model, keep_alive=request.idle_seconds)
    return "load"


async def _grow(exchange: Exchange, model: Model, request: ModelUse) -> None:
    if isinstance(request, Generation) and request.num_ctx > limits.SMALLEST_CONTEXT:
        await exchange.service.pool.grow(model, request.num_ctx)
