"""Relays a job's events, or a pull's progress, to the client: as one body or as a stream."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from cortexlite.ipc import limits
from cortexlite.ipc.events import Echo, Event, Started, Tokens
from cortexlite.ipc.jobs import Chat, Generate, Job, Tokenize
from cortexlite.models.model import Model
from cortexlite.models.progress import Progress
from cortexlite.protocols.chat_checks import check_schema_size
from cortexlite.protocols.reply import Accumulator, Reply, size_of
from cortexlite.server.http.exchange import Exchange, off_loop
from cortexlite.server.pulls import Install

_T = TypeVar("_T")
_EVENT_BYTES = 100  # about what a stream adds around each event's content


async def generate(
    exchange: Exchange,
    model: Model,
    job: Generate,
    reply: Reply,
    *,
    stream: bool | None,
    save: Callable[[Accumulator], Awaitable[None]] | None = None,
    keep_alive: float | None = None,
) -> None:
    """Run a job and send its reply. `save` runs before the client hears that it is complete."""
    check_schema_size(job)
    exchange.failure_event = lambda error: reply.failure(error, exchange.dialect)
    accumulator = await run_job(exchange, model, job, keep_alive, reply if stream else None)
    if save:
        await save(accumulator)
    if stream:
        closing = await off_loop(accumulator.size, b"".join, reply.closing(accumulator))
        await exchange.write(closing, last=True)
    else:
        await exchange.answer(await off_loop(accumulator.size, reply.body, accumulator))


async def count_tokens(exchange: Exchange, model: Model, chat: Chat) -> int:
    (tokens,) = (await run_job(exchange, model, Tokenize(chat))).others
    assert isinstance(tokens, Tokens)
    return len(tokens.ids)


async def run_job(
    exchange: Exchange,
    model: Model,
    job: Job,
    keep_alive: float | None = None,
    streamed: Reply | None = None,
) -> Accumulator:
    """Run a job and add up its events. With `streamed`, also send each to the client as it comes.

    `keep_alive` is Ollama's: how many seconds the model then stays loaded.
    """
    exchange.model = model.name
    service = exchange.service
    # Headers are sent only once the worker accepts the job, so a stream's bad prompt is a 400 too.
    async with service.pool.run(model, job, keep_alive, exchange.request_size) as batches:
        choices = job.choices if isinstance(job, Generate) else 1
        accumulator = exchange.accumulator = Accumulator(
            (await batches.accepted()).prompt_tokens, choices, keep_text=streamed is None
        )
        accumulator.load_seconds = batches.load_seconds
        if streamed:
            await exchange.start_stream()
            await exchange.write(b"".join(streamed.opening()))
        awaiting_first_token = isinstance(job, Generate)
        async for events in _with_keep_alives(exchange, batches) if streamed else batches:
            if awaiting_first_token and any(not isinstance(event, Started) for event in events):
                awaiting_first_token = False
                service.metrics.first_token.labels(model.name).observe(exchange.seconds)
            # An echoed prompt arrives once, and is sent for each choice.
            size = sum(
                _EVENT_BYTES + size_of(event) * (choices if isinstance(event, Echo) else 1)
                for event in events
            )
            if data := await off_loop(size, _add_and_encode, events, accumulator, streamed):
                await exchange.write(data)
        accumulator.total_seconds = exchange.seconds
        return accumulator


def _add_and_encode(events: list[Event], accumulator: Accumulator, streamed: Reply | None) -> bytes:
    chunks: list[bytes] = []
    for event in events:
        accumulator.add(event)
        if streamed:
            chunks += streamed.chunks(event, accumulator)
    return b"".join(chunks)


async def pull_model(
    exchange: Exchange,
    name: str,
    frame: Callable[[Progress], bytes] | None,
    install: Install | None = None,
) -> Model:
    """Fetch a model, or `install` it, and serve it. `frame` encodes each update of a stream."""
    service = exchange.service
    if service.library.stale:
        await service.models()
    pull = service.pulls.start(name, install or partial(service.library.pull, name))
    try:
        if frame:
            first = await anext(pull, None)  # a pull that cannot start gets a real error status
            await exchange.start_stream()
            await exchange.write(frame(first) if first else b"")
        async for progress in _with_keep_alives(exchange, pull) if frame else pull:
            if frame:
                await exchange.write(frame(progress))
        return await service.offer(name)
    finally:
        pull.cancel()


async def _with_keep_alives(exchange: Exchange, source: AsyncIterator[_T]) -> AsyncIterator[_T]:
    """Yield the source's items, and send the client a keep-alive during each long wait."""
    while True:
        try:
            async with asyncio.timeout(limits.KEEP_ALIVE_SECONDS):
                item = await anext(source)
        except TimeoutError:
            await exchange.write(exchange.dialect.keep_alive)
        except StopAsyncIteration:
            return
        else:
            yield item
