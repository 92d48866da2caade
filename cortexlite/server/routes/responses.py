"""The Responses API, and the conversations that it stores."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, NotFound
from cortexlite.protocols.openai.failures import OPENAI
from cortexlite.protocols.openai.responses_reply import (
    DeletedResponse,
    InputTokens,
    Response,
    ResponseReply,
    response_of_item,
)
from cortexlite.protocols.openai.responses_request import Item, ResponseRequest
from cortexlite.protocols.reply import Accumulator
from cortexlite.server.http.exchange import Exchange, off_loop
from cortexlite.server.http.relay import count_tokens, generate
from cortexlite.server.response_store import ResponseStore, Stored, no_such_response
from cortexlite.server.routes.table import Table

table = Table(OPENAI)

_T = TypeVar("_T")
_ITEM = msgspec.json.Decoder(Item)
_STORE_THREAD = ThreadPoolExecutor(1)  # it may wait for another process's lock


class _Output(Struct):
    output: list[Item]


@table.route("POST", "/v1/responses", body=ResponseRequest, reply=Response)
async def create_response(exchange: Exchange, request: ResponseRequest) -> None:
    """Reply to text or items, and store the response."""
    store = exchange.service.responses
    if request.store and store is None:
        raise InvalidInput("'store' is true, and this server runs with --no-store.", "store")
    model = await exchange.service.model(request.model, "generation")
    items = await _conversation(exchange, request)
    job = await off_loop(exchange.request_size, request.to_job, items)
    reply = ResponseReply(
        request, model.name, store=store is not None and request.store is not False
    )

    if store and reply.response.store:
        await _on_store_thread(store.check)

    def put(store: ResponseStore, accumulator: Accumulator) -> None:
        stored = Stored(
            msgspec.json.encode(reply.body(accumulator)), list(map(msgspec.json.encode, items))
        )
        store.put(reply.response.id, stored)

    async def keep(accumulator: Accumulator) -> None:
        if store and reply.response.store:
            await _on_store_thread(put, store, accumulator)

    await generate(exchange, model, job, reply, stream=request.stream, keep=keep)


@table.route("POST", "/v1/responses/input_tokens", body=ResponseRequest, reply=InputTokens)
async def count_input_tokens(exchange: Exchange, request: ResponseRequest) -> InputTokens:
    """Count the prompt tokens that a response would have."""
    model = await exchange.service.model(request.model, "generation")
    items = await _conversation(exchange, request)
    return InputTokens(await count_tokens(exchange, model, request.to_chat(items)))


@table.route("GET", "/v1/responses/{id}", reply=Response, query=("stream",))
async def get_response(exchange: Exchange, id: str, stream: str | None) -> Raw:
    """Fetch a stored response."""
    if "/" in id:
        raise NotFound(f"There is no route for {id.partition('/')[2][:50]!r} of a response.")
    if stream not in (None, "false"):
        raise InvalidInput("A stored response cannot be streamed again.", "stream")
    return Raw((await _on_store_thread(_get, exchange.service.responses, id, None)).body)


@table.route("DELETE", "/v1/responses/{id}", reply=DeletedResponse)
async def delete_response(exchange: Exchange, id: str) -> DeletedResponse:
    """Delete a stored response."""
    if exchange.service.responses is None:
        raise no_such_response(id)
    await _on_store_thread(exchange.service.responses.delete, id)
    return DeletedResponse(id)


async def _on_store_thread(action: Callable[..., _T], *arguments: object) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_STORE_THREAD, action, *arguments)


def _get(store: ResponseStore | None, response_id: str, param: str | None) -> Stored:
    if store is None:
        raise no_such_response(response_id, param)
    return store.get(response_id, param, with_input=param == "previous_response_id")


async def _conversation(exchange: Exchange, request: ResponseRequest) -> list[Item]:
    """Its items and those that it refers to, within the limits of a request that has them all."""
    store, room = exchange.service.responses, limits.BODY_BYTES
    items: list[Item] = []

    async def spend(size: int) -> None:
        nonlocal room
        exchange.request_size += size
        if exchange.request_size > room and await exchange.service.sees():
            room = limits.IMAGE_BODY_BYTES
        if exchange.request_size > room or len(items) >= limits.MESSAGES:
            raise InvalidInput(
                f"With what it refers to, 'input' has more than {room} bytes "
                f"or {limits.MESSAGES} items.",
                "input",
            )

    if request.previous_response_id is not None:
        previous = await _on_store_thread(
            _get, store, request.previous_response_id, "previous_response_id"
        )
        await spend(size := sum(map(len, previous.input)))
        items = await off_loop(
            size, lambda: [*map(_ITEM.decode, previous.input), *_output(previous)]
        )
    referenced: dict[str | None, tuple[Item, int]] = {}
    for item in request.items:
        size = 0
        if item.kind == "item_reference":
            if item.id not in referenced:
                stored = await _on_store_thread(
                    _get, store, response_of_item(item.id or ""), "input"
                )
                referenced |= {
                    one.id: (one, len(msgspec.json.encode(one))) for one in _output(stored)
                }
            if item.id not in referenced:
                raise NotFound(f"There is no stored item {str(item.id)[:100]!r}.", "input")
            item, size = referenced[item.id]
        await spend(size)
        items.append(item)
    return items


def _output(stored: Stored) -> list[Item]:
    return msgspec.json.decode(stored.body, type=_Output).output
