"""What a choice's own history, and the request's bias, do to its logits."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from cortexlite.ipc.jobs import Sampling
from cortexlite.worker.llama.context import Floats

_WINDOW = 64
_BREAKERS = ["\n", ":", '"', "*"]
_LONGEST_REPEAT = 64  # DRY counts a longer one as this long
_HEAVIEST = 1e8  # a penalty stays finite, and lighter than a ban


class Penalties:
    def __init__(
        self,
        settings: Sampling,
        bias: Mapping[int, float],
        prompt: Sequence[int],
        piece: Callable[[int], bytes],
    ) -> None:
        self.output: list[int] = []
        self._settings = settings
        self._bias = bias
        self._prompt = prompt
        self._piece = piece
        self._offsets: Floats | None = None  # built on first use: a waiting choice stays small
        self._counted = 0
        self._seen: set[int] = set()
        self._breakers = _breakers(settings) if settings.dry_multiplier else []

    def apply(self, logits: Floats) -> Floats:
        settings, scores = self._settings, logits
        if (penalty := settings.repeat_penalty or 1) != 1:
            recent = self._latest(settings.repeat_last_n)
            scores = logits.copy()
            scores[recent] *= np.where(logits[recent] > 0, 1 / penalty, penalty)
        if self._bias or settings.presence_penalty or settings.frequency_penalty:
            scores = scores + self._fixed_offsets(logits)
        if settings.dry_multiplier:
            scores = scores.copy()
            for token, amount in self._dry().items():
                scores[token] -= amount
        return scores

    def _latest(self, window: int | None) -> list[int]:
        """The latest tokens. As in llama.cpp, a negative window means all of them."""
        count = _WINDOW if window is None else window
        if count < 0:
            return [*self._prompt, *self.output]
        if count == 0:
            return []
        return [*self._prompt[-count:], *self.output[-count:]][-count:]

    def _fixed_offsets(self, logits: Floats) -> Floats:
        if self._offsets is None:
            self._offsets = np.zeros_like(logits)
            self._offsets[list(self._bias)] = list(self._bias.values())
        for token in self.output[self._counted :]:
            self._offsets[token] -= self._settings.frequency_penalty or 0
            if token not in self._seen:
                self._seen.add(token)
                self._offsets[token] -= self._settings.presence_penalty or 0
        self._counted = len(self.output)
        return self._offsets

    def _dry(self) -> dict[int, float]:
        """DRY: the penalty for each token that would extend a repeat. It grows with the repeat."""
        settings = self._settings
        base = 1.75 if settings.dry_base is None else settings.dry_base
        free = 2 if settings.dry_allowed_length is None else settings.dry_allowed_length
        if base < 1:  # llama.cpp's way to turn it off
            return {}
        history = np.array(self._latest(settings.dry_penalty_last_n), np.int32)
        lengths: dict[int, int] = {}
        after = np.arange(1, len(history))  # the places that follow a copy of the latest tokens
        for length in range(1, self._unbroken() + 1):
            after = after[after >= length]
            if not len(after):
                break
            after = after[history[after - length] == history[-length]]
            if length >= free:
                lengths |= dict.fromkeys(history[after].tolist(), length)
        return {
            token: min((settings.dry_multiplier or 0) * base ** (length - free), _HEAVIEST)
            for token, length in lengths.items()
            if not any(breaker in self._piece(token) for breaker in self._breakers)
        }

    def _unbroken(self) -> int:
        """How many of the latest tokens lie wholly after the last breaker."""
        pieces = list(map(self._piece, self._latest(_LONGEST_REPEAT)))
        text = b"".join(pieces)
        end = max((text.rindex(b) + len(b) for b in self._breakers if b in text), default=0)
        starts = np.cumsum([0, *map(len, pieces)])[:-1]
        return int((starts >= end).sum())


def _breakers(settings: Sampling) -> list[bytes]:
    given = settings.dry_sequence_breakers
    if isinstance(given, str):
        with suppress(ValueError, TypeError):
            given = list(map(str, json.loads(given)))
    if isinstance(given, str):
        given = [given]
    texts = _BREAKERS if given is None else given
    return [text.encode(errors="replace") for text in texts if text]
