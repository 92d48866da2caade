"""The worker's two ends of the pipe."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

import msgspec

from cortexlite.ipc.events import Event, Frame, Stats
from cortexlite.ipc.jobs import Cancel, Order
from cortexlite.ipc.loading import Greeting, Load, Probe
from cortexlite.ipc.stdin import private_stdin


class Pipe:
    def __init__(self) -> None:
        # Native code prints to descriptor 1, so frames take a private copy and the rest is stderr.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._in = os.fdopen(private_stdin(), "rb")
        self.on_close: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self.arrivals: SimpleQueue[tuple[int, int]] = SimpleQueue()  # each order's id and size
        self.orders: dict[int, Order] = {}  # until they are taken or cancelled
        self.live: set[int] = set()
        """The jobs that the server still wants."""

    def read_opening(self) -> Load | Probe:
        message: Load | Probe = msgspec.json.decode(
            self._in.readline() or os._exit(0), type=Load | Probe
        )
        return message

    def listen(self, on_cancel: Callable[[Order], None]) -> None:
        """Read the rest in the background."""
        threading.Thread(target=self._read, args=(on_cancel,), daemon=True).start()

    def send(self, events: list[tuple[int, Event]], stats: Stats | None = None) -> None:
        self.write(Frame(events, stats))

    def write(self, message: Frame | Greeting) -> None:
        line = msgspec.json.encode(message) + b"\n"
        with self._lock:
            self._out.write(line)
            self._out.flush()

    def _read(self, on_cancel: Callable[[Order], None]) -> None:
        decoder = msgspec.json.Decoder(Order)
        for line in self._in:
            if not line.endswith(b"\n"):
                break
            order = decoder.decode(line)
            if isinstance(order.job, Cancel):
                self.live.discard(order.id)
                self.orders.pop(order.id, None)
                on_cancel(order)
            else:
                self.live.add(order.id)
                self.orders[order.id] = order
                self.arrivals.put((order.id, len(line)))
        self.on_close()
        os._exit(0)  # the server is gone, or has unloaded this model
