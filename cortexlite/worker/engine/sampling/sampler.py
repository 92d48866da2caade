"""Logits to one token, in a few vectorised passes. The usual settings sort nothing.

The order is: penalties, the grammar's mask, top-n-sigma, top-k, and the draw (temperature, top-p,
min-p). With typical-p or XTC, or on request, it takes llama.cpp's order: the temperature last.

To add a sampler:

1. Give it a field in `Sampling` (ipc/jobs.py). OpenAI and Ollama requests and the catalog then
   accept it. Anthropic's API has no place for it.
2. If it changes scores by what came before, apply it in `Penalties.apply`. If it removes tokens,
   apply it in `Sampler._truncate`, and add it to `truncates` in `_choose`. That path sorts.
3. Describe the field in server/reference.toml and in docs/api.md. Tests check both.
"""

import hashlib
import random
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.jobs import Sampling
from cortexlite.worker.engine.sampling.penalties import Penalties
from cortexlite.worker.llama.context import Floats

_BLOCK = 256
_COLUMNS = 4096  # a row of them stays in the first-level cache
_GREEDY_BELOW = 1e-5
_ZIPF_TOKENS = 100  # from which the first mirostat estimates the distribution's slope

BAN = -1e9
"""Added to a score. It is finite, for when a grammar allows no other token."""


def split_seed(seed: int, choice: int) -> int:
    """A hash, not `seed + choice`, so that neighbouring seeds share no choice."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=16).digest())


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indexes of the `count` largest values, largest first."""
    candidates = _contenders(values, count)
    return candidates[(-values[candidates]).argsort(kind="stable")[:count]]


def _contenders(values: Floats, count: int) -> NDArray[np.intp]:
    """The indexes, in order, of the `count` largest values, of a few more, and of any NaN."""
    if len(values) < _COLUMNS or count > _COLUMNS // 8:
        return np.flatnonzero(~(values < np.partition(values, -count)[-count]))
    # One pass finds the peak of each column of a table. At least `count` values reach the count-th
    # highest peak, so only the columns that reach it are read again.
    whole = len(values) // _COLUMNS * _COLUMNS
    peaks = np.maximum.reduce(values[:whole].reshape(-1, _COLUMNS))
    last_row = peaks[: len(values) - whole]
    np.maximum(last_row, values[whole:], out=last_row)
    floor = np.partition(peaks, -count)[-count]
    cells = (_row_starts(len(values)) + (~(peaks < floor)).nonzero()[0]).ravel()
    cells = cells[: cells.searchsorted(len(values))]
    found: NDArray[np.intp] = cells[~(values.take(cells) < floor)]
    return found


@lru_cache(maxsize=8)
def _row_starts(size: int) -> NDArray[np.intp]:
    return np.arange(0, size, _COLUMNS)[:, None]


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return np.nan_to_num(shifted, copy=False, nan=-9999.0, neginf=-9999.0)  # JSON has neither


def _softmax(scores: Floats) -> Floats:
    weights: Floats = np.exp(scores - scores.max())
    weights /= weights.sum()
    return weights


def _nucleus(order: NDArray[np.intp], probabilities: Floats, mass: float) -> NDArray[np.intp]:
    """The shortest start of `order` whose probabilities add up to more than `mass`."""
    return order[: probabilities[order].cumsum(dtype=np.float64).searchsorted(mass, "right") + 1]


