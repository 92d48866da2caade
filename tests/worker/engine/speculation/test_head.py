"""A model's own head in the real engine: what it guesses, and how seldom when it misses."""

from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from cortexlite.ipc.loading import HeadSizes, Layer, Sizes
from cortexlite.worker.engine.kv.checkpoints import CheckpointStore
from cortexlite.worker.engine.speculation import head as head_module
from cortexlite.worker.engine.speculation.drafter import Decoded
from cortexlite.worker.engine.speculation.prompt_lookup import PromptLookup
from cortexlite.worker.engine.step import Engine
from cortexlite.worker.engine.step_budget import StepBudget, StepCost
from cortexlite.worker.llama.context import Run
from cortexlite.worker.load.predictors import head_refusal
from tests.kit import heads
from tests.kit.engine import busy, job

PROMPT = Random(0).choices(range(128), k=40)
# llama-server's first drafts for that prompt, from `peer_drafts` in scripts/benchmark/drafts.py.
LLAMA_CPP = {
    "qwen35": [[40, 26, 98], [50, 8, 10], [16, 89, 18], [5, 53, 126], [67, 6, 98], [16, 48, 89]],
    "mellum": [[4, 80, 19], [19, 111, 116], [98, 15, 39], [16, 80, 42], [38, 2, 81], [67, 111, 17]],
}


@pytest.fixture(autouse=True)
def _no_lookup(monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda *arguments: [])


class Watched:
    """An engine whose head's first guesses are noted, each with the tokens before it."""

    def __init__(self, path, **budget):
        profile, self.context, self.head = heads.opened(path)
        self.guesses, begin = [], self.head.begin

        def noting(sequences):
            logits = begin(sequences)
            for sequence, row in zip(sequences, logits, strict=True):
                self.guesses.append((sequence.tokens(0, len(sequence)), row.copy()))
            return logits

        self.head.begin = noting
        self.engine = Engine(
            self.context,
            profile,
            StepBudget(16, 16, StepCost(batching=0.02, row=0.02, undo=0.01), **budget),
            CheckpointStore(10**8, needs_checkpoints=profile.needs_checkpoints),
            speculate=True,
            fail=lambda job, error: pytest.fail(repr(error)),
            predictor=self.head,
        )

    def reply(self, prompts, n, tokens):
        self.engine.add(sequences := job(0, prompts, n, tokens))
        while busy(self.engine):
            self.engine.step()
        return [sequence.output for sequence in sequences]


@pytest.mark.parametrize("architecture", heads.ARCHITECTURES)
def test_a_random_head_drafts_what_it_does_in_llama_cpp(tmp_path, architecture):
    path = heads.model(tmp_path / "model.gguf", architecture, hits=False)
    _, logits = heads.greedy_guesses(path, PROMPT, tokens=6, depth=3)
    assert logits.argmax(axis=2).tolist() == LLAMA_CPP[architecture]


@pytest.mark.parametrize("architecture", heads.ARCHITECTURES)
def test_it_guesses_the_same_after_forks_cache_hits_and_rejected_drafts(tmp_path, architecture):
    path, other = heads.model(tmp_path / "model.gguf", architecture), [*PROMPT[:30], 1, 2, 3]
    watched, replies, alone = Watched(path), [], {}
    for prompt in (PROMPT, other):
        reply, logits = heads.greedy_guesses(path, prompt, tokens=40, depth=1)
        alone |= {(*prompt, *reply[: n + 1]): row for n, (row,) in enumerate(logits)}
        replies.append(reply)
    assert watched.reply([PROMPT], 3, 40) == [replies[0]] * 3
    assert watched.reply([PROMPT, other], 1, 40) == replies
    assert watched.reply([other], 1, 40) == replies[1:]
    assert watched.reply([PROMPT + replies[0][:20]], 1, 20) == [replies[0][20:]]
    stats = watched.engine.stats()
    assert 80 < stats.drafts_accepted < stats.drafted
    for tokens, row in watched.guesses:
        np.testing.assert_allclose(row, alone[tuple(tokens)], atol=1e-3)


def test_it_goes_on_past_a_long_prompt_and_a_full_slot(tmp_path, monkeypatch):
    monkeypatch.setattr(head_module, "LOOK_BACK", 16)
    monkeypatch.setattr(head_module, "_SLOT_CELLS", 40)
    watched = Watched(heads.model(tmp_path / "model.gguf"))
    watched.reply([PROMPT * 3], 1, 150)
    assert watched.engine.stats().drafts_accepted > 60
    assert watched.head._context.state_size(0) < 41 * 2 * 64 * 2 + 1000  # cells, K and V, F16


@pytest.mark.parametrize(("batch_invariant", "most"), [(True, 12), (False, 30)])
def test_a_head_that_never_hits_is_seldom_asked(tmp_path, batch_invariant, most):
    def silence(tensors):
        tensors["blk.2.nextn.shared_head_norm.weight"] *= 0

    path = heads.model(tmp_path / "model.gguf", hits=False, change=silence)
    watched = Watched(path, batch_invariant=batch_invariant)
    for seed in range(5):
        watched.reply([Random(seed).choices(range(128), k=40)], 1, 100)
    assert 4 <= len(watched.guesses) <= most
    assert watched.engine.stats().drafted == 0
    # Only where drafts may go by earlier requests does it also stop reading prompts.
    assert watched.context._keeps_every_row != batch_invariant


def test_a_suspended_head_drafts_again_once_it_hits(tmp_path):
    watched = Watched(heads.model(tmp_path / "model.gguf"), batch_invariant=True)
    begin = watched.head.begin
    watched.head.begin = lambda sequences: -begin(sequences)
    watched.reply([PROMPT, PROMPT[1:]], 1, 60)
    assert not watched.context._keeps_every_row and not watched.engine.stats().drafts_accepted
    watched.head.begin = begin
    watched.reply([PROMPT[::-1]], 1, 300)
    assert watched.context._keeps_every_row and watched.engine.stats().drafts_accepted > 50


def test_where_drafts_move_bits_it_guesses_the_same_for_a_prompt_that_it_never_saw(tmp_path):
    path = heads.model(tmp_path / "a.gguf", "mellum")

    def guess(*, cached):
        _, context, head = heads.opened(path, kernels="llama")
        (sequence,) = job(0, [PROMPT], 1, 100)
        for run in (Run(0, 0, PROMPT[:-1], 0), Run(0, len(PROMPT) - 1, PROMPT[-1:], 1)):
            context.decode([run])
            if run.outputs or not cached:
                head.observe([Decoded(sequence, run.position, run)], suspended=False)
        sequence.output.append(5)
        return head.begin([sequence]).tobytes()

    assert guess(cached=True) == guess(cached=False)


def test_a_deepseek_head_that_llama_cpp_would_abort_on_is_refused():
    def refusal(**attention):
        keys = {f"deepseek2.attention.{key}": value for key, value in attention.items()}
        model = SimpleNamespace(metadata=(keys | {"general.architecture": "deepseek2"}).get)
        return head_refusal(SimpleNamespace(sizes=Sizes(head=HeadSizes([Layer()]))), model)

    usual = {"q_lora_rank": "768", "key_length_mla": "256"}
    assert not refusal(**usual)
    for change in ({"q_lora_rank": "0"}, {"key_length_mla": None}, {"temperature_scale": "0.1"}):
        assert "attention" in refusal(**usual | change)
