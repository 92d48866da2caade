"""The scheduler and the prefix cache over random arrivals, forks, cancellations and pressure."""

import threading
from itertools import groupby
from random import Random

import numpy as np
import pytest

from cortexlite.ipc.loading import CachePolicy
from cortexlite.worker.engine.kv import cache
from cortexlite.worker.engine.kv.disk import CacheFolder
from cortexlite.worker.engine.kv.keys import Slice, keys_of
from cortexlite.worker.engine.sequence import (
    SequenceStatus,
)
from cortexlite.worker.llama.context import MediaRows
from tests.kit.engine import busy, expected_reply, finish, following, job, start

WAITING, PREFILLING, DECODING, PREEMPTED, FINISHED = SequenceStatus


@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.parametrize("seed", range(60))
def test_every_sequence_gets_its_own_reply_and_nothing_leaks(seed, recurrent):
    random = Random(seed)
    cells = random.choice([48, 100, 400])
    memory, engine = start(
        cells,
        CachePolicy(random.choice([1, 2, 8, 16]), recurrent),
        budget=random.choice([0, 100, 10**6]),
    )
    stems = [random.choices(range(4), k=40) for _ in range(3)]
    jobs = {}

    def step():
        engine.step()
        assert engine.stats().cells_used == memory.used

    for number in range(12):
        prompts = [
            random.choice(stems)[: random.randrange(40)] + random.choices(range(4), k=3)
            for _ in range(random.randint(1, 3))
        ]
        room = min(cells - max(map(len, prompts)), 60)
        n, max_tokens, scoring = (
            random.randint(1, 4),
            random.randint(0, room),
            random.random() < 0.2,
        )
        adapter = random.choice([None, 1, 2]) if seed % 3 == 0 else None
        jobs[number] = job(number, prompts, n, max_tokens, scoring, adapter)
        engine.add(jobs[number])
        for _ in range(random.randrange(8)):
            step()
        if random.random() < 0.2:
            engine.cancel(cancelled := random.choice(list(jobs)))
            del jobs[cancelled]
    for _ in range(20_000):
        if not busy(engine):
            break
        step()
    for sequence in (sequence for sequences in jobs.values() for sequence in sequences):
        assert sequence.reader.tokens == expected_reply(sequence)
        assert (sequence.reader.endings, sequence.status) == (1, FINISHED)
        assert (
            sequence.reader.scores is None
            or len(sequence.reader.scores) == len(sequence.prompt) - 1
        )
    # With nothing leaked, evicting all leaves no cell, and one sequence can fill every one.
    engine.close()
    assert (memory.used, len(engine._cache._free)) == (0, memory.policy.slots)
    engine.add(last := job(99, [[3] * (cells - 1)], 1, 1))
    for _ in range(cells):
        step()
    assert (last[0].reader.tokens, memory.used) == ([following([3] * (cells - 1))], cells - 1)


def test_a_prompt_is_decoded_once_for_all_its_choices_and_for_later_waves():
    memory, engine = start(4000, CachePolicy(8))
    engine.add(job(0, [[0, 2] * 100], 40, 1))
    while busy(engine):
        engine.step()
    assert memory.decoded == 199 + 40


def test_a_large_request_does_not_shut_out_the_next():
    _, engine = start(4000, CachePolicy(16))
    engine.add(job(0, [[1]], 128, 50))
    engine.step()
    engine.add(small := job(1, [[2]], 1, 1))
    engine.step()
    assert small[0].status is FINISHED


def test_a_request_that_wants_every_cell_leaves_some_for_the_next():
    _, engine = start(4000, CachePolicy(64), chunk=4000)
    engine.add(job(0, [Random(n).choices(range(4), k=180) for n in range(50)], 1, 50))
    engine.step()
    engine.add(small := job(1, [[2] * 200], 1, 1))
    engine.step()
    assert small[0].status is FINISHED


