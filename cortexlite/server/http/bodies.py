"""Receives and decompresses request bodies, within the limits on size and time."""

import asyncio
import gzip
import io
import zlib
from typing import Any

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, Overloaded, TooLarge, TooSlow
from cortexlite.server.http.exchange import Exchange, off_loop

_GZIP_RATIO = 100  # a guess at how much a body grows, to choose whether it inflates on a thread


class BodyReader:
    def __init__(self) -> None:
        self._receiving = 0  # bytes, of all the bodies that are still arriving

    async def read(self, exchange: Exchange, receive: Any) -> bool:
        """Set `exchange.body`. Returns False if the client disconnected first."""
        await _check_size(exchange, int(exchange.headers.get("content-length", 0)))
        parts, size, more = [], 0, True
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return False
                    parts.append(message.get("body", b""))
                    more = message.get("more_body", False)
                    size += len(parts[-1])
                    self._receiving += len(parts[-1])
                    await _check_size(exchange, size)
                    if size > limits.SMALL_BYTES and self._receiving > limits.RECEIVING_BYTES:
                        raise Overloaded("Too many large requests are arriving. Try again shortly.")
            exchange.body = b"".join(parts)
            await _decompress(exchange)
        except TimeoutError:
            exchange.reply_headers["connection"] = "close"
            raise TooSlow(f"The body took more than {limits.BODY_SECONDS} s to arrive.") from None
        finally:
            self._receiving -= size
            parts.clear()  # an error's traceback would keep them in memory
        return True


async def _check_size(exchange: Exchange, size: int) -> None:
    # The first comparison spares most requests the search for a model that takes images.
    if size > limits.BODY_BYTES and size > (limit := await exchange.service.body_limit()):
        raise TooLarge(f"The body is larger than {limit} bytes.", code="request_too_large")


async def _decompress(exchange: Exchange) -> None:
    encoding = exchange.headers.get("content-encoding", "identity").lower()
    if exchange.body and encoding in ("gzip", "x-gzip"):
        limit = await exchange.service.body_limit()
        exchange.body = await off_loop(
            _GZIP_RATIO * len(exchange.body), _inflate, exchange.body, limit
        )
        await _check_size(exchange, len(exchange.body))
    elif exchange.body and encoding in ("deflate", "br", "zstd", "compress"):
        raise InvalidInput(f"The body's Content-Encoding is {encoding}. Send it plain, or as gzip.")


def _inflate(body: bytes, limit: int) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"The body is not valid gzip: {error}.") from None
