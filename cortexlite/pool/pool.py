"""Loads models on demand, keeps them within a memory budget, and routes jobs to them."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, ModelFailure, Overloaded, Unavailable
from cortexlite.ipc.jobs import Generate, Job
from cortexlite.ipc.loading import Load, Profile, Ready
from cortexlite.models.model import OLLAMA_ONLY, Model
from cortexlite.pool.resident import Resident
from cortexlite.pool.sizing import LoadOptions, cache_memory, describe_load, wanted_context
from cortexlite.pool.stream import JobStream
from cortexlite.pool.worker import Worker, WorkerCrash, profile

log = logging.getLogger("cortexlite")

_FREE_RESTARTS = 2
_LONGEST_BACK_OFF = 60
_MOST_WARNINGS = 10_000
IDLE_SECONDS = 300


@dataclass(frozen=True)
class PoolOptions:
    load: LoadOptions
    memory: int | None = None
    idle_seconds: float | None = None  # 0 is never
    pinned: frozenset[str] = frozenset()  # models that stay, unless they are given a time
    max_queue: int = limits.QUEUED_SEQUENCES


class Pool:
    def __init__(self, options: PoolOptions) -> None:
        self._options = options
        self._residents: dict[Resident, asyncio.Task[None]] = {}
        self._overrides: dict[str, LoadOptions] = {}
        self._crashes: dict[str, tuple[int, float]] = {}  # in a row, and when the last one was
        self._making_room = asyncio.Lock()
        self._warned: set[str] = set()
        self._closed = False

    @property
    def residents(self) -> list[Resident]:
        return [resident for resident in self._residents if resident.loaded]

    def current(self, model: Model) -> Resident | None:
        """The resident that a new request for this model would join."""
        host = model.host
        for resident in self._residents:
            if (resident.model.name, resident.model.files) == (host.name, host.files):
                if not resident.retiring and resident.outdated:
                    resident.retire()
                if not (resident.retiring or (resident.worker and resident.worker.failure)):
                    return resident
        return None

    def sweep(self, offered: list[Model]) -> None:
        """Let go of the models that are no longer offered, or whose files have changed."""
        hosts = {(model.host.name, model.files) for model in offered}
        for resident in self._residents:
            gone = (resident.model.name, resident.model.files) not in hosts
            if not resident.retiring and (gone or resident.outdated):
                log.warning("%s has been changed or removed, so it unloads", resident.model.name)
                resident.retire()

    def context_of(self, model: Model) -> int:
        if (resident := self.current(model)) and resident.profile:
            return resident.profile.max_length
        return wanted_context(model.host, self._options_for(model).context)

    @asynccontextmanager
    async def run(
        self, model: Model, job: Job, keep_alive: float | None = None, size: int = 0
    ) -> AsyncIterator[JobStream]:
        """Yield a job's events once the worker has accepted it. Leaving early cancels the job.

        `keep_alive` is how long the model may then idle, in seconds. `size` is the request's.
        """
        settings, resident = model.settings, self._join(model)
        if (own := settings.adapter) and resident.adapters.get(own.path, own) != own:
            resident.retire()  # only its exit frees the adapter that this one replaces
            resident = self._join(model)
        sequences = len(job.prompts) * job.choices if isinstance(job, Generate) else 1
        if resident.requests and resident.sequences + sequences > self._options.max_queue:
            raise Overloaded(
                f"{model.name} has {resident.sequences} sequences running or waiting, and takes "
                f"{self._options.max_queue}. Try again shortly."
            )
        with ExitStack() as use:
            use.enter_context(resident.in_use(sequences, keep_alive))
            began = time.monotonic()
            await resident.wait_until_ready(size)
            assert resident.worker
            if settings.adapter:
                resident.adapters[settings.adapter.path] = settings.adapter
            with resident.worker.submit(job, settings) as stream:
                stream.on_end = use.close  # a client that reads slowly must not hold the model
                stream.load_seconds = time.monotonic() - began
                await stream.accepted()
                self._warn(stream.warnings)
                yield stream
            if resident.worker.failure is None:
                self._crashes.pop(resident.model.name, None)

    async def start(
        self,
        model: Model,
        context: int | None = None,
        gpu_layers: int | None = None,
        keep_alive: float | None = None,
    ) -> Ready:
        """Load a model. New settings hold for its later loads too, if this one succeeds."""
        _, model = model.settings, model.host  # an adapter for another base fails here
        before = self._options_for(model)
        options = replace(
            before,
            context=context or before.context,
            gpu_layers=before.gpu_layers if gpu_layers is None else gpu_layers,
        )
        if options != before:
            # If it cannot fit, leave the running one alone.
            await profile(describe_load(model, options, self._options.memory))
        self._overrides[model.name] = options  # now, for the requests that come while it waits
        try:
            if (resident := self.current(model)) and resident.options != options:
                await self._retire(resident)
            resident = self._join(model)
            with resident.in_use(0, keep_alive):
                return await asyncio.shield(resident.ready)
        except CortexliteError:
            self._overrides[model.name] = before
            raise

    async def stop(self, name: str) -> bool:
        """Unload a worker's model, after the replies that it is writing. False if it had none."""
        found = [resident for resident in self._residents if resident.model.name == name]
        for resident in found:
            await self._retire(resident)
        return bool(found)

    async def close(self) -> None:
        """End every worker now, and with them their requests."""
        self._closed = True
        for task in self._residents.values():
            task.cancel()
        await asyncio.gather(*self._residents.values(), return_exceptions=True)

    def _warn(self, warnings: list[str]) -> None:
        """An agent sends the same tools with each request, and the log hears of them once."""
        for warning in warnings:
            if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(warning)
                log.warning("%s", warning)

    def _options_for(self, model: Model) -> LoadOptions:
        return self._overrides.get(model.host.name, self._options.load)

    def _join(self, model: Model) -> Resident:
        if self._closed:
            raise _stopping()
        model = model.host
        if resident := self.current(model):
            return resident
        crashes, last = self._crashes.get(model.name, (0, 0.0))
        if crashes > _FREE_RESTARTS:
            back_off = min(2 ** (crashes - _FREE_RESTARTS), _LONGEST_BACK_OFF)
            if (wait := math.ceil(last + back_off - time.monotonic())) > 0:
                raise Unavailable(
                    f"{model.name} has crashed {crashes} times in a row. "
                    f"It can start again in {wait} s.",
                    retry_after=wait,
                )
        usual = 0 if model.name in self._options.pinned else IDLE_SECONDS
        times = self._options.idle_seconds, model.entry.idle_timeout, usual
        idle = next(seconds for seconds in times if seconds is not None)
        resident = Resident(model, self._options_for(model), idle or math.inf)
        self._residents[resident] = asyncio.create_task(self._keep_resident(resident))
        return resident

    async def _keep_resident(self, resident: Resident) -> None:
        name = resident.model.name
        ending = _stopping()
        try:
            await self._serve(resident)
        except CortexliteError as error:
            ending = error
        except Exception as error:
            log.exception("%s failed", name)
            ending = ModelFailure(f"{name} failed: {error}")
        finally:
            resident.retire()
            if isinstance(ending, WorkerCrash) and resident.outdated:
                ending.message = f"{name}'s file was changed while it was loaded. Try again."
            elif isinstance(ending, WorkerCrash):
                self._crashes[name] = (self._crashes.get(name, (0, 0))[0] + 1, time.monotonic())
            if not resident.ready.done():
                resident.ready.set_exception(ending)
            elif not self._closed:
                failed = isinstance(ending, ModelFailure)
                log.info("%s", ending.message if failed else f"Unloaded {name}")
            if resident.worker:
                if resident.options.cache_dir and resident.loaded:
                    await resident.worker.flush(ending)
                resident.worker.kill(ending)
                await resident.worker.exited()
            del self._residents[resident]
            resident.gone.set()

    async def _serve(self, resident: Resident) -> None:
        model = resident.model
        load = await asyncio.to_thread(describe_load, model, resident.options, self._options.memory)
        if load.cache_dir:  # an earlier worker may still be writing what this one will look for
            for other in [r for r in self._residents if r.retiring and r.model.name == model.name]:
                await other.gone.wait()
        worker = resident.worker = await Worker.spawn(model.name)
        worker.queue_limit *= 4 if load.projector else 1
        try:
            ready = await worker.greet(await self._make_room(resident, load))
        except ModelFailure as error:
            error.message += f" {OLLAMA_ONLY}" * (model.app == "Ollama")
            raise
        assert isinstance(ready, Ready)
        if ready.fallback:
            log.warning(
                "%s runs on llama.cpp's CPU kernels, because %s", model.name, ready.fallback
            )
        where = f"{ready.device}, with a context of {ready.context} and {ready.kernels} kernels"
        log.info("Loaded %s on %s", model.name, where)
        resident.ready.set_result(ready)
        relay = asyncio.create_task(worker.relay())
        unwanted = asyncio.create_task(resident.unwanted())
        try:
            await asyncio.wait([relay, unwanted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            relay.cancel()
            unwanted.cancel()
        if relay.done():
            relay.result()
        if worker.failure:
            raise worker.failure

    async def _make_room(self, resident: Resident, load: Load) -> Load:
        """Fit a model, unload others until its share of the budget is free, and complete `load`."""
        assert resident.worker
        plan = await resident.worker.profile(load)
        if not resident.requests and self._committed() + plan.memory > plan.budget:
            raise _deserted(load)
        claim = asyncio.create_task(self._claim(resident, load, plan))
        deserted = asyncio.create_task(resident.deserted())
        try:
            await asyncio.wait([claim, deserted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            deserted.cancel()
            if claim.cancel():
                await asyncio.wait([claim])
        if claim.cancelled():
            raise _deserted(load)
        load.profile = plan = claim.result()
        spare = plan.budget - self._committed()
        load.cache_memory = cache_memory(resident.options, spare, plan.state_bytes)
        return load

    async def _claim(self, resident: Resident, load: Load, plan: Profile) -> Profile:
        assert resident.worker
        async with self._making_room:
            if await self._evict(plan.budget - plan.memory) and plan.budget != load.budget:
                plan = await resident.worker.profile(load)  # there may be more room on a GPU now
                await self._evict(plan.budget - plan.memory)
            resident.profile = plan
        return plan

    def _committed(self) -> int:
        return sum(resident.memory for resident in self._residents)

    async def _evict(self, allowance: int) -> bool:
        needed = self._committed() > allowance
        while self._committed() > allowance:
            holders = [resident for resident in self._residents if resident.profile]
            victim = min(holders, key=lambda r: (not r.retiring, r.requests > 0, r.last_used))
            try:
                await self._retire(victim)
            except asyncio.CancelledError:
                if victim.requests and not self.current(victim.model):
                    victim.retirements -= 1
                raise
        return needed

    async def _retire(self, resident: Resident) -> None:
        resident.retire()
        await resident.gone.wait()


def _deserted(load: Load) -> CortexliteError:
    return Unavailable(f"The requests for {load.name} left while it waited for memory.")


def _stopping() -> CortexliteError:
    return Unavailable("The server is shutting down.")
