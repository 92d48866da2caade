"""The replies of /api/chat, /api/generate and /api/embed."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from typing import Any

from msgspec import Struct, structs

from cortexlite.ipc.events import Delta, Event
from cortexlite.protocols.chat_checks import complete_arguments
from cortexlite.protocols.ollama.failures import line
from cortexlite.protocols.ollama.tools import ToolNames
from cortexlite.protocols.openai.chunks import ScoredToken, scored_tokens
from cortexlite.protocols.openai.embeddings import floats, vectors
from cortexlite.protocols.reply import Accumulator, Reply, join_deltas, new_id


class Invocation(Struct):
    index: int
    name: str
    arguments: Any


class OllamaCall(Struct):
    id: str
    function: Invocation


class OllamaMessage(Struct, omit_defaults=True):
    role: str
    content: str
    thinking: str = ""
    tool_calls: list[OllamaCall] = []


class Generated(Struct, omit_defaults=True, kw_only=True):
    """A whole reply or one line of it. Chat has `message`, and generate has `response`."""

    model: str
    created_at: datetime
    message: OllamaMessage | None = None
    response: str | None = None
    thinking: str = ""
    logprobs: list[ScoredToken] = []
    done: bool
    done_reason: str | None = None
    context: list[int] | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


class OllamaReply(Reply):
    def __init__(self, model: str, *, chat: bool, names: ToolNames | None = None) -> None:
        self._model = model
        self._chat = chat
        self._names = names or ToolNames([])
        self._call_indexes = count()
        self._pending_call: list[Delta] = []  # Ollama streams each tool call in one piece

    def empty(self, reason: str) -> Generated:
        """The reply to a request that only loads or unloads."""
        return structs.replace(self._generated([]), done=True, done_reason=reason)

    def body(self, accumulator: Accumulator) -> Generated:
        end = accumulator.finished[0]
        return structs.replace(
            self._generated(accumulator.deltas(0)),
            done=True,
            done_reason="length" if end.reason == "length" else "stop",
            context=end.ids,
            total_duration=_nanoseconds(accumulator.total_seconds),
            load_duration=_nanoseconds(accumulator.load_seconds),
            prompt_eval_count=accumulator.prompt_tokens,
            prompt_eval_duration=_nanoseconds(end.prefill_seconds),
            eval_count=end.tokens,
            eval_duration=_nanoseconds(end.decode_seconds),
        )

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if not isinstance(event, Delta):
            return
        if event.part != "arguments":
            yield from self._flush_call()
        if event.part in ("call", "arguments"):
            self._pending_call.append(event)
        else:
            yield line(self._generated([event]))

    def closing(self, accumulator: Accumulator) -> Iterator[bytes]:
        yield from self._flush_call()
        yield line(self.body(accumulator))

    def _flush_call(self) -> Iterator[bytes]:
        if self._pending_call:
            yield line(self._generated(self._pending_call))
            self._pending_call = []

    def _generated(self, deltas: list[Delta]) -> Generated:
        content, reasoning, named_calls = join_deltas(deltas)
        reply = Generated(model=self._model, created_at=datetime.now(UTC), done=False)
        reply.logprobs = scored_tokens([token for delta in deltas for token in delta.logprobs])
        if not self._chat:
            return structs.replace(reply, response=content, thinking=reasoning)
        calls = [
            OllamaCall(
                new_id("call_"),
                Invocation(next(self._call_indexes), self._names.given(name), arguments),
            )
            for name, text in named_calls
            if (arguments := complete_arguments(text))
        ]
        return structs.replace(reply, message=OllamaMessage("assistant", content, reasoning, calls))


class Embedded(Struct):
    model: str
    embeddings: list[tuple[float, ...]]
    total_duration: int = 0
    load_duration: int = 0
    prompt_eval_count: int = 0


class OldEmbedded(Struct):
    embedding: tuple[float, ...]


def embedded(model: str, accumulator: Accumulator) -> Embedded:
    return Embedded(
        model,
        list(map(floats, vectors(accumulator))),
        _nanoseconds(accumulator.total_seconds),
        _nanoseconds(accumulator.load_seconds),
        accumulator.prompt_tokens,
    )


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # never 0, since clients divide by durations
