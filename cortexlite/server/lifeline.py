"""Reads the stdin of `serve --sidecar`, which the parent program holds open.

The server stops when stdin closes, as it does however the parent dies. The line
`{"add": PATH, "name": NAME}` adds a local model. `cortexlite/sidecar.py` is the parent's side.
"""

import asyncio
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.stdin import private_stdin
from cortexlite.server.service import Service

_LINE_BYTES = 2**16


class _AddRequest(msgspec.Struct):
    add: str
    name: str | None = None


def _exit_now() -> None:
    with suppress(OSError):
        os.write(2, b"Stopping before the start, because stdin was closed.\n")
    os._exit(0)


class Lifeline:
    def __init__(self) -> None:
        self.on_close: Callable[[], object] = _exit_now  # until the server can drain
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        # There is no event loop yet. Once there is, `answer` makes the lines go through it.
        self._on_line: Callable[[bytes], object] = self._lines.put_nowait
        threading.Thread(target=self._watch, args=(private_stdin(),), daemon=True).start()

    async def answer(self, service: Service) -> None:
        """Answer each request to add a model with one line on stdout. Ignore any other line."""
        loop = asyncio.get_running_loop()
        self._on_line = lambda line: loop.call_soon_threadsafe(self._lines.put_nowait, line)
        while True:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                request = msgspec.json.decode(await self._lines.get(), type=_AddRequest)
                try:
                    model = await asyncio.to_thread(
                        service.library.add, Path(request.add), request.name
                    )
                    outcome = {"model": (await service.offer(model.name)).name}
                except (CortexliteError, OSError, ValueError) as error:
                    outcome = {"error": str(error)}
                print(json.dumps(outcome), flush=True)

    def _watch(self, stdin: int) -> None:
        with open(stdin, "rb", buffering=0) as lines:
            while line := lines.readline(_LINE_BYTES):
                with suppress(RuntimeError):  # the loop has closed
                    self._on_line(line)
        self.on_close()
