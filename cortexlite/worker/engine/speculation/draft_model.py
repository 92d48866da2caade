"""A small model as a predictor. Each of its slots holds the end of one sequence's text."""

from dataclasses import dataclass, field, replace

import numpy as np

from cortexlite.worker.engine.kv.keys import Keys, common_length
from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.speculation.drafter import Decoded
from cortexlite.worker.llama.context import Context, Floats, Run, State

VISIBLE = 2048  # tokens. It sees only the end of a longer text.
CELLS = 2 * VISIBLE  # for all its slots
_PREFILL_COST = 0.1  # of a token, where decoding one costs 1
_SHORT_RUN = 32  # tokens. A longer run is prefilled in a batch of its own.


@dataclass
class _Slot:
    tokens: Keys = field(default_factory=lambda: np.empty(0, np.int64))
    # A recurrent model's state after its first `saved_length` tokens, from before it guessed.
    saved: State | None = None
    saved_length: int = 0


class DraftModel:
    longest = 12

    def __init__(
        self, context: Context, vocabulary: int, cost: float, *, visible: int, recurrent: bool
    ) -> None:
        """`vocabulary` is how many tokens both models have."""
        self.cost = cost
        self._context = context
        self._vocabulary = vocabulary
        self._room = visible - self.longest
        self._recurrent = recurrent
        self._slots = [_Slot() for _ in range(context.slots)]
        self._guessing: dict[int, int] = {}  # from the id of a sequence to its slot

    def observe(self, batch: list[Decoded], *, suspended: bool) -> None:
        """It needs nothing of the large model's."""

    def ready(self, sequences: list[Sequence]) -> list[Sequence]:
        chosen, cells = [], self._context.cells
        for sequence in sequences if self._room >= 2 else ():
            text = self._text(sequence)
            uncached = len(text) - max(self._reusable(slot, text) for slot in self._slots)
            # A short reply could not repay the prefill of a long prompt.
            repays = uncached * _PREFILL_COST * self.cost <= 2 + len(sequence.output) / 8
            if repays and len(text) + self.longest <= cells:
                chosen.append(sequence)
                cells -= len(text) + self.longest
        return chosen

    def begin(self, sequences: list[Sequence]) -> Floats:
        texts = self._assign_slots(sequences)
        for number, text in texts.items():
            self._go_back(number, self._reusable(self._slots[number], text))
        needed = sum(len(text) + self.longest for text in texts.values())
        others = [number for number in range(len(self._slots)) if number not in texts]
        while (
            others
            and needed + sum(len(self._slots[n].tokens) for n in others) > self._context.cells
        ):
            self._go_back(others.pop(), 0)
        for number, text in texts.items():
            self._fork_if_longer(number, text)
            if len(missing := text[len(self._slots[number].tokens) : -1]) > _SHORT_RUN:
                self._decode({number: missing.tolist()}, outputs=0)
        logits = self._decode(
            {n: text[len(self._slots[n].tokens) :].tolist() for n, text in texts.items()}
        )
        if self._recurrent:
            for number, text in texts.items():
                slot = self._slots[number]
                slot.saved, slot.saved_length = self._context.save(number, partial=True), len(text)
        return logits

    def follow(self, guesses: dict[Sequence, int]) -> Floats:
        return self._decode({self._guessing[id(s)]: [token] for s, token in guesses.items()})

    def clear(self) -> None:
        for number in range(len(self._slots)):
            self._go_back(number, 0)

    def _text(self, sequence: Sequence) -> Keys:
        """The visible part moves on by half the room at a time, so that most calls reuse it."""
        half = self._room // 2
        first = max(0, len(sequence) - half) // half * half
        text = np.array(sequence.tokens(first, len(sequence)), np.int64)
        text[text >= self._vocabulary] = 0
        return text

    def _reusable(self, slot: _Slot, text: Keys) -> int:
        """How many of a text's tokens a slot can supply. The last is decoded for its logits."""
        common = common_length(text[:-1], slot.tokens)
        if not self._recurrent or common == len(slot.tokens):
            return common
        return slot.saved_length if slot.saved is not None and slot.saved_length <= common else 0

    def _assign_slots(self, sequences: list[Sequence]) -> dict[int, Keys]:
        """Each sequence's slot and text. The longest matches choose first."""
        texts = [self._text(sequence) for sequence in sequences]
        matches = [
            (-self._reusable(slot, text), len(slot.tokens), number, index)
            for index, text in enumerate(texts)
            for number, slot in enumerate(self._slots)
        ]
        numbers: dict[int, int] = {}
        for *_, number, index in sorted(matches):
            if index not in numbers and number not in numbers.values():
                numbers[index] = number
        self._guessing = {id(sequence): numbers[index] for index, sequence in enumerate(sequences)}
        return {numbers[index]: text for index, text in enumerate(texts)}

    def _fork_if_longer(self, number: int, text: Keys) -> None:
        """The choices of one prompt, and chats with one system prompt, read that only once."""
        lengths = [self._reusable(slot, text) for slot in self._slots]
        if max(lengths) > lengths[number] + _SHORT_RUN:
            source = lengths.index(max(lengths))
            self._go_back(number, 0)
            self._context.fork(source, number)
            self._slots[number] = replace(self._slots[source])
            self._go_back(number, lengths[source])

    def _go_back(self, number: int, length: int) -> None:
        slot = self._slots[number]
        if length == len(slot.tokens):
            return
        if self._recurrent and length:
            assert slot.saved is not None
            if not self._context.restore(number, slot.saved, partial=True):
                length = 0
        self._context.truncate(number, length)
        slot.tokens = slot.tokens[:length]
        if not length:
            slot.saved = None

    def _decode(self, tokens: dict[int, list[int]], outputs: int = 1) -> Floats:
        runs = [Run(n, len(self._slots[n].tokens), new, outputs) for n, new in tokens.items()]
        logits = self._context.decode(runs)
        for number, new in tokens.items():
            self._slots[number].tokens = np.append(self._slots[number].tokens, new)
        return logits[:, : self._vocabulary]
