"""Stands before every route: checks the caller, reads the body, sees a client leave, and logs."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from typing import Any

from cortexlite.ipc.errors import CortexliteError, ModelFailure, Unavailable
from cortexlite.protocols.dialect import Dialect
from cortexlite.server.http.access import Access
from cortexlite.server.http.bodies import BodyReader
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.logs import redacted_reason
from cortexlite.server.service import Service

log = logging.getLogger("cortexlite")

_HEALTH = ("/health", "/healthz")
_CLIENT_LEFT = 499


class Gate:
    def __init__(
        self,
        app: Any,
        service: Service,
        access: Access,
        dialect_of: Callable[[str], Dialect],
        public: frozenset[str],
    ) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._app = app
        self._service = service
        self._access = access
        self._dialect_of = dialect_of
        self._keyless = public | set(_HEALTH)
        self._active = 0
        self._bodies = BodyReader()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        exchange = Exchange(self._service, self._dialect_of(scope["path"]), scope, send)
        self._active += 1
        self.idle.clear()
        try:
            await self._handle(exchange, scope, receive)
        except Exception as error:
            if not isinstance(error, CortexliteError):
                # The frames without the message, which may quote a prompt.
                frames = "".join(traceback.format_tb(error.__traceback__))
                log.error("%s failed with %s\n%s", exchange.id, type(error).__name__, frames)
                error = ModelFailure(
                    f"The server failed. Its log has the details, under {exchange.id}."
                )
            if exchange.status is None:
                await exchange.refuse(error)
        finally:
            self._active -= 1
            if not self._active:
                self.idle.set()
            self._report(exchange, scope)

    async def _handle(self, exchange: Exchange, scope: Any, receive: Any) -> None:
        headers = exchange.headers
        self._access.check_host(headers.get("host", ""))
        if (origin := headers.get("origin")) is not None:
            self._access.check_origin(origin, headers["host"])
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
            raise Unavailable("The server is shutting down.")
        if not await self._bodies.read(exchange, receive):
            return
        # uvicorn keeps the original, and by it leaves the body out of the answer to a HEAD.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        scope = scope | {"state": {"exchange": exchange}, "method": method}
        work = asyncio.create_task(self._app(scope, receive, exchange.send))
        # With the body read, the only message left is the one that says the connection is over.
        hang_up = asyncio.create_task(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            if not exchange.complete:
                work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    def _report(self, exchange: Exchange, scope: Any) -> None:
        status = exchange.status if exchange.complete and exchange.status else _CLIENT_LEFT
        fields = {
            "request_id": exchange.id,
            "method": scope["method"],
            "path": scope["path"][:200],
            "status": status,
            "ms": round(1000 * (time.monotonic() - exchange.started)),
        }
        if model := exchange.model or exchange.requested_model:
            fields["model"] = model
        if exchange.model:
            self._service.metrics.count_request(exchange.model, status, exchange.accumulator)
        if accumulator := exchange.accumulator:
            fields["prompt_tokens"] = accumulator.prompt_tokens
            fields["cached_tokens"] = accumulator.cached_tokens
            fields["completion_tokens"] = accumulator.completion_tokens
            if accumulator.finished:
                rates = (round(rate, 1) for rate in accumulator.rates)
                fields["prompt_per_second"], fields["completion_per_second"] = rates
        if exchange.failure:
            fields["reason"] = redacted_reason(exchange.failure)
        routine = status == 200 and scope["method"] == "GET" and "x-poll" in exchange.headers
        log.log(logging.DEBUG if routine else logging.INFO, "request", extra={"fields": fields})


async def _preflight(exchange: Exchange) -> None:
    allowed = {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE",
        "access-control-allow-headers": exchange.headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
    await exchange.start(204, allowed)
    await exchange.write(b"", last=True)
