"""POST /v1/completions: the request and its reply."""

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
from cortexlite.protocols.openai.options import ChoicesRequest, Count, TopCount
from cortexlite.protocols.reply import Accumulator, pre_encoded

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest, kw_only=True):
    prompt: str | list[str | int | list[int]] | None
    best_of: Count | None = None
    echo: bool | None = None
    logprobs: TopCount | None = None
    suffix: str | None = None

    @property
    def top_count(self) -> int | None:
        """How many alternatives to list for each token. None turns log-probabilities off."""
        return self.logprobs if self.logprobs is not None else (self.n_probs or None)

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
        if limit is None:
            limit = catalog_limit or _DEFAULT_MAX_TOKENS
        return self.job(
            prompts,
            self.response_format.constraint("response_format") if self.response_format else None,
            choices=sampled,
            max_tokens=UNLIMITED if limit == -1 else limit,
            # `best_of` ranks the choices by log-probability, even if the client wants none listed.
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
        self._sampled = request.best_of or self._n
        self._wants_logprobs = request.top_count is not None

    def body(self, accumulator: Accumulator) -> Envelope[CompletionChoice]:
        echoes = {echo.prompt: echo for echo in accumulator.others if isinstance(echo, Echo)}
        scores = prompt_logprobs(accumulator)
        choices: list[CompletionChoice] = []
        for prompt in range(len(accumulator.finished) // self._sampled):
            echo = echoes.get(prompt, Echo(prompt, ""))
            ends = [accumulator.finished[prompt * self._sampled + n] for n in range(self._sampled)]
            if self._sampled > self._n:
                ends.sort(key=lambda end: -end.logprob / max(end.tokens, 1))
            for end in ends[: self._n]:
                (delta,) = accumulator.deltas(end.choice) or [Delta(end.choice, "content", "")]
                text, logprobs = echo.text + delta.text, echo.logprobs + delta.logprobs
                choices.append(self._choice(len(choices), text, logprobs, end.reason))
                choices[-1].prompt_logprobs = scores.get(prompt, UNSET)
        return self._with_usage("text_completion", choices, accumulator)

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if isinstance(event, Delta):
            yield self._chunk(self._choice(event.choice, event.text, event.logprobs))
        elif isinstance(event, Finished):
            yield self._chunk(CompletionChoice(event.choice, "", None, event.reason), accumulator)
        elif isinstance(event, Echo):
            for index in range(event.prompt * self._n, (event.prompt + 1) * self._n):
                yield self._chunk(self._choice(index, event.text, event.logprobs))

    def _choice(
        self, index: int, text: str, tokens: list[TokenLogprob], reason: FinishReason | None = None
    ) -> CompletionChoice:
        logprobs = None
        if self._wants_logprobs:
            logprobs = CompletionLogprobs(
                [token_text(token.piece) for token in tokens],
                [token.logprob for token in tokens],
                [pre_encoded(_top_logprobs(token)) for token in tokens],
                [token.offset for token in tokens],
            )
        return CompletionChoice(index, text, logprobs, reason)


def _top_logprobs(token: TokenLogprob) -> dict[str, float] | None:
    """The alternatives' log-probabilities by their text, always including the token's own."""
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for candidate in token.top:
        top.setdefault(token_text(candidate.piece), candidate.logprob)
    return top | {token_text(token.piece): token.logprob}
