"""The kinds of expected failure. `protocols/dialect.py` maps them to HTTP statuses."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

Topic = Literal[
    "slow", "memory", "gpu", "context", "tools", "replies", "install", "download", "connect"
]
"""The sections of docs/troubleshooting.md, which `cortexlite help` prints."""


class CortexliteError(Exception):
    """An expected failure. Its message names the cause and, where there is one, the way out."""

    code: str | None = None

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, retry_after: int = 1
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code
        self.retry_after = retry_after  # seconds, for Overloaded and Unavailable


class InvalidInput(CortexliteError):
    """A request, flag or file cannot be honoured as it stands."""


class PromptTooLong(InvalidInput):
    """It does not fit the context that the model is loaded with."""

    needed_context: int = 0


class Unauthorized(CortexliteError):
    """The API key is missing or wrong."""


class Forbidden(CortexliteError):
    """The caller's host or origin is not allowed."""


class NotFound(CortexliteError):
    """No such model, file or stored response."""


class WrongMethod(CortexliteError):
    """The route exists, with another HTTP method."""


class TooSlow(CortexliteError):
    """The client took too long to send or to read."""


class TooLarge(CortexliteError):
    """The request's body is past its limit."""


class Overloaded(CortexliteError):
    """There is no room now, and there will be when other requests end."""


class Unavailable(CortexliteError):
    """The server is stopping, or a model is waiting out a crash."""


class NoSpace(CortexliteError):
    """Too little memory or disk."""


class HubFailure(CortexliteError):
    """The model hub could not be reached, or sent something wrong."""


class ModelFailure(CortexliteError):
    """A model failed to load or to answer."""


class Unservable(ModelFailure):
    """A model's files or its catalog entry are at fault, so trying again cannot help."""

    code = "model_unservable"


KINDS: dict[str, type[CortexliteError]] = {
    kind.__name__: kind for kind in (*CortexliteError.__subclasses__(), PromptTooLong, Unservable)
}
"""By name, to rebuild an error that has crossed the pipe."""


def see(topic: Topic) -> str:
    return f"See 'cortexlite help {topic}'."


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A space and a sentence that offers the nearest known word. Empty if none is near."""
    by_lower = {word.lower(): word for word in known}
    near = get_close_matches(typed[:200].lower(), by_lower, n=1)
    return f" Did you mean '{by_lower[near[0]]}'?" if near else ""


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


REPAIR = "Run 'cortexlite doctor --repair', which sets it aside and saves what can be read."
