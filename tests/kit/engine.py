"""The real engine on a stand-in for llama.cpp's context, whose right replies are known."""

from itertools import count

import numpy as np
import pytest

from cortexlite.ipc.jobs import Sampling
from cortexlite.worker.engine.kv.checkpoints import CheckpointStore
from cortexlite.worker.engine.kv.keys import keys_of
from cortexlite.worker.engine.sampling.sampler import Sampler
from cortexlite.worker.engine.sequence import (
    PromptScoring,
    PromptTokens,
    SamplingState,
    Sequence,
)
from cortexlite.worker.engine.step import Engine
from cortexlite.worker.engine.step_budget import StepBudget, StepCost
from cortexlite.worker.llama.context import CacheFull, Run


def following(history, adapter=None):
    """The stand-in model: mostly a cycle, which drafts can guess, and a twist that they cannot.

    An adapter is a number here, and changes where the twists fall.
    """
    twist = hash((adapter or 0, *history)) % 11 == 0
    return (history[-1] + (2 if twist else 1)) % 4


def expected_reply(sequence):
    history = sequence.prompt.tokens.tolist()
    for _ in range(sequence.sampling.max_tokens):
        history.append(following(history, sequence.adapter))
    return history[len(sequence.prompt) :]


class Cells:
    """Keeps llama.cpp's rules for a unified cache, and computes from what each slot holds."""

    skips_idle_cells = True
    max_outputs = 128

    def __init__(self, cells, policy, real_cells=None):
        self.cells, self.policy, self._real_cells = cells, policy, real_cells or cells
        self.slots = [[] for _ in range(policy.slots)]
        self.states = [[] for _ in range(policy.slots)]  # the tokens that each has summed up
        self.decoded = self.restored = 0
        self.adapter = None
        self.adapters = [None] * policy.slots  # under which each slot's cells were computed
        self._ids = count()

    @property
    def used(self):
        return len({cell for slot in self.slots for cell in slot})

    def decode(self, runs):
        rows, needed = [], self.used + sum(len(run.tokens) for run in runs)
        assert needed <= self.cells
        if needed > self._real_cells:
            raise CacheFull
        for slot, position, tokens, outputs in runs:
            held = self.slots[slot]
            assert position == len(held)
            assert not held or self.adapters[slot] == self.adapter
            self.adapters[slot] = self.adapter
            if self.policy.recurrent:
                assert self.states[slot] == [token for _, token in held]
            self.states[slot] = self.states[slot] + tokens
            held += [(next(self._ids), token) for token in tokens]
            history = [token for _, token in held]
            ends = range(len(held) - outputs, len(held))
            rows += [following(history[: end + 1], self.adapter) for end in ends]
            self.decoded += len(tokens)
        return np.eye(4, dtype=np.float32)[rows]

    def decode_media(self, slot, position, rows):
        """Each row stands for the token that it holds."""
        first = position + int(rows.origin[0, 0])
        self.decode([Run(slot, first, rows.embeddings[:, 0].astype(int).tolist(), 0)])

    def wait(self):
        pass

    def use(self, adapter):
        self.adapter = adapter

    def fork(self, source, target):
        assert not self.slots[target]
        self.slots[target], self.states[target] = self.slots[source][:], self.states[source]
        self.adapters[target] = self.adapters[source]

    def truncate(self, slot, length):
        del self.slots[slot][length:]
        if not length:
            self.states[slot] = []

    def state_size(self, slot):
        return len(self.slots[slot])

    def save(self, slot, *, partial, on_card=False, into=None):
        tokens = self.states[slot] if partial else [token for _, token in self.slots[slot]]
        return np.array([self.adapters[slot] or 0, *tokens], np.uint8)

    def restore(self, slot, state, *, partial, on_card=False):
        adapter, *tokens = state.tolist()
        if partial:  # it must be the state of the cells that stay
            assert tokens == [token for _, token in self.slots[slot][: len(tokens)]]
        elif self.used + len(tokens) > self._real_cells:
            return False
        else:
            self.slots[slot] = [(next(self._ids), token) for token in tokens]
            self.restored += 1
        self.states[slot], self.adapters[slot] = tokens, adapter or None
        return True

    def first_position(self, slot):
        return 0


class Listener:
    def __init__(self):
        self.tokens, self.endings, self.scores, self.cached_tokens = [], 0, None, None

    def scored(self, scores):
        self.scores = scores

    def push(self, token, score):
        self.tokens.append(token)

    def started(self, cached_tokens, prefill_seconds):
        assert not self.tokens
        assert self.cached_tokens is None
        self.cached_tokens = cached_tokens

    def finish(self, ending):
        self.endings += 1


def start(cells, policy, chunk=16, budget=10**6, real_cells=None, disk=None):
    memory = Cells(cells, policy, real_cells)
    step_budget = StepBudget(chunk, chunk // 2, cost=StepCost(batching=0.2, row=0.05))
    checkpoint_store = CheckpointStore(
        budget, needs_checkpoints=policy.needs_checkpoints, disk=disk
    )
    return memory, Engine(
        memory,
        policy,
        step_budget,
        checkpoint_store,
        speculate=True,
        fail=lambda job, e: pytest.fail(repr(e)),
    )


def job(number, prompts, n, max_tokens, scoring=False, adapter=None):
    def prompt_of(ids):
        tokens = np.array(ids, np.int32)
        keys = keys_of(tokens, namespace=adapter and str(adapter))
        return PromptTokens(tokens, keys, turn_start=max(len(ids) - 3, 0) if number % 2 else None)

    return [
        Sequence(
            job=number,
            prompt=prompt,
            sampling=SamplingState(
                sampler=Sampler(Sampling(temperature=0), 0, {}),
                max_tokens=max_tokens,
                logprobs=0 if scoring else None,
            ),
            reader=Listener(),
            adapter=adapter,
            scoring=PromptScoring(0) if scoring and choice == 0 else None,
        )
        for prompt in map(prompt_of, prompts)
        for choice in range(n)
    ]


def busy(engine):
    stats = engine.stats()
    return stats.running or stats.waiting


def finish(engine, sequences):
    """Run until all is done, and check these sequences' replies."""
    engine.add(sequences)
    while busy(engine):
        engine.step()
    for sequence in sequences:
        assert sequence.reader.tokens == expected_reply(sequence)
    return sequences[0]
