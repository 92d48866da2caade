"""Speculation by a small model. It drafts for a sequence that decodes alone, while that pays."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from cortexlite.worker.engine.kv.keys import Keys, common_length
from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.step_budget import StepCost
from cortexlite.worker.llama.context import Context, Floats, Run, State

CELLS = 2048  # the draft model's context. It sees only the end of a longer text.
_LONGEST = 12  # tokens in a draft
_BUCKETS = 8  # hit rates are kept apart for this many levels of confidence
_PRIOR = 3  # the expected hit rate weighs as much as this many real guesses
_PREFILL_COST = 0.1  # of a token, where decoding one costs 1
_DECAY = 0.9  # of the running totals, at each draft
_TOLERATED_LOSS = 1.0  # in steps of the large model. Past it, drafting rests.


class _Attempt(NamedTuple):
    start: int  # the sequence's length at the time
    guesses: list[tuple[int, float]]  # each token, and the draft model's confidence in it
    offered: int  # how many of them went into the draft
    cost: float


class _DraftHistory:
    """How drafting has gone for one sequence. Costs are in steps of the large model."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.rest_until = 0
        self.tokens = self.cost = 0.0
        self._rest = 24
        self._guesses: Counter[int] = Counter()
        self._hits: Counter[int] = Counter()

    @property
    def speedup(self) -> float:
        return max(1, (self.tokens + _PRIOR) / (self.cost + _PRIOR))

    @property
    def hit_rate(self) -> float:
        return (self._hits.total() + 0.7 * _PRIOR) / (self._guesses.total() + _PRIOR)

    def chance(self, confidence: float) -> float:
        bucket = int(confidence * _BUCKETS)
        hits = self._hits[bucket] + _PRIOR * math.sqrt(confidence)
        return hits / (self._guesses[bucket] + _PRIOR)

    def score(self, attempt: _Attempt) -> None:
        """Compare a draft with the tokens that came, and rest if drafting has not paid."""
        hits = 0
        actual = self.sequence.tokens(attempt.start, attempt.start + len(attempt.guesses))
        for (guess, confidence), token in zip(attempt.guesses, actual, strict=False):
            self._guesses[int(confidence * _BUCKETS)] += 1
            if guess != token:
                break
            self._hits[int(confidence * _BUCKETS)] += 1
            hits += 1
        self.tokens = _DECAY * self.tokens + 1 + min(hits, attempt.offered)
        self.cost = _DECAY * self.cost + attempt.cost
        if self.cost - self.tokens > _TOLERATED_LOSS:
            self.rest_until = len(self.sequence) + self._rest
            self._rest *= 3
            self.tokens = self.cost = 0.0


class DraftModel:
    def __init__(self, context: Context, vocabulary: int, cost: float, *, recurrent: bool) -> None:
        """`cost` is that of its step. `vocabulary` is how many tokens both models have."""
        self._context = context
        self._vocabulary = vocabulary
        self._cost = cost
        self._recurrent = recurrent
        self._cached = np.empty(0, np.int64)
        self._before_guessing: tuple[int, State | None] = (0, None)
        self._record: _DraftHistory | None = None
        self._last: _Attempt | None = None

    def speedup(self, sequence: Sequence) -> float:
        """What a draft from here is expected to gain."""
        return self._record_of(sequence).speedup

    def propose(self, sequence: Sequence, cost: StepCost, limit: int) -> list[int]:
        record, room = self._record_of(sequence), self._context.cells - _LONGEST
        if len(sequence) < record.rest_until or limit < 1 or room < 2:
            return []
        # The visible part moves on by half the context at a time, so that most calls reuse it.
        first = max(0, len(sequence) - room // 2) // (room // 2) * (room // 2)
        text = np.array(sequence.tokens(first, len(sequence)), np.int64)
        text[text >= self._vocabulary] = 0
        uncached = len(text) - common_length(text, self._cached)
        # A short reply could not repay the prefill of a long prompt.
        if uncached * _PREFILL_COST * self._cost > 2 + len(sequence.output) / 8:
            return []
        logits = self._prefill(text)
        guesses: list[tuple[int, float]] = []
        draft: list[int] = []
        chance = 1.0
        while True:
            token = int(logits.argmax())
            confidence = float(np.nan_to_num(1 / np.exp(logits - logits[token]).sum()))
            guesses.append((token, confidence))
            chance *= record.chance(confidence)
            # Offer this token only if its chance pays for one more row in the large model's step.
            if chance < record.speedup * (cost.of(len(draft) + 2) - cost.of(len(draft) + 1)):
                break
            draft.append(token)
            cost_of_another = record.speedup * (self._cost + 0.7 * cost.row)
            if len(draft) == min(limit, _LONGEST) or chance * record.hit_rate < cost_of_another:
                break
            logits = self._decode([token])
        spent = len(guesses) * self._cost + cost.of(len(draft) + 1)
        self._last = _Attempt(len(sequence), guesses, len(draft), spent)
        return draft

    def _record_of(self, sequence: Sequence) -> _DraftHistory:
        if not self._record or self._record.sequence is not sequence:
            self._record = _DraftHistory(sequence)
        elif self._last:
            self._record.score(self._last)
        self._last = None
        return self._record

    def _prefill(self, text: Keys) -> Floats:
        kept = common_length(text[:-1], self._cached)
        if self._recurrent and kept < len(self._cached):
            length, state = self._before_guessing
            if state is None or length > kept or not self._context.restore(0, state, partial=True):
                length = 0
            kept = length
        if kept < len(self._cached):
            self._context.truncate(0, kept)
        self._cached = self._cached[:kept]
        logits = self._decode(text[kept:].tolist())
        if self._recurrent:
            self._before_guessing = len(text), self._context.save(0, partial=True)
        return logits

    def _decode(self, tokens: list[int]) -> Floats:
        logits: Floats = self._context.decode([Run(0, len(self._cached), tokens, 1)])[0]
        self._cached = np.append(self._cached, tokens)
        return logits[: self._vocabulary]
