"""Everything that a model does, on cards, against what it does on the CPU.

The cards are virtual, unless TEST_REAL_CARDS is set. `scripts/platforms` sets it.
Only the tests of real weights need the network.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

from cortexlite.ipc.loading import Prices
from tests.kit import audio, heads, images, tiny
from tests.kit.cards import Cards
from tests.kit.scores import REAL_TOLERANCE, real_scores
from tests.kit.server import CHAT, EMBEDDER, RERANKER, Running, cortexlite, user, with_prices

REAL = bool(os.environ.get("TEST_REAL_CARDS"))
TOLERANCE = 0.08 if REAL else 0.02  # of a log-probability. A real card multiplies in 16 bits.
KINDS = [*tiny.ARCHITECTURES, "qwen3moe"]
PROMPT = Random(0).choices(range(256), k=150)
FAST_CARD = Prices(1, 1.05, 1.3, prefill_token=0.02, checkpoint=0.1, undo=0.02, draft=0.1)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


def forget_sooner(tensors):
    """Over a run of one token, the tiny Mamba's state would outgrow a card's 16 bits."""
    tensors |= {name: tensor - 0.2 for name, tensor in tensors.items() if name.endswith("ssm_a")}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The flags that serve a tiny model of each kind."""
    folder = tmp_path_factory.mktemp("kinds")
    for kind in KINDS:
        tiny.random_model(folder / f"{kind}.gguf", kind, change=forget_sooner)
    tiny.random_model(folder / "twin.gguf", "lfm2")
    heads.model(folder / "headed.gguf")
    tiny.seeing(folder / "seeing")
    audio.hearing(folder / "hearing")
    tiny.adapter(tuning := tmp_path_factory.mktemp("adapter") / "tuning.gguf")
    (catalog := folder / "models.toml").write_text(
        f"[models.tuned]\nbase = 'llama.gguf'\nadapter = '{tuning}'\n"
        "[models.drafted]\nsource = 'twin.gguf'\ndraft = 'lfm2.gguf'\n"
    )
    return ["--models-dir", folder, "--catalog", catalog, "--context=512"]


@pytest.fixture(scope="module")
def cpu(library):
    with Running(*library) as server:
        yield server


@pytest.fixture(scope="module", params=["one card", "part of a card", "two cards"])
def placed(request, library, tmp_path_factory):
    """A server, with `where`: the number of cards, and whether they hold every layer."""
    env = {"CORTEXLITE_DEVICE": "auto"}
    if not REAL:
        env = Cards(tmp_path_factory.mktemp("cards"), 8192, 8192).env
    found = json.loads(cortexlite("doctor", "--json", env=env).stdout)["gpus"]
    names = [gpu["name"] for gpu in found]
    assert names, "This build of llama.cpp finds no GPU."
    flags, where = {
        "one card": ([], (1, True)),
        "part of a card": (
            ["--gpu-layers=2", "--cpu-experts=all", f"--device={names[0]}"],
            (1, False),
        ),
        "two cards": (["--tensor-split=1,1", f"--device={','.join(names[:2])}"], (2, True)),
    }[request.param]
    if REAL and len(names) < where[0]:
        pytest.skip("This needs two real GPUs.")
    priced = with_prices(
        FAST_CARD, [*KINDS, "drafted", "headed"]
    )  # so that they draft, on any machine
    with Running(*library, *flags, env=env, **priced) as server:
        server.where = where
        yield server


def check_place(server, model):
    worker = server.card(model)["worker"]
    layers = sum(card["layers"] for card in worker["cards"])
    assert (len(worker["cards"]), f" {layers} of {layers} " in worker["device"]) == server.where


def ids(choice):
    """Each token of a completion's choice."""
    spelled = choice["logprobs"]["tokens"]
    return [int(text[-2:], 16) if text.startswith("bytes:") else ord(text) for text in spelled]


