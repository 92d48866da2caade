"""Ollama's error shape, and its streams of JSON lines."""

import msgspec
from msgspec import Struct

from cortexlite.ipc.errors import CortexliteError
from cortexlite.protocols.dialect import Dialect, error_message


class OllamaError(Struct):
    error: str


def error_body(error: CortexliteError) -> OllamaError:
    # Its clients look for these words.
    return OllamaError(
        "model not found: " * (error.code == "model_not_found") + error_message(error)
    )


def line(data: object, name: str = "") -> bytes:
    return msgspec.json.encode(data) + b"\n"


OLLAMA = Dialect(OllamaError, error_body, "application/x-ndjson", line, keep_alive=b"")
