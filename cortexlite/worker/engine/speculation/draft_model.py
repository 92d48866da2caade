"""Speculation by a small model. It drafts for a sequence that decodes alone, while that pays."""

import math
from collections import Counter

import numpy as np

from cortexlite.worker.engine.kv.keys import Keys, common_length
from cortexlite.worker.engine.sampling.sampler import Floats
from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.step_budget import StepCost
from cortexlite.worker.llama.context import Context, Run, State

CELLS = 2048  # it reads only the end of a longer text
_LONGEST = 12
_GRADES = 8  # of its confidence in a guess
_PRIOR = 3  # how many guesses of evidence its own confidence is worth
_READING = 0.1  # a token that it reads in a batch, where one that it writes costs 1
_MEMORY = 0.9  # how much of the record outlasts a draft
_TOLERATED_LOSS = 1.0  # in steps of the large model


class _Record:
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
        grade = int(confidence * _GRADES)
        hits = self._hits[grade] + _PRIOR * math.sqrt(confidence)
        return hits / (self._guesses[grade] + _PRIOR)

    def score(
        self, start: int, guesses: list[tuple[int, float]], offered: int, cost: float
    ) -> None:
        hits = 0
        actual = self.sequence.tokens(start, start + len(guesses))
        for (guess, confidence), token in zip(guesses, actual, strict=False):
            self._guesses[int(confidence * _GRADES)] += 1
            if guess != token:
                break
            self._hits[int(confidence * _GRADES)] += 1
            hits += 1
        self.tokens = _MEMORY * self.tokens + 1 + min(hits, offered)
        self.cost = _MEMORY * self.cost + cost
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
        self._held = np.empty(0, np.int64)
        self._before_guessing: tuple[int, State | None] = (0, None)
        self._record: _Record | None = None
        self._last: tuple[int, list[tuple[int, float]], int, float] | None = None

    def speedup(self, sequence: Sequence) -> float:
        """What a draft from here is expected to gain."""
        return self._record_of(sequence).speedup

    def propose(self, sequence: Sequence, cost: StepCost, limit: int) -> list[int]:
        record, room = self._record_of(sequence), self._context.cells - _LONGEST
        if len(sequence) < record.rest_until or limit < 1 or room < 2:
            return []
        first = max(0, len(sequence) - room // 2) // (room // 2) * (room // 2)
        text = np.array(sequence.tokens(first, len(sequence)), np.int64)
        text[text >= self._vocabulary] = 0
        unread = len(text) - common_length(text, self._held)
        # A short reply could not repay the reading of a long prompt.
        if unread * _READING * self._cost > 2 + len(sequence.output) / 8:
            return []
        logits = self._read(text)
        guesses: list[tuple[int, float]] = []
        draft: list[int] = []
        chance = 1.0
        while True:
            token = int(logits.argmax())
            confidence = float(np.nan_to_num(1 / np.exp(logits - logits[token]).sum()))
            guesses.append((token, confidence))
            chance *= record.chance(confidence)
            if chance < record.speedup * (cost.of(len(draft) + 2) - cost.of(len(draft) + 1)):
                break
            draft.append(token)
            another = record.speedup * (self._cost + 0.7 * cost.row)
            if len(draft) == min(limit, _LONGEST) or chance * record.hit_rate < another:
                break
            logits = self._decode([token])
        spent = len(guesses) * self._cost + cost.of(len(draft) + 1)
        self._last = len(sequence), guesses, len(draft), spent
        return draft

    def _record_of(self, sequence: Sequence) -> _Record:
        if not self._record or self._record.sequence is not sequence:
            self._record = _Record(sequence)
        elif self._last:
            self._record.score(*self._last)
        self._last = None
        return self._record

    def _read(self, text: Keys) -> Floats:
        kept = common_length(text[:-1], self._held)
        if self._recurrent and kept < len(self._held):
            length, state = self._before_guessing
            if state is None or length > kept or not self._context.restore(0, state, partial=True):
                length = 0
            kept = length
        if kept < len(self._held):
            self._context.truncate(0, kept)
        self._held = self._held[:kept]
        logits = self._decode(text[kept:].tolist())
        if self._recurrent:
            self._before_guessing = len(text), self._context.save(0, partial=True)
        return logits

    def _decode(self, tokens: list[int]) -> Floats:
        logits: Floats = self._context.decode([Run(0, len(self._held), tokens, 1)])[0]
        self._held = np.append(self._held, tokens)
        return logits[: self._vocabulary]
