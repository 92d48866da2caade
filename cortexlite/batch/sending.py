"""Sends a batch file's requests, enough at once to keep the server's decode batch full."""

import asyncio
from collections.abc import Callable

import httpx2
import msgspec

from cortexlite.batch.input_file import InputFile, Request
from cortexlite.batch.results import Results
from cortexlite.ipc.errors import CortexliteError, Unavailable, Unservable
from cortexlite.local_http import PLAIN_HTTP

_IN_FLIGHT = 64  # as many sequences as a model decodes at once
_MAX_UNAVAILABLE = 6  # the run stops at this many 503s for one request


class _TokenCount(msgspec.Struct):
    total_tokens: int = 0


class _Body(msgspec.Struct):
    usage: _TokenCount | None = None


async def send_all(
    url: str, key: str | None, source: InputFile, results: Results, advance: Callable[[int], None]
) -> None:
    requests = source.remaining()
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    # A worker's crash gives a 500 to every request in it, though at most one is to blame. So
    # sending pauses, and each of those requests is tried again alone.
    suspects: list[Request] = []

    def connect() -> httpx2.AsyncClient:
        """Each sender has its own client: a shared pool scans all its connections per request."""
        return httpx2.AsyncClient(base_url=url, headers=headers, timeout=None, **PLAIN_HTTP)

    def record(request: Request, reply: httpx2.Response) -> None:
        usage = msgspec.json.decode(reply.content, type=_Body).usage
        results.write_response(
            request, reply.status_code, reply.headers["x-request-id"], reply.content
        )
        advance(usage.total_tokens if usage else 0)

    async def send() -> None:
        async with connect() as client:
            while not suspects and (request := next(requests, None)):
                if request.problem:
                    results.write_invalid(request)
                    advance(0)
                elif (reply := await _post(client, request.url, request.body)).status_code == 500:
                    suspects.append(request)
                else:
                    record(request, reply)

    while True:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_IN_FLIGHT):
                    group.create_task(send())
        except* CortexliteError as failures:
            raise failures.exceptions[0] from None
        if not suspects:
            return
        async with connect() as client:
            while suspects:
                suspect = suspects.pop(0)
                record(suspect, await _post_alone(client, suspect))


async def _post_alone(client: httpx2.AsyncClient, request: Request) -> httpx2.Response:
    """Retry a request that got a 500. If the model itself no longer loads, stop the run."""
    if (reply := await _post(client, request.url, request.body)).status_code == 500:
        model = msgspec.json.encode({"model": msgspec.json.decode(request.body)["model"]})
        if (loading := await _post(client, "/v1/models/start", model)).is_error:
            raise _stop_error(loading)
    return reply


async def _post(client: httpx2.AsyncClient, url: str, body: bytes) -> httpx2.Response:
    """Post a request, and wait out a 429 or a 503.

    A failure that is not the request's fault stops the run. It is not written as a result, so the
    next run tries the request again.
    """
    unavailable = 0
    while True:
        try:
            reply = await client.post(url, content=body)
        except httpx2.TransportError:
            raise Unavailable("The server has stopped. Run the same command to go on.") from None
        if reply.status_code == 503:
            unavailable += 1
        if reply.status_code in (401, 403, 507) or unavailable == _MAX_UNAVAILABLE:
            raise _stop_error(reply)
        if reply.status_code == 400 and reply.json()["error"]["code"] == Unservable.code:
            raise _stop_error(reply)
        if reply.status_code not in (429, 503):
            return reply
        await asyncio.sleep(int(reply.headers["retry-after"]))


def _stop_error(reply: httpx2.Response) -> Unavailable:
    return Unavailable(f"{reply.json()['error']['message']} Run the same command to go on.")
