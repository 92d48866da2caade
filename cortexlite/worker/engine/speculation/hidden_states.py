"""The model's latest hidden states, each filed under a hash of all the tokens up to its own.

So they need not follow the KV cache's slots. A fork, a cached or restored prefix and a preempted
sequence all find the states that another sequence left, and no adapter finds another's.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import accumulate, islice
from weakref import WeakKeyDictionary

import numpy as np

from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.llama.context import Floats


class HiddenStates:
    def __init__(self, capacity: int) -> None:
        """Half of it is for prompts, so that a long reply does not push out its own prompt."""
        self._capacity = capacity // 2
        self._of_prompts: OrderedDict[int, Floats] = OrderedDict()
        self._of_replies: OrderedDict[int, Floats] = OrderedDict()
        self._hashes: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()

    def add(self, sequence: Sequence, start: int, rows: Floats, draft: Iterable[int] = ()) -> None:
        """File the states of the cells from `start` on, which may run on into a draft."""
        known = self._hashes_of(sequence)
        hashes = [*known[start : start + len(rows)], *_chained(known[-1], draft)]
        for cell, (name, row) in enumerate(zip(hashes, rows, strict=True), start):
            states = self._of_prompts if cell < len(sequence.prompt) else self._of_replies
            states[name] = row.copy()
            states.move_to_end(name)
            if len(states) > self._capacity:
                states.popitem(last=False)

    def get(self, sequence: Sequence, cell: int) -> Floats | None:
        name = self._hashes_of(sequence)[cell]
        return self._of_prompts.get(name, self._of_replies.get(name))

    def _hashes_of(self, sequence: Sequence) -> list[int]:
        hashes = self._hashes.setdefault(sequence, [])
        if len(hashes) < len(sequence):
            keys = np.asarray(sequence.keys_between(len(hashes), len(sequence))).tolist()
            hashes += _chained(hashes[-1] if hashes else 0, keys)
        return hashes


def _chained(before: int, keys: Iterable[int]) -> Iterable[int]:
    return islice(accumulate(keys, lambda *pair: hash(pair), initial=before), 1, None)