def test_a_stream_advances_in_every_step_while_a_long_prompt_is_read():
    memory, engine = start(4000, CachePolicy(8))
    engine.add(stream := job(0, [[1]], 1, 2000))
    engine.step()
    engine.add(long := job(1, [[0, 2] * 200], 1, 1))
    while long[0].status is not FINISHED:
        before = len(stream[0].output), memory.decoded
        engine.step()
        assert len(stream[0].output) > before[0]
        assert memory.decoded - before[1] < 50


@pytest.mark.parametrize("adapter", [None, 1])
def test_a_long_prompt_gives_way_to_short_requests_but_never_stops(adapter):
    memory, engine = start(4000, CachePolicy(8), chunk=128)
    engine.add(long := job(0, [Random(0).choices(range(4), k=2000)], 1, 1, adapter=adapter))
    engine.step()
    beside = []
    for number in range(1, 500):
        before = len(memory.slots[0])
        engine.add(small := job(number, [[3, number % 4]], 1, 10))
        while small[0].status is not FINISHED:
            engine.step()
        if long[0].status is FINISHED:
            break
        beside.append(len(memory.slots[0]) - before)
    assert long[0].status is FINISHED
    assert max(beside) <= 128


def test_a_long_prompt_does_not_give_way_while_a_short_request_waits_for_its_start():
    _, engine = start(4000, CachePolicy(8), chunk=128)
    prompt = Random(0).choices(range(4), k=2000)
    engine.add(job(0, [[3]], 1, 200))
    engine.add(job(1, [prompt], 1, 1))
    engine.add(follower := job(2, [[*prompt[:200], 3 - prompt[200], 0]], 1, 1))
    for _ in range(6):
        engine.step()
    assert follower[0].status is FINISHED


def test_a_prompt_that_is_preempted_while_being_scored_gets_each_score_once():
    _, engine = start(400, CachePolicy(8))
    engine.add(job(0, [[1]], 4, 390))
    engine.step()
    engine.add(scored := job(1, [[0, 2] * 150], 1, 0, scoring=True))
    while busy(engine):
        engine.step()
    assert len(scored[0].reader.scores) == 299


@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.parametrize("budget", [0, 700, 3000, 10**6])
@pytest.mark.parametrize("on_disk", [True, False])
def test_long_prompts_that_push_each_other_out_stay_right_and_within_the_budget(
    recurrent, budget, on_disk, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "_LARGE_STATE_BYTES", 400)
    random, disk = Random(budget), CacheFolder(tmp_path, 10**6, "") if on_disk else None
    memory, engine = start(900, CachePolicy(3, recurrent), chunk=128, budget=budget, disk=disk)
    stems = [random.choices(range(4), k=500) for _ in range(4)]
    for number in range(30):
        prompts = [[*random.choice(stems)[: random.randrange(300, 500)], number % 4] for _ in "ab"]
        finish(engine, job(number, prompts, 2, 20))
        assert engine.stats().cells_used == memory.used
        assert sum(engine._cache.checkpoint_store._sizes.values()) <= budget
    # With no memory for checkpoints, a recurrent state on disk serves only its own whole prompt.
    assert memory.restored or not (budget == 10**6 or (on_disk and not recurrent))


def test_others_are_served_while_a_prompt_is_read_from_disk(tmp_path, monkeypatch):
    _, engine = start(
        500, CachePolicy(4), chunk=128, budget=0, disk=CacheFolder(tmp_path, 10**6, "")
    )
    first, second = (Random(seed).choices(range(4), k=400) for seed in (1, 2))
    finish(engine, job(0, [first], 1, 1))
    finish(engine, job(1, [second], 1, 1))
    disk_answers, read = threading.Event(), CacheFolder.read
    monkeypatch.setattr(CacheFolder, "read", lambda *given: disk_answers.wait(20) and read(*given))
    engine.add(again := job(2, [first], 1, 1))
    engine.add(small := job(3, [[1]], 1, 1))
    engine.step()
    assert (again[0].status, small[0].status) == (WAITING, FINISHED)
    disk_answers.set()
    finish(engine, job(4, [[1]], 1, 1))
    assert (again[0].reader.cached_tokens, again[0].output) == (399, expected_reply(again[0]))


