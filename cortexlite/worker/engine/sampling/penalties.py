"""What a choice's own history, and the request's bias, do to its logits."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from cortexlite.ipc.jobs import Sampling
from cortexlite.worker.llama.context import Floats

_WINDOW = 64
_BREAKERS = ["\n", ":", '"', "*"]
_LONGEST_REPEAT = 64  # DRY counts a longer one as this long
_HEAVIEST = 1e8  # a penalty stays finite, and lighter than a ban

Originals = list[tuple[NDArray[np.intp], Floats]]
"""The tokens of each change to some scores, and what their scores were before it."""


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
        # The tokens that have a bias or have been generated, and what is added to each one's score.
        # They are built on first use, so that a waiting choice stays small.
        self._places: dict[int, int] = {}
        self._tokens = np.empty(0, np.intp)
        self._offsets = np.empty(0, np.float32)
        self._counted = 0
        self._seen: set[int] = set()
        self._breakers = _breakers(settings) if settings.dry_multiplier else []

    def apply(self, scores: Floats) -> Originals:
        """Change the scores in place, since copying a large vocabulary's takes long."""
        settings, originals = self._settings, Originals()
        if (penalty := settings.repeat_penalty or 1) != 1:
            recent = np.array(self._latest(settings.repeat_last_n), np.intp)
            originals.append((recent, before := scores[recent]))
            scores[recent] = before * np.where(before > 0, 1 / penalty, penalty)
        if self._bias or settings.presence_penalty or settings.frequency_penalty:
            self._update_offsets()
            originals.append((self._tokens, before := scores[self._tokens]))
            scores[self._tokens] = before + self._offsets
        if settings.dry_multiplier and (amounts := self._dry()):
            repeats = np.array(list(amounts), np.intp)
            originals.append((repeats, before := scores[repeats]))
            scores[repeats] = before - np.array(list(amounts.values()), np.float32)
        return originals

    def _latest(self, window: int | None) -> list[int]:
        """The latest tokens. As in llama.cpp, a negative window means all of them."""
        count = _WINDOW if window is None else window
        if count < 0:
            return [*self._prompt, *self.output]
        if count == 0:
            return []
        return [*self._prompt[-count:], *self.output[-count:]][-count:]

    def _update_offsets(self) -> None:
        settings = self._settings
        if self._bias and not self._places:
            self._places = {token: place for place, token in enumerate(self._bias)}
            self._tokens = np.array(list(self._bias), np.intp)
            self._offsets = np.array(list(self._bias.values()), np.float32)
        if not settings.presence_penalty and not settings.frequency_penalty:
            return
        for token in self.output[self._counted :]:
            place = self._places.setdefault(token, len(self._places))
            if place == len(self._tokens):
                self._tokens = np.append(self._tokens, token)
                self._offsets = np.append(self._offsets, np.float32(0))
            self._offsets[place] -= settings.frequency_penalty or 0
            if token not in self._seen:
                self._seen.add(token)
                self._offsets[place] -= settings.presence_penalty or 0
        self._counted = len(self.output)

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
