"""What the routes share: the models on offer, the pool, and the stores."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, InvalidInput, NotFound, Unavailable, Unservable
from cortexlite.ipc.loading import Task
from cortexlite.models import creation
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.resolve import find, listing, named, same_model
from cortexlite.models.selection import Selection
from cortexlite.models.upkeep import cleanup, conversions
from cortexlite.models.upkeep.health import Finding, by_name
from cortexlite.pool.pool import Pool
from cortexlite.server.conversions import Conversions
from cortexlite.server.metrics import Metrics
from cortexlite.server.pulls import Pulls
from cortexlite.server.response_store import ResponseStore

_ROUTES = {
    "generation": "/v1/chat/completions, /v1/completions or /v1/responses",
    "embedding": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


log = logging.getLogger("cortexlite")
_WATCH_SECONDS = 2


@dataclass
class Service:
    selection: Selection
    pool: Pool
    metrics: Metrics
    responses: ResponseStore | None
    tiktoken: dict[str, Callable[[list[int]], str]]
    pulls: Pulls = field(default_factory=Pulls)
    conversions: Conversions = field(default_factory=Conversions)
    phase: Literal["starting", "ok", "draining"] = "starting"
    _known: list[Model] = field(default_factory=list)
    _takes_media: bool | None = None
    _scanning: threading.Lock = field(default_factory=threading.Lock)

    @property
    def library(self) -> Library:
        return self.selection.library

    async def models(self, *, announce: bool = False) -> list[Model]:
        """Look again at the catalog and the disk, which another process may have changed.

        With `announce`, the log says how the catalog was read even if it is unchanged.
        """
        return await asyncio.to_thread(self._scan, announce=announce)

    async def watch(self) -> None:
        """Notice an edit of the catalog, or a change to a loaded model's files."""
        encodings = self._encodings()
        with suppress(CortexliteError, OSError):
            await self._log_problems()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(CortexliteError, OSError):
                if self.library.stale or (self.pool.residents and not self._known):
                    await self.models()
                if self.pool.residents:
                    self.pool.sweep(self._known)
                if self._encodings() != encodings:
                    encodings = self._encodings()  # first, so that a bad one is tried only once
                    self.tiktoken = await asyncio.to_thread(load_tiktoken, self.library)

    async def body_limit(self) -> int:
        """The most bytes in a request. It is higher if any model takes images or audio."""
        if self._takes_media is None:
            models = self._known or await self.models()
            self._takes_media = await asyncio.to_thread(any, (model.media for model in models))
        return limits.MEDIA_BODY_BYTES if self._takes_media else limits.BODY_BYTES

    async def servable_models(self) -> list[Model]:
        models = await self.models()
        return await asyncio.to_thread(lambda: [model for model in models if model.servable])

    async def problems(self, models: list[Model]) -> dict[str, str]:
        """By name: what is wrong with the catalog and with these models, and the fix."""
        refused = []  # by llama.cpp or the converter, which see more than a header
        for model in models:
            reason = self.pool.refusal_of(model)
            if model.preview:
                reason = self.conversions.refused.get(model.preview.target)
            if reason:
                reason = reason.rstrip(".") + "."  # llama.cpp's end in no full stop
                refused.append(Finding(model.name, reason, "Put its files or its settings right."))
            if (encoding := model.entry.tiktoken) and encoding not in self.tiktoken:
                problem = f"{model.name}'s tiktoken encoding, {encoding}, could not be loaded."
                refused.append(Finding(model.name, problem, "Start the server while online."))
        return by_name([*await asyncio.to_thread(self.library.findings, models), *refused])

    async def listed_model(self, name: str) -> Model:
        """A model to describe. A checkpoint is left as it is, converted or not."""
        model = named(name, self._known)
        if model is None or self.library.stale or not self.pool.current(model):
            model = await asyncio.to_thread(self._find, name, await self.models())
            await asyncio.to_thread(model.check)
        elif model.adapter:  # the pool watches only its base's files
            model.check()
        return model

    async def model(self, name: str, task: Task | None = None) -> Model:
        """A model to run. A checkpoint is converted first, if it has not been."""
        model = await self.listed_model(name)
        if task and model.header.task != task:
            raise InvalidInput(
                f"{model.name} is for {model.header.task}, not {task}. It can do: "
                f"{', '.join(model.capabilities)}. Use it at {_ROUTES[model.header.task]}.",
                "model",
                "model_not_supported",
            )
        if model.preview:
            await self.conversions.make(self.library, model, model.preview)
            if (model := await self.listed_model(name)).preview:
                raise Unavailable(f"{model.checkpoint} changed while it was converted. Try again.")
        return model

    async def load_at_start(self, model: Model) -> None:
        """Load a model from the command line. A bad one in a folder does not stop the others."""
        try:
            model.check()
            await self.pool.start(await self.model(model.name) if model.preview else model)
        except Unservable as error:
            if not self.selection.came_with_a_folder(model):
                raise
            log.warning("%s", error.message)

    async def _log_problems(self) -> None:
        for text in (await self.problems(await self.models())).values():
            log.warning("%s", text)

    async def model_or_only(self, name: str | None, task: Task) -> Model:
        """A model to run for this task, which a request need not name if there is only one."""
        return await self.model(name or (await self.named_or_only(None, task)).name, task)

    async def named_or_only(self, name: str | None, task: Task = "generation") -> Model:
        """With no name: the only model for this task that is loaded, or else the only one."""
        if name:
            return await self.model(name)
        models = [m for m in await self.servable_models() if m.header.task == task]
        loaded = [model for model in models if self.pool.current(model)]
        if len(loaded) == 1:
            return loaded[0]
        models = [model for model in models if not model.app] or models
        if len(models) != 1:
            names = ", ".join(model.name for model in models) or "none"
            kind = "text-generation" if task == "generation" else task
            raise InvalidInput(f"Set 'model'. The {kind} models are: {names}.", "model")
        return models[0]

    async def stop(self, name: str) -> tuple[str, bool]:
        """Unload a model, even one whose file is gone. Return its name, and if it was loaded."""
        loaded = [resident.model for resident in self.pool.residents]
        model = await asyncio.to_thread(self._find, name, [*await self.models(), *loaded])
        return model.name, await self.pool.stop(model.host.name)

    async def offer(self, name: str) -> Model:
        """Serve an installed model from now on, and return it as it is listed."""
        wanted = await asyncio.to_thread(lambda: self.library.resolver().resolve(name))
        if name not in self.selection.pulled:
            self.selection.pulled.append(name)
        models = await self.models()
        own = (m for m in models if m.name == wanted.name and m.real_files == wanted.real_files)
        return next(own, None) or same_model(wanted, models) or wanted

    async def delete(self, name: str) -> Model:
        """Unload a model and delete its files, even if it cannot be served."""
        model = await asyncio.to_thread(self._find, name, await self.models())
        if created := creation.created_name(self.library, model.name):
            remove = partial(creation.remove, self.library, created)
        else:
            await asyncio.to_thread(cleanup.check_removable, model)
            await asyncio.to_thread(creation.check_no_model_is_made_from, model, self.library)
            remove = partial(conversions.remove, model)
        for resident in self.pool.residents:  # Windows deletes no file that is mapped
            if resident.model.real_files == model.real_files and not model.base:
                await self.pool.stop(resident.model.name)
        await asyncio.to_thread(remove)
        await self.models()
        return model

    def _encodings(self) -> set[str | None]:
        return {entry.tiktoken for entry in self.library.catalog.values()}

    def _find(self, name: str, served: list[Model]) -> Model:
        try:
            return find(name, served)
        except NotFound as error:
            self.library.check_entry(name)
            known = [*self.library.catalog, *(model.name for model in self.library.installed())]
            if name.lower() in map(str.lower, known):
                error.message = (
                    f"{name} is not being served. Run 'cortexlite pull {name}', or send its name "
                    f"to POST /v1/models/pull. {listing(served)}"
                )
            elif self.library.catalog.unread:
                error.message += " A catalog file is not in use: GET /v1/library says why."
            raise

    def _scan(self, *, announce: bool) -> list[Model]:
        library = self.library
        with self._scanning:
            before = library.catalog, library.catalog.problems
            library.reload()
            if announce or before != (library.catalog, library.catalog.problems):
                log.info("Read the catalog again")
                for problem in library.catalog.problems:
                    log.warning("%s", problem)
            self._known, self._takes_media = self.selection.offered(), None
            return self._known


def load_tiktoken(library: Library) -> dict[str, Callable[[list[int]], str]]:
    """Load the catalog's encodings ahead of any request, since tiktoken may download them."""
    decoders: dict[str, Callable[[list[int]], str]] = {}
    for name, entry in library.catalog.items():
        if entry.tiktoken:
            import tiktoken

            try:
                decoders[entry.tiktoken] = tiktoken.get_encoding(entry.tiktoken).decode
            except (ValueError, OSError) as error:
                reason = str(error).partition("\n")[0]
                log.warning("The tiktoken encoding for %s could not be loaded: %s", name, reason)
    return decoders