def test_others_are_admitted_while_a_preempted_prompt_is_read_from_disk(tmp_path, monkeypatch):
    disk_answers, read = threading.Event(), CacheFolder.read
    monkeypatch.setattr(CacheFolder, "read", lambda *given: disk_answers.wait(20) and read(*given))
    disk = CacheFolder(tmp_path, 10**6, "")
    _, engine = start(700, CachePolicy(4), chunk=128, budget=0, disk=disk)
    engine.add(older := job(0, [Random(1).choices(range(4), k=300)], 1, 300))
    engine.add(younger := job(1, [Random(2).choices(range(4), k=300)], 1, 300))
    while older[0].status is not FINISHED:
        engine.step()
    engine.add(small := job(2, [[1]], 1, 1))
    engine.step()
    assert (younger[0].status, small[0].status) == (PREEMPTED, FINISHED)
    disk_answers.set()
    finish(engine, job(3, [[1]], 1, 1))
    assert younger[0].output == expected_reply(younger[0])


def test_others_are_served_while_memory_is_found_for_a_large_state(monkeypatch):
    memory_is_there, touched = threading.Event(), cache._touched
    monkeypatch.setattr(cache, "_LARGE_STATE_BYTES", 400)
    monkeypatch.setattr(cache, "_touched", lambda size: memory_is_there.wait(20) and touched(size))
    memory, engine = start(600, CachePolicy(4), chunk=128)
    first, second = (Random(seed).choices(range(4), k=500) for seed in (1, 2))
    finish(engine, job(0, [first], 1, 1))
    engine.add(large := job(1, [second], 1, 1))
    for number in range(2, 12):  # these push each other out, and leave the older slot alone
        engine.add(small := job(number, [Random(number + 10).choices(range(4), k=60)], 1, 1))
        engine.step()
        assert (small[0].status, large[0].status) == (FINISHED, WAITING)
        assert len(memory.slots[0]) == 500
    memory_is_there.set()
    finish(engine, job(12, [[1]], 1, 1))
    assert large[0].output == expected_reply(large[0])
    assert finish(engine, job(13, [first], 1, 1)).reader.cached_tokens == 499


def with_image(sequences, cells, encoded, causal=True):
    """The same job, where the prompt's tokens from the second on are the rows of an image."""
    prompt, positions = sequences[0].prompt, np.arange(cells)[None]
    rows = MediaRows(prompt.tokens[1 : cells + 1, None], positions, np.ones_like(positions), causal)
    prompt.slices = [Slice(1, cells, cells, "image", lambda: encoded.wait(20) and rows)]
    prompt.keys = keys_of(prompt.tokens, prompt.slices)
    return sequences


@pytest.mark.parametrize(("causal", "largest"), [(True, 16), (False, 200)])
def test_others_are_served_while_an_image_is_encoded_and_between_its_chunks(causal, largest):
    memory, engine = start(1000, CachePolicy(4))
    encoded, prompt = threading.Event(), Random(0).choices(range(4), k=202)
    engine.add(seeing := with_image(job(0, [prompt], 1, 1), 200, encoded, causal))
    engine.step()
    engine.add(small := job(1, [[1]], 1, 1))
    engine.step()
    assert (seeing[0].status, small[0].status) == (PREFILLING, FINISHED)
    encoded.set()
    batches = []
    while busy(engine):
        before = memory.decoded
        engine.step()
        batches.append(memory.decoded - before)
    assert largest <= max(batches) <= largest + 1  # the last step also decodes a token
    assert seeing[0].output == expected_reply(seeing[0])


