"""Closes a connection that is too slow to send its headers. uvicorn has no such timeout."""

import asyncio

# h11, because httptools drops the body of a request that offers an upgrade, as Java's client does.
from uvicorn.protocols.http.h11_impl import H11Protocol

from cortexlite.ipc import limits


class HeaderTimeoutProtocol(H11Protocol):
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._expect_headers(not self._answering)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_headers(False)
        super().connection_lost(exc)

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _expect_headers(self, expected: bool) -> None:
        if expected and not self._deadline:
            self._deadline = self.loop.call_later(limits.HEADER_SECONDS, self._give_up)
        elif self._deadline and not expected:
            self._deadline.cancel()
            self._deadline = None

    def _give_up(self) -> None:
        self._deadline = None
        if not self._answering:
            self.transport.close()
