"""A model's own multi-token-prediction head as a predictor.

The head is one more layer, with a KV cache of its own. Each of its cells is made of a token and the
model's hidden state for the token before. It reads those only when it is about to guess, and only
the latest, so a prompt costs it little. A token whose state is missing, as after an image, is left
out.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.speculation.drafter import MOST_DRAFTING, Decoded
from cortexlite.worker.engine.speculation.hidden_states import HiddenStates
from cortexlite.worker.llama.context import Context, ContextShape, Floats, Run

LOOK_BACK = 512  # tokens that it reads when it starts on a sequence
KEPT_STATES = 2 * MOST_DRAFTING * LOOK_BACK
_SLOT_CELLS = 2048  # a slot that is full starts again from the latest tokens
_READ_FOR_EACH_TOKEN = 32  # it reads no more than this for each token that the reply may yet have
SHAPE = ContextShape(
    MOST_DRAFTING * _SLOT_CELLS, MOST_DRAFTING, micro_batch=128, outputs=MOST_DRAFTING, head=True
)


@dataclass
class _Reading:
    """How far the head is in one sequence."""

    slot: int
    tokens: int = 0  # of the sequence, read or passed over
    cells: int = 0  # in the slot, without its guesses
    guesses: int = 0
    hidden: Floats | None = None  # the head's own state, which its next guess starts from


class Head:
    longest = 8

    def __init__(
        self, context: Context, target: Context, cost: float, *, reads_prompts: bool
    ) -> None:
        self.cost = cost
        self._context = context
        self._target = target
        self._reads_prompts = reads_prompts
        self._states = HiddenStates(KEPT_STATES)
        self._readings: WeakKeyDictionary[Sequence, _Reading] = WeakKeyDictionary()
        context.keep_hidden(every_row=False)
        target.keep_hidden(every_row=reads_prompts)

    def observe(self, batch: list[Decoded], *, suspended: bool) -> None:
        decoding = [
            sequence for sequence, start, run in batch if start + len(run.tokens) >= len(sequence)
        ]
        if len(decoding) <= MOST_DRAFTING:
            self._file_states(batch)
        # The model's last layer skips most of its work for a row whose state nobody wants.
        self._target.keep_hidden(every_row=self._reads_prompts and not suspended)

    def ready(self, sequences: list[Sequence]) -> list[Sequence]:
        return [
            sequence
            for sequence in sequences
            if self._states.get(sequence, len(sequence) - 2) is not None
            and len(self._unread(sequence)) <= _READ_FOR_EACH_TOKEN * sequence.tokens_left
        ]

    def begin(self, sequences: list[Sequence]) -> Floats:
        earlier, earlier_rows, last, last_rows = [], [], [], []
        for sequence in sequences:
            reading = self._reading_of(sequence, sparing=sequences)
            self._context.truncate(reading.slot, reading.cells)
            tokens, states = self._pairs(sequence)
            earlier.append(Run(reading.slot, reading.cells, tokens[:-1], outputs=0))
            earlier_rows += states[:-1]
            reading.tokens, reading.guesses = len(sequence), 0
            reading.cells += len(tokens)
            last.append(Run(reading.slot, reading.cells - 1, tokens[-1:], outputs=1))
            last_rows.append(states[-1])
        # These go first. Some heads give the right hidden states only if every row is an output.
        if earlier_rows:
            self._context.decode(earlier, np.array(earlier_rows))
        return self._decode(sequences, last, last_rows)

    def follow(self, guesses: dict[Sequence, int]) -> Floats:
        runs, rows = [], []
        for sequence, token in guesses.items():
            reading = self._readings[sequence]
            assert reading.hidden is not None
            runs.append(Run(reading.slot, reading.cells + reading.guesses, [token], outputs=1))
            rows.append(reading.hidden)
            reading.guesses += 1
        return self._decode(list(guesses), runs, rows)

    def clear(self) -> None:
        self._readings.clear()
        for slot in range(SHAPE.slots):
            self._context.truncate(slot, 0)

    def _file_states(self, batch: list[Decoded]) -> None:
        if all(start + len(run.tokens) <= len(s) - LOOK_BACK for s, start, run in batch):
            return  # without waiting for a card to finish the batch
        states = self._target.hidden([run for _, _, run in batch])
        for (sequence, start, run), rows in zip(batch, states, strict=True):
            end = start + len(run.tokens)
            first = max(end - len(rows), len(sequence) - LOOK_BACK)
            if first < end:
                draft = run.tokens[len(sequence) - start :]
                self._states.add(sequence, first, rows[first - end :], draft)

    def _unread(self, sequence: Sequence) -> range:
        """The tokens to read, but for the very first, which has no state before it."""
        reading = self._readings.get(sequence)
        first = max(reading.tokens if reading else 0, len(sequence) - LOOK_BACK + 1, 1)
        if not self._reads_prompts:
            first = max(first, len(sequence.prompt))
        return range(min(first, len(sequence) - 1), len(sequence))

    def _pairs(self, sequence: Sequence) -> tuple[list[int], list[Floats]]:
        """The unread tokens, and the state before each."""
        tokens, states, unread = [], [], self._unread(sequence)
        if not self._readings[sequence].cells:  # attention leans on the first token, however far
            tokens.append(sequence.tokens(0, 1)[0])
            states.append(np.zeros(self._target.hidden_width, np.float32))
        for cell, token in zip(unread, sequence.tokens(unread.start, unread.stop), strict=True):
            if (state := self._states.get(sequence, cell - 1)) is not None:
                tokens.append(token)
                states.append(state)
        return tokens, states

    def _reading_of(self, sequence: Sequence, sparing: list[Sequence]) -> _Reading:
        """With room in its slot. A new one may take the slot of a sequence that is not spared."""
        reading = self._readings.get(sequence)
        if reading is None:
            if len(self._readings) == SHAPE.slots:
                others = [other for other in self._readings if other not in sparing]
                del self._readings[max(others, key=lambda other: other.ending is not None)]
            taken = {other.slot for other in self._readings.values()}
            reading = _Reading(next(slot for slot in range(SHAPE.slots) if slot not in taken))
        elif reading.cells + len(self._unread(sequence)) + self.longest > _SLOT_CELLS:
            reading = _Reading(reading.slot)
        self._readings[sequence] = reading
        return reading

    def _decode(self, sequences: list[Sequence], runs: list[Run], rows: list[Floats]) -> Floats:
        logits = self._context.decode(runs, np.array(rows))
        for sequence, states in zip(sequences, self._context.hidden(runs), strict=True):
            self._readings[sequence].hidden = states[0].copy()
        return logits
