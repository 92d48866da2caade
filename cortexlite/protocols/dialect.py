"""What the transport must know of an API's ways: its errors and its streams."""

from collections.abc import Callable
from dataclasses import dataclass

from cortexlite.ipc import errors
from cortexlite.protocols.reply import sse

_STATUSES: dict[type[errors.CortexliteError], int] = {
    errors.InvalidInput: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.WrongMethod: 405,
    errors.TooSlow: 408,
    errors.TooLarge: 413,
    errors.HubFailure: 424,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.NoSpace: 507,
}


def status_of(error: errors.CortexliteError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_message(error: errors.CortexliteError) -> str:
    return error.message.encode(errors="replace").decode()  # a path may not be UTF-8


@dataclass(frozen=True)
class Dialect:
    error_type: type
    error_body: Callable[[errors.CortexliteError], object]
    media_type: str = "text/event-stream"
    frame: Callable[[object, str], bytes] = sse  # an event, and its name
    keep_alive: bytes = b": keep-alive\n\n"
    id_header: str = "x-request-id"

    def failure(self, error: errors.CortexliteError) -> bytes:
        """The end of a stream that has failed."""
        return self.frame(self.error_body(error), "error")
