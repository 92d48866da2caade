"""Listing, pulling, loading, unloading and deleting models."""

import asyncio
import math
from typing import Any

from cortexlite.home import home_digest
from cortexlite.ipc.errors import NotFound
from cortexlite.models.model import Model
from cortexlite.protocols.anthropic.models import VERSION_HEADER, model_info, model_page
from cortexlite.protocols.cortex import (
    DeletedModel,
    LibraryState,
    Loaded,
    ModelCard,
    ModelList,
    ModelProblem,
    ModelRequest,
    Outcome,
    PullableModel,
    PullRequest,
    StartRequest,
    StopOutcome,
)
from cortexlite.protocols.openai.failures import OPENAI
from cortexlite.protocols.reply import sse
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.http.relay import pull_model
from cortexlite.server.routes.table import Table
from cortexlite.server.service import Service

table = Table(OPENAI)


@table.route("GET", "/v1/models", reply=ModelList, query=("limit", "after_id", "before_id"))
async def list_models(exchange: Exchange, **page: str | None) -> ModelList | dict[str, Any]:
    """List the models, and which of them are loaded. Only Anthropic's clients get pages."""
    models = await exchange.service.servable_models()
    cards = await _cards(exchange.service, models)
    if VERSION_HEADER not in exchange.headers:
        return ModelList(cards)
    return model_page(await asyncio.to_thread(list, map(model_info, cards, models)), **page)


@table.route("GET", "/v1/models/{id}", reply=ModelCard)
async def get_model(exchange: Exchange, id: str) -> ModelCard | dict[str, Any]:
    """Describe one model."""
    model = await exchange.service.listed_model(id)
    (card,) = await _cards(exchange.service, [model])
    if VERSION_HEADER not in exchange.headers:
        return card
    return await asyncio.to_thread(model_info, card, model)


@table.route("DELETE", "/v1/models/{id}", reply=DeletedModel)
async def delete_model(exchange: Exchange, id: str) -> DeletedModel:
    """Unload a model and delete its files, if cortexlite fetched or made them."""
    model = await exchange.service.delete(id)
    return DeletedModel(model.name)


@table.route("POST", "/v1/models/start", body=StartRequest, reply=Outcome)
async def start_model(exchange: Exchange, request: StartRequest) -> Outcome:
    """Load a model, with a context length and GPU layers if given."""
    request.check()
    model = await exchange.service.model(request.model)
    layers = model.header.layers if request.ngl == -1 else request.ngl
    ready = await exchange.service.pool.start(model, request.ctx_len, layers)
    loaded = f"Loaded on {ready.device}, with a context of {ready.context}"
    return Outcome("loaded", model.name, f"{loaded}. {ready.why}" if ready.why else loaded)


@table.route("POST", "/v1/models/stop", body=ModelRequest, reply=StopOutcome)
async def stop_model(exchange: Exchange, request: ModelRequest) -> StopOutcome:
    """Unload a model, once its replies have finished."""
    name, was_loaded = await exchange.service.stop(request.model)
    message = "Unloaded" if was_loaded else "It was not loaded"
    return StopOutcome("unloaded", name, message, was_loaded)


@table.route("POST", "/v1/models/pull", body=PullRequest, reply=Outcome)
async def pull(exchange: Exchange, request: PullRequest) -> Outcome | None:
    """Fetch a catalog name or owner/repo[:QUANT]. Progress is streamed unless `stream` is false."""
    if request.background:
        service, name = exchange.service, request.model
        await service.models()
        service.pulls.in_background(service.library, name, service.offer)
        return Outcome("started", name, "GET /v1/library follows it")
    model = await pull_model(exchange, request.model, None if request.stream is False else sse)
    outcome = Outcome("success", model.name, "Installed")
    if request.stream is False:
        return outcome
    await exchange.write(sse(outcome) + b"data: [DONE]\n\n", last=True)
    return None


@table.route("POST", "/v1/models/cancel", body=ModelRequest, reply=Outcome)
async def cancel_pull(exchange: Exchange, request: ModelRequest) -> Outcome:
    """End a pull that runs in the background, or forget one that has ended."""
    if not exchange.service.pulls.cancel(request.model):
        raise NotFound(f"There is no pull of {request.model[:200]!r} in the background.", "model")
    return Outcome("cancelled", request.model, "Cancelled")


@table.route("GET", "/v1/library", reply=LibraryState)
async def library(exchange: Exchange) -> LibraryState:
    """List the catalog's models that are not served yet, the pulls, and what is wrong."""
    service = exchange.service
    models = await service.models()
    served = {name for model in models for name in (model.name, *model.aliases)}
    problems = await service.problems(models)
    offers = [
        PullableModel(
            name, entry.description, round(entry.download_gb * 1e9) if entry.download_gb else None
        )
        for name, entry in service.library.catalog.items()
        if name not in served and name not in problems
    ]
    bad = [ModelProblem(name, text) for name, text in problems.items()]
    return LibraryState(home_digest(), offers, service.library.problem, service.pulls.states, bad)


async def _cards(service: Service, models: list[Model]) -> list[ModelCard]:
    states = [(model, service.pool.context_of(model), _loaded(service, model)) for model in models]
    return await asyncio.to_thread(lambda: [_card(*state) for state in states])


def _loaded(service: Service, model: Model) -> Loaded | None:
    for resident in reversed(service.pool.residents):
        name, plan, worker = resident.model.name, resident.profile, resident.worker
        if name == model.host.name and plan and worker:
            unloads_in = None if math.isinf(resident.seconds_left) else resident.seconds_left
            use = resident.memory, resident.requests, worker.pid, unloads_in
            return Loaded(plan.where, *use, name, plan.cards, plan.why)
    return None


def _card(model: Model, context: int, loaded: Loaded | None) -> ModelCard:
    return ModelCard(
        model.name,
        int(model.files[0].stat().st_mtime),
        context,
        model.capabilities,
        model.adapter.stat().st_size if model.adapter else model.size,
        loaded is not None,
        loaded,
        model.dimensions,
        *model.digests,
        bool(model.entry.truncate),
    )
