"""Starts the server, says when it is ready, and drains it."""

import asyncio
import errno
import json
import logging
import os
import signal
import socket
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from cortexlite import __version__
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.imports import importing
from cortexlite.models.model import Model
from cortexlite.server.http.access import Access
from cortexlite.server.lifeline import Lifeline
from cortexlite.server.service import Service

if TYPE_CHECKING:
    import uvicorn

log = logging.getLogger("cortexlite")

if sys.platform == "win32":
    TERMINATE = signal.SIGBREAK  # Ctrl-Break. No other process can send a SIGTERM there.
else:
    TERMINATE = signal.SIGTERM


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        # create_server appends " (while attempting to bind on address ...)" to the reason.
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        way_out = "Choose another with --host or --port."
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            way_out += " Or stop the server that has it, which may be an earlier cortexlite."
        raise InvalidInput(f"Cannot listen on {host}:{port}: {reason}. {way_out}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def serve(
    service: Service,
    named: list[Model],
    access: Access,
    port: int,
    drain_seconds: float,
    lifeline: Lifeline | None,
) -> None:
    """Load the `named` models, and serve until a signal comes or the sidecar's stdin closes."""
    listener = listen(access.bind, port)
    stop, hurry = _stop_requests(lifeline)
    loading: asyncio.Future[Any] = asyncio.gather(*map(service.load_at_start, named))
    # Retrieve the error of a load that a stop cuts short, or asyncio would log it.
    loading.add_done_callback(lambda done: done.cancelled() or done.exception())
    # Importing the web framework takes as long as loading a small model, so the two overlap.
    http = await asyncio.to_thread(_build, service, access)
    serving = asyncio.create_task(http.serve([listener]))
    background: list[asyncio.Task[Any]] = [asyncio.create_task(service.watch())]
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGHUP,
            lambda: background.append(asyncio.create_task(service.models(announce=True))),
        )
    try:
        await asyncio.wait([loading, stop], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
            service.phase = "ok"
            _announce(listener, sidecar=lifeline is not None)
            if lifeline:
                lifeline.answer(service)
        await stop
        service.phase = "draining"
        log.info("Stopping. Running requests have %g s; a second signal ends them.", drain_seconds)
        # uvicorn has a task for each request. The gate refuses new requests from here on.
        running: asyncio.Future[Any] = asyncio.gather(
            *http.server_state.tasks, return_exceptions=True
        )
        await asyncio.wait(
            [running, hurry], timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED
        )
    finally:
        for task in background:
            task.cancel()
        await service.pool.close()
        http.should_exit = True
        await serving


def _stop_requests(lifeline: Lifeline | None) -> tuple[asyncio.Future[None], asyncio.Future[None]]:
    """Returns `stop`, which the first signal or the end of stdin completes, and `hurry`, which a
    second signal completes. `Server.stop` closes stdin and also signals, and must not hurry."""
    loop = asyncio.get_running_loop()
    stop, hurry = loop.create_future(), loop.create_future()
    first_signal = iter([stop])  # once it is used up, a signal completes `hurry`

    def complete(request: asyncio.Future[None]) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(lambda: None if request.done() else request.set_result(None))

    for number in (signal.SIGINT, TERMINATE):
        signal.signal(number, lambda *_: complete(next(first_signal, hurry)))
    if lifeline:
        lifeline.on_close = lambda: complete(stop)
    return stop, hurry


@importing()
def _build(service: Service, access: Access) -> "uvicorn.Server":
    import uvicorn

    from cortexlite.server.app import create_app
    from cortexlite.server.http.connections import HeaderTimeoutProtocol

    class HttpServer(uvicorn.Server):
        # On a signal uvicorn would stop listening at once, but /health must answer while draining.
        capture_signals = nullcontext  # type: ignore[assignment]

    config = uvicorn.Config(
        create_app(service, access),
        interface="asgi3",
        http=HeaderTimeoutProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
        timeout_graceful_shutdown=1,
    )
    config.load()
    return HttpServer(config)


def _announce(listener: socket.socket, *, sidecar: bool) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Serving the API at %s/v1 and the playground at %s", url, url)
    if sidecar:
        print(json.dumps({"url": url, "pid": os.getpid(), "version": __version__}), flush=True)
