"""A model in memory, from the first request for it to its worker's exit."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cortexlite.ipc import limits
from cortexlite.ipc.errors import ModelFailure, Overloaded
from cortexlite.ipc.loading import Companion, Profile, Ready
from cortexlite.models.gguf.companions import identity
from cortexlite.models.model import Model
from cortexlite.pool.sizing import LoadOptions
from cortexlite.pool.worker import Worker


class Resident:
    def __init__(self, model: Model, options: LoadOptions, idle_seconds: float) -> None:
        self.model = model
        self.options = options
        self.idle_seconds = idle_seconds  # unused, before it unloads. It may be infinite.
        self.profile: Profile | None = None  # set once it has its share of the memory budget
        self.worker: Worker | None = None
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self.ready.add_done_callback(lambda ready: ready.exception())  # nobody may be waiting
        self.gone = asyncio.Event()
        self.requests = 0
        self.sequences = 0
        self.last_used = time.monotonic()
        self.retirements = 0  # reasons to unload once idle. An eviction can take its own back.
        self.changed = asyncio.Event()
        self.adapters: dict[str, Companion] = {}  # by path
        self._files = [*model.files, *model.companions]
        self._identity = identity(*self._files)
        self._waiting_bytes = 0

    @property
    def retiring(self) -> bool:
        return self.retirements > 0

    @property
    def memory(self) -> int:
        if not self.profile:
            return 0
        return self.profile.memory + sum(file.size for file in self.adapters.values())

    @property
    def outdated(self) -> bool:
        """Whether its files have been replaced or deleted."""
        try:
            return identity(*self._files) != self._identity
        except ModelFailure:
            return True

    async def wait_until_ready(self, size: int) -> None:
        """For a request of this many bytes, which the worker's own queue does not count yet."""
        counted = 0 if self.ready.done() else size
        room = limits.QUEUED_BYTES + limits.BODY_BYTES * (size <= limits.SMALL_BYTES)
        if self._waiting_bytes and self._waiting_bytes + counted > room:
            raise Overloaded(
                f"{self.model.name} is loading, with too much waiting. Try again shortly."
            )
        self._waiting_bytes += counted
        try:
            await asyncio.shield(self.ready)
        finally:
            self._waiting_bytes -= counted

    def retire(self) -> None:
        self.retirements += 1
        self.changed.set()

    @property
    def loaded(self) -> bool:
        return self.ready.done() and self.worker is not None and self.worker.failure is None

    @property
    def seconds_left(self) -> float:
        return self.idle_seconds - (0 if self.requests else time.monotonic() - self.last_used)

    @contextmanager
    def in_use(self, sequences: int, keep_alive: float | None) -> Iterator[None]:
        if keep_alive is not None:
            self.idle_seconds = keep_alive
        self.requests += 1
        self.sequences += sequences
        try:
            yield
        finally:
            self.requests -= 1
            self.sequences -= sequences
            self.last_used = time.monotonic()
            self.changed.set()

    async def unwanted(self) -> None:
        """Return when no request uses the model, and it is retiring or has idled long enough."""
        while self.requests or not self.retiring:
            self.changed.clear()
            endless = self.requests or self.idle_seconds == math.inf
            try:
                await asyncio.wait_for(self.changed.wait(), None if endless else self.idle_seconds)
            except TimeoutError:
                self.retirements += not self.requests

    async def deserted(self) -> None:
        while self.requests:
            self.changed.clear()
            await self.changed.wait()
