"""What verifying a draft costs. On a CPU with our kernels it is learnt from the steps that run."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from cortexlite.worker.engine.step_budget import StepCost

_SPANS = list(pairwise((1, 2, 4, 8, 16, math.inf)))  # a row costs the same within each of these
_CHEAPEST_ROW, _DEAREST_ROW = 0.01, 0.8
_LEARNING_RATE = 0.15
_SHORTEST_SECONDS = 0.003  # a quicker step goes mostly on overheads, and says little about rows
_LARGEST_ERROR = 0.3  # in the logarithm of a ratio of times. More is taken for another program.


class TimedCost:
    """What a step of so many rows costs, where one row costs 1.

    A step's time drifts with the length of the text and with the machine's load. So only the ratio
    between two consecutive steps of the same sequences counts, when their rows differ.
    """

    def __init__(self, expected: StepCost) -> None:
        self._row_costs = [expected.batching + expected.row] + [expected.row] * (len(_SPANS) - 1)
        self._last: tuple[object, int, float] | None = None

    def of(self, rows: int) -> float:
        return 1 + sum(self._parts(rows))

    def observe(self, batch: object, rows: int, seconds: float) -> None:
        """Take a step's time. `batch` is equal for steps of the same sequences."""
        last, self._last = self._last, (batch, rows, seconds)
        if last is None:
            return
        last_batch, last_rows, last_seconds = last
        if (
            last_batch != batch
            or last_rows == rows
            or min(seconds, last_seconds) < _SHORTEST_SECONDS
        ):
            return
        cost, last_cost = self.of(rows), self.of(last_rows)
        error = math.log(seconds / last_seconds * last_cost / cost)
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        # A normalised gradient step, in the logarithm of each span's cost.
        parts = zip(self._parts(rows), self._parts(last_rows), strict=True)
        slopes = [part / cost - last_part / last_cost for part, last_part in parts]
        step = _LEARNING_RATE * error / (sum(slope**2 for slope in slopes) + 0.01)
        self._row_costs = [
            min(max(row_cost * math.exp(step * slope), _CHEAPEST_ROW), _DEAREST_ROW)
            for row_cost, slope in zip(self._row_costs, slopes, strict=True)
        ]

    def _parts(self, rows: int) -> list[float]:
        spans = zip(self._row_costs, _SPANS, strict=True)
        return [
            cost * (min(rows, end) - start) if rows > start else 0 for cost, (start, end) in spans
        ]


class DraftCost(NamedTuple):
    """What one sequence's draft costs if all in its batch draft alike. A plain step costs 1."""

    step: Callable[[int], float]  # from a step's rows to its cost
    sequences: int = 1
    known: int = 1  # its rows before the draft: more than one after forced or undone tokens
    undo: float | None = None  # to copy its state, if the model is recurrent

    def by_length(self, chances: Iterable[float]) -> Iterator[float]:
        """The step's cost with each length of draft, from 1 up.

        Each of `chances` is that of the whole draft being right, up to that token.
        """
        plain = self.step(self.sequences)
        anyway = self.step(self.sequences * self.known) - plain
        replayed, last_chance = 0.0, 1.0
        for rows, chance in enumerate(chances, self.known + 1):
            with_draft = self.step(self.sequences * rows)
            cost = with_draft - anyway
            if self.undo is not None:
                # A rejection restores the state, and the rows before it are decoded again.
                replayed += (last_chance - chance) * (rows - 1)
                last_chance = chance
                cost += self.sequences * self.undo * (2 - chance)
                cost += replayed * (with_draft - plain) / (rows - 1)
                if self.sequences > 1:  # its next run is longer than the others, so goes apart
                    cost += self.sequences * (1 - chance)
            yield cost / plain

    def of(self, chances: Iterable[float]) -> float:
        return [1.0, *self.by_length(chances)][-1]
