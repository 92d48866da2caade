"""The ASGI middleware around every request.

It checks the caller, reads the body, cancels the handler if the client disconnects, turns an
error into a reply, and writes the log line.
"""

import asyncio
import logging
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

from cortexlite.ipc.errors import CortexliteError, ModelFailure, Unavailable
from cortexlite.protocols.dialect import Dialect
from cortexlite.server.http.access import Access
from cortexlite.server.http.bodies import BodyReader
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.logs import redacted_reason
from cortexlite.server.service import Service

log = logging.getLogger("cortexlite")

_HEALTH = ("/health", "/healthz", "/v1/health", "/v1/healthz")
_CLIENT_LEFT = 499  # nginx's status for it


class Gate:
    def __init__(
        self,
        app: Any,
        service: Service,
        access: Access,
        dialect_of: Callable[[str, Collection[bytes]], Dialect],
        public: frozenset[str],
    ) -> None:
        """`public` has the paths that need no API key, besides the health checks."""
        self._app = app
        self._service = service
        self._access = access
        self._dialect_of = dialect_of
        self._keyless = public | set(_HEALTH)
        self._bodies = BodyReader()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        dialect = self._dialect_of(scope["path"], [name for name, _ in scope["headers"]])
        exchange = Exchange(self._service, dialect, scope, send)
        try:
            await self._handle(exchange, scope, receive)
        except Exception as error:
            if not isinstance(error, CortexliteError):
                # Log the frames but not the message, which may quote a prompt.
                frames = "".join(traceback.format_tb(error.__traceback__))
                log.error("%s failed with %s\n%s", exchange.id, type(error).__name__, frames)
                error = ModelFailure(
                    f"The server failed. Its log has the details, under {exchange.id}."
                )
            await exchange.fail(error)
        finally:
            self._log_and_count(exchange, scope)

    async def _handle(self, exchange: Exchange, scope: Any, receive: Any) -> None:
        headers = exchange.headers
        host = headers.get("host", "")  # HTTP/1.0 needs none
        self._access.check_host(host)
        if (origin := headers.get("origin")) is not None:
            self._access.check_origin(origin, host)
            exchange.reply_headers |= {
                "access-control-allow-origin": origin,
                "access-control-expose-headers": "x-request-id, request-id, retry-after",
                "vary": "origin",
            }
            if scope["method"] == "OPTIONS":
                return await _preflight(exchange)
        if scope["path"] not in self._keyless:
            self._access.check_key(headers)
        if self._service.phase == "draining" and scope["path"] not in _HEALTH:
            raise Unavailable("The server is shutting down.", code="draining")
        if not await self._bodies.read(exchange, receive):
            return
        # Route a HEAD as a GET. uvicorn's own scope still says HEAD, so it sends no body.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        scope = scope | {"state": {"exchange": exchange}, "method": method}
        handler = asyncio.create_task(self._app(scope, receive, exchange.send))
        # The body has been read, so the next message can only be http.disconnect.
        disconnect = asyncio.create_task(receive())
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if not exchange.complete:
                handler.cancel()
            await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()  # raises its error, if any

    def _log_and_count(self, exchange: Exchange, scope: Any) -> None:
        status = exchange.status if exchange.complete and exchange.status else _CLIENT_LEFT
        fields = {
            "request_id": exchange.id,
            "method": scope["method"],
            "path": scope["path"][:200],
            "status": status,
            "ms": round(1000 * exchange.seconds),
        }
        if exchange.model:
            fields["model"] = exchange.model
            self._service.metrics.count_request(exchange.model, status, exchange.accumulator)
        elif exchange.requested_model:
            fields["model"] = exchange.requested_model[:200]
        if accumulator := exchange.accumulator:
            fields["prompt_tokens"] = accumulator.prompt_tokens
            fields["cached_tokens"] = accumulator.cached_tokens
            fields["completion_tokens"] = accumulator.completion_tokens
            if accumulator.finished:
                rates = (round(rate, 1) for rate in accumulator.rates)
                fields["prompt_per_second"], fields["completion_per_second"] = rates
        if exchange.failure:
            fields["reason"] = redacted_reason(exchange.failure)
        quiet = _is_routine_poll(scope["method"], scope["path"], exchange.headers, status)
        log.log(logging.DEBUG if quiet else logging.INFO, "request", extra={"fields": fields})


def _is_routine_poll(method: str, path: str, headers: Mapping[str, str], status: int) -> bool:
    """The page also polls while it waits for the key. A wrong key is never routine."""
    awaits_key = status == 401 and "authorization" not in headers and "x-api-key" not in headers
    changes_nothing = method == "GET" or path == "/v1/markdown"
    return changes_nothing and "x-poll" in headers and (status == 200 or awaits_key)


async def _preflight(exchange: Exchange) -> None:
    """Answer a browser's CORS preflight, whose origin has passed."""
    allowed = {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE",
        "access-control-allow-headers": exchange.headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
    await exchange.start(204, allowed)
    await exchange.write(b"", last=True)
