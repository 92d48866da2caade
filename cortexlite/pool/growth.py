"""Lengthens a model's context when a request needs more than it was loaded with."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from cortexlite.ipc.errors import NoSpace
from cortexlite.ipc.loading import LoadOptions, Profile
from cortexlite.models.model import Model

log = logging.getLogger("cortexlite")

_STEP = 1024  # tokens. A context that is not doubled is a multiple of this.


def longest_context(model: Model, options: LoadOptions) -> int | None:
    """How far this model's context may grow. None if a flag or the catalog has set it."""
    if options.context or model.entry.context or model.header.task != "generation":
        return None
    return model.header.number("context_length") or None


def lengths_for_prompt(tokens: int, context: int) -> list[int]:
    """The contexts to try, best first. Doubling keeps a growing chat to a few loads."""
    doubled = 2 * context
    while doubled < tokens:
        doubled *= 2
    return [doubled, min(-(-tokens // _STEP) * _STEP, doubled)]


class Growth:
    def __init__(self, plan: Callable[[Model, int], Awaitable[Profile]]) -> None:
        """`plan` fits a model with at least this context, or raises NoSpace."""
        self._plan = plan
        self._least: dict[str, int] = {}  # by model: the context that its next load must have
        self._too_long: dict[str, int] = {}  # by model: the shortest that did not fit
        self._turn = asyncio.Lock()

    def least_context(self, model: Model) -> int:
        return self._least.get(model.name, 0)

    def forget(self, name: str) -> None:
        """The model's next load has its usual context again."""
        self._least.pop(name, None)
        self._too_long.pop(name, None)

    async def reserve(self, model: Model, lengths: list[int]) -> bool:
        """Have the model's next loads take the first of these contexts that fits, if any does."""
        async with self._turn:
            if self.least_context(model) >= min(lengths):
                return True
            for length in lengths:
                if length >= self._too_long.get(model.name, length + 1):
                    continue
                try:
                    await self._plan(model, length)
                except NoSpace as error:
                    self._too_long[model.name] = length
                    log.info("The context does not grow to %s: %s", length, error.message)
                else:
                    self._least[model.name] = length
                    return True
        return False
