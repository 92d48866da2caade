"""A model in memory, from the first request for it to its worker's exit."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from cortexlite.ipc import limits
from cortexlite.ipc.errors import ModelFailure, Overloaded
from cortexlite.ipc.loading import Companion, LoadOptions, Profile, Ready, Task
from cortexlite.models.gguf.companions import identity
from cortexlite.models.model import Model
from cortexlite.pool.worker import Worker, queue_has_room


class ResidentStatus(Enum):
    """A resident passes through these in order. A failure takes it straight to ENDED."""

    MEASURING = auto()  # its worker works out how much memory it needs
    WAITING_FOR_ROOM = auto()  # for other models to be evicted
    LOADING = auto()
    READY = auto()
    DRAINING = auto()  # it finishes its requests, and takes no new ones
    ENDED = auto()  # failed or unloaded: `worker.failure` says why


class DrainReason(Enum):
    STOPPED = auto()  # on request, or to load it with other settings or more room
    IDLE = auto()
    OUTGROWN = auto()  # a request needs a longer context
    OUTDATED = auto()  # its files or its catalog entry changed
    EVICTED = auto()  # withdrawn if the model that wanted its room gives up


class Resident:
    def __init__(
        self, model: Model, options: LoadOptions, idle_seconds: float, least_context: int
    ) -> None:
        self.model = model
        self.options = options
        self.least_context = least_context
        self.idle_seconds = idle_seconds  # without a request, before it unloads. May be infinite.
        self.task: Task | None = None  # known once its header has been read
        self.wish: Profile | None = None  # its plan if it had the cards to itself
        self.measured = asyncio.Event()  # set with `wish`, or when it ends without one
        self.profile: Profile | None = None  # set once it has its room
        self.crowded_by: list[Resident] = []  # the models for whose sake it has less than its wish
        self.worker: Worker | None = None
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        # asyncio logs a failure that nobody reads, and no request may be waiting for this one.
        self.ready.add_done_callback(lambda ready: ready.exception())
        self.gone = asyncio.Event()
        self.requests = 0
        self.sequences = 0
        self.last_used = time.monotonic()
        self.drain_reasons: set[DrainReason] = set()  # one given during the load waits for it
        self.adapters: dict[str, Companion] = {}  # by path
        self._status = ResidentStatus.MEASURING
        self._changed = asyncio.Event()
        self._files = [*model.files, *model.companions]
        self._identity = identity(*self._files)
        self._media = model.media
        self._waiting_bytes = 0

    @property
    def status(self) -> ResidentStatus:
        if self.worker and self.worker.failure:
            return ResidentStatus.ENDED
        if self._status is ResidentStatus.READY and self.drain_reasons:
            return ResidentStatus.DRAINING
        return self._status

    @status.setter
    def status(self, status: ResidentStatus) -> None:
        self._status = status

    @property
    def loaded(self) -> bool:
        return self.status in (ResidentStatus.READY, ResidentStatus.DRAINING)

    @property
    def takes_requests(self) -> bool:
        return not self.drain_reasons and self.status is not ResidentStatus.ENDED

    @property
    def promised_context(self) -> int:
        """The context that it has, or the least that it will have once it is planned."""
        return self.profile.max_length if self.profile else self.least_context

    @property
    def memory(self) -> int:
        if not self.profile:
            return 0
        return self.profile.memory + sum(file.size for file in self.adapters.values())

    @property
    def charged(self) -> int:
        """The part of its memory that counts against the budget."""
        return self.memory - self.profile.memory + self.profile.charged if self.profile else 0

    @property
    def wants_reload(self) -> bool:
        """Whether it is idle, and the models that kept it off a card have all gone."""
        gone = all(other.gone.is_set() for other in self.crowded_by)
        return self.loaded and not self.requests and bool(self.crowded_by) and gone

    @property
    def outdated(self) -> bool:
        """Whether its files have been replaced or deleted."""
        try:
            return identity(*self._files) != self._identity
        except ModelFailure:
            return True

    @property
    def gained_projector(self) -> bool:
        """Whether a projector has been put in place since it was loaded without one."""
        return not self._media and bool(self.model.media)

    @property
    def seconds_left(self) -> float:
        """Until it unloads, if no further request comes."""
        if self.drain_reasons:
            return 0
        idled = 0 if self.requests else time.monotonic() - self.last_used
        return max(self.idle_seconds - idled, 0)

    def drain(self, reason: DrainReason) -> None:
        self.drain_reasons.add(reason)
        self._changed.set()

    async def unload(self, reason: DrainReason) -> None:
        self.drain(reason)
        await self.gone.wait()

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
            self._changed.set()

    async def wait_until_ready(self, size: int) -> None:
        """Hold a request of `size` bytes during the load, within the limit of a worker's queue."""
        counted = 0 if self.ready.done() else size
        if not queue_has_room(self._waiting_bytes, counted, limits.QUEUED_BYTES):
            raise Overloaded(
                f"{self.model.name} is loading, with too much waiting. Try again shortly."
            )
        self._waiting_bytes += counted
        try:
            await asyncio.shield(self.ready)
        finally:
            self._waiting_bytes -= counted

    async def wait_until_unused(self) -> None:
        while self.requests:
            self._changed.clear()
            await self._changed.wait()

    async def wait_until_drained(self) -> None:
        """Return when it has no request left, and a reason to leave. Idling too long is one."""
        while self.requests or not self.drain_reasons:
            self._changed.clear()
            timeout = None if self.requests or math.isinf(self.idle_seconds) else self.idle_seconds
            try:
                # Python 3.11's wait_for swallows a cancellation that comes as the event is set.
                async with asyncio.timeout(timeout):
                    await self._changed.wait()
            except TimeoutError:
                if not self.requests:
                    self.drain(DrainReason.IDLE)
