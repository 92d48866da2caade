"""A seed gives the same bits under any load, or `show` says that it does not."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kit import tiny
from tests.kit.server import CHAT, ROOT, Running, cortexlite, user
from tests.kit.tiny import ARCHITECTURES

TEXT = (ROOT / "LICENSE").read_text("utf-8")
RANKS = [1, 4, 8, 16, 24, 33]
HOLDS = "It holds under any load."


def assert_a_seed_holds(server, model, others):
    def ask(seed, text, tokens=24):
        body = {"messages": user(text), "seed": seed, "max_tokens": tokens, "ignore_eos": True}
        return server.ask("chat/completions", model=model, logprobs=True, **body)["choices"]

    texts = [f"{index}. Say it again: {TEXT[: 90 * index]}" for index in range(4)]
    cold, cached = ([ask(7, text) for text in texts] for _ in range(2))
    with ThreadPoolExecutor(others + 4) as pool:
        crowd = [pool.submit(ask, n, texts[n % 4][: 5 + n], 4 + n % 9) for n in range(others)]
        crowded = list(pool.map(ask, [7] * 4, texts))
    assert all(job.result() for job in crowd)
    assert cold == cached == crowded


def test_a_seed_gives_the_same_bits_cold_cached_and_beside_fifty_others(server):
    assert_a_seed_holds(server, CHAT, 50)


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_a_seed_holds_on_each_kind_of_memory(lab, model):
    assert_a_seed_holds(lab, model, 20)


def narrow(tensors, feed=90):
    for name, tensor in tensors.items():
        if "ffn_down" in name:
            tensors[name] = tensor[:, :feed]
        elif "ffn_up" in name or "ffn_gate" in name:
            tensors[name] = tensor[:feed]


@pytest.fixture(scope="module")
def odd_shapes(tmp_path_factory):
    """The flags that serve adapters of each rank, and models of odd shapes."""
    folder = tmp_path_factory.mktemp("shapes")
    tiny.random_model(folder / "base.gguf")
    tiny.random_model(folder / "plamo2.gguf", "plamo2")
    tiny.random_model(
        folder / "narrow.gguf", metadata={"llama.feed_forward_length": 90}, change=narrow
    )
    catalog = ""
    for rank in RANKS:
        tiny.adapter(folder / f"{rank}.gguf", rank=rank)
        catalog += f"[models.rank-{rank}]\nbase = 'base.gguf'\nadapter = '{rank}.gguf'\n"
    (folder / "models.toml").write_text(catalog)
    return ["--models-dir", folder, "--catalog", folder / "models.toml"]


@pytest.fixture(scope="module")
def odd_server(odd_shapes):
    with Running(*odd_shapes) as server:
        yield server


@pytest.mark.parametrize("model", ["narrow", "plamo2", *(f"rank-{rank}" for rank in RANKS)])
def test_a_seed_holds_with_any_width_and_any_rank(odd_server, model):
    assert_a_seed_holds(odd_server, model, 8)


def test_prompts_that_are_prefilled_together_keep_their_own_tokens(odd_server):
    def ask(prompt):
        odd_server.ask("models/stop", model="plamo2")
        body = {"model": "plamo2", "prompt": prompt, "temperature": 0, "logprobs": 1}
        return odd_server.ask("completions", **body)["choices"][0]

    assert ask([TEXT[:40], TEXT[200:240]]) == ask(TEXT[:40])


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        ("narrow", [], HOLDS),
        ("rank-8", ["--kv-cache=q8_0"], HOLDS),
        ("base", ["--kv-cache=q4_0"], "its attention run on llama.cpp's kernels"),
        ("base", ["--kernels=llama"], "llama.cpp's CPU kernels run"),
    ],
)
def test_show_says_whether_a_seed_holds(odd_shapes, model, flags, said):
    assert (
        said in json.loads(cortexlite("show", model, *odd_shapes, *flags, "--json").stdout)["seed"]
    )
