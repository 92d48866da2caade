"""What a dialect provides to the one generation path, and the accumulator of a reply."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol, TypeVar, cast

import msgspec

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, InvalidInput
from cortexlite.ipc.events import Delta, Echo, Event, Finished, PromptScores, Started, Vector

_T = TypeVar("_T")
_LOGPROB_BYTES = 64  # of a token with its log-probability


class Reply(Protocol):
    """Two views of one job's events. Only one of them is used for a request."""

    def body(self, accumulator: "Accumulator") -> object:
        """The blocking reply."""

    def opening(self, accumulator: "Accumulator") -> Iterable[bytes]:
        """The stream's first events."""

    def chunks(self, event: Event) -> Iterable[bytes]: ...

    def closing(self, accumulator: "Accumulator") -> Iterable[bytes]: ...

    def failure(self, error: CortexliteError) -> Iterable[bytes]:
        """The end of a stream that has failed."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def pre_encoded(value: _T) -> _T:
    """A part of a large reply, as its JSON. Encoding the whole at once would hold the GIL, and
    keeping its objects would make each garbage collection long."""
    return cast("_T", msgspec.Raw(msgspec.json.encode(value)))


def size_of(event: Event) -> int:
    """About how many bytes of reply it makes."""
    if isinstance(event, Vector):
        return 5 * len(event.data)
    if isinstance(event, PromptScores):
        return _LOGPROB_BYTES * sum(map(len, event.positions))
    if isinstance(event, Delta | Echo):
        return len(event.text) + _LOGPROB_BYTES * sum(
            1 + len(token.top) for token in event.logprobs
        )
    return 0


def sse(data: object, name: str = "") -> bytes:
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
    """A job's events, added up. A stream keeps only the counts."""

    def __init__(self, prompt_tokens: int, choices_per_prompt: int, *, keep_text: bool) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = self.completion_tokens = self.reasoning_tokens = 0
        self.load_seconds = self.prefill_seconds = self.decode_seconds = self.total_seconds = 0.0
        self.finished: dict[int, Finished] = {}
        self.others: list[Event] = []
        self.size = self._logprob_count = 0
        self._runs: dict[int, list[tuple[Delta, list[str]]]] = defaultdict(list)
        self._per_prompt = choices_per_prompt
        self._keep_text = keep_text

    @property
    def rates(self) -> tuple[float, float]:
        """Tokens a second, of the prompt and of the reply, apart from loading and queueing."""
        # Each prompt's last token is decoded in the reply's first step.
        read = self.prompt_tokens - self.cached_tokens - len(self.finished) // self._per_prompt
        reading = max(read, 0) / (self.prefill_seconds or math.inf)
        return reading, self.completion_tokens / (self.decode_seconds or math.inf)

    def add(self, event: Event) -> None:
        self.size += size_of(event)
        if isinstance(event, Finished):
            self.finished[event.choice] = event
            self.completion_tokens += event.tokens
            self.reasoning_tokens += event.reasoning_tokens
            self.prefill_seconds = max(self.prefill_seconds, event.prefill_seconds)
            self.decode_seconds = max(self.decode_seconds, event.decode_seconds)
            if event.choice % self._per_prompt == 0:  # the others fork the first one's prompt
                self.cached_tokens += event.cached_tokens
        elif isinstance(event, Started) or not self._keep_text:
            return
        elif not isinstance(event, Delta):
            self.others.append(event)
        else:
            self._logprob_count += sum(1 + len(token.top) for token in event.logprobs)
            if self._logprob_count > limits.LISTED:
                raise InvalidInput(
                    f"The reply would list more than {limits.LISTED} tokens and alternatives. "
                    "Stream it, or lower 'n', 'max_tokens' or 'logprobs'.",
                    "logprobs",
                )
            runs = self._runs[event.choice]
            if runs and runs[-1][0].part == event.part != "call":
                runs[-1][0].logprobs += event.logprobs
                runs[-1][1].append(event.text)
            else:
                runs.append((event, [event.text]))

    def deltas(self, choice: int) -> list[Delta]:
        """A choice's deltas in order, with each run of one part joined into one."""
        return [
            Delta(choice, first.part, "".join(texts), first.logprobs)
            for first, texts in self._runs[choice]
        ]
