"""Converts a local checkpoint when a request first needs it. Requests share one conversion."""

import asyncio
import logging
from pathlib import Path

from cortexlite.ipc.errors import InvalidInput, Unavailable, Unservable
from cortexlite.models.library import Library
from cortexlite.models.model import Model, Preview
from cortexlite.models.progress import Progress

log = logging.getLogger("cortexlite")


class Conversions:
    def __init__(self) -> None:
        self.refused: dict[Path, str] = {}  # by target, which changes with the checkpoint
        self._running: dict[Path, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()  # each takes a core, and memory for its largest tensor

    async def make(self, library: Library, model: Model, preview: Preview) -> None:
        """It goes on if the request that started it leaves."""
        target = preview.target
        if target not in self._running:
            task = self._running[target] = asyncio.create_task(self._make(library, model, target))
            # asyncio logs a failure that nobody reads, and every request may have left.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(self._running[target])

    async def _make(self, library: Library, model: Model, target: Path) -> None:
        def report(_: Progress) -> None:
            if target not in self._running:  # the task was cancelled, and the exit waits for this
                raise Unavailable("The server is shutting down.")

        try:
            async with self._turn:
                log.info("Converting %s to %s", model.checkpoint, target.stem)
                await asyncio.to_thread(library.resolver(report).inventory.prepared, model)
        except InvalidInput as error:
            self.refused[target] = error.message
            raise Unservable(error.message, "model") from None
        finally:
            del self._running[target]
