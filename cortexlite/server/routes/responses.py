"""The Responses API, and the conversations that it stores."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
# The store may wait for another process's lock, which must not tie up the default executor.
_STORE_THREAD = ThreadPoolExecutor(1)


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
    if request.store is False:
        store = None
    reply = ResponseReply(request, model.name, store=store is not None)

    def put(store: ResponseStore, accumulator: Accumulator) -> None:
        body = msgspec.json.encode(reply.body(accumulator))
        store.put(reply.response.id, Stored(body, list(map(msgspec.json.encode, items))))

    if store:
        await _on_store_thread(store.check, reply.response.id)
    save = partial(_on_store_thread, put, store) if store else None
    await generate(exchange, model, job, reply, stream=request.stream, save=save)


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
    return Raw((await _fetch(exchange, id)).body)


@table.route("DELETE", "/v1/responses/{id}", reply=DeletedResponse)
async def delete_response(exchange: Exchange, id: str) -> DeletedResponse:
    """Delete a stored response."""
    if exchange.service.responses is None:
        raise no_such_response(id)
    await _on_store_thread(exchange.service.responses.delete, id)
    return DeletedResponse(id)


async def _on_store_thread(action: Callable[..., _T], *arguments: object) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_STORE_THREAD, action, *arguments)


async def _fetch(
    exchange: Exchange, response_id: str, param: str | None = None, *, with_input: bool = False
) -> Stored:
    store = exchange.service.responses
    if store is None:
        raise no_such_response(response_id, param)
    return await _on_store_thread(lambda: store.get(response_id, param, with_input=with_input))


async def _conversation(exchange: Exchange, request: ResponseRequest) -> list[Item]:
    """The previous response's items, then the request's own, with each reference resolved."""
    items: list[Item] = []
    if request.previous_response_id is not None:
        previous = await _fetch(
            exchange, request.previous_response_id, "previous_response_id", with_input=True
        )
        size = sum(map(len, previous.input))
        exchange.request_size += size
        await _check_limits(exchange, items)
        items = await off_loop(
            size, lambda: [*map(_ITEM.decode, previous.input), *_output(previous)]
        )
    fetched: dict[str | None, Item] = {}
    for item in request.items:
        if item.kind == "item_reference":
            if item.id not in fetched:
                stored = await _fetch(exchange, response_of_item(item.id or ""), "input")
                fetched |= {output.id: output for output in _output(stored)}
            if item.id not in fetched:
                raise NotFound(f"There is no stored item {str(item.id)[:100]!r}.", "input")
            item = fetched[item.id]
            exchange.request_size += len(msgspec.json.encode(item))
        await _check_limits(exchange, items)
        items.append(item)
    return items


async def _check_limits(exchange: Exchange, items: list[Item]) -> None:
    """Stored items count toward a request's limits, as if the client had sent them."""
    max_bytes = limits.BODY_BYTES
    if exchange.request_size > max_bytes:
        max_bytes = await exchange.service.body_limit()
    if exchange.request_size > max_bytes or len(items) >= limits.MESSAGES:
        raise InvalidInput(
            f"With what it refers to, 'input' has more than {max_bytes} bytes "
            f"or {limits.MESSAGES} items.",
            "input",
        )


def _output(stored: Stored) -> list[Item]:
    return msgspec.json.decode(stored.body, type=_Output).output
