"""The base class of each dialect's replies, and the accumulator of a job's events."""

import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar, cast

import msgspec

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, InvalidInput
from cortexlite.ipc.events import Delta, Echo, Event, Finished, PromptScores, Started, Vector
from cortexlite.protocols.dialect import Dialect

_T = TypeVar("_T")
_LOGPROB_BYTES = 64  # roughly, for one token and its log-probability as JSON


class Reply(ABC):
    """Turns one job's events into a dialect's reply.

    A blocking request calls `body`. A stream calls `opening`, then `chunks` for each event, and
    then `closing` or `failure`. In `chunks`, the accumulator has the counts so far.
    """

    @abstractmethod
    def body(self, accumulator: "Accumulator") -> object: ...

    def opening(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def chunks(self, event: Event, accumulator: "Accumulator") -> Iterable[bytes]: ...

    @abstractmethod
    def closing(self, accumulator: "Accumulator") -> Iterable[bytes]: ...

    def failure(self, error: CortexliteError, dialect: Dialect) -> bytes:
        return dialect.failure(error)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def pre_encoded(value: _T) -> _T:
    """Encode one part of a large reply now. The result may only be used to encode the reply.

    Encoding the whole reply at once would hold the GIL for long, and keeping its objects until
    then would slow each garbage collection.
    """
    return cast("_T", msgspec.Raw(msgspec.json.encode(value)))


def size_of(event: Event) -> int:
    """Roughly how many bytes the event adds to a reply."""
    if isinstance(event, Vector):
        return 5 * len(event.data)
    if isinstance(event, PromptScores):
        return _LOGPROB_BYTES * sum(map(len, event.positions))
    if isinstance(event, Delta | Echo):
        return len(event.text) + _LOGPROB_BYTES * sum(
            1 + len(token.top) for token in event.logprobs
        )
    return 0


def sse(data: object, name: str | None = None) -> bytes:
    """One server-sent event."""
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + msgspec.json.encode(data) + b"\n\n"


def join_deltas(deltas: list[Delta]) -> tuple[str, str, list[tuple[str, str]]]:
    """A choice's content, its reasoning, and each call's name and arguments."""
    calls: list[tuple[str, list[str]]] = []
    for delta in deltas:
        if delta.part == "call":
            calls.append((delta.text, []))
        elif delta.part == "arguments":
            calls[-1][1].append(delta.text)
    content, reasoning = (
        "".join(delta.text for delta in deltas if delta.part == part)
        for part in ("content", "reasoning")
    )
    return content, reasoning, [(name, "".join(pieces)) for name, pieces in calls]


class Accumulator:
    """A job's events, added up. Without `keep_text`, as in a stream, only counts are kept."""

    def __init__(self, prompt_tokens: int, choices_per_prompt: int, *, keep_text: bool) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = self.completion_tokens = self.reasoning_tokens = 0
        self.load_seconds = self.prefill_seconds = self.decode_seconds = self.total_seconds = 0.0
        self.finished: dict[int, Finished] = {}  # by choice
        self.others: list[Event] = []  # echoes, vectors, scores and so on
        self.size = 0  # of the reply, roughly, in bytes
        self._logprob_count = 0
        # By choice, each run of deltas of one part: the run's first delta, and all its texts.
        self._runs: dict[int, list[tuple[Delta, list[str]]]] = defaultdict(list)
        self._per_prompt = choices_per_prompt
        self._keep_text = keep_text

    @property
    def rates(self) -> tuple[float, float]:
        """Prefill and decode speeds in tokens a second, not counting loading and queueing."""
        # Each prompt's last token is decoded in the reply's first step, so it is not prefill.
        prompts = len(self.finished) // self._per_prompt
        prefilled = max(self.prompt_tokens - self.cached_tokens - prompts, 0)
        return (
            prefilled / self.prefill_seconds if self.prefill_seconds else 0.0,
            self.completion_tokens / self.decode_seconds if self.decode_seconds else 0.0,
        )

    def add(self, event: Event) -> None:
        self.size += size_of(event)
        if isinstance(event, Finished):
            self.finished[event.choice] = event
            self.completion_tokens += event.tokens
            self.reasoning_tokens += event.reasoning_tokens
            self.prefill_seconds = max(self.prefill_seconds, event.prefill_seconds)
            self.decode_seconds = max(self.decode_seconds, event.decode_seconds)
            # A prompt's later choices fork from its first, so their cache hits do not count.
            if event.choice % self._per_prompt == 0:
                self.cached_tokens += event.cached_tokens
        elif self._keep_text and isinstance(event, Delta):
            self._logprob_count += sum(1 + len(token.top) for token in event.logprobs)
            if self._logprob_count > limits.LISTED:
                raise InvalidInput(
                    f"The reply would list more than {limits.LISTED} tokens and alternatives. "
                    "Stream it, or lower 'n', 'max_tokens' or 'logprobs'.",
                    "logprobs",
                )
            runs = self._runs[event.choice]
            if runs and event.part != "call" and runs[-1][0].part == event.part:
                runs[-1][0].logprobs += event.logprobs
                runs[-1][1].append(event.text)
            else:
                runs.append((event, [event.text]))
        elif self._keep_text and not isinstance(event, Started):
            self.others.append(event)

    def deltas(self, choice: int) -> list[Delta]:
        """A choice's deltas in order, with each run of one part joined into one."""
        return [
            Delta(choice, first.part, "".join(texts), first.logprobs)
            for first, texts in self._runs[choice]
        ]


class Timings(msgspec.Struct):
    """llama-server's report of the speed of prefill and decode."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


def timings(accumulator: Accumulator) -> Timings:
    prefill = _rates(
        accumulator.prompt_tokens - accumulator.cached_tokens, accumulator.prefill_seconds
    )
    decode = _rates(accumulator.completion_tokens, accumulator.decode_seconds)
    return Timings(accumulator.cached_tokens, *prefill, *decode)


def _rates(tokens: int, seconds: float) -> tuple[int, float, float, float]:
    return tokens, 1000 * seconds, 1000 * seconds / (tokens or 1), tokens / (seconds or 1)
