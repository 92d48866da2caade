"""How each API reports errors and frames its streams, for the HTTP layer to use."""

from collections.abc import Callable
from dataclasses import dataclass

from cortexlite.ipc import errors

_STATUSES: dict[type[errors.CortexliteError], int] = {
    errors.InvalidInput: 400,
    errors.Unservable: 400,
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
    frame: Callable[[object, str], bytes]  # encodes a stream event, given its data and its name
    media_type: str = "text/event-stream"
    keep_alive: bytes = b": keep-alive\n\n"
    id_header: str = "x-request-id"

    def failure(self, error: errors.CortexliteError) -> bytes:
        """The last event of a stream that has failed."""
        return self.frame(self.error_body(error), "error")
