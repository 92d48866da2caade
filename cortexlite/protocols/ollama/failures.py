"""Ollama's error shape, and its streams of JSON lines."""

import msgspec

from cortexlite.ipc.errors import CortexliteError
from cortexlite.protocols.dialect import Dialect, error_message


class OllamaError(msgspec.Struct):
    error: str


def error_body(error: CortexliteError) -> OllamaError:
    # Ollama's clients recognise a missing model by these words.
    prefix = "model not found: " if error.code == "model_not_found" else ""
    return OllamaError(prefix + error_message(error))


def line(data: object, name: str | None = None) -> bytes:
    """One line of NDJSON. Unlike SSE events, lines have no name."""
    return msgspec.json.encode(data) + b"\n"


OLLAMA = Dialect(OllamaError, error_body, line, "application/x-ndjson", keep_alive=b"")
