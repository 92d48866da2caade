from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.jobs import Sampling
from cortexlite.worker.engine.sampling.sampler import Sampler, largest, log_softmax, split_seed

LOGITS = (2.5 * np.random.default_rng(0).normal(size=700)).astype(np.float32)


def by_sorting(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)[:top_k]
    chances = np.exp(logits[order].astype(float) / temperature)
    chances /= chances.sum()
    kept = (chances.cumsum() - chances < top_p) & (chances >= min_p * chances[0])
    return dict(zip(order[kept].tolist(), chances[kept] / chances[kept].sum(), strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
    ],
)
def test_draws_follow_the_distribution_that_sorting_gives(settings):
    sampler, draws = Sampler(Sampling(**settings), 1, {}), 6000
    counts, expected = (
        Counter(sampler.sample(LOGITS) for _ in range(draws)),
        by_sorting(LOGITS, **settings),
    )
    assert counts.keys() <= expected.keys()
    for token, chance in expected.items():
        assert abs(counts[token] - draws * chance) < 5 * np.sqrt(draws * chance) + 3


@given(st.integers(1, 3000), st.integers(1, 40), st.integers(0, 99))
def test_the_largest_values_are_found_without_sorting(size, count, seed):
    values = np.random.default_rng(seed).integers(0, 500, size).astype(np.float32)
    count = min(count, size)
    assert largest(values, count).tolist() == np.argsort(-values, kind="stable")[:count].tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"frequency_penalty": 1.0}, [0, 0, 0, 1, 0, 1]),
        ({"presence_penalty": 2.0}, [0, 0, 0, 0, 0, 0]),
        ({"presence_penalty": 2.0, "frequency_penalty": 1.0}, [0, 1, 0, 0, 0, 1]),
        ({"repeat_penalty": 3.0}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_penalties_follow_their_formulas(settings, expected):
    sampler, drawn = Sampler(Sampling(temperature=0, **settings), 1, {}), []
    for _ in expected:
        drawn.append(sampler.sample(np.array([4.5, 2], np.float32)))
        sampler.record(drawn[-1])
    assert drawn == expected


def test_a_mask_wins_over_any_bias():
    allowed = np.arange(700) == 13
    assert Sampler(Sampling(), 1, {5: 100, 13: -100}).sample(LOGITS, allowed) == 13


def test_no_two_seed_and_choice_pairs_share_a_stream():
    assert (
        len({split_seed(seed, choice) for seed in range(-64, 64) for choice in range(128)}) == 2**14
    )


def test_damaged_logits_are_an_error_and_never_reach_json():
    with pytest.raises(ModelFailure):
        Sampler(Sampling(), 1, {}).sample(np.full(4, np.nan, np.float32))
    assert np.isfinite(log_softmax(np.array([0, -np.inf], np.float32))).all()


def drawn(chances, history=(), **settings):
    sampler = Sampler(Sampling(**settings), 1, {}, history, lambda token: b"\n" * (token == 3))
    return {sampler.sample(np.log(np.array(chances, np.float32))) for _ in range(300)}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"typical_p": 0.2}, {1}),  # the entropy is 1.14, and the second token's surprise 1.2
        ({"top_n_sigma": 1.0}, {0, 1}),  # the logits' deviation is 0.86
        ({"xtc_probability": 1.0, "xtc_threshold": 0.2}, {1, 2, 3}),
        ({"mirostat": 2, "mirostat_tau": 1.0, "mirostat_eta": 0.0}, {0, 1}),
    ],
)
def test_each_cut_keeps_the_tokens_that_its_definition_does(settings, kept):
    assert drawn([0.5, 0.3, 0.15, 0.05], **settings) == kept


def test_dry_and_the_repeat_window_see_the_prompt():
    def best(history, **settings):
        return drawn([0.1, 0.2, 0.6, 0.1], history, temperature=0, **settings)

    assert best([0, 1, 2, 0, 1], dry_multiplier=2.0) == {1}
    assert best([0, 1, 2, 0, 1], dry_multiplier=2.0, dry_allowed_length=3) == {2}
    assert best([0, 3, 2, 0, 3], dry_multiplier=2.0) == {2}  # a line's end breaks the repeat
    assert [best([2, 0], repeat_penalty=9.0, repeat_last_n=n) for n in (1, -1)] == [{2}, {1}]


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_holds_the_surprise_in_its_place(version):
    logits = -1.2 * np.log(np.arange(1, 3001, dtype=np.float32))

    def mean_rank(tau):
        sampler = Sampler(Sampling(mirostat=version, mirostat_tau=tau), 1, {})
        return np.mean([sampler.sample(logits) for _ in range(600)][200:])

    assert mean_rank(1.0) < 1.5 < mean_rank(3.0) < 12 < mean_rank(6.0)


@given(st.integers(0, 2**32), st.sampled_from([1, 40, 600]))
def test_top_k_of_a_large_vocabulary_is_a_draw_among_the_largest_and_changes_no_logit(seed, top_k):
    logits = np.random.default_rng(seed).normal(0, 2, 20_001).astype(np.float32).round(1)
    before, best = logits.copy(), int(logits.argmax())
    penalised = Sampling(top_k=top_k, repeat_penalty=1.3, presence_penalty=1, dry_multiplier=1)
    token = Sampler(penalised, seed, {best: -100}, [best]).sample(logits, banned=[0])
    assert np.array_equal(logits, before)
    logits[[best, 0]] = -100
    kept = np.sort(np.argsort(-logits, kind="stable")[:top_k])
    assert token == kept[Sampler(Sampling(), seed, {}).sample(logits[kept])]


@pytest.mark.parametrize("place", [0, 5000, 20_000])
def test_top_k_does_not_hide_a_nan(place):
    logits = np.arange(20_001, dtype=np.float32)
    logits[place] = np.nan
    with pytest.raises(ModelFailure):
        Sampler(Sampling(top_k=40), 0, {}).sample(logits)
