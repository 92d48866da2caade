"""A context grows for a request that needs more, and never shrinks for one."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortexlite.pool.growth import lengths_for_prompt
from tests.kit import shapes, tiny
from tests.kit.cards import Cards
from tests.kit.server import Running, eventually, user, with_limits

TRAINED = {"llama.context_length": 6000}
USUAL = with_limits(USUAL_CONTEXT=512)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("growing")


@pytest.fixture(scope="module")
def growing(folder):
    tiny.random_model(folder / "set.gguf", metadata=TRAINED)
    (catalog := folder / "models.toml").write_text("[models.set]\nsource='set.gguf'\ncontext=512")
    with Running("--models-dir", folder, "--catalog", catalog, **USUAL) as server:
        yield server


@pytest.fixture
def model(folder, numbers=count()):  # noqa: B008
    return tiny.random_model(folder / f"m{next(numbers)}.gguf", metadata=TRAINED).stem


def context(server, model):
    return server.card(model)["context_length"]


def ollama(server, model, text="Hi", **options):
    body = {"model": model, "stream": False, "options": {"num_predict": 1} | options}
    return server.ask("api/chat", messages=user(text) if isinstance(text, str) else text, **body)


@given(st.integers(2, 10**6), st.integers(1, 10**6))
def test_every_length_that_is_tried_holds_the_prompt(context, more):
    best, smallest = lengths_for_prompt(context + more, context)
    assert context + more <= smallest <= best < 2 * (context + more)


def test_a_long_prompt_is_answered_as_a_server_with_that_context_answers(growing, model, folder):
    prompt, body = "word " * 300, {"max_tokens": 4, "temperature": 0}
    (grown,) = growing.complete(model, prompt, **body)
    assert context(growing, model) == 2048
    with Running(folder / f"{model}.gguf", "--context=2048") as fixed:
        assert fixed.complete(model, prompt, **body) == [grown]
    pid = growing.worker(model).pid
    growing.complete(model, "Short", **body)
    ollama(growing, model, num_ctx=64)
    assert (context(growing, model), growing.worker(model).pid) == (2048, pid)
    growing.ask("models/stop", model=model)
    growing.complete(model, "Short", **body)
    assert context(growing, model) == 512


def test_a_prompt_that_only_just_fits_gets_room_for_its_reply(growing, model):
    reply = growing.ask(
        "completions", model=model, prompt=[1] * 500, max_tokens=40, ignore_eos=True
    )
    assert reply["usage"]["completion_tokens"] == 40


def test_running_replies_finish_and_many_long_prompts_cost_one_load(growing, model):
    def ask(prompt_tokens, **body):
        body |= {"model": model, "prompt": [1] * prompt_tokens, "ignore_eos": True}
        return growing.ask("completions", **body)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(8) as pool:
        running = pool.submit(ask, 1, max_tokens=400, n=64)
        eventually(lambda: (growing.card(model)["worker"] or {}).get("requests"))
        assert list(pool.map(lambda n: ask(n, max_tokens=2), range(600, 900, 50))) == [2] * 6
        assert running.result() == 400 * 64
    assert growing.log.count(f"Loaded {model} ") == 2


def test_num_ctx_is_honoured_by_the_first_load_and_up_to_the_trained_length(growing, model):
    ollama(growing, model, num_ctx=3000)
    assert (context(growing, model), growing.log.count(f"Loaded {model} ")) == (3000, 1)
    growing.ask("api/generate", model=model, options={"num_ctx": 10**6})
    assert context(growing, model) == 6000


def test_a_chat_grows_before_it_loses_turns_and_loses_them_past_the_trained_length(growing, model):
    turn = [*user("a" * 400), {"role": "assistant", "content": "b" * 400}]
    assert ollama(growing, model, [*turn, *user("Hi")])["prompt_eval_count"] > 800
    refusal = growing.refused("completions", model=model, prompt=[1] * 6000)
    assert refusal.code == "context_length_exceeded" and "grow only to 6000" in refusal.message
    assert context(growing, model) == 1024
    assert 5000 < ollama(growing, model, [*turn * 8, *user("Hi")])["prompt_eval_count"] < 6000


def test_a_model_that_was_to_stay_loaded_does_so_once_it_has_grown(growing, model):
    growing.ask("api/generate", model=model, keep_alive=-1)
    growing.ask("completions", model=model, prompt=[1] * 600, max_tokens=1)
    assert growing.card(model)["worker"]["unloads_in"] is None


def test_a_context_that_was_set_stays(growing):
    ollama(growing, "set", num_ctx=4096)
    refusal = growing.refused("completions", model="set", prompt=[1] * 600)
    assert "serve with a larger --context (up to 6000)" in refusal.message
    assert context(growing, "set") == 512


def test_a_context_that_does_not_fit_leaves_the_model_loaded(tmp_path):
    # Each token takes 20 KiB, so 4,096 fit and 30,000 do not.
    file = shapes.write(tmp_path / "big.gguf", "llama3.2-3b", layers=5, vocabulary=259)
    with Running(file, "--memory=750MB", **USUAL) as server:
        pid = server.worker("big").pid
        refusal = server.refused("completions", model="big", prompt=[1] * 30_000)
        assert "does not fit in memory" in refusal.message
        ollama(server, "big", num_ctx=30_000)
        assert (context(server, "big"), server.worker("big").pid) == (512, pid)


def test_a_context_that_shrank_to_fit_a_card_grows_and_layers_give_way(tmp_path):
    file = shapes.write(tmp_path / "big.gguf", "llama3.2-3b", layers=5, vocabulary=259)
    with Running(file, env=Cards(tmp_path / "cards", 1600, instant=True).env) as server:
        assert context(server, "big") < 16384
        assert "6 of 6 layers" in server.card("big")["worker"]["device"]
        server.ask("completions", model="big", prompt=[1] * 12_000, max_tokens=1)
        assert context(server, "big") == 16384
        assert "With a context of 16384, that holds" in server.card("big")["worker"]["why"]
