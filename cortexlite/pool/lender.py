"""Lends this machine's devices over llama.cpp's RPC protocol.

llama.cpp's server takes one client at a time, and dies of a bad message. So each connection is
relayed to a worker of its own, and several models can share a lender.
"""

import asyncio
import logging
import socket
from asyncio import StreamReader, StreamWriter
from contextlib import closing, suppress
from typing import NamedTuple

from cortexlite.ipc import limits
from cortexlite.ipc.devices import Device
from cortexlite.ipc.errors import CortexliteError, ModelFailure
from cortexlite.ipc.loading import Build, Lend
from cortexlite.pool.race import race
from cortexlite.pool.worker import Worker

log = logging.getLogger("cortexlite")

_BUFFER_BYTES = 2**20
_MOST_IDLE = 2  # workers kept for the next connections, since a load makes several
_START_SECONDS = 60


class _Backend(NamedTuple):
    """A worker that runs llama.cpp's server."""

    worker: Worker
    port: int


class Lender:
    def __init__(self, devices: list[str] | None, threads: int) -> None:
        self._devices = devices
        self._threads = threads
        self._idle: list[_Backend] = []
        self._connections = 0

    async def open(self) -> list[Device]:
        """Start the first worker, and say what it lends."""
        backend, lent = await self._start()
        self._idle.append(backend)
        return lent

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._accept, sock=listener, limit=_BUFFER_BYTES)
        with closing(server):
            await asyncio.Event().wait()

    async def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        # A borrower that vanishes must not hold the memory for ever.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._connections += 1
        try:
            if self._connections > limits.LENT_CONNECTIONS:
                log.warning("Refused a connection: %d are open", limits.LENT_CONNECTIONS)
                return
            async with asyncio.timeout(limits.HEADER_SECONDS):
                hello = await reader.read(_BUFFER_BYTES)
            if hello:
                await self._relay(hello, reader, writer)
        except CortexliteError as error:
            log.warning("%s", error.message)
        except (OSError, asyncio.CancelledError):  # the client left, or the lender stops
            pass
        finally:
            self._connections -= 1
            writer.close()

    async def _relay(self, hello: bytes, reader: StreamReader, writer: StreamWriter) -> None:
        self._idle = [backend for backend in self._idle if backend.worker.alive]
        backend = self._idle.pop() if self._idle else (await self._start())[0]
        try:
            from_worker, to_worker = await _connect(backend)
            with closing(to_worker):
                to_worker.write(hello)
                await race(_copy(reader, to_worker), _copy(from_worker, writer))
        finally:
            if reader.at_eof() and len(self._idle) < _MOST_IDLE:
                self._idle.append(backend)
            else:
                backend.worker.kill(ModelFailure("Its client has left."))

    async def _start(self) -> tuple[_Backend, list[Device]]:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        worker = await Worker.spawn("lending")
        build = await worker.ask(Lend(port, self._devices, self._threads), Build)
        return _Backend(worker, port), build.gpus


async def _connect(backend: _Backend) -> tuple[StreamReader, StreamWriter]:
    """A worker listens only once its devices have started."""
    async with asyncio.timeout(_START_SECONDS):
        while backend.worker.alive:
            with suppress(ConnectionRefusedError):
                return await asyncio.open_connection("127.0.0.1", backend.port, limit=_BUFFER_BYTES)
            await asyncio.sleep(0.02)
    raise await backend.worker.crash()


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    while data := await reader.read(_BUFFER_BYTES):
        writer.write(data)
        await writer.drain()
