"""The scheduler and the KV books over random arrivals, forks, cancellations and pressure."""

from itertools import count
from random import Random

import numpy as np
import pytest

from cortexlite.ipc.jobs import Sampling
from cortexlite.worker.engine.kv.cache import CachePolicy
from cortexlite.worker.engine.kv.checkpoints import CheckpointStore
from cortexlite.worker.engine.sampling.sampler import Sampler
from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.step import Engine
from cortexlite.worker.engine.step_budget import GPU, StepBudget
from cortexlite.worker.llama.context import CacheFull


def following(history):
    """The stand-in model: mostly a cycle, which drafts can guess, and a twist that they cannot."""
    return (history[-1] + 1 + (hash(tuple(history)) % 11 == 0)) % 4


class Cells:
    """Keeps llama.cpp's rules for a unified cache, and computes from what each slot holds."""

    skips_idle_cells = True

    def __init__(self, cells, policy, real_cells=None):
        self.cells, self.policy, self._real_cells = cells, policy, real_cells or cells
        self.slots = [[] for _ in range(policy.slots)]
        self.states = [[] for _ in range(policy.slots)]  # the tokens that each has summed up
        self.decoded = self.restored = 0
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
            assert self.policy.divisible or self.states[slot] == [token for _, token in held]
            self.states[slot] = self.states[slot] + tokens
            held += [(next(self._ids), token) for token in tokens]
            history = [token for _, token in held]
            rows += [following(history[: end + 1]) for end in range(len(held) - outputs, len(held))]
            self.decoded += len(tokens)
        return np.eye(4, dtype=np.float32)[rows]

    def use(self, adapter):
        assert adapter is None

    def fork(self, source, target):
        assert not self.slots[target]
        self.slots[target], self.states[target] = self.slots[source][:], self.states[source]

    def truncate(self, slot, length):
        del self.slots[slot][length:]
        if not length:
            self.states[slot] = []

    def save(self, slot, *, partial, limit=10**9):
        tokens = self.states[slot] if partial else [token for _, token in self.slots[slot]]
        return np.array(tokens, np.uint8) if len(tokens) <= limit else None

    def restore(self, slot, state, *, partial):
        if not partial:
            if self.used + len(state) > self._real_cells:
                return False
            self.slots[slot] = [(next(self._ids), token) for token in state.tolist()]
            self.restored += 1
        self.states[slot] = state.tolist()
        return True

    def first_position(self, slot):
        return 0


class Listener:
    def __init__(self):
        self.tokens, self.endings, self.scores = [], 0, None

    def scored(self, scores):
        self.scores = scores

    def push(self, token, score):
        self.tokens.append(token)

    def started(self, cached_tokens, prefill_seconds):
        assert not self.tokens

    def finish(self, ending):
        self.endings += 1


