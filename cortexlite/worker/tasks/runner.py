"""What the step loop needs from each kind of model, and how a job reports its events."""

import traceback
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from cortexlite.ipc.errors import CortexliteError, ModelFailure
from cortexlite.ipc.events import Accepted, Done, Event, Failed, Stats
from cortexlite.ipc.jobs import Job, ModelSettings

Emit = Callable[[int, Event], None]  # sends an event of the job with this id
Start = Callable[[], None]  # hands a prepared job to the engine, on the step loop's thread
Inbox = SimpleQueue[Callable[[], None]]  # calls that the step loop makes between steps


def failure(error: Exception) -> Failed:
    """The event that ends a job. Even a bug of ours fails only that job, not the worker."""
    if not isinstance(error, CortexliteError):
        traceback.print_tb(error.__traceback__)  # without its message, which may quote a prompt
        error = ModelFailure(f"The request failed in the worker with {type(error).__name__}.")
    return Failed.of(error)


class Runner(Protocol):
    def prepare(self, job_id: int, job: Job, settings: ModelSettings) -> tuple[Accepted, Start]:
        """On an intake thread: check a job, and return the answer and how to start it."""

    def cancel(self, job_id: int) -> None: ...

    def step(self) -> None: ...

    def stats(self) -> Stats: ...

    def close(self) -> None:
        """Save whatever is cached on disk. The process exits next."""


class Countdown:
    """Emits one job's events, and `Done` after the last of its parts: its choices or inputs."""

    def __init__(self, job_id: int, parts: int, emit: Emit) -> None:
        self.emit: Callable[[Event], None] = partial(emit, job_id)
        self._parts_left = parts

    def part_done(self, event: Event) -> None:
        self.emit(event)
        self._parts_left -= 1
        if not self._parts_left:
            self.emit(Done())
