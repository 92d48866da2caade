"""`Exchange`, the first argument of every handler: one request, and the means to reply to it."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, Overloaded, TooSlow, Unauthorized, Unavailable
from cortexlite.protocols.decoding import decode
from cortexlite.protocols.dialect import Dialect, status_of
from cortexlite.protocols.forms import decode_form
from cortexlite.protocols.reply import Accumulator
from cortexlite.server.service import Service

_T = TypeVar("_T")
_PLAIN_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_WRITE_BYTES = 2**20
# One thread, because more would only take the GIL from the event loop more often.
_LARGE_WORK = ThreadPoolExecutor(1)


async def off_loop(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work`, which handles about `size` bytes. Large work runs on a thread, so that it does
    not stall other requests. Small work runs at once, so that it never queues behind that."""
    if size <= limits.SMALL_BYTES:
        return work(*arguments)
    return await on_large_thread(work, *arguments)


async def on_large_thread(work: Callable[..., _T], *arguments: Any) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_LARGE_WORK, work, *arguments)


class Exchange:
    def __init__(self, service: Service, dialect: Dialect, scope: Any, send: Any) -> None:
        self.dialect = dialect
        self.service = service
        self._send = send
        self._arrived = time.monotonic()

        # The request.
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        given = self.headers.get("x-request-id", "")
        self.id = given if _PLAIN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        self.body = b""  # until `read` decodes it
        self.request_size = 0  # in bytes: the body, and any stored items that it refers to

        # The reply.
        self.reply_headers = {
            "x-request-id": self.id,
            "x-content-type-options": "nosniff",
            dialect.id_header: self.id,
        }
        self.status: int | None = None  # None until the headers are sent
        self.complete = False
        self.failure_event: Callable[[CortexliteError], bytes] = dialect.failure  # in a stream

        # For the log and the metrics.
        self.requested_model: str | None = None  # the client's text, which may name no model
        self.model: str | None = None  # the served model that took the request
        self.accumulator: Accumulator | None = None
        self.failure: CortexliteError | None = None

    @property
    def seconds(self) -> float:
        """The time since the request arrived."""
        return time.monotonic() - self._arrived

    async def read(self, kind: type[_T], *, form: bool = False) -> _T:
        """Decode the body, and free its bytes."""
        self.request_size = len(self.body)
        body, self.body = self.body, b""
        request: _T
        if form:
            content_type = self.headers.get("content-type", "")
            request = await off_loop(self.request_size, decode_form, body, content_type, kind)
        else:
            request = await off_loop(self.request_size, decode, body, kind)
        self.requested_model = getattr(request, "model", None)
        return request

    async def send(self, message: Any) -> None:
        """The ASGI `send` for everything behind the gate. It adds `reply_headers`."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *_encode_headers(self.reply_headers)]
        else:
            self.complete = not message.get("more_body")
        try:
            async with asyncio.timeout(limits.UNREAD_SECONDS):
                await self._send(message)
        except TimeoutError:
            self.complete = True  # so that no later write waits for this client again
            raise TooSlow("The client stopped reading.") from None

    async def start(self, status: int, headers: dict[str, str]) -> None:
        await self.send(
            {"type": "http.response.start", "status": status, "headers": _encode_headers(headers)}
        )

    async def start_stream(self) -> None:
        headers = {
            "content-type": f"{self.dialect.media_type}; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # or nginx would hold the events back
        }
        await self.start(200, headers)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Send part of the reply's body. Large data goes in pieces, with other requests between."""
        start = 0
        while len(data) - start > _WRITE_BYTES:
            await self.write(data[start : start + _WRITE_BYTES])
            await asyncio.sleep(0)
            start += _WRITE_BYTES
        if not self.complete:
            await self.send(
                {"type": "http.response.body", "body": data[start:], "more_body": not last}
            )

    async def answer(self, body: object, status: int = 200) -> None:
        """Send a whole reply: a string as plain text, and anything else as JSON."""
        if isinstance(body, str):
            data, media_type = body.encode(), "text/plain; charset=utf-8"
        else:
            size = self.accumulator.size if self.accumulator else 0
            data, media_type = await off_loop(size, msgspec.json.encode, body), "application/json"
        await self.start(status, {"content-type": media_type, "content-length": str(len(data))})
        await self.write(data, last=True)

    async def fail(self, error: CortexliteError) -> None:
        """Send an error as the whole reply, or as the last event of a stream that has begun."""
        self.failure = error
        if self.status is not None:
            await self.write(self.failure_event(error), last=True)
            self.status = status_of(error)  # only for the log: the client already has its 200
            return
        if isinstance(error, Overloaded | Unavailable):
            self.reply_headers["retry-after"] = str(error.retry_after)
        if isinstance(error, Unauthorized):
            self.reply_headers["www-authenticate"] = "Bearer"
        await self.answer(self.dialect.error_body(error), status_of(error))


def _encode_headers(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