def generate(server, cpu, model, prompt, **body):
    """Generate, and hold each token's log-probability to the CPU's for the same text."""
    bytes_only = {"logit_bias": {str(tiny.BOS): -100, str(tiny.TURN): -100}}
    body = GREEDY | {"max_tokens": 12} | bytes_only | body
    reply = server.ask("completions", model=model, prompt=prompt, **body)
    made = [ids(choice) for choice in reply["choices"]]
    texts = [prompt + tokens for tokens in made]
    scored = cpu.ask("completions", model=model, prompt=texts, max_tokens=0, echo=True, logprobs=0)
    for own, other in zip(reply["choices"], scored["choices"], strict=True):
        expected = other["logprobs"]["token_logprobs"][len(prompt) :]
        assert own["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
    return made, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model", [*KINDS, "tuned"])
def test_generation_forks_and_reused_prefixes(placed, cpu, model):
    (first,), cached = generate(placed, cpu, model, PROMPT)
    assert cached == 0
    check_place(placed, model)
    forks, cached = generate(placed, cpu, model, [*PROMPT, *first, 1, 2], n=4, temperature=1)
    assert cached >= len(PROMPT) and len(set(map(tuple, forks))) > 1
    generate(placed, cpu, model, PROMPT[:100] + PROMPT[:40])
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: generate(placed, cpu, model, PROMPT[n:]), (20, 60, 140)))


@pytest.mark.parametrize("model", ["llama", "lfm2", "mamba"])
def test_drafts_that_are_kept_and_drafts_that_are_undone(placed, cpu, model):
    def counts():
        return [placed.metric(f"draft_tokens{kind}_total", model) for kind in ("", "_accepted")]

    before = counts()
    # A run of one letter, which prompt lookup guesses, until its penalty lets another in.
    bias = {"logit_bias": {"97": 50, "98": 30}, "frequency_penalty": 0.7}
    generate(placed, cpu, model, [97] * 40, max_tokens=70, **bias)
    drafted, kept = np.subtract(counts(), before)
    assert 0 < kept < drafted


def test_a_draft_model_lies_on_the_card_and_changes_no_result(placed, cpu):
    generate(placed, cpu, "drafted", PROMPT[:20], max_tokens=30)
    assert placed.metric("draft_tokens_accepted_total", "drafted") > 0
    check_place(placed, "drafted")
    generate(placed, cpu, "lfm2", PROMPT[:20])
    with_draft, alone = (placed.card(name)["worker"]["cards"][-1] for name in ("drafted", "lfm2"))
    assert with_draft["memory"] > alone["memory"]


def test_a_head_lies_with_the_last_layers_and_changes_no_result(placed, cpu):
    generate(placed, cpu, "headed", PROMPT[:20], max_tokens=30)
    assert placed.metric("draft_tokens_accepted_total", "headed") > 10
    check_place(placed, "headed")


def test_an_image(placed, cpu):
    def first_token(server, colour):
        messages = user(images.parts(images.plain(colour), "What is it?"))
        body = {"model": "seeing", "messages": messages, "max_tokens": 1, "temperature": 0}
        reply = server.ask("chat/completions", logprobs=True, top_logprobs=5, **body)
        return [
            top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        ]

    for colour in ("red", "blue"):
        assert first_token(placed, colour) == pytest.approx(first_token(cpu, colour), abs=TOLERANCE)
    assert first_token(placed, "red") != first_token(placed, "blue")
    check_place(placed, "seeing")


def test_audio(placed, cpu):
    body = audio.compared_request([audio.tone(seconds=20)]) | {"model": "hearing", "max_tokens": 1}
    own, expected = (audio.scores(s.ask("chat/completions", **body)) for s in (placed, cpu))
    assert own["logprobs"][1:] == pytest.approx(expected["logprobs"][1:], abs=TOLERANCE)
    check_place(placed, "hearing")


def test_real_weights_chat_and_a_seed_holds(starters, placed, cpu):
    assert np.abs(real_scores(placed) - real_scores(cpu)).mean() < REAL_TOLERANCE
    ask = user("What is the capital of France?")
    assert len(placed.chat(CHAT, ask, n=2, max_tokens=6, seed=7)) == 2  # asked twice, and compared
    check_place(placed, CHAT)


def test_real_weights_embed_and_rerank(starters, placed, cpu):
    texts = ["A cat sat on the mat.", "Shares fell sharply on Monday. " * 8]

    def results(server):
        vectors = server.ask("embeddings", model=EMBEDDER, input=texts)["data"]
        ranked = server.ask("rerank", model=RERANKER, query="Where is the cat?", documents=texts)
        scores = [result["relevance_score"] for result in ranked["results"]]
        return np.array([vector["embedding"] for vector in vectors]), scores

    (vectors, scores), (expected, expected_scores) = results(placed), results(cpu)
    assert (vectors * expected).sum(axis=1).min() > 0.9995
    assert scores == pytest.approx(expected_scores, abs=0.02)
    for model in (EMBEDDER, RERANKER):
        check_place(placed, model)
