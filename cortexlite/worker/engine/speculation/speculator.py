"""Chooses each sequence's draft: from prompt lookup, from the draft model, or none."""

from weakref import WeakKeyDictionary

from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.speculation.draft_model import DraftModel
from cortexlite.worker.engine.speculation.prompt_lookup import PromptLookup
from cortexlite.worker.engine.step_budget import StepCost


class Speculator:
    def __init__(self, cost: StepCost, draft_model: DraftModel | None = None) -> None:
        self._cost = cost
        self._draft_model = draft_model
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()

    def draft(self, sequence: Sequence, batch_size: int, limit: int) -> list[int]:
        """At most `limit` tokens. The draft model serves only a sequence that decodes alone."""
        model = self._draft_model if batch_size == 1 else None
        speedup_to_beat = model.speedup(sequence) if model else 1
        draft = self._lookup(sequence).propose(self._cost, batch_size, limit, speedup_to_beat)
        if model and not draft:
            draft = model.propose(sequence, self._cost, limit)
        grammar = sequence.sampling.grammar
        return grammar.valid(draft) if draft and grammar else draft

    def _lookup(self, sequence: Sequence) -> PromptLookup:
        """The sequence's lookup table, built on first use and brought up to its latest token."""
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = PromptLookup(sequence.prompt.tokens.tolist(), sequence.sampling.prediction)
            self._lookups[sequence] = lookup
        for token in sequence.output[lookup.generated :]:
            lookup.extend(token)
        return lookup
