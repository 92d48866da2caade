"""Anthropic's error shape."""

from msgspec import Struct

from cortexlite.ipc.errors import CortexliteError
from cortexlite.protocols.dialect import Dialect, error_message, status_of
from cortexlite.protocols.reply import sse

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct, tag="error"):
    error: AnthropicErrorDetail


def error_body(error: CortexliteError) -> AnthropicError:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return AnthropicError(AnthropicErrorDetail(kind, error_message(error)))


ANTHROPIC = Dialect(
    AnthropicError,
    error_body,
    sse,
    keep_alive=sse({"type": "ping"}, "ping"),
    id_header="request-id",
)
