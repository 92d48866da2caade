"""Drafts from a predictor for several sequences at once, as far and as often as that pays."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.speculation.costs import DraftCost
from cortexlite.worker.llama.context import CacheFull, Floats, Run

MOST_DRAFTING = 4  # sequences. A fuller batch gains nothing from more rows.
_BUCKETS = 8  # hit rates are kept apart for this many levels of confidence
_PRIOR = 3  # the expected hit rate weighs as much as this many real guesses
_DECAY = 0.9  # of the running totals, at each draft
_TOLERATED_LOSS = 1.0  # in steps of the large model. Past it, a sequence's drafting rests.
_FIRST_CHANCES = 3  # it also rests once this many guesses have all missed
_FIRST_REST = 24  # tokens. Each rest is three times as long as the last.
# A predictor is suspended after a run of misses, which is longer the more it has hit.
_FEWEST_MISSES, _MOST_MISSES = 4, 64
_PROBE_EVERY = 64  # steps while it is suspended, beside one probe for each sequence


class Decoded(NamedTuple):
    """A run of the large model's latest batch."""

    sequence: Sequence
    start: int  # the sequence's cells before the run
    run: Run


class Predictor(Protocol):
    """Gives logits for the tokens after a sequence's last, far more cheaply than its model."""

    cost: float  # of its step, where one of the large model costs 1
    longest: int  # the most tokens that it can draft

    def observe(self, batch: list[Decoded], *, suspended: bool) -> None:
        """Take note of a batch that the large model has just decoded."""

    def ready(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those for which it can guess now, without more catching up than they could repay."""

    def begin(self, sequences: list[Sequence]) -> Floats:
        """Catch up with the sequences, and give a row of logits for each one's next token."""

    def follow(self, guesses: dict[Sequence, int]) -> Floats:
        """The logits after each of these guesses."""

    def clear(self) -> None: ...


class Request(NamedTuple):
    """What a sequence's draft may be."""

    cost: DraftCost
    limit: int


@dataclass
class _Attempt:
    start: int  # the sequence's length at the time
    guesses: list[tuple[int, float]] = field(default_factory=list)  # each with its confidence
    chances: list[float] = field(default_factory=list)  # of those that went into the draft
    cost: float = 0

    @property
    def draft(self) -> list[int]:
        return [token for token, _ in self.guesses[: len(self.chances)]]


class _DraftHistory:
    """How drafting has gone for one sequence. Costs are in steps of the large model."""

    def __init__(self) -> None:
        self.rest_until = 0
        self.unscored: _Attempt | None = None
        self._tokens = self._cost = 0.0
        self._rest = _FIRST_REST
        self._guesses: Counter[int] = Counter()
        self._hits: Counter[int] = Counter()

    @property
    def untried(self) -> bool:
        return not self._guesses

    @property
    def speedup(self) -> float:
        return max(1, (self._tokens + _PRIOR) / (self._cost + _PRIOR))

    @property
    def hit_rate(self) -> float:
        return (self._hits.total() + 0.7 * _PRIOR) / (self._guesses.total() + _PRIOR)

    def chance(self, confidence: float) -> float:
        bucket = _bucket(confidence)
        hits = self._hits[bucket] + _PRIOR * math.sqrt(confidence)
        return hits / (self._guesses[bucket] + _PRIOR)

    def score(self, attempt: _Attempt, sequence: Sequence) -> int:
        """Count a draft's hits, and rest if drafting has not paid."""
        hits = 0
        actual = sequence.tokens(attempt.start, attempt.start + len(attempt.guesses))
        for (guess, confidence), token in zip(attempt.guesses, actual, strict=False):
            self._guesses[_bucket(confidence)] += 1
            if guess != token:
                break
            self._hits[_bucket(confidence)] += 1
            hits += 1
        self._tokens = _DECAY * self._tokens + 1 + min(hits, len(attempt.chances))
        self._cost = _DECAY * self._cost + attempt.cost
        never_hit = not self._hits.total() and self._guesses.total() >= _FIRST_CHANCES
        if never_hit or self._cost - self._tokens > _TOLERATED_LOSS:
            self.rest_until = len(sequence) + self._rest
            self._rest *= 3
            self._tokens = self._cost = 0.0
        return hits


class Drafter:
    def __init__(self, predictor: Predictor, *, may_suspend: bool) -> None:
        """With `may_suspend`, one request's misses change the drafts of later ones."""
        self._predictor = predictor
        self._may_suspend = may_suspend
        self._histories: WeakKeyDictionary[Sequence, _DraftHistory] = WeakKeyDictionary()
        self._hits = self._misses_in_a_row = self._steps_since_guess = 0

    @property
    def suspended(self) -> bool:
        """Whether it only probes now and then, with a guess that it does not offer."""
        tolerated = min(_FEWEST_MISSES + self._hits, _MOST_MISSES)
        return self._may_suspend and self._misses_in_a_row >= tolerated

    def observe(self, batch: list[Decoded]) -> None:
        self._predictor.observe(batch, suspended=self.suspended)

    def speedup(self, sequence: Sequence) -> float:
        """What a draft from here is expected to gain."""
        return self._history(sequence).speedup

    def propose(self, requests: dict[Sequence, Request]) -> dict[Sequence, list[int]]:
        self._steps_since_guess += 1
        wanted = [s for s, request in requests.items() if request.limit > 0 and self._is_due(s)]
        attempts = {sequence: _Attempt(len(sequence)) for sequence in self._predictor.ready(wanted)}
        if not attempts:
            return {}
        self._steps_since_guess = 0
        try:
            self._guess(attempts, requests)
        except CacheFull:  # the predictor's own cache, so no sequence must be preempted for it
            self._predictor.clear()
            return {}
        for sequence, attempt in attempts.items():
            attempt.cost += requests[sequence].cost.of(attempt.chances)
            self._histories[sequence].unscored = attempt
        return {sequence: attempt.draft for sequence, attempt in attempts.items()}

    def _is_due(self, sequence: Sequence) -> bool:
        """The first token does not wait for the predictor to read the prompt."""
        history = self._history(sequence)
        if not sequence.output or len(sequence) < history.rest_until:
            return False
        return not self.suspended or history.untried or self._steps_since_guess >= _PROBE_EVERY

    def _guess(self, attempts: dict[Sequence, _Attempt], requests: dict[Sequence, Request]) -> None:
        going = list(attempts)
        logits = self._predictor.begin(going)
        while True:
            guesses = {}
            for sequence, row in zip(going, logits, strict=True):
                attempt, request = attempts[sequence], requests[sequence]
                step_cost = self._predictor.cost * _share(request.cost, len(going))
                attempt.guesses.append(_likeliest(row))
                attempt.cost += step_cost
                if self._extend(attempt, self._histories[sequence], request, step_cost):
                    guesses[sequence] = attempt.draft[-1]
            if not (going := list(guesses)):
                return
            logits = self._predictor.follow(guesses)

    def _extend(
        self, attempt: _Attempt, history: _DraftHistory, request: Request, step_cost: float
    ) -> bool:
        """Offer the latest guess if it pays for its row, and say whether another would pay too."""

        def pays(chance: float, extra_cost: float) -> bool:
            added = request.cost.of([*attempt.chances, chance]) - request.cost.of(attempt.chances)
            return chance >= history.speedup * (added + extra_cost)

        _, confidence = attempt.guesses[-1]
        chance = history.chance(confidence) * (attempt.chances[-1] if attempt.chances else 1)
        if self.suspended or not pays(chance, 0):
            return False
        attempt.chances.append(chance)
        has_room = len(attempt.chances) < min(request.limit, self._predictor.longest)
        return has_room and pays(chance * history.hit_rate, step_cost)

    def _history(self, sequence: Sequence) -> _DraftHistory:
        """With its last draft scored, once a token has come to compare that with."""
        history = self._histories.get(sequence) or _DraftHistory()
        self._histories[sequence] = history
        if (attempt := history.unscored) and len(sequence) > attempt.start:
            history.unscored = None
            hits = history.score(attempt, sequence)
            self._hits += hits
            self._misses_in_a_row = 0 if hits else self._misses_in_a_row + 1
        return history


def _share(cost: DraftCost, guessing: int) -> float:
    """A predictor's step weighs more on each sequence when only some of the batch gain by it."""
    return cost.step(guessing) / guessing * cost.sequences / cost.step(cost.sequences)


def _likeliest(logits: Floats) -> tuple[int, float]:
    """A token and its probability."""
    token = int(logits.argmax())
    return token, float(np.nan_to_num(1 / np.exp(logits - logits[token]).sum()))


def _bucket(confidence: float) -> int:
    return min(int(confidence * _BUCKETS), _BUCKETS - 1)
