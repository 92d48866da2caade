"""One choice of one prompt: its tokens so far, and how it picks the next."""

import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cortexlite.worker.constraints.matcher import GrammarMatcher
from cortexlite.worker.engine.kv.keys import Keys, Slice, keys_of
from cortexlite.worker.engine.sampling.sampler import Floats, Sampler, largest, log_softmax
from cortexlite.worker.engine.speculation.prompt_lookup import PromptLookup
from cortexlite.worker.engine.step_budget import StepCost
from cortexlite.worker.llama.adapter import Adapter

TokenIds = NDArray[np.int32]
Ending = Literal["stop", "length"]

MAX_FORCED = 24
"""Forced tokens in one step. With every slot at this many, a decode batch still fits."""


class TokenScore(NamedTuple):
    """A token's log-probability and the likeliest alternatives, before any sampling setting."""

    logprob: float
    top: list[tuple[int, float]]
    rank: int


class Reader(Protocol):
    """Where a sequence's tokens go."""

    def scored(self, scores: list[TokenScore]) -> None:
        """Take the score of each prompt token after the first."""

    def started(self, cached_tokens: int, prefill_seconds: float) -> None: ...

    def push(self, token: int, score: TokenScore | None) -> bool:
        """Take a generated token, and say whether the choice ends with it."""

    def finish(self, ending: Ending) -> None: ...


@dataclass(eq=False, kw_only=True)
class Sequence:
    job: int
    prompt: TokenIds  # shared with the prompt's other choices. An image's cells have a filler.
    keys: Keys = field(default_factory=lambda: np.empty(0, np.int64))  # by default, the tokens
    slices: list[Slice] = field(default_factory=list)
    adapter: Adapter | None = None
    max_tokens: int
    sampler: Sampler
    reader: Reader
    grammar: GrammarMatcher | None = None
    logprobs: int | None = None
    scoring: bool = False  # whether prompt tokens still await their scores
    prompt_logprobs: int = 0
    min_tokens: int = 0
    ends: list[int] = field(default_factory=list)  # banned until `min_tokens`
    prediction: list[int] = field(default_factory=list)
    turn: int = 0  # where a chat's next prompt will part from this one
    marks: set[int] = field(default_factory=set)  # prefix lengths that others will want

    output: list[int] = field(default_factory=list)
    done: bool = False
    cached_tokens: int | None = None
    # The scheduler's own.
    slot: int = -1
    admitted: float | None = None  # when, until its prefill is over
    prefill_end: int = 0
    last_prefill: int = -1
    last_turn: int = -1
    leader: "tuple[Sequence, int] | None" = None

    _scores: list[TokenScore] = field(default_factory=list)
    _lookup: PromptLookup | None = None

    def __post_init__(self) -> None:
        self.keys = self.keys if len(self.keys) else keys_of(self.prompt)
        self.prefill_end = len(self.prompt) - 1
        # Later choices start from here. A chat's turn ends only a few tokens before its prompt.
        self.marks.add(self.turn or self.prefill_end)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def room(self) -> int:
        return self.max_tokens - len(self.output)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache, which holds no logits."""
        return len(self._scores) if self.scoring else self.prefill_end

    def keys_between(self, start: int, end: int) -> Keys | list[int]:
        if start >= len(self.keys):
            return self.tokens(start, end)
        return np.append(self.keys[start:end], np.array(self.tokens(len(self.keys), end), np.int64))

    def reusable_keys(self) -> Keys:
        whole = np.append(self.keys, self.output) if self.output else self.keys
        return whole[: self.reusable]

    def next_slice(self, start: int) -> Slice | None:
        """The slice that holds this cell, or else the first one after it."""
        return next((part for part in self.slices if part.end > start), None)

    def tokens(self, start: int, end: int) -> list[int]:
        split = len(self.prompt)
        tail = self.output[max(start - split, 0) : max(end - split, 0)]
        return [*self.prompt[start:end].tolist(), *tail] if start < split else tail

    def score(self, position: int, logits: Floats) -> None:
        """Take the logits of the prompt's tokens from `position` on."""
        del self._scores[position:]  # a pause may have cost it tokens that were scored already
        for target, row in zip(self.prompt[position + 1 :], logits, strict=False):
            self._scores.append(_score_of(int(target), row, self.prompt_logprobs))

    def begin(self) -> None:
        """The prompt is in the cache, but for its last token. Do all that needs no logits."""
        if self.scoring:
            self.scoring = False
            self.reader.scored(self._scores)
            self._scores = []
        if self.admitted is not None:
            self.reader.started(self.cached_tokens or 0, time.perf_counter() - self.admitted)
            self.admitted = None
        if self.max_tokens == 0:
            self._finish("length")
        elif not self.output:
            self._take_forced()

    def advance(self, logits: Floats) -> None:
        """Sample the next token, then take any that the grammar forces after it."""
        banned = self.ends if len(self.output) < self.min_tokens else ()
        token = self.sampler.sample(
            logits, self.grammar.allowed() if self.grammar else None, banned
        )
        self._take(
            token, None if self.logprobs is None else _score_of(token, logits, self.logprobs)
        )
        self._take_forced()

    def look_up(self, cost: StepCost, sequences: int, limit: int, beat: float = 1) -> list[int]:
        if self._lookup is None:
            self._lookup = PromptLookup(self.prompt.tolist(), self.prediction)
            for token in self.output:
                self._lookup.extend(token)
        return self._lookup.propose(cost, sequences, limit, beat)

    def _take_forced(self) -> None:
        # A forced token gets no logits, so a choice that lists scores samples each one instead.
        if self.grammar and self.logprobs is None and not self.done:
            for token in self.grammar.forced()[:MAX_FORCED]:
                if not self.done:
                    self._take(token, None)

    def _take(self, token: int, score: TokenScore | None) -> None:
        self.output.append(token)
        self.sampler.record(token)
        if self._lookup:
            self._lookup.extend(token)
        stopped = self.reader.push(token, score)
        if self.grammar and not stopped:
            self.grammar.consume(token)
            stopped = self.grammar.complete
        if stopped or self.room == 0:
            self._finish("stop" if stopped else "length")

    def _finish(self, ending: Ending) -> None:
        self.done = True
        self.reader.finish(ending)


def _score_of(token: int, logits: Floats, count: int) -> TokenScore:
    logprobs = log_softmax(logits)
    likeliest = largest(logprobs, count).tolist() if count else []
    top = [(other, float(logprobs[other])) for other in likeliest]
    rank = 1 + int(np.count_nonzero(logprobs > logprobs[token]))
    return TokenScore(float(logprobs[token]), top, rank)
