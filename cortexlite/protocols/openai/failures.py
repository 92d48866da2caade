"""OpenAI's error shape."""

from msgspec import Struct

from cortexlite.ipc.errors import CortexliteError
from cortexlite.protocols.dialect import Dialect, error_message, status_of
from cortexlite.protocols.reply import sse

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    408: "timeout_error",
    424: "hub_error",
    429: "rate_limit_error",
}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):
    error: ErrorDetail


def error_body(error: CortexliteError) -> ErrorReply:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return ErrorReply(ErrorDetail(error_message(error), kind, error.param, error.code))


OPENAI = Dialect(ErrorReply, error_body, sse)
