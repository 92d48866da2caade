"""A sequence is one choice of one prompt: its tokens so far, and how it picks the next."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cortexlite.worker.constraints.matcher import GrammarMatcher
from cortexlite.worker.engine.kv.checkpoints import SavedPrefix
from cortexlite.worker.engine.kv.keys import Keys, Slice
from cortexlite.worker.engine.sampling.sampler import Sampler, largest, log_softmax
from cortexlite.worker.llama.adapter import Adapter
from cortexlite.worker.llama.context import Floats, MediaRows

Ending = Literal["stop", "length"]

MAX_FORCED = 24
"""Tokens that a grammar may force in one step. With every slot at this many, a batch still fits."""


class SequenceStatus(Enum):
    """Only the scheduler changes it. A sequence has a slot while it prefills or decodes.

    WAITING -> PREFILLING -> DECODING -> FINISHED
                   ^   |        |
                   |   v        |
                 PREEMPTED <----+

    A sequence whose tokens are all cached skips PREFILLING. One whose state is lost returns to it.
    """

    WAITING = auto()
    PREFILLING = auto()
    DECODING = auto()
    PREEMPTED = auto()
    FINISHED = auto()  # or cancelled


class TokenScore(NamedTuple):
    """A token's log-probability and the likeliest alternatives, before any sampling setting."""

    logprob: float
    top: list[tuple[int, float]]
    rank: int


class Reader(Protocol):
    """Receives a sequence's output."""

    def scored(self, scores: list[TokenScore]) -> None:
        """Take the score of each prompt token after the first."""

    def started(self, cached_tokens: int, prefill_seconds: float) -> None: ...

    def push(self, token: int, score: TokenScore | None) -> bool:
        """Take a generated token, and say whether the choice ends with it."""

    def finish(self, ending: Ending) -> None: ...


@dataclass(eq=False)
class PromptTokens:
    """All the choices of a prompt share one of these."""

    tokens: NDArray[np.int32]  # an image's cells hold a filler token
    keys: Keys
    slices: list[Slice] = field(default_factory=list)
    branch_points: list[int] = field(default_factory=list)  # lengths that other prompts may share
    turn_start: int | None = None  # in a chat: the next turn's prompt is the same up to here

    def __len__(self) -> int:
        return len(self.tokens)

    def next_slice(self, start: int) -> Slice | None:
        """The image slice that holds this cell, or else the first one after it."""
        return next((part for part in self.slices if part.end > start), None)


@dataclass(kw_only=True)
class SamplingState:
    """How one sequence picks its tokens, and how many."""

    sampler: Sampler
    max_tokens: int
    min_tokens: int = 0
    end_tokens: list[int] = field(default_factory=list)  # banned until `min_tokens`
    grammar: GrammarMatcher | None = None
    logprobs: int | None = None  # how many alternatives to list for each token
    prediction: list[int] = field(default_factory=list)  # the reply that the client expects


@dataclass
class PromptScoring:
    """The log-probabilities of a prompt's own tokens, gathered while it prefills."""

    alternatives: int
    scores: list[TokenScore] = field(default_factory=list)


class Admission(NamedTuple):
    time: float
    cached_tokens: int


@dataclass(eq=False, kw_only=True)
class Sequence:
    job: int
    prompt: PromptTokens
    sampling: SamplingState
    reader: Reader
    adapter: Adapter | None = None
    scoring: PromptScoring | None = None  # until the reader has the scores

    status: SequenceStatus = SequenceStatus.WAITING
    prefill_end: int = field(init=False)  # the last known token is left for the decode batch
    admission: Admission | None = None  # the first one, if it has been preempted since
    output: list[int] = field(default_factory=list)
    saved_prefix: Future[SavedPrefix | None] | None = None  # that it will start from
    slice_rows: Future[MediaRows] | None = None  # of the slice that its prefill has reached
    begun: bool = False
    ending: Ending | None = None

    def __post_init__(self) -> None:
        self.prefill_end = len(self.prompt) - 1

    def __len__(self) -> int:
        return len(self.prompt.tokens) + len(self.output)

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - len(self.output)

    @property
    def cached_tokens(self) -> int:
        return self.admission.cached_tokens if self.admission else 0

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. It holds no logits, so none still to score."""
        return len(self.scoring.scores) if self.scoring else self.prefill_end

    def reusable_keys(self) -> Keys:
        keys = np.append(self.prompt.keys, self.output) if self.output else self.prompt.keys
        return keys[: self.reusable]

    def keys_between(self, start: int, end: int) -> Keys | list[int]:
        if start >= len(self.prompt.tokens):
            return self.tokens(start, end)
        generated = np.array(self.tokens(len(self.prompt), end), np.int64)
        return np.append(self.prompt.keys[start:end], generated)

    def tokens(self, start: int, end: int) -> list[int]:
        split = len(self.prompt.tokens)
        generated = self.output[max(start - split, 0) : max(end - split, 0)]
        return [*self.prompt.tokens[start:end].tolist(), *generated] if start < split else generated

    def score_prompt(self, position: int, logits: Floats) -> None:
        """Take the logits of the prompt's tokens from `position` on."""
        if self.scoring:
            # After a preemption, tokens that were scored already may be prefilled again.
            self.scoring.scores[position:] = [
                _score_of(int(target), row, self.scoring.alternatives)
                for target, row in zip(self.prompt.tokens[position + 1 :], logits, strict=False)
            ]

    def begin(self) -> None:
        """Report that the prefill is over, and take what output needs no logits."""
        assert self.admission
        self.begun = True
        if self.scoring:
            self.reader.scored(self.scoring.scores)
            self.scoring = None
        self.reader.started(self.cached_tokens, time.perf_counter() - self.admission.time)
        if self.sampling.max_tokens == 0:
            self._finish("length")
        else:
            self._take_forced()

    def advance(self, logits: Floats) -> None:
        """Sample the next token, then take any that the grammar forces after it."""
        sampling = self.sampling
        allowed = sampling.grammar.allowed() if sampling.grammar else None
        banned = sampling.end_tokens if len(self.output) < sampling.min_tokens else ()
        token = sampling.sampler.sample(logits, allowed, banned)
        score = None if sampling.logprobs is None else _score_of(token, logits, sampling.logprobs)
        self._take(token, score)
        self._take_forced()

    def _take_forced(self) -> None:
        # A forced token gets no logits, so a choice that lists scores samples each one instead.
        if self.sampling.grammar and self.sampling.logprobs is None and not self.ending:
            for token in self.sampling.grammar.forced()[:MAX_FORCED]:
                if not self.ending:
                    self._take(token, None)

    def _take(self, token: int, score: TokenScore | None) -> None:
        self.output.append(token)
        self.sampling.sampler.record(token)
        stopped = self.reader.push(token, score)
        if self.sampling.grammar and not stopped:
            self.sampling.grammar.consume(token)
            stopped = self.sampling.grammar.complete
        if stopped or self.tokens_left == 0:
            self._finish("stop" if stopped else "length")

    def _finish(self, ending: Ending) -> None:
        self.ending = ending
        self.reader.finish(ending)


def _score_of(token: int, logits: Floats, count: int) -> TokenScore:
    logprobs = log_softmax(logits)
    likeliest = largest(logprobs, count).tolist() if count else []
    top = [(other, float(logprobs[other])) for other in likeliest]
    rank = 1 + int(np.count_nonzero(logprobs > logprobs[token]))
    return TokenScore(float(logprobs[token]), top, rank)
