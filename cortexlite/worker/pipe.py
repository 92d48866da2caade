"""The worker's end of the pipe to the server: lines of JSON, in on stdin and out on stdout."""

import os
import threading
from collections.abc import Callable

import msgspec

from cortexlite.ipc.events import Frame
from cortexlite.ipc.jobs import Order
from cortexlite.ipc.loading import Greeting, Opening
from cortexlite.ipc.stdin import private_stdin


class Pipe:
    """When the server closes it, the process exits: the server is gone, or unloads this model."""

    def __init__(self) -> None:
        # Native code prints to descriptor 1. So we write to a private copy, and 1 becomes stderr.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._in = os.fdopen(private_stdin(), "rb")
        self._lock = threading.Lock()
        # `listen` calls these on its thread. They are set once the model has loaded.
        self.on_order: Callable[[Order, int], None] = lambda order, size: None
        self.before_exit: Callable[[], None] = lambda: None

    def read_opening(self) -> Opening:
        """Read one of the messages that come before any order."""
        if not (line := self._in.readline()):
            os._exit(0)
        opening: Opening = msgspec.json.decode(line, type=Opening)
        return opening

    def listen(self) -> None:
        """Read orders in the background, until the pipe closes."""
        threading.Thread(target=self._read_orders, daemon=True).start()

    def write(self, message: Frame | Greeting) -> None:
        line = msgspec.json.encode(message) + b"\n"
        with self._lock:
            self._out.write(line)
            self._out.flush()

    def _read_orders(self) -> None:
        decoder = msgspec.json.Decoder(Order)
        for line in self._in:
            if line.endswith(b"\n"):  # else the pipe closed in the middle of it
                self.on_order(decoder.decode(line), len(line))
        self.before_exit()
        os._exit(0)
