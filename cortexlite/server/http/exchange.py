"""One request and its reply, as the routes and the log see them."""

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
from cortexlite.protocols.reply import Accumulator
from cortexlite.server.service import Service

_T = TypeVar("_T")
_PLAIN_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_WRITE_BYTES = 2**20
_LARGE_WORK = ThreadPoolExecutor(1)  # more threads would only take the GIL from the loop more often


async def off_loop(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """Do work on this many bytes: at once if they are few, and else while other requests go on."""
    if size <= limits.SMALL_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_LARGE_WORK, work, *arguments)


class Exchange:
    def __init__(self, service: Service, dialect: Dialect, scope: Any, send: Any) -> None:
        self.dialect = dialect
        self.service = service
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        given = self.headers.get("x-request-id", "")
        self.id = given if _PLAIN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        self.started = time.monotonic()
        self.body = b""
        self.request_size = 0  # of the body
        self.requested_model = ""  # the model that the request names, which need not exist
        self.failure: CortexliteError | None = None
        self.reply_headers = {"x-request-id": self.id, "x-content-type-options": "nosniff"}
        self.reply_headers[dialect.id_header] = self.id
        self.status: int | None = None
        self.complete = False
        self.model = ""
        self.accumulator: Accumulator | None = None
        self._send = send

    async def read(self, kind: type[_T]) -> _T:
        body, self.body, self.request_size = self.body, b"", len(self.body)
        request: _T = await off_loop(self.request_size, decode, body, kind)
        self.requested_model = str(getattr(request, "model", None) or "")[:200]
        return request

    async def send(self, message: Any) -> None:
        """The ASGI `send` for everything behind the gate."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            own = [(k.encode(), v.encode("latin-1")) for k, v in self.reply_headers.items()]
            message["headers"] = [*message["headers"], *own]
        else:
            self.complete = not message.get("more_body")
        try:
            async with asyncio.timeout(limits.UNREAD_SECONDS):
                await self._send(message)
        except TimeoutError:
            self.complete = True  # nothing more can be said to this client
            raise TooSlow("The client stopped reading.") from None

    async def start(self, status: int, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": encoded})

    async def start_stream(self) -> None:
        media_type = f"{self.dialect.media_type}; charset=utf-8"
        await self.start(200, {"content-type": media_type, **_UNBUFFERED})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        for start in range(0, len(data) or 1, _WRITE_BYTES):
            if not self.complete:
                part, more = data[start : start + _WRITE_BYTES], start + _WRITE_BYTES < len(data)
                await self.send(
                    {"type": "http.response.body", "body": part, "more_body": more or not last}
                )
                if more:
                    await asyncio.sleep(0)

    async def fail_stream(self, error: CortexliteError, data: bytes) -> None:
        await self.write(data, last=True)
        self.status = status_of(error)  # for the log: the client has had its 200
        self.failure = error

    async def answer(self, body: object, status: int = 200) -> None:
        data = await off_loop(
            self.accumulator.size if self.accumulator else 0, msgspec.json.encode, body
        )
        await self.start(
            status, {"content-type": "application/json", "content-length": str(len(data))}
        )
        await self.write(data, last=True)

    async def refuse(self, error: CortexliteError) -> None:
        self.failure = error
        if isinstance(error, Overloaded | Unavailable):
            self.reply_headers["retry-after"] = str(error.retry_after)
        if isinstance(error, Unauthorized):
            self.reply_headers["www-authenticate"] = "Bearer"
        await self.answer(self.dialect.error_body(error), status_of(error))
