"""One job's events, buffered between the worker's pipe and the client."""

import asyncio
from collections.abc import Callable

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, TooSlow
from cortexlite.ipc.events import Accepted, Done, Event, Failed


class JobStream:
    """The pipe's reader puts events in without ever waiting. One request takes them out."""

    def __init__(self) -> None:
        self.load_seconds = 0.0  # how long the request waited for its model
        self.open = True  # whether the worker has more to send
        self.on_end: Callable[[], object] = lambda: None  # called once it has no more
        self._events: list[Event] = []
        self._error: CortexliteError | None = None
        self._accepted: Accepted | None = None
        self._changed = asyncio.Event()

    def put(self, event: Event) -> None:
        if isinstance(event, Failed):
            self.fail(event.error())
        elif isinstance(event, Accepted):
            self._accepted = event
        elif isinstance(event, Done):
            self.open = False
            self.on_end()
        elif len(self._events) < limits.UNREAD_EVENTS:
            self._events.append(event)
        else:
            self.fail(TooSlow("The client stopped reading, so its reply was dropped."))
        self._changed.set()

    def fail(self, error: CortexliteError) -> None:
        self.open, self._error = False, error
        self.on_end()
        self._changed.set()

    async def accepted(self) -> Accepted:
        while not self._accepted:
            await self._wait()
        return self._accepted

    def __aiter__(self) -> "JobStream":
        return self

    async def __anext__(self) -> list[Event]:
        """All the events that have come since the last call. A failure is raised after them."""
        while not self._events:
            await self._wait()
        events, self._events = self._events, []
        return events

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        if not self.open:
            raise StopAsyncIteration
        self._changed.clear()
        await self._changed.wait()
