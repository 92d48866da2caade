"""Reads the stdin of `serve --sidecar`, which the parent program holds open.

The server stops when stdin closes, as it does however the parent dies. The line
`{"add": PATH, "name": NAME}` adds a local model. Every line is answered by one line on stdout.
`cortexlite/sidecar.py` is the parent's side.
"""

import asyncio
import json
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import msgspec

from cortexlite.ipc.errors import CortexliteError, InvalidInput, did_you_mean
from cortexlite.ipc.stdin import private_stdin
from cortexlite.server.service import Service

log = logging.getLogger("cortexlite")

_LINE_BYTES = 2**16
_USAGE = 'Send {"add": PATH, "name": NAME}, as one line of JSON in UTF-8.'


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
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._watch, args=(private_stdin(),), daemon=True).start()

    def answer(self, service: Service) -> None:
        """Start answering, on a thread: a parent that does not read must not stall the server."""
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._answer_each, args=(service, loop), daemon=True).start()

    def _answer_each(self, service: Service, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(OSError), open(1, "wb", closefd=False) as stdout:
            while True:
                try:
                    request = _parse(self._lines.get())
                    model = service.library.add(Path(request.add), request.name, lambda _: None)
                    offer = asyncio.run_coroutine_threadsafe(service.offer(model.name), loop)
                    outcome = {"model": offer.result().name}
                except CortexliteError as error:
                    outcome = {"error": error.message}
                except Exception as error:
                    log.exception("A line on stdin failed")
                    outcome = {"error": f"The line failed with {type(error).__name__}: {error}"}
                stdout.write(json.dumps(outcome).encode() + b"\n")
                stdout.flush()

    def _watch(self, stdin: int) -> None:
        with open(stdin, "rb") as lines:
            while line := lines.readline(_LINE_BYTES + 1):
                rest = line
                while rest and not rest.endswith(b"\n"):  # a line that is too long gets one answer
                    rest = lines.readline(_LINE_BYTES)
                self._lines.put(line)
        self.on_close()


def _parse(line: bytes) -> _AddRequest:
    if len(line) > _LINE_BYTES:
        raise InvalidInput(f"The line is longer than {_LINE_BYTES} bytes. {_USAGE}")
    try:
        # Not msgspec's parser, which refuses the escapes for a file name that is not UTF-8.
        fields = json.loads(line.decode("utf-8-sig"))
        request = msgspec.convert(fields, _AddRequest)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The line cannot be read: {error}. {_USAGE}") from None
    for key in fields.keys() - {"add", "name"}:
        if near := did_you_mean(key, ["name"]):
            raise InvalidInput(f"The line has the unknown key {key!r}.{near}")
    return request
