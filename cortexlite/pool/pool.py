"""Loads models on demand, keeps them within a memory budget, and routes jobs to them."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from msgspec.structs import replace

from cortexlite.ipc import limits
from cortexlite.ipc.devices import OUT_OF_MEMORY
from cortexlite.ipc.errors import (
    CortexliteError,
    InvalidInput,
    ModelFailure,
    Overloaded,
    PromptTooLong,
    Unavailable,
    Unservable,
)
from cortexlite.ipc.jobs import Generate, Job, ModelSettings
from cortexlite.ipc.loading import Load, LoadOptions, Profile, Ready
from cortexlite.models.model import OLLAMA_ONLY, Model
from cortexlite.pool import prices, races
from cortexlite.pool.capacity import Capacity, measure_capacity
from cortexlite.pool.growth import Growth, lengths_for_prompt, longest_context
from cortexlite.pool.race import race
from cortexlite.pool.resident import DrainReason, Resident, ResidentStatus
from cortexlite.pool.room import Room
from cortexlite.pool.sizing import cache_memory, describe_load, wanted_context
from cortexlite.pool.stream import JobStream
from cortexlite.pool.worker import Worker, WorkerCrash, ask_once

log = logging.getLogger("cortexlite")

_FREE_RESTARTS = 2  # crashes in a row before each further start must wait
_LONGEST_BACK_OFF = 60  # seconds
IDLE_SECONDS = 300
# After each load that runs out of a card's memory, the next may take this share of what it planned.
_SHARES_AFTER_FAILURES = (0.9, 0.7, 0.5, 0)


@dataclass(frozen=True)
class PoolOptions:
    load: LoadOptions
    memory: int | None = None
    idle_seconds: float | None = None  # --idle-timeout
    pinned: frozenset[str] = frozenset()  # models that have no idle timeout by default
    max_queue: int = limits.QUEUED_SEQUENCES


class Pool:
    def __init__(self, options: PoolOptions, spare: Worker | None) -> None:
        """The first load takes the `spare` worker, which has been started and asked nothing."""
        self._options = options
        self._spare = spare
        self._residents: dict[Resident, asyncio.Task[None]] = {}
        self._overrides: dict[str, LoadOptions] = {}
        self._keep_alive: dict[str, float] = {}  # of an outgrown resident, for the next one
        self._crashes: dict[str, tuple[int, float]] = {}  # in a row, and when the last one was
        self._refused: dict[str, tuple[Resident, str]] = {}  # by name: the last load, and why
        self._room = Room(self._residents, options.pinned)
        self._growth = Growth(self._plan_with_context)
        self._capacity: Capacity | None = None
        self._measuring = asyncio.Lock()
        self._closed = False

    @property
    def residents(self) -> list[Resident]:
        return [resident for resident in self._residents if resident.loaded]

    def current(self, model: Model) -> Resident | None:
        """The resident that a new request for this model would join."""
        host = model.host
        for resident in self._residents:
            if (resident.model.name, resident.model.files) == (host.name, host.files):
                if resident.takes_requests and resident.outdated:
                    resident.drain(DrainReason.OUTDATED)
                if resident.takes_requests:
                    return resident
        return None

    def sweep(self, offered: list[Model]) -> None:
        """Unload the models that are no longer offered, or whose files have changed."""
        hosts = {(model.host.name, model.files) for model in offered}
        for resident in self._residents:
            gone = (resident.model.name, resident.model.files) not in hosts
            if resident.takes_requests and (gone or resident.outdated or resident.gained_projector):
                log.warning("%s has been changed or removed, so it unloads", resident.model.name)
                resident.drain(DrainReason.OUTDATED)

    def refusal_of(self, model: Model) -> str | None:
        """Why llama.cpp refused this model, if it did and the model has not changed since."""
        resident, reason = self._refused.get(model.host.name, (None, None))
        unchanged = resident and resident.model == model.host and not resident.outdated
        return reason if unchanged else None

    async def capacity(self) -> Capacity:
        async with self._measuring:
            if self._capacity is None:
                self._capacity = await measure_capacity(self._options.load, self._options.memory)
            return self._capacity

    def context_of(self, model: Model) -> int:
        if (resident := self.current(model)) and resident.profile:
            return resident.profile.max_length
        least = self._growth.least_context(model.host)
        return wanted_context(model.host, self._options_for(model).context, least)

    async def grow(self, model: Model, *lengths: int) -> bool:
        """Give a model at least the first of these contexts that fits. False if none does.

        One that is loaded with less finishes its requests, and the next request loads it again.
        """
        model = model.host
        if not (longest := longest_context(model, self._options_for(model))):
            return False
        allowed = [min(length, longest) for length in lengths]
        if resident := self.current(model):
            with resident.in_use(0, None):
                if (await asyncio.shield(resident.ready)).context >= min(allowed):
                    return True
        if not await self._growth.reserve(model, allowed):
            return False
        least = self._growth.least_context(model)
        if (resident := self.current(model)) and resident.promised_context < least:
            log.info("%s loads again, since a request needs a longer context", model.name)
            self._keep_alive[model.name] = resident.idle_seconds
            resident.drain(DrainReason.OUTGROWN)
        return True

    async def _plan_with_context(self, model: Model, context: int) -> Profile:
        load = await asyncio.to_thread(
            describe_load, model, self._options_for(model), self._options.memory, context
        )
        return await ask_once(self._room.alone(load), Profile)

    @asynccontextmanager
    async def run(
        self, model: Model, job: Job, keep_alive: float | None = None, size: int = 0
    ) -> AsyncIterator[JobStream]:
        """Yield a job's events once the worker has accepted it. Leaving early cancels the job.

        `keep_alive` is how long the model may then idle, in seconds. `size` is the body's bytes.
        """
        longest = longest_context(model.host, self._options_for(model))
        async with AsyncExitStack() as running:
            while True:
                settings = replace(model.settings, longest_context=longest)
                attempt = self._run(model, job, settings, keep_alive, size)
                try:
                    stream = await running.enter_async_context(attempt)
                    break
                except PromptTooLong as error:
                    if not (longest and error.needed_context):
                        raise
                    needed = error.needed_context
                lengths = lengths_for_prompt(needed, self.context_of(model))
                if needed > longest and isinstance(job, Generate) and job.may_be_cut(settings):
                    await self.grow(model, longest)  # so that it loses as little as it can
                if needed > longest or not await self.grow(model, *lengths):
                    longest = None  # so the worker truncates the prompt, or says why it cannot
            yield stream

    @asynccontextmanager
    async def _run(
        self, model: Model, job: Job, settings: ModelSettings, keep_alive: float | None, size: int
    ) -> AsyncIterator[JobStream]:
        resident = self._join(model)
        adapter = settings.adapter
        if adapter and resident.adapters.get(adapter.path, adapter) != adapter:
            # The adapter's file has changed, and only the worker's exit frees the old one.
            resident.drain(DrainReason.OUTDATED)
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
            if adapter:
                resident.adapters[adapter.path] = adapter
            with resident.worker.submit(job, settings) as stream:
                stream.on_end = use.close  # a client that reads slowly must not hold the model
                stream.load_seconds = time.monotonic() - began
                for warning in (await stream.accepted()).warnings:
                    _warn_once(warning)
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
        _ = model.settings  # raises if its adapter was made for another base
        model = model.host
        before = self._options_for(model)
        options = replace(
            before,
            context=context or before.context,
            gpu_layers=before.gpu_layers if gpu_layers is None else gpu_layers,
        )
        if options != before:
            # If it cannot fit, leave the running one alone.
            load = describe_load(model, options, self._options.memory)
            await ask_once(self._room.alone(load), Profile)
        self._overrides[model.name] = options  # now, for the requests that come while it waits
        try:
            if (resident := self.current(model)) and resident.options != options:
                await resident.unload(DrainReason.STOPPED)
            resident = self._join(model)
            with resident.in_use(0, keep_alive):
                return await asyncio.shield(resident.ready)
        except CortexliteError:
            self._overrides[model.name] = before
            raise

    async def stop(self, name: str) -> bool:
        """Unload a model once its replies have finished. False if it was not resident."""
        found = [resident for resident in self._residents if resident.model.name == name]
        self._growth.forget(name)
        for resident in found:
            await resident.unload(DrainReason.STOPPED)
        return bool(found)

    async def close(self) -> None:
        """End every worker now, and with them their requests."""
        self._closed = True
        for task in self._residents.values():
            task.cancel()
        await asyncio.gather(*self._residents.values(), return_exceptions=True)

    def _options_for(self, model: Model) -> LoadOptions:
        return self._overrides.get(model.host.name, self._options.load)

    def _join(self, model: Model) -> Resident:
        """The model's resident, which is started if there is none."""
        if self._closed:
            raise _stopping()
        model = model.host
        idle_seconds = self._keep_alive.pop(model.name, self._idle_seconds(model))
        if resident := self.current(model):
            if not resident.wants_reload:
                return resident
            idle_seconds = resident.idle_seconds  # a request may have set it
            resident.drain(DrainReason.STOPPED)
        self._check_back_off(model.name)
        least_context = self._growth.least_context(model)
        resident = Resident(model, self._options_for(model), idle_seconds, least_context)
        self._residents[resident] = asyncio.create_task(self._live(resident))
        return resident

    def _check_back_off(self, name: str) -> None:
        crashes, last = self._crashes.get(name, (0, 0.0))
        back_off = min(2 ** (crashes - _FREE_RESTARTS), _LONGEST_BACK_OFF)
        if crashes > _FREE_RESTARTS and (wait := math.ceil(last + back_off - time.monotonic())) > 0:
            raise Unavailable(
                f"{name} has crashed {crashes} times in a row. It can start again in {wait} s.",
                retry_after=wait,
            )

    def _idle_seconds(self, model: Model) -> float:
        """The flag overrides the catalog. In both, users write 0 for never."""
        for seconds in (self._options.idle_seconds, model.entry.idle_timeout):
            if seconds is not None:
                return seconds or math.inf
        return math.inf if model.name in self._options.pinned else IDLE_SECONDS

    # A resident's life.

    async def _live(self, resident: Resident) -> None:
        ending = _stopping()
        try:
            worker = await self._load(resident)
            await race(worker.relay(), resident.wait_until_drained())
            ending = worker.failure or ending
        except CortexliteError as error:
            ending = error
        except Exception as error:
            log.exception("%s failed", resident.model.name)
            ending = ModelFailure(f"{resident.model.name} failed: {error}")
        finally:
            await self._end(resident, ending)

    async def _load(self, resident: Resident) -> Worker:
        model = resident.model
        load = await asyncio.to_thread(
            describe_load, model, resident.options, self._options.memory, resident.least_context
        )
        if load.cache_dir:  # an earlier worker may still be writing what this one will look for
            for earlier in list(takewhile(lambda other: other is not resident, self._residents)):
                if earlier.model.name == model.name and not earlier.takes_requests:
                    await earlier.gone.wait()
        try:
            ready = await self._load_smaller_until_it_fits(resident, load)
        except InvalidInput as error:  # such as a device that this machine lacks
            self._refused[model.name] = resident, error.message
            raise
        except ModelFailure as error:
            if model.app == "Ollama" and not _ran_out_of_memory(error):
                error.message += f" {OLLAMA_ONLY}"
            if isinstance(error, Unservable) or _failed_an_assertion(error, resident):
                self._refused[model.name] = resident, error.message
                raise Unservable(error.message) from None
            raise
        self._refused.pop(model.name, None)
        assert resident.worker
        if ready.fallback:
            log.warning(
                "%s runs on llama.cpp's CPU kernels, because %s", model.name, ready.fallback
            )
        if ready.why_no_head:
            log.warning(
                "%s does not draft with its head, because %s", model.name, ready.why_no_head
            )
        asked = resident.options.context or model.entry.context or 0
        if model.header.task == "generation" and asked > load.context:
            log.warning(
                "%s was trained for a context of %s, and gets no more", model.name, load.context
            )
        where = f"{ready.device}, with a context of {ready.context} and {ready.kernels} kernels"
        log.info("Loaded %s on %s%s", model.name, where, f". {ready.why}" if ready.why else "")
        resident.status = ResidentStatus.READY
        resident.ready.set_result(ready)
        return resident.worker

    async def _load_smaller_until_it_fits(self, resident: Resident, load: Load) -> Ready:
        """Another program may take a card's memory after the plan was made."""
        shares = list(_SHARES_AFTER_FAILURES)
        failed: Profile | None = None
        while True:
            try:
                return await self._start_worker(resident, load)
            except CortexliteError as error:
                plan, worker = resident.profile, resident.worker
                if not (_ran_out_of_memory(error) and plan and plan.cards and worker and shares):
                    raise
                if failed and plan.gpu_memory >= failed.gpu_memory:  # the flags allow no less
                    raise
                failed, resident.profile, resident.worker = plan, None, None
                worker.kill(error)
                await worker.exited()
            load = replace(load, most_on_cards=int(failed.gpu_memory * shares.pop(0)))
            log.warning(
                "%s ran out of memory on %s, so it is planned again, smaller",
                load.name,
                ", ".join(card.device for card in failed.cards),
            )

    async def _start_worker(self, resident: Resident, load: Load) -> Ready:
        resident.status = ResidentStatus.MEASURING
        worker = resident.worker = await self._new_worker(load.name)
        load = replace(load, race_lock=races.lock())
        was_busy = self._serving()
        async with self._room.claim(resident, worker, load) as plan:
            resident.status = ResidentStatus.LOADING
            if len(plan.cards) < len(plan.usable):
                # Asking a CUDA card for its free memory takes some of it, until the process exits.
                measurer, worker = worker, await Worker.spawn(load.name)
                resident.worker = worker
                measurer.kill(ModelFailure("It has measured the model."))
                await measurer.exited()
            if load.projector:
                worker.queue_limit *= 4  # requests with images or audio are larger
            spare = load.budget - self._room.committed
            load = replace(
                load,
                profile=plan,
                cache_memory=cache_memory(resident.options, spare, plan.state_bytes),
                prices=prices.recall(load, plan),
            )
            ready = await worker.ask(load, Ready)
        disturbed = self._serving()
        if ready.prices and not load.prices and not disturbed:
            await asyncio.to_thread(prices.remember, load, plan, ready.prices)
        if plan.race and plan.race not in load.races and not (was_busy or disturbed):
            await asyncio.to_thread(races.remember, plan.race)
        return ready

    def _serving(self) -> bool:
        return any(resident.requests for resident in self.residents)

    async def _new_worker(self, name: str) -> Worker:
        spare, self._spare = self._spare, None
        if spare and spare.alive:
            spare.name = name
            return spare
        return await Worker.spawn(name)

    async def _end(self, resident: Resident, ending: CortexliteError) -> None:
        """Fail its requests with `ending`, and wait for its worker to exit."""
        name, was_loaded = resident.model.name, resident.loaded
        resident.status = ResidentStatus.ENDED
        # A longer context outlasts an eviction or a reload, but not idleness or a failure.
        if resident.drain_reasons <= {DrainReason.IDLE}:
            self._growth.forget(name)
        if isinstance(ending, WorkerCrash) and resident.outdated:
            ending.message = f"{name}'s file was changed while it was loaded. Try again."
        elif isinstance(ending, WorkerCrash):
            crashes, _ = self._crashes.get(name, (0, 0.0))
            self._crashes[name] = crashes + 1, time.monotonic()
        if not resident.ready.done():
            resident.ready.set_exception(ending)
        elif not self._closed:
            failed = isinstance(ending, ModelFailure) or ending.code == "lender_unavailable"
            log.info("%s", ending.message if failed else f"Unloaded {name}")
        if resident.worker:
            if resident.options.cache_dir and was_loaded:
                await resident.worker.flush(ending)
            resident.worker.kill(ending)
            await resident.worker.exited()
        del self._residents[resident]
        resident.measured.set()
        resident.gone.set()


@lru_cache(maxsize=10_000)
def _warn_once(warning: str) -> None:
    """An agent sends the same tools with every request, and they raise the same warnings."""
    log.warning("%s", warning)


def _ran_out_of_memory(error: CortexliteError) -> bool:
    """Some backends abort where others fail an allocation."""
    aborted = isinstance(error, WorkerCrash) and OUT_OF_MEMORY.search(error.message)
    return error.code == "out_of_memory" or bool(aborted)


def _failed_an_assertion(error: CortexliteError, resident: Resident) -> bool:
    """llama.cpp checks parts of a file by aborting. A dry run allocates nothing that could fail."""
    measuring = resident.worker is not None and resident.wish is None
    return measuring and isinstance(error, WorkerCrash) and "GGML_ASSERT" in error.message


def _stopping() -> CortexliteError:
    return Unavailable("The server is shutting down.")
