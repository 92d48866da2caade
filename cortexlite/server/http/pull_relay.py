"""A pull that a client waits for, in any dialect."""

from collections.abc import Callable

from cortexlite.ipc.errors import CortexliteError
from cortexlite.models.model import Model
from cortexlite.models.progress import Progress
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.http.relay import kept_alive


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
        async for progress in kept_alive(exchange, pull) if frame else pull:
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