@pytest.mark.parametrize("recurrent", [True, False])
def test_a_prompt_goes_on_from_the_middle_of_an_image_that_a_cancelled_one_left(recurrent):
    _, engine = start(1000, CachePolicy(4, recurrent))
    (encoded := threading.Event()).set()
    prompt = Random(0).choices(range(4), k=202)
    engine.add(with_image(job(0, [prompt], 1, 1), 200, encoded))
    while engine.stats().cells_used < 50:
        engine.step()
    engine.cancel(0)
    assert (
        finish(engine, with_image(job(2, [prompt], 1, 5), 200, encoded)).reader.cached_tokens == 65
    )


@pytest.mark.parametrize("length", [800, 1111, 1500, 1990])
def test_a_state_that_cannot_be_cut_still_reuses_nine_tenths(length):
    _, engine = start(5000, CachePolicy(4, recurrent=True), chunk=256)
    prompt = Random(0).choices(range(3), k=2000)
    finish(engine, job(0, [prompt], 1, 1))
    assert (
        finish(engine, job(2, [[*prompt[:length], 3, 3]], 1, 1)).reader.cached_tokens
        >= 0.9 * length
    )
    assert (
        finish(engine, job(4, [[*prompt[:length], 3, 0]], 1, 1)).reader.cached_tokens >= length - 16
    )


def test_small_requests_pass_one_that_waits_for_cells_but_not_for_ever():
    _, engine = start(1000, CachePolicy(8), chunk=512)
    engine.add(job(0, [[1] * 400], 1, 500))
    engine.step()
    engine.add(large := job(1, [[2] * 700], 1, 1))
    passed = 0
    for number in range(2, 40):
        engine.add(small := job(number, [[3]], 1, 1))
        engine.step()
        if small[0].status is FINISHED:
            passed += 1
    assert (passed, large[0].status) == (16, WAITING)
    finish(engine, job(40, [[3]], 1, 1))
    assert large[0].status is FINISHED


@pytest.mark.parametrize("recurrent", [True, False])
def test_all_complete_when_the_memory_has_fewer_cells_than_are_counted(recurrent):
    _, engine = start(1000, CachePolicy(8, recurrent), real_cells=200)
    finish(engine, job(0, [Random(n).choices(range(4), k=70) for n in range(6)], 2, 60))


def test_idle_entries_are_capped_where_attention_reads_them():
    memory, engine = start(20_000, CachePolicy(16), chunk=512)
    memory.skips_idle_cells = False
    for number in range(8):
        finish(engine, job(number, [Random(number).choices(range(4), k=1000)], 1, 1))
    assert 2000 <= memory.used <= 2048 + 1000


def test_a_full_cache_preempts_the_youngest_which_resumes_later():
    _, engine = start(200, CachePolicy(4), budget=0)
    engine.add(older := job(0, [[0] * 40], 1, 150))
    engine.add(younger := job(1, [[2] * 40], 1, 150))
    statuses = {sequence: [sequence.status] for sequence in older + younger}
    while busy(engine):
        engine.step()
        for sequence, seen in statuses.items():
            seen.append(sequence.status)
    older_life, younger_life = ([s for s, _ in groupby(seen)] for seen in statuses.values())
    assert older_life == [WAITING, PREFILLING, DECODING, FINISHED]
    assert younger_life[-5:] == [DECODING, PREEMPTED, PREFILLING, DECODING, FINISHED]
    assert younger[0].reader.tokens == expected_reply(younger[0])


def test_adapters_take_equal_turns_of_several_steps():
    memory, engine = start(4000, CachePolicy(8))
    for number, (adapter, n) in enumerate([(None, 4), (1, 1), (2, 1)]):
        engine.add(job(number, [[1]], n, 900, adapter=adapter))
    used = []
    for _ in range(48):
        engine.step()
        used.append(memory.adapter)
    turns = [(adapter, len(list(steps))) for adapter, steps in groupby(used)]
    assert turns[:3] == turns[3:]
    assert set(turns) == {(None, 8), (1, 8), (2, 8)}
