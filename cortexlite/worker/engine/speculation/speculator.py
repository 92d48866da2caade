"""Chooses each sequence's draft: from prompt lookup, from a predictor, or none."""

from weakref import WeakKeyDictionary

from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.speculation.costs import DraftCost, TimedCost
from cortexlite.worker.engine.speculation.drafter import Decoded, Drafter, Predictor, Request
from cortexlite.worker.engine.speculation.prompt_lookup import PromptLookup
from cortexlite.worker.engine.step_budget import StepBudget

_MOST_REPLAYED = 8  # rows. A recurrent sequence that is further behind catches up before it drafts.


class Speculator:
    def __init__(self, budget: StepBudget, predictor: Predictor | None, *, recurrent: bool) -> None:
        self._timed = TimedCost(budget.cost) if budget.batch_invariant else None
        self._step_cost = (self._timed or budget.cost).of
        self._undo_cost = budget.cost.undo if recurrent else None
        self._recurrent = recurrent
        self._drafter = (
            Drafter(predictor, may_suspend=budget.batch_invariant) if predictor else None
        )
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()

    def observe(self, batch: list[Decoded]) -> None:
        """Take note of a batch of text, right after it is decoded."""
        if self._drafter:
            self._drafter.observe(batch)

    def time_step(self, batch: list[Decoded], seconds: float) -> None:
        lengths = [len(run.tokens) for _, _, run in batch]
        one_pass = not self._recurrent or len(set(lengths)) == 1
        if self._timed and one_pass:
            self._timed.observe([id(sequence) for sequence, _, _ in batch], sum(lengths), seconds)

    def drafts(self, known: dict[Sequence, int], limit: int) -> dict[Sequence, list[int]]:
        """At most `limit` tokens for each sequence. `known` has the rows that it runs anyway."""
        drafts: dict[Sequence, list[int]] = {}
        requests: dict[Sequence, Request] = {}
        for sequence, rows in known.items():
            if self._recurrent and rows > _MOST_REPLAYED:
                drafts[sequence] = []
                continue
            cost = DraftCost(self._step_cost, len(known), rows, self._undo_cost)
            most = min(limit, sequence.tokens_left - 1)
            speedup_to_beat = self._drafter.speedup(sequence) if self._drafter else 1
            drafts[sequence] = self._lookup(sequence).propose(cost, most, speedup_to_beat)
            if not drafts[sequence]:
                requests[sequence] = Request(cost, most)
        if self._drafter:
            drafts |= self._drafter.propose(requests)
        for sequence, draft in drafts.items():
            if draft and sequence.sampling.grammar:
                drafts[sequence] = sequence.sampling.grammar.valid(draft)
        return _evened(drafts, known) if self._recurrent else drafts

    def _lookup(self, sequence: Sequence) -> PromptLookup:
        """The sequence's lookup table, built on first use and brought up to its latest token."""
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = PromptLookup(sequence.prompt.tokens.tolist(), sequence.sampling.prediction)
            self._lookups[sequence] = lookup
        for token in sequence.output[lookup.generated :]:
            lookup.extend(token)
        return lookup


def _evened(
    drafts: dict[Sequence, list[int]], known: dict[Sequence, int]
) -> dict[Sequence, list[int]]:
    """Cut drafts to the shortest run, but for those that are long enough to repay a pass.

    For a recurrent model, llama.cpp passes over the weights once for each length of run.
    """
    even = max(min(known[s] + len(draft) for s, draft in drafts.items()), *known.values())
    return {
        sequence: draft
        if known[sequence] + len(draft) > even + 2 * len(drafts)
        else draft[: even - known[sequence]]
        for sequence, draft in drafts.items()
    }
