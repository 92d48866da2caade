"""Ollama's error shape, and its streams of JSON lines."""

import msgspec
from msgspec import Struct

from cortexlite.ipc.errors import CortexliteError
from cortexlite.protocols.dialect import Dialect, message_of


class OllamaError(Struct):
    error: str


def describe(error: CortexliteError) -> OllamaError:
    # Its clients look for these words.
    return OllamaError("model not found: " * (error.code == "model_not_found") + message_of(error))


def line(data: object, name: str = "") -> bytes:
    return msgspec.json.encode(data) + b"\n"


OLLAMA = Dialect(OllamaError, describe, "application/x-ndjson", line, keep_alive=b"")