class Sampler:
    """One choice's random stream and penalties."""

    def __init__(
        self,
        settings: Sampling,
        seed: int,
        bias: Mapping[int, float],
        prompt: Sequence[int] = (),
        piece: Callable[[int], bytes] = lambda token: b"",
        *,
        temperature_last: bool = False,
    ) -> None:
        self._temperature_last = temperature_last
        self._settings = settings
        self._temperature = 1.0 if settings.temperature is None else settings.temperature
        self._top_p = 1.0 if settings.top_p is None else settings.top_p
        self._typical_p = 1.0 if settings.typical_p is None else settings.typical_p
        self._random = random.Random(seed)
        self._penalties = Penalties(settings, bias, prompt, piece)
        self._tau = 5.0 if settings.mirostat_tau is None else settings.mirostat_tau
        self._mu = 2 * self._tau  # the most surprise, in bits, that mirostat allows

    def record(self, token: int) -> None:
        """Count a generated token towards the penalties."""
        self._penalties.output.append(token)

    def sample(
        self, logits: Floats, allowed: NDArray[np.bool_] | None = None, banned: Sequence[int] = ()
    ) -> int:
        """The logits are changed while it chooses, and then put back."""
        originals = self._penalties.apply(logits)
        if banned:
            tokens = np.array(banned, np.intp)
            originals.append((tokens, logits[tokens]))
            logits[tokens] += BAN
        try:
            if allowed is None:
                return self._narrow_and_choose(logits)
            tokens = np.flatnonzero(allowed)
            return int(tokens[self._narrow_and_choose(logits[tokens])])
        finally:
            for changed, values in reversed(originals):
                logits[changed] = values

    def _narrow_and_choose(self, scores: Floats) -> int:
        """With top-k, all but one pass can be over a few dozen scores."""
        settings = self._settings
        needs_all = settings.mirostat or (settings.top_n_sigma or 0) > 0
        one_pass = self._temperature < _GREEDY_BELOW
        if needs_all or one_pass or not 0 < (top_k := settings.top_k or 0) < len(scores):
            return self._choose(scores)
        tokens = _contenders(scores, top_k)
        return int(tokens[self._choose(scores[tokens])])

    def _choose(self, scores: Floats) -> int:
        settings, best = self._settings, int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise ModelFailure("The model gave no usable logits. Its weights may be damaged.")
        greedy = self._temperature < _GREEDY_BELOW
        if settings.mirostat:
            return best if greedy else self._mirostat((scores - scores[best]) / self._temperature)
        # Top-p and min-p alone are left to _draw, which needs no sort.
        truncates = self._typical_p < 1 or bool(settings.xtc_probability)
        if self._temperature_last and not greedy and (self._top_p < 1 or settings.min_p):
            truncates = True
        if self._top_p == 0 or (greedy and not truncates):
            return best
        if (sigmas := settings.top_n_sigma or 0) > 0:
            spread = float(scores[scores >= scores[best] + BAN / 100].std())
            scores = np.where(scores >= float(scores[best]) - sigmas * spread, scores, -np.inf)
        if 0 < (top_k := settings.top_k or 0) < len(scores):
            kept = np.sort(largest(scores, top_k))
        elif truncates:
            kept = np.arange(len(scores))
        else:
            return self._draw(scores - scores[best])
        if not truncates:
            return int(kept[self._draw(scores[kept] - scores[best])])
        kept = kept[self._truncate(scores[kept])]
        if greedy:
            return int(kept[0])
        return int(kept[self._pick(np.exp((scores[kept] - scores[kept[0]]) / self._temperature))])

    def _truncate(self, scores: Floats) -> NDArray[np.intp]:
        """What typical-p, top-p, min-p and XTC leave, likeliest first."""
        settings, probabilities = self._settings, _softmax(scores)
        kept = np.flatnonzero(probabilities)
        if self._typical_p < 1:
            surprise = -np.log(probabilities[kept])
            distance = np.abs(surprise - probabilities[kept] @ surprise)
            kept = _nucleus(kept[distance.argsort()], probabilities, self._typical_p)
        kept = _nucleus(
            kept[(-probabilities[kept]).argsort()],
            probabilities,
            self._top_p * probabilities[kept].sum(),
        )
        kept = kept[probabilities[kept] >= (settings.min_p or 0) * probabilities[kept[0]]]
        threshold = 0.1 if settings.xtc_threshold is None else settings.xtc_threshold
        if self._random.random() < (settings.xtc_probability or 0):
            likely = int((_softmax(scores[kept]) >= threshold).sum())
            kept = kept[max(likely - 1, 0) :]
        return np.asarray(kept)

    def _mirostat(self, gaps: Floats) -> int:
        """Cut the tail so that the text's surprise stays near tau."""
        probabilities = _softmax(gaps)
        if self._settings.mirostat == 2:
            count = int((probabilities >= 2.0 ** -max(self._mu, 0)).sum())
        else:
            top = gaps[largest(gaps, min(_ZIPF_TOKENS, len(gaps)))].astype(np.float64)
            steps = np.diff(np.log(np.arange(1, len(top) + 1)))
            with np.errstate(all="ignore"):
                slope = -np.diff(top) @ steps / (steps @ steps)
                scale = (slope - 1) / (1 - len(gaps) ** (1 - slope))
                k = (scale * np.exp2(self._mu)) ** (1 / slope)
            count = int(min(np.nan_to_num(k, nan=1), len(gaps)))
        kept = largest(gaps, max(count, 1))
        index = self._pick(probabilities[kept])
        surprise = float(np.log2(probabilities[kept].sum() / probabilities[kept[index]]))
        eta = 0.1 if self._settings.mirostat_eta is None else self._settings.mirostat_eta
        self._mu -= eta * (surprise - self._tau)
        return int(kept[index])

    def _draw(self, gaps: Floats) -> int:
        """Sample an index, given each one's distance below the best score."""
        gaps *= 1 / self._temperature
        weights = np.exp(gaps, out=gaps)
        nucleus = self._top_p * float(weights.sum()) if self._top_p < 1 else None
        if self._settings.min_p:
            weights *= weights >= self._settings.min_p  # numpy masks fastest by multiplying
        while True:
            index = self._pick(weights)
            if nucleus is None:
                return index
            # Top-p by rejection. The token is in the nucleus if the likelier ones do not fill it.
            # If they do, draw again among those alone. np.where would take twice as long or more.
            likelier = weights * (weights > weights[index])
            if float(likelier.sum()) < nucleus:
                return index
            weights = likelier

    def _pick(self, weights: Floats) -> int:
        """A block by its total, then an index within it: far cheaper than one long running sum."""
        if len(weights) <= _BLOCK:
            self._random.random()  # the draw of its block, so that a seed's later draws stay put
            return self._weighted_index(weights)
        start = _BLOCK * self._weighted_index(
            np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        )
        return start + self._weighted_index(weights[start : start + _BLOCK])

    def _weighted_index(self, weights: Floats) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted((1 - self._random.random()) * totals[-1]))
