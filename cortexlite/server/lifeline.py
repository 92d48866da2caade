"""A sidecar's stdin. Its end stops the server, and a line on it can add a model by its path."""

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


class _Addition(msgspec.Struct):
    add: str
    name: str | None = None


def _leave() -> None:
    with suppress(OSError):
        os.write(2, b"Stopping before the start, because stdin was closed.\n")
    os._exit(0)


class Lifeline:
    def __init__(self) -> None:
        self.on_close: Callable[[], object] = _leave
        self.lines: asyncio.Queue[bytes] = asyncio.Queue()
        self.on_line: Callable[[bytes], object] = self.lines.put_nowait
        threading.Thread(target=self._watch, args=(private_stdin(),), daemon=True).start()

    async def answer(self, service: Service) -> None:
        """Answer each line that asks for something with one line on stdout. Others are ignored."""
        loop = asyncio.get_running_loop()
        self.on_line = lambda line: loop.call_soon_threadsafe(self.lines.put_nowait, line)
        while True:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                asked = msgspec.json.decode(await self.lines.get(), type=_Addition)
                try:
                    model = await asyncio.to_thread(
                        service.library.add, Path(asked.add), asked.name
                    )
                    outcome = {"model": (await service.offer(model.name)).name}
                except (CortexliteError, OSError, ValueError) as error:
                    outcome = {"error": str(error)}
                print(json.dumps(outcome), flush=True)

    def _watch(self, stdin: int) -> None:
        with open(stdin, "rb", buffering=0) as lines:
            while line := lines.readline(_LINE_BYTES):
                with suppress(RuntimeError):  # the loop has closed
                    self.on_line(line)
        self.on_close()
