"""The server's handle on one worker process."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TypeVar

import msgspec
import psutil

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, ModelFailure, Overloaded, Unavailable, see
from cortexlite.ipc.events import WARNING, Done, Event, Failed, Frame, Stats
from cortexlite.ipc.jobs import Cancel, Job, ModelSettings, Order
from cortexlite.ipc.loading import Build, Greeting, Load, Opening, Probe, Profile, Ready
from cortexlite.pool.stream import JobStream
from cortexlite.sidecar import OWN_CONSOLE, own_command

log = logging.getLogger("cortexlite")

_Answer = TypeVar("_Answer", Profile, Ready, Build)
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy's threads would only fight llama.cpp's
    "GGML_NO_BACKTRACE": "1",  # else an abort first runs a debugger
    # OpenMP's idle threads would spin for milliseconds, on a core that a late thread could use.
    "GOMP_SPINCOUNT": "3000",
}
_WINDOWS_EXCEPTIONS = 0x8000_0000  # from here on, a status is one that is known by its hex digits


class WorkerCrash(ModelFailure):
    """The worker process died or hung."""


def queue_has_room(queued: int, size: int, limit: int) -> bool:
    """Whether a request of `size` bytes may join those that wait. An empty queue takes any."""
    if size <= limits.SMALL_BYTES:
        limit += limits.BODY_BYTES  # so that large requests cannot shut small ones out
    return queued == 0 or queued + size <= limit


class Worker:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.name = name
        self.pid = process.pid
        self.stats = Stats()
        self.failure: CortexliteError | None = None  # why it ended, once it has
        # It uses no CPU while a card or a lender works, or while macOS compiles Metal's shaders.
        self.waits_for_devices = sys.platform == "darwin"
        self.lenders: list[str] = []  # whose devices it uses
        self._process = process
        self._stdin, self._stdout = process.stdin, process.stdout
        self._jobs: dict[int, JobStream] = {}
        self._ids = count()
        self.queue_limit = limits.QUEUED_BYTES
        self._sizes: dict[int, int] = {}  # of each job's order
        self._unsent: dict[int, bytes] = {}  # orders that wait for room in the pipe
        self._sender: asyncio.Task[None] | None = None
        self._frames = 0
        self._last_stderr_line = ""
        self._stderr = asyncio.create_task(self._read_stderr(process.stderr))
        self._watchdog: asyncio.Task[None] | None = None

    @classmethod
    async def spawn(cls, name: str) -> "Worker":
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *own_command(),
            "--worker",
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            limit=2**30,
            env=_ENVIRONMENT | os.environ,
            creationflags=OWN_CONSOLE,
        )
        return cls(name, process)

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    async def ask(self, first: Opening, answer: type[_Answer]) -> _Answer:
        """Send one of the messages that come before any job, and wait for its answer."""
        if isinstance(first, Load | Probe):
            self.lenders = first.lenders
            self.waits_for_devices |= bool(first.lenders)
        if isinstance(first, Load) and first.profile and first.profile.cards:
            self.waits_for_devices = True
        self._stdin.write(msgspec.json.encode(first) + b"\n")
        watchdog = asyncio.create_task(self._watch(loading=True))
        try:
            line = await self._stdout.readline()
        finally:
            watchdog.cancel()
        if not line.endswith(b"\n"):
            raise await self.crash()
        greeting: Greeting = msgspec.json.decode(line, type=Greeting)
        if isinstance(greeting, Failed):
            raise greeting.error()
        assert isinstance(greeting, answer)
        return greeting

    async def relay(self) -> None:
        """Pass events to their jobs until the process ends."""
        decoder = msgspec.json.Decoder(Frame)
        while (line := await self._stdout.readline()).endswith(b"\n"):
            frame = decoder.decode(line)
            self._frames += 1
            self.stats = frame.stats or self.stats
            for job_id, event in frame.events:
                if job_id in self._jobs:
                    self._deliver(job_id, event)
            # Only a frame stops the watchdog. A worker may hang after its clients have left.
            if not self._jobs and self._watchdog:
                self._watchdog.cancel()
                self._watchdog = None
        self.kill(await self.crash())

    @contextmanager
    def submit(self, job: Job, settings: ModelSettings) -> Iterator[JobStream]:
        """Run a job. Leaving the block early cancels it."""
        if self.failure:
            raise self.failure
        job_id, stream = next(self._ids), JobStream()
        line = msgspec.json.encode(Order(job_id, job, settings)) + b"\n"
        if not queue_has_room(sum(self._sizes.values()), len(line), self.queue_limit):
            raise Overloaded(f"{self.name} has too much text waiting. Try again shortly.")
        self._jobs[job_id], self._sizes[job_id], self._unsent[job_id] = stream, len(line), line
        del line  # or this frame would hold it for as long as the job runs
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        self._watchdog = self._watchdog or asyncio.create_task(self._watch())
        try:
            yield stream
        finally:
            self._forget(job_id, cancel=True)

    async def flush(self, reason: CortexliteError) -> None:
        """Fail its jobs, and give it a while to save its cache and exit."""
        self._fail_jobs(reason)
        self._stdin.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.FLUSH_SECONDS):
                await self._process.wait()

    def kill(self, reason: CortexliteError) -> None:
        """End the process and fail its jobs. They get the first reason that was given."""
        self._fail_jobs(reason)
        for process in self._processes()[1:]:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ProcessLookupError):
            self._process.kill()

    async def exited(self) -> None:
        await self._process.wait()
        await asyncio.shield(self._stderr)
        self._stdin.close()

    def _fail_jobs(self, reason: CortexliteError) -> None:
        self.failure = self.failure or reason
        for job_id, stream in list(self._jobs.items()):
            stream.fail(self.failure)
            self._forget(job_id, cancel=False)
        if self._watchdog:
            self._watchdog.cancel()

    async def _send(self) -> None:
        """One order at a time, so that an abandoned one can still be taken back."""
        with suppress(ConnectionError):
            while self._unsent:
                await self._stdin.drain()
                if self._unsent:
                    self._stdin.write(self._unsent.pop(next(iter(self._unsent))))

    def _processes(self) -> list[psutil.Process]:
        """In a Windows venv, the process that we start is a launcher, and its child the worker."""
        with suppress(psutil.Error):
            if self.alive:
                own = psutil.Process(self.pid)
                return [own, *own.children(recursive=True)]
        return []

    def _deliver(self, job_id: int, event: Event) -> None:
        stream = self._jobs[job_id]
        stream.put(event)
        if not stream.open:
            self._forget(job_id, cancel=not isinstance(event, Done))

    def _forget(self, job_id: int, *, cancel: bool) -> None:
        if self._jobs.pop(job_id, None):
            del self._sizes[job_id]
            self._unsent.pop(job_id, None)
            if cancel and not self._stdin.is_closing():  # the worker answers each
                self._stdin.write(msgspec.json.encode(Order(job_id, Cancel())) + b"\n")

    async def _watch(self, *, loading: bool = False) -> None:
        """Kill a worker that has work and makes no progress.

        It counts ticks, not the clock's time, so that a suspended laptop does not look hung.
        """
        silent = idle = 0
        progress, cpu = self._frames, 0.0
        while idle < limits.IDLE_HANG_SECONDS and silent < limits.BUSY_HANG_SECONDS:
            await asyncio.sleep(1)
            with suppress(psutil.Error):
                processes = self._processes()
                now = sum(sum(process.cpu_times()[:2]) for process in processes)
                latest = sum(map(_bytes_loaded, processes)) if loading else self._frames
                silent = silent + 1 if latest == progress else 0
                idle = idle + 1 if silent and now == cpu and not self.waits_for_devices else 0
                progress, cpu = latest, now
        self.kill(WorkerCrash(f"The worker for {self.name} hung for {silent} s and was ended."))

    async def _read_stderr(self, stderr: asyncio.StreamReader) -> None:
        async for line in stderr:
            text = line.decode(errors="replace").strip()
            if text.startswith(WARNING):
                log.warning("%s: %s", self.name, text.removeprefix(WARNING))
            elif text:
                self._last_stderr_line = text[:300]
                log.debug("%s: %s", self.name, text)

    async def crash(self) -> CortexliteError:
        await self.exited()
        if "Remote RPC server crashed" in self._last_stderr_line:
            return self.failure or Unavailable(
                f"{self.name} lost its connection to the lender at {' or '.join(self.lenders)}. "
                "It loads again when that is back.",
                code="lender_unavailable",
            )
        code = self._process.returncode or 0
        killed = f"It may have run out of memory. {see('memory')}" if code == -9 else ""
        why = self._last_stderr_line or killed
        return self.failure or WorkerCrash(
            f"The worker for {self.name} ended with {_ending(code)}. {why}".strip()
        )


def _ending(code: int) -> str:
    if code < 0:
        return f"signal {-code}"
    if code >= _WINDOWS_EXCEPTIONS:
        return f"status 0x{code:X}"
    return f"status {code}"


def _bytes_loaded(process: psutil.Process) -> int:
    """A number that moves while weights are read or mapped, however slow the disk is."""
    counters = getattr(process, "io_counters", None)  # macOS has none
    return int(process.memory_info().rss + (counters().read_bytes if counters else 0))


async def ask_once(question: Load | Probe, answer: type[_Answer]) -> _Answer:
    """Start a worker only to measure a model, or to describe the build and its devices."""
    worker = await Worker.spawn(question.name if isinstance(question, Load) else "the device check")
    try:
        return await worker.ask(question, answer)
    finally:
        worker.kill(ModelFailure("It has answered its one question."))
        await worker.exited()
