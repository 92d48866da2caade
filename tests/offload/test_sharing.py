"""Several models on one card, and a card that has less memory than it seemed to."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from tests.kit import fork, shapes
from tests.kit.server import (
    EMBEDDER,
    Running,
    cortexlite,
    eventually,
    failure_line,
    held_in,
    with_limits,
)

# Each model takes 340 MiB, and 20 KiB for each token of context. A card keeps 1,024 MiB free.
HOLDS_ONE, HOLDS_TWO = 1600, 2200
SHORT = {"prompt": [1], "max_tokens": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("pair")
    for name in "ab":
        shapes.write(made / f"{name}.gguf", "llama3.2-3b", layers=5, vocabulary=259)
    return made


def whole(server, model):
    worker = server.card(model)["worker"]
    return worker["device"] == "CARD0 (virtual card), 6 of 6 layers"


def test_an_idle_model_gives_way_but_not_to_an_embedder(folder, cards, starters):
    card = cards(HOLDS_ONE, instant=True)
    with Running("--models-dir", folder, env=card.env) as server:
        for model in "ab":
            server.ask("completions", model=model, **SHORT)
            assert server.loaded() == {model} and whole(server, model)
        card.occupy(0, 150)
        server.ask("models/start", model=EMBEDDER)
        assert server.loaded() == {"b", EMBEDDER}
        assert "It shares the GPU with b." in server.card(EMBEDDER)["worker"]["why"]


def test_no_model_leaves_while_another_card_is_free(folder, cards):
    with Running("--models-dir", folder, env=cards(4096, 4096, instant=True).env) as server:
        for model in "ab":
            server.ask("completions", model=model, **SHORT)
        used = {server.card(model)["worker"]["cards"][0]["device"] for model in "ab"}
        assert used == {"CARD0", "CARD1"}


def test_a_busy_model_stays_and_the_other_spreads_once_it_has_gone(folder, cards):
    card = cards(HOLDS_ONE, instant=True)
    with Running("--models-dir", folder, env=card.env) as server, ThreadPoolExecutor() as pool:
        server.ask("completions", model="a", **SHORT)
        (busy := server.worker("a")).suspend()
        reply = pool.submit(server.ask, "completions", model="a", **SHORT)
        eventually(lambda: server.card("a")["worker"]["requests"])
        assert "shares the GPU with a" in server.ask("models/start", model="b")["message"]
        busy.resume()
        assert reply.result() and not whole(server, "b")
        server.ask("models/stop", model="a")
        server.ask("completions", model="b", **SHORT)
        assert whole(server, "b")


def test_named_models_shorten_their_contexts_to_share_a_card(folder, cards):
    card = cards(HOLDS_TWO, instant=True)
    assert (
        json.loads(cortexlite("show", folder / "a.gguf", "--json", env=card.env).stdout)["context"]
        == 32768
    )
    with Running(folder / "a.gguf", folder / "b.gguf", env=card.env) as server:
        assert whole(server, "a") and whole(server, "b")
        assert max(server.card(model)["context_length"] for model in "ab") < 32768
        assert not card.account().refused


def test_a_load_whose_memory_another_program_takes_is_planned_again(folder, cards, tmp_path):
    card = cards(4096, instant=True)
    gate = tmp_path / "gate"
    held = held_in("cortexlite.pool.pool.cache_memory", gate)  # after the plan, before the load
    with (
        Running("--models-dir", folder, env=card.env, **held) as server,
        ThreadPoolExecutor() as pool,
    ):
        started = pool.submit(server.ask, "models/start", model="a")
        eventually(gate.exists)
        card.occupy(0, 3500)
        gate.unlink()
        eventually(lambda: "a ran out of memory on CARD0, so it is planned again" in server.log)
        eventually(gate.exists)
        gate.unlink()
        assert "A larger plan ran out of memory" in started.result()["message"]
        assert server.ask("completions", model="a", **SHORT)


def test_a_card_that_overstates_its_memory_gets_less_until_the_model_loads(folder, cards):
    with Running(folder / "a.gguf", env=cards(4096, instant=True, hidden=3400).env) as server:
        assert "planned again, smaller" in server.log
        assert whole(server, "a") and server.card("a")["context_length"] < 32768


def test_layers_that_were_asked_for_and_do_not_fit_are_an_error(folder, cards):
    flags = "--port=0", "--gpu-layers=6"
    result = cortexlite("serve", folder / "a.gguf", *flags, env=cards(200, instant=True).env)
    assert "not enough memory" in failure_line(result)


def test_prices_are_timed_once_so_a_seed_holds_and_a_damaged_file_is_replaced(
    llama, cards, tmp_path
):
    env, file = cards(4096).env | {"CORTEXLITE_HOME": str(tmp_path)}, tmp_path / "prices.json"
    file.write_text("{")
    with Running(llama, env=env) as server:
        (prices,) = json.loads(first := file.read_text())["prices"].values()
        assert prices["one_row"] > 0
        body = {"model": "llama", "prompt": "abc" * 20, "seed": 1, "logprobs": 1, "max_tokens": 40}
        choices = server.ask("completions", **body)["choices"]
        server.ask("models/stop", model="llama")
        assert server.ask("completions", **body)["choices"] == choices
        assert file.read_text() == first


def test_a_model_too_large_for_the_host_takes_the_card_even_from_a_named_one(folder, cards):
    flags = folder / "a.gguf", "@installed", "--models-dir", folder
    small_host = {"preexec_fn": partial(fork.set_machine_memory, 300 * 10**6)}
    with Running(*flags, env=cards(HOLDS_ONE, instant=True).env, **small_host) as server:
        server.ask("completions", model="b", **SHORT)
        assert server.loaded() == {"b"} and whole(server, "b")


def test_a_worker_that_waits_for_its_card_is_not_taken_for_hung(llama, cards):
    impatient = with_limits(IDLE_HANG_SECONDS=1)
    with Running(llama, env=cards(4096).env, **impatient) as server, ThreadPoolExecutor() as pool:
        (worker := server.worker("llama")).suspend()
        reply = pool.submit(server.ask, "completions", model="llama", **SHORT)
        time.sleep(2.5)
        worker.resume()
        assert reply.result()


def test_a_named_model_that_is_stopped_and_started_while_it_is_measured_loads(
    llama, cards, tmp_path
):
    with (
        Running(llama, "--cache-dir", tmp_path / "cache", env=cards(4096).env) as server,
        ThreadPoolExecutor() as pool,
    ):
        server.ask("models/stop", model="llama")
        calls = [pool.submit(server.ask, "models/start", model="llama")]
        (measuring,) = eventually(psutil.Process(server.process.pid).children)
        measuring.suspend()
        for action in ("stop", "start"):
            calls.append(pool.submit(server.ask, f"models/{action}", model="llama"))
            time.sleep(0.2)
        measuring.resume()
        assert [call.result(30)["status"] for call in calls] == ["loaded", "unloaded", "loaded"]
