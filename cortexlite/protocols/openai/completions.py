"""POST /v1/completions."""

from collections.abc import Iterator

from msgspec import UNSET, Struct, UnsetType

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Delta, Echo, Event, Finished, FinishReason, TokenLogprob
from cortexlite.ipc.jobs import UNLIMITED, Generate
from cortexlite.protocols.decoding import split_inputs
from cortexlite.protocols.openai.chunks import (
    ChoicesReply,
    Envelope,
    PromptLogprobs,
    prompt_logprobs,
    token_text,
)
from cortexlite.protocols.openai.options import (
    Count,
    GenerationOptions,
    OutputFormat,
    TokenLimit,
    TopCount,
)
from cortexlite.protocols.reply import Accumulator, pre_encoded

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationOptions, kw_only=True):
    prompt: str | list[str | int | list[int]] | None
    n: Count | None = None
    best_of: Count | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    echo: bool | None = None
    logprobs: TopCount | None = None
    n_probs: TopCount | None = None
    suffix: str | None = None
    response_format: OutputFormat | None = None

    @property
    def top_count(self) -> int | None:
        return self.n_probs or None if self.logprobs is None else self.logprobs

    def to_job(self, catalog_limit: int | None = None) -> Generate:
        prompts = split_inputs("" if self.prompt is None else self.prompt, "prompt")
        n = self.n or 1
        sampled = self.best_of or n
        if sampled < n:
            raise InvalidInput(f"'best_of' is {sampled}, which is less than 'n'.", "best_of")
        if sampled > n and self.stream:
            raise InvalidInput("'best_of' above 'n' cannot be streamed.", "best_of")
        if len(prompts) * sampled > limits.SEQUENCES:
            raise InvalidInput(
                f"{len(prompts)} prompts with {sampled} choices each are more than the "
                f"{limits.SEQUENCES} that one request may have.",
                "prompt",
            )
        if self.suffix and self.echo:
            raise InvalidInput("'echo' cannot be used with 'suffix'.", "echo")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return self.job(
            prompts,
            self.response_format.constraint("response_format") if self.response_format else None,
            choices=sampled,
            max_tokens={None: catalog_limit or _DEFAULT_MAX_TOKENS, -1: UNLIMITED}.get(
                limit, limit
            ),
            logprobs=0 if self.top_count is None and sampled > n else self.top_count,
            echo=bool(self.echo),
            suffix=self.suffix,
        )


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class CompletionReply(ChoicesReply):
    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__(request, model, "cmpl-", "text_completion")
        self._n = request.n or 1
        self._sampled = request.best_of or self._n
        self._logprobs = request.top_count is not None

    def body(self, accumulator: Accumulator) -> Envelope[CompletionChoice]:
        echoes = {echo.prompt: echo for echo in accumulator.others if isinstance(echo, Echo)}
        scores = prompt_logprobs(accumulator)
        choices: list[CompletionChoice] = []
        for first in range(0, len(accumulator.finished), self._sampled):
            echo = echoes.get(first // self._sampled, Echo(0, ""))
            ends = [accumulator.finished[first + offset] for offset in range(self._sampled)]
            if self._sampled > self._n:
                ends.sort(key=lambda end: -end.logprob / max(end.tokens, 1))
            for end in ends[: self._n]:
                (own,) = accumulator.deltas(end.choice) or [Delta(end.choice, "content", "")]
                text, logprobs = echo.text + own.text, echo.logprobs + own.logprobs
                choices.append(self._choice(len(choices), text, logprobs, end.reason))
                choices[-1].prompt_logprobs = scores.get(first // self._sampled, UNSET)
        return self._with_usage("text_completion", choices, accumulator)

    def chunks(self, event: Event) -> Iterator[bytes]:
        if isinstance(event, Delta):
            yield self._chunk(self._choice(event.choice, event.text, event.logprobs))
        elif isinstance(event, Finished):
            yield self._chunk(CompletionChoice(event.choice, "", None, event.reason), last=True)
        elif isinstance(event, Echo):
            for index in range(event.prompt * self._n, (event.prompt + 1) * self._n):
                yield self._chunk(self._choice(index, event.text, event.logprobs))

    def _choice(
        self, index: int, text: str, tokens: list[TokenLogprob], reason: FinishReason | None = None
    ) -> CompletionChoice:
        logprobs = None
        if self._logprobs:
            logprobs = CompletionLogprobs(
                [token_text(token.piece) for token in tokens],
                [token.logprob for token in tokens],
                [pre_encoded(_top_logprobs(token)) for token in tokens],
                [token.offset for token in tokens],
            )
        return CompletionChoice(index, text, logprobs, reason)


def _top_logprobs(token: TokenLogprob) -> dict[str, float] | None:
    """The alternatives by their text. The token itself is always among them."""
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for candidate in token.top:
        top.setdefault(token_text(candidate.piece), candidate.logprob)
    return top | {token_text(token.piece): token.logprob}
