"""Relays a job's events, or a pull's progress, to the client: as one body or as a stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.events import Echo, Event, Started, Tokens
from cortexlite.ipc.jobs import Chat, Generate, Job, Tokenize
from cortexlite.models.model import Model
from cortexlite.models.progress import Progress
from cortexlite.protocols.chat_checks import check_schema_size
from cortexlite.protocols.reply import Accumulator, Reply, size_of
from cortexlite.server.http.exchange import Exchange, off_loop

_T = TypeVar("_T")
Keep = Callable[[Accumulator], Awaitable[None]]


async def run_job(
    exchange: Exchange, model: Model, job: Job, keep_alive: float | None = None
) -> Accumulator:
    return await _relay(exchange, model, job, None, keep_alive)


async def count_tokens(exchange: Exchange, model: Model, chat: Chat) -> int:
    (tokens,) = (await run_job(exchange, model, Tokenize(chat))).others
    assert isinstance(tokens, Tokens)
    return len(tokens.ids)


async def generate(
    exchange: Exchange,
    model: Model,
    job: Generate,
    reply: Reply,
    *,
    stream: bool | None,
    keep: Keep | None = None,
    keep_alive: float | None = None,
) -> None:
    """Answer with a job's reply. `keep` runs before the client hears that it is complete."""
    check_schema_size(job)
    try:
        accumulator = await _relay(exchange, model, job, reply if stream else None, keep_alive)
        if keep:
            await keep(accumulator)
    except CortexliteError as error:
        if exchange.status is None:
            raise
        await exchange.fail_stream(error, b"".join(reply.failure(error)))
        return
    if stream:
        await exchange.write(
            await off_loop(accumulator.size, b"".join, reply.closing(accumulator)), last=True
        )
    else:
        await exchange.answer(await off_loop(accumulator.size, reply.body, accumulator))


async def _relay(
    exchange: Exchange, model: Model, job: Job, streamed: Reply | None, keep_alive: float | None
) -> Accumulator:
    exchange.model = model.name
    service = exchange.service
    # No header goes out before the worker accepts, so a bad prompt is a real 400 in a stream too.
    async with service.pool.run(model, job, keep_alive, exchange.request_size) as batches:
        choices = job.choices if isinstance(job, Generate) else 1
        accumulator = exchange.accumulator = Accumulator(
            batches.prompt_tokens, choices, keep_text=streamed is None
        )
        accumulator.load_seconds = batches.load_seconds
        if streamed:
            await exchange.start_stream()
            await exchange.write(b"".join(streamed.opening(accumulator)))
        timed = not isinstance(job, Generate)
        async for events in _with_keep_alives(exchange, batches) if streamed else batches:
            if not timed and not all(isinstance(event, Started) for event in events):
                timed = True
                service.metrics.first_token.labels(model.name).observe(
                    time.monotonic() - exchange.started
                )
            size = sum(
                size_of(event) * (choices if isinstance(event, Echo) else 1) + 100
                for event in events
            )
            if data := await off_loop(size, _take, events, accumulator, streamed):
                await exchange.write(data)
        accumulator.total_seconds = time.monotonic() - exchange.started
        return accumulator


def _take(events: list[Event], accumulator: Accumulator, streamed: Reply | None) -> bytes:
    chunks: list[bytes] = []
    for event in events:
        accumulator.add(event)
        chunks += streamed.chunks(event) if streamed else ()
    return b"".join(chunks)


async def pull_model(
    exchange: Exchange, name: str, frame: Callable[[Progress], bytes] | None
) -> Model | None:
    """Fetch a model and serve it. With `frame`, stream the progress, and give None on a failure."""
    service = exchange.service
    if service.library.stale:
        await service.models()
    pull = service.pulls.start(service.library, name)
    try:
        if frame:
            first = await anext(pull, None)  # a pull that cannot start gets a real error status
            await exchange.start_stream()
            await exchange.write(frame(first) if first else b"")
        async for progress in _with_keep_alives(exchange, pull) if frame else pull:
            if frame:
                await exchange.write(frame(progress))
        return await service.offer(name)
    except CortexliteError as error:
        if exchange.status is None:
            raise
        await exchange.fail_stream(error, exchange.dialect.failure(error))
        return None
    finally:
        pull.cancel()


async def _with_keep_alives(exchange: Exchange, source: AsyncIterator[_T]) -> AsyncIterator[_T]:
    """The source's items, with a sign of life sent to the client during each long wait."""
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
