"""What the worker's loop needs from each kind of model."""

import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from cortexlite.ipc.errors import CortexliteError, ModelFailure
from cortexlite.ipc.events import Accepted, Done, Event, Failed, Stats
from cortexlite.ipc.jobs import Job, ModelSettings

Emit = Callable[[int, Event], None]
Start = Callable[[], None]
Inbox = SimpleQueue[tuple[int, Start | None]]  # for the step loop. None cancels the job.


def failure(error: Exception) -> Failed:
    """The event that ends a job. A fault of our own costs that job, and not the worker."""
    if not isinstance(error, CortexliteError):
        traceback.print_tb(error.__traceback__)  # without its message, which may quote a prompt
        error = ModelFailure(f"The request failed in the worker with {type(error).__name__}.")
    return Failed.of(error)


class Runner(Protocol):
    slots: int  # how many sequences it runs at once

    def prepare(self, job_id: int, job: Job, settings: ModelSettings) -> tuple[Accepted, Start]:
        """On an intake thread: check a job, and return the answer and how to start it."""

    def cancel(self, job_id: int) -> None: ...

    def step(self) -> None: ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...


class Countdown:
    """Ends a job when its last choice or input has reported."""

    def __init__(self, job_id: int, parts: int, emit: Emit) -> None:
        self._job_id = job_id
        self._parts = parts
        self._emit = emit

    def emit(self, event: Event) -> None:
        self._emit(self._job_id, event)

    def part_done(self, event: Event) -> None:
        self.emit(event)
        self._parts -= 1
        if not self._parts:
            self.emit(Done())