def engine(cells, policy, chunk=16, budget=10**6, real_cells=None):
    memory = Cells(cells, policy, real_cells)
    step_budget = StepBudget(chunk, chunk // 2, pack=0, cost=GPU.cost)
    checkpoint_store = CheckpointStore(budget, divisible=policy.divisible)
    return memory, Engine(
        memory,
        policy,
        step_budget,
        checkpoint_store,
        speculate=True,
        fail=lambda job, e: pytest.fail(repr(e)),
    )


def job(number, prompts, n, max_tokens, scoring=False):
    return [
        Sequence(
            job=number,
            prompt=tokens,
            max_tokens=max_tokens,
            sampler=Sampler(Sampling(temperature=0), 0, {}),
            reader=Listener(),
            logprobs=0 if scoring else None,
            scoring=scoring and choice == 0,
            turn=max(len(tokens) - 3, 0) * (number % 2),
        )
        for tokens in (np.array(prompt, np.int32) for prompt in prompts)
        for choice in range(n)
    ]


def busy(generator):
    stats = generator.stats()
    return stats.running or stats.waiting


def finish(generator, sequences):
    """Run until all is done, and check these sequences' replies."""
    generator.add(sequences)
    while busy(generator):
        generator.step()
    for sequence in sequences:
        history = sequence.prompt.tolist()
        for _ in range(sequence.max_tokens):
            history.append(following(history))
        assert sequence.reader.tokens == history[len(sequence.prompt) :]
    return sequences[0]


@pytest.mark.parametrize("divisible", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_gets_its_own_reply_and_nothing_leaks(seed, divisible):
    random = Random(seed)
    cells = random.choice([48, 100, 400])
    memory, generator = engine(
        cells,
        CachePolicy(random.choice([1, 2, 8, 16]), divisible),
        budget=random.choice([0, 100, 10**6]),
    )
    stems = [random.choices(range(4), k=40) for _ in range(3)]
    jobs = {}

    def step():
        generator.step()
        assert generator.stats().cells_used == memory.used

    for number in range(12):
        prompts = [
            random.choice(stems)[: random.randrange(40)] + random.choices(range(4), k=3)
            for _ in range(random.randint(1, 3))
        ]
        room = min(cells - max(map(len, prompts)), 60)
        jobs[number] = job(
            number, prompts, random.randint(1, 4), random.randint(0, room), random.random() < 0.2
        )
        generator.add(jobs[number])
        for _ in range(random.randrange(8)):
            step()
        if random.random() < 0.2:
            generator.cancel(cancelled := random.choice(list(jobs)))
            del jobs[cancelled]
    for _ in range(20_000):
        if not busy(generator):
            break
        step()
    for sequence in (sequence for sequences in jobs.values() for sequence in sequences):
        history = sequence.prompt.tolist()
        for _ in range(sequence.max_tokens):
            history.append(following(history))
        assert sequence.reader.tokens == history[len(sequence.prompt) :]
        assert sequence.reader.endings == 1
        assert (
            sequence.reader.scores is None
            or len(sequence.reader.scores) == len(sequence.prompt) - 1
        )
    # With nothing leaked, evicting all leaves no cell, and one sequence can fill every one.
    generator.close()
    assert (memory.used, len(generator._cache._free)) == (0, memory.policy.slots)
    generator.add(last := job(99, [[3] * (cells - 1)], 1, 1))
    for _ in range(cells):
        step()
    assert (last[0].reader.tokens, memory.used) == ([following([3] * (cells - 1))], cells - 1)


def test_a_prompt_is_decoded_once_for_all_its_choices_and_for_later_waves():
    memory, generator = engine(4000, CachePolicy(8))
    generator.add(job(0, [[0, 2] * 100], 40, 1))
    while busy(generator):
        generator.step()
    assert memory.decoded == 199 + 40


def test_a_large_request_does_not_shut_out_the_next():
    _, generator = engine(4000, CachePolicy(16))
    generator.add(job(0, [[1]], 128, 50))
    generator.step()
    generator.add(small := job(1, [[2]], 1, 1))
    generator.step()
    assert small[0].done


def test_a_request_that_wants_every_cell_leaves_some_for_the_next():
    _, generator = engine(4000, CachePolicy(64), chunk=4000)
    generator.add(job(0, [Random(n).choices(range(4), k=180) for n in range(50)], 1, 50))
    generator.step()
    generator.add(small := job(1, [[2] * 200], 1, 1))
    generator.step()
    assert small[0].done


def test_a_stream_advances_in_every_step_while_a_long_prompt_is_read():
    memory, generator = engine(4000, CachePolicy(8))
    generator.add(stream := job(0, [[1]], 1, 2000))
    generator.step()
    generator.add(long := job(1, [[0, 2] * 200], 1, 1))
    while not long[0].done:
        before = len(stream[0].output), memory.decoded
        generator.step()
        assert len(stream[0].output) > before[0]
        assert memory.decoded - before[1] < 50


def test_a_prompt_that_is_paused_while_being_scored_gets_each_score_once():
    _, generator = engine(400, CachePolicy(8))
    generator.add(job(0, [[1]], 4, 390))
    generator.step()
    generator.add(scored := job(1, [[0, 2] * 150], 1, 0, scoring=True))
    while busy(generator):
        generator.step()
    assert len(scored[0].reader.scores) == 299


@pytest.mark.parametrize("divisible", [True, False])
@pytest.mark.parametrize("budget", [700, 3000, 10**6])
def test_long_prompts_that_push_each_other_out_stay_right_and_within_the_budget(divisible, budget):
    random = Random(budget)
    memory, generator = engine(900, CachePolicy(3, divisible), chunk=128, budget=budget)
    stems = [random.choices(range(4), k=500) for _ in range(4)]
    for number in range(30):
        prompts = [[*random.choice(stems)[: random.randrange(300, 500)], number % 4] for _ in "ab"]
        finish(generator, job(number, prompts, 2, 20))
        assert generator.stats().cells_used == memory.used
        assert sum(generator._cache.checkpoint_store._sizes.values()) <= budget
    assert memory.restored or budget < 10**6


@pytest.mark.parametrize("length", [800, 1111, 1500, 1990])
def test_a_state_that_cannot_be_cut_still_reuses_nine_tenths(length):
    _, generator = engine(5000, CachePolicy(4, divisible=False), chunk=256)
    prompt = Random(0).choices(range(3), k=2000)
    finish(generator, job(0, [prompt], 1, 1))
    assert finish(generator, job(2, [[*prompt[:length], 3, 3]], 1, 1)).cached_tokens >= 0.9 * length
    assert finish(generator, job(4, [[*prompt[:length], 3, 0]], 1, 1)).cached_tokens >= length - 16


def test_small_requests_pass_one_that_waits_for_cells_but_not_for_ever():
    _, generator = engine(1000, CachePolicy(8), chunk=512)
    generator.add(job(0, [[1] * 400], 1, 500))
    generator.step()
    generator.add(large := job(1, [[2] * 700], 1, 1))
    passed = 0
    for number in range(2, 40):
        generator.add(small := job(number, [[3]], 1, 1))
        generator.step()
        passed += small[0].done
    assert (passed, large[0].done) == (16, False)
    finish(generator, job(40, [[3]], 1, 1))
    assert large[0].done


@pytest.mark.parametrize("divisible", [True, False])
def test_all_complete_when_the_memory_has_fewer_cells_than_the_books(divisible):
    _, generator = engine(1000, CachePolicy(8, divisible), real_cells=200)
    finish(generator, job(0, [Random(n).choices(range(4), k=70) for n in range(6)], 2, 60))


def test_idle_entries_are_capped_where_attention_reads_them():
    memory, generator = engine(20_000, CachePolicy(16), chunk=512)
    memory.skips_idle_cells = False
    for number in range(8):
        finish(generator, job(number, [Random(number).choices(range(4), k=1000)], 1, 1))
    assert 2000 <= memory.used <= 2048 + 1000
