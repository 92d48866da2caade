"""What the replies of completions and chat share: ids, usage, and the frame around a stream."""

import time
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from msgspec import UNSET, Struct, UnsetType, structs

from cortexlite.ipc.events import PromptScores, RankedToken, TokenLogprob
from cortexlite.protocols.openai.options import ChoicesRequest
from cortexlite.protocols.reply import (
    Accumulator,
    Reply,
    Timings,
    new_id,
    pre_encoded,
    sse,
    timings,
)

_Choice = TypeVar("_Choice")


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class RankedAlternative(Struct):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedAlternative] | None]


class Envelope(Struct, Generic[_Choice]):
    id: str
    object: str
    created: int
    model: str
    choices: list[_Choice]
    usage: Usage | UnsetType | None = UNSET
    timings: Timings | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


def token_text(piece: bytes) -> str:
    """A token's text. As at OpenAI, a partial UTF-8 character is written as escaped bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def scored_tokens(logprobs: list[TokenLogprob]) -> list[ScoredToken]:
    return [
        pre_encoded(
            ScoredToken(
                token_text(token.piece),
                token.logprob or 0.0,
                list(token.piece),
                [Alternative(token_text(c.piece), c.logprob, list(c.piece)) for c in token.top],
            )
        )
        for token in logprobs
    ]


def prompt_logprobs(accumulator: Accumulator) -> dict[int, PromptLogprobs]:
    """Each prompt's log-probabilities in vLLM's shape, keyed by the prompt's index."""
    return {
        event.prompt: [None, *map(_by_id, event.positions)]  # a prompt's first token has no score
        for event in accumulator.others
        if isinstance(event, PromptScores)
    }


def _by_id(tokens: list[RankedToken]) -> dict[str, RankedAlternative]:
    return pre_encoded(
        {str(t.token): RankedAlternative(t.logprob, t.rank, token_text(t.piece)) for t in tokens}
    )


class ChoicesReply(Reply):
    def __init__(self, request: ChoicesRequest, model: str, prefix: str, chunk_kind: str) -> None:
        # The fields that every chunk repeats, and that the blocking reply has too.
        self._envelope: Envelope[Any] = Envelope(
            new_id(prefix), chunk_kind, int(time.time()), model, []
        )
        self._n = request.n or 1
        self._wants_usage = request.stream_options and request.stream_options.include_usage
        self._wants_timings = request.timings_per_token

    def closing(self, accumulator: Accumulator) -> Iterator[bytes]:
        if self._wants_usage:
            yield sse(self._with_usage(self._envelope.object, [], accumulator))
        yield b"data: [DONE]\n\n"

    def _chunk(self, choice: object, totals: Accumulator | None = None) -> bytes:
        """`totals` is given for a choice's last chunk, which may report the timings."""
        chunk = structs.replace(
            self._envelope,
            choices=[choice],
            usage=None if self._wants_usage else UNSET,
            timings=timings(totals) if totals and self._wants_timings else UNSET,
        )
        return sse(chunk)

    def _with_usage(
        self, kind: str, choices: list[_Choice], accumulator: Accumulator
    ) -> Envelope[_Choice]:
        usage = Usage(
            accumulator.prompt_tokens,
            accumulator.completion_tokens,
            accumulator.prompt_tokens + accumulator.completion_tokens,
            PromptDetails(accumulator.cached_tokens),
            CompletionDetails(accumulator.reasoning_tokens),
        )
        return structs.replace(
            self._envelope,
            object=kind,
            choices=choices,
            usage=usage,
            timings=timings(accumulator) if self._wants_timings else UNSET,
        )
