"""Speculation by prompt lookup: find the latest tokens earlier on, and draft what followed."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from cortexlite.worker.engine.speculation.costs import DraftCost

MAX_DRAFT = 32
_NGRAMS = (4, 2)  # how many of the latest tokens are looked up
_HOPELESS = 0.05  # a chance too small to pay for a row anywhere
_PRIOR = 4  # the expected hit rate weighs as much as this many real guesses


class PromptLookup:
    """One sequence's n-gram table. It tracks its hit rate even while no draft is taken."""

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int] = ()) -> None:
        """`prediction` is what the client expects the reply to be."""
        self.generated = 0
        self._tokens = [*prediction, *prompt]
        self._after: dict[tuple[int, ...], int] = {}  # n-gram -> the index that last followed it
        for size in _NGRAMS:
            keys = zip(*(self._tokens[offset:-1] for offset in range(size)), strict=False)
            self._after.update((key, end) for end, key in enumerate(keys, size))
        self._source: int | None = None  # the index of the guess for the next token
        self._matched = 0  # tokens before it that equal the latest ones
        if prediction:
            self._source, self._matched = 0, _NGRAMS[0]
        # By the bit length of `_matched`, since a longer match is right more often.
        self._guesses: Counter[int] = Counter()
        self._hits: Counter[int] = Counter()

    def extend(self, token: int) -> None:
        self.generated += 1
        tokens = self._tokens
        self._after.update((tuple(tokens[-size:]), len(tokens)) for size in _NGRAMS)
        tokens.append(token)
        if self._source is not None:
            self._guesses[self._matched.bit_length()] += 1
            if tokens[self._source] == token:
                self._hits[self._matched.bit_length()] += 1
                self._source += 1
                self._matched += 1
            else:
                self._source, self._matched = None, 0
        for size in _NGRAMS:
            if size > self._matched and (source := self._after.get(tuple(tokens[-size:]))):
                most = min(source, MAX_DRAFT)
                differ = (n for n in range(most) if tokens[source - n - 1] != tokens[-n - 1])
                self._source, self._matched = source, next(differ, most)

    def propose(self, cost: DraftCost, limit: int, beat: float = 1) -> list[int]:
        """The draft that yields most tokens for its cost.

        It is empty unless it makes decoding more than `beat` times as fast.
        """
        if self._source is None:
            return []
        matches = range(self._matched, self._matched + min(limit, MAX_DRAFT))
        chances = list(accumulate(map(self._chance, matches), mul))
        best, best_rate, expected = 0, beat, 1.0
        for length, (chance, price) in enumerate(
            zip(chances, cost.by_length(chances), strict=True), 1
        ):
            expected += chance
            if (rate := expected / price) > best_rate:
                best, best_rate = length, rate
            elif chance < _HOPELESS:
                break
        passage = self._tokens[self._source : self._source + best]
        return (passage * best)[:best]  # a passage that reaches the end repeats itself

    def _chance(self, matched: int) -> float:
        """The chance that a match of this length goes on for one more token."""
        kind, prior = matched.bit_length(), (matched + 0.5) / (matched + 3)
        return (self._hits[kind] + _PRIOR * prior) / (self._guesses[kind] + _PRIOR)
