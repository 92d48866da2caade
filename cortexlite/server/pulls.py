"""Pulls, each on a thread of its own, so that none delays another request or the server's exit."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, Overloaded, Unavailable
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.progress import Progress, Report
from cortexlite.protocols.cortex import PullState

_T = TypeVar("_T")
Install = Callable[[Report], object]

_KEPT = 64  # background pulls that are remembered, running or ended
_MEASURE_SECONDS = 2


class DownloadSpeed:
    """Measured from one report to another, since a slow download reports only now and then."""

    def __init__(self) -> None:
        self.bytes_per_second: int | None = None
        self._start: tuple[Progress, float] | None = None

    def add(self, progress: Progress, now: float) -> None:
        if progress.status != "downloading":
            self.bytes_per_second = self._start = None
        elif self._start is None or self._start[0].file != progress.file:
            self._start = progress, now
        else:
            earlier, then = self._start
            if now - then >= _MEASURE_SECONDS:
                received = progress.completed - earlier.completed
                self.bytes_per_second = round(received / (now - then))
                self._start = progress, now


class Pull:
    """One pull. Iterating over it gives its progress, and raises its failure at the end."""

    def __init__(self, name: str, install: Install, on_exit: Callable[[], object]) -> None:
        self.state = PullState(name)
        self._speed = DownloadSpeed()
        self._cancelled = False
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[Progress | Exception | None] = asyncio.Queue()
        threading.Thread(target=self._work, args=(install, on_exit), daemon=True).start()

    def cancel(self) -> None:
        self._cancelled = True

    def __aiter__(self) -> "Pull":
        return self

    async def __anext__(self) -> Progress:
        update = await self._updates.get()
        if isinstance(update, Progress):
            self._speed.add(update, time.monotonic())
            self.state.progress = update
            self.state.bytes_per_second = self._speed.bytes_per_second
            if update.status == "planned":
                self.state.planned = update
            return update
        self._updates.put_nowait(update)  # so that a later call ends in the same way
        raise update or StopAsyncIteration

    def _work(self, install: Install, on_exit: Callable[[], object]) -> None:
        failure = None
        try:
            install(self._report)
        except Exception as error:
            failure = error
        on_exit()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._updates.put_nowait, failure)

    def _report(self, progress: Progress) -> None:
        if self._cancelled:
            raise Unavailable("The pull was cancelled.")
        self._loop.call_soon_threadsafe(self._updates.put_nowait, progress)


class Pulls:
    def __init__(self) -> None:
        self._free_threads = threading.Semaphore(limits.PULLS)
        self._background: dict[str, tuple[Pull, asyncio.Task[None]]] = {}

    @property
    def states(self) -> list[PullState]:
        return [pull.state for pull, _ in self._background.values()]

    def start(self, name: str, install: Install) -> Pull:
        if not self._free_threads.acquire(blocking=False):
            raise Overloaded(f"{limits.PULLS} pulls are running. Try again when one has ended.")
        return Pull(name, install, self._free_threads.release)

    async def ask_hub(self, ask: Callable[[], _T]) -> _T:
        """Asking takes a pull's thread, since a hub that is slow must hold up nothing else."""
        answers: list[_T] = []
        async for _ in self.start("", lambda report: answers.append(ask())):
            pass
        return answers[0]

    def in_background(
        self, library: Library, name: str, offer: Callable[[str], Awaitable[Model]]
    ) -> None:
        """Start a pull that outlives its client, unless it is running already."""
        if name in self._background and not self._background[name][1].done():
            return
        pull = self.start(name, partial(library.pull, name))
        self._background[name] = pull, asyncio.create_task(_follow(pull, offer))
        ended = [name for name, (_, task) in self._background.items() if task.done()]
        for name in ended[: max(0, len(self._background) - _KEPT)]:
            del self._background[name]

    def cancel(self, name: str) -> bool:
        """End a pull in the background, or forget one that has ended."""
        if found := self._background.pop(name, None):
            found[0].cancel()
            found[1].cancel()
        return bool(found)


async def _follow(pull: Pull, offer: Callable[[str], Awaitable[Model]]) -> None:
    try:
        async for _ in pull:
            pass
        pull.state.model = (await offer(pull.state.id)).name
    except Exception as error:
        known = isinstance(error, CortexliteError)
        pull.state.error = str(error) if known else f"The pull failed with {type(error).__name__}."
