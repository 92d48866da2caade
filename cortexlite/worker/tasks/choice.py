"""Turns one sequence's tokens into events."""

import codecs
import time
from functools import cached_property

from cortexlite.ipc.events import (
    Candidate,
    Echo,
    Finished,
    FinishReason,
    PromptScores,
    RankedToken,
    Started,
    TokenLogprob,
)
from cortexlite.ipc.jobs import Chat, Generate
from cortexlite.worker.engine.sequence import Ending, TokenScore
from cortexlite.worker.input.chat import Prompt
from cortexlite.worker.llama.vocabulary import Vocabulary
from cortexlite.worker.output.pipeline import TextPipeline
from cortexlite.worker.output.stops import Stops
from cortexlite.worker.tasks.runner import Countdown


class PromptText:
    """A prompt as the client sees it, for echoes and text offsets."""

    def __init__(
        self, index: int, given: str | list[int] | Chat, tokens: list[int], vocabulary: Vocabulary
    ) -> None:
        self.index = index
        self.given = given
        self.vocabulary = vocabulary
        self._tokens = tokens

    @cached_property
    def text(self) -> str:
        if isinstance(self.given, list):
            return self.vocabulary.decode(self.given)
        return self.given if isinstance(self.given, str) else ""

    def echo(self, scores: list[TokenScore]) -> Echo:
        # The first token has no score.
        scored = zip(self._tokens, [None, *scores], self._offsets(), strict=True)
        return Echo(self.index, self.text, [self.logprob(*token) for token in scored])

    def scores(self, scores: list[TokenScore], count: int) -> PromptScores:
        def ranked(token: int, own: TokenScore) -> list[RankedToken]:
            piece = self.vocabulary.piece
            top = [
                RankedToken(other, piece(other), logprob, rank)
                for rank, (other, logprob) in enumerate(own.top[:count], 1)
            ]
            return [RankedToken(token, piece(token), own.logprob, own.rank), *top]

        return PromptScores(self.index, list(map(ranked, self._tokens[1:], scores)))

    def logprob(self, token: int, score: TokenScore | None, offset: int) -> TokenLogprob:
        piece = self.vocabulary.piece
        top = [Candidate(piece(id), logprob, id) for id, logprob in score.top] if score else []
        return TokenLogprob(piece(token), score.logprob if score else None, top, offset, token)

    def _offsets(self) -> list[int]:
        """Where each token starts in the text, in characters."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        offsets, offset = [], 0
        for token in self._tokens:
            offsets.append(offset)
            piece = decoder.decode(self.vocabulary.piece(token))
            # The tokenizer may have added BOS, or a space, that the client's text does not have.
            for spelling in (piece, piece.removeprefix(" ")):
                if self.text.startswith(spelling, offset):
                    offset += len(spelling)
                    break
            else:
                if token not in self.vocabulary.controls:
                    offset = min(offset + len(piece), len(self.text))
        return offsets


class Choice:
    """One choice of a reply. The engine calls it with each token that its sequence samples."""

    def __init__(
        self,
        index: int,
        job: Generate,
        prompt: Prompt,
        text: PromptText,
        stops: Stops,
        report: Countdown,
    ) -> None:
        self._index = index
        self._text = text
        self._report = report
        self._job = job
        self._prompt = prompt
        self._pipeline = TextPipeline(
            index, prompt.parser, stops, keep_stop=job.keep_stop, min_tokens=job.min_tokens
        )
        self._tokens: list[int] = []
        self._cut = False  # by one of the job's stop tokens, or by its `line_seconds`
        self._cached_tokens = 0
        self._prefill_seconds = self._started = 0.0
        self._total_logprob = 0.0

    def scored(self, scores: list[TokenScore]) -> None:
        job = self._job
        if job.prompt_logprobs is not None:
            self._report.emit(self._text.scores(scores, job.prompt_logprobs))
        if job.echo and job.logprobs is not None:
            self._report.emit(
                self._text.echo([s._replace(top=s.top[: job.logprobs]) for s in scores])
            )

    def started(self, cached_tokens: int, prefill_seconds: float) -> None:
        self._cached_tokens, self._prefill_seconds = cached_tokens, prefill_seconds
        self._started = time.perf_counter()
        if self._index == 0:
            self._report.emit(Started(cached_tokens))

    def push(self, token: int, score: TokenScore | None) -> bool:
        """Take a generated token, and say whether the choice ends with it."""
        vocabulary, pipeline = self._text.vocabulary, self._pipeline
        self._tokens.append(token)
        ends = token in vocabulary.ends
        hidden = ends or (token in vocabulary.controls and token not in self._prompt.visible)
        if not ends and token in self._job.stop_tokens:
            self._cut = True
            hidden = hidden or not self._job.keep_stop
        elif (limit := self._job.line_seconds) and b"\n" in vocabulary.piece(token):
            self._cut = time.perf_counter() - self._started > limit
        logprob = None
        if score:
            self._total_logprob += score.logprob
        # A chat's logprobs must spell its content, so hidden tokens have none. A completion lists
        # every token, which evaluation harnesses rely on.
        if (score or self._job.token_ids) and not (hidden and isinstance(self._text.given, Chat)):
            logprob = self._text.logprob(token, score, len(self._text.text) + pipeline.characters)
        for delta in pipeline.push(b"" if hidden else vocabulary.piece(token), logprob):
            self._report.emit(delta)
        return ends or self._cut or pipeline.stop is not None

    def finish(self, ending: Ending) -> None:
        pipeline = self._pipeline
        for delta in pipeline.finish():
            self._report.emit(delta)
        reason: FinishReason = ending
        if self._cut or pipeline.stop is not None:
            # Clients take "stop" to mean that constrained text or a tool call is whole.
            incomplete = self._job.constraint or (self._cut and pipeline.calls)
            reason = "length" if incomplete else "stop"
        elif ending == "stop" and pipeline.calls:
            reason = "tool_calls"
        self._report.part_done(
            Finished(
                choice=self._index,
                reason=reason,
                tokens=len(self._tokens),
                cached_tokens=self._cached_tokens,
                reasoning_tokens=pipeline.reasoning_tokens,
                logprob=self._total_logprob,
                stop=pipeline.stop,
                prefill_seconds=self._prefill_seconds,
                decode_seconds=time.perf_counter() - self._started,
                ids=None if self._job.earlier is None else self._prompt.tokens + self._tokens,
                prompt_tokens=len(self._prompt.tokens),
            )
        )
