import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from cortexlite.models.model import Model
from tests.kit.server import Running, cortexlite, eventually, failure_line

LONG = {"prompt": "a", "max_tokens": 1500, "ignore_eos": True}


def test_a_model_loads_once_on_demand_and_unloads_when_idle(tiny_folder):
    with Running("--models-dir", tiny_folder, "--idle-timeout=1") as server:
        assert server.loaded() == set()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: server.ask("completions", model="llama", prompt="a"), range(8)))
        assert server.log.count("Loaded llama on CPU") == 1
        eventually(lambda: not server.workers())
        assert server.loaded() == set()
        assert server.complete("llama", "a")


def test_the_least_recently_used_model_makes_room(tiny_folder):
    with Running("--models-dir", tiny_folder, "--memory=200MB", "--threads=1") as server:
        for model in ("llama", "mamba", "llama", "lfm2"):
            server.ask("completions", model=model, prompt="a")
        assert server.loaded() == {"llama", "lfm2"}


def test_a_model_that_is_answering_finishes_before_it_is_evicted(tiny_folder):
    with Running("--models-dir", tiny_folder, "--memory=100MB", "--threads=1") as server:
        usage = {"stream": True, "stream_options": {"include_usage": True}, "n": 4}
        with server.http.stream(
            "POST", "/v1/completions", json=LONG | usage | {"model": "llama"}
        ) as reply:
            assert server.ask("completions", model="mamba", prompt="a")
            last = reply.read().split(b"data: ")[-2]
        assert json.loads(last)["usage"]["completion_tokens"] == 6000
        assert server.loaded() == {"mamba"}


def test_start_and_stop_set_the_context_and_say_what_cannot_be(llama):
    with Running(llama) as server:
        assert "context of 64" in server.ask("models/start", model="llama", ctx_len=64)["message"]
        assert "holds 64" in server.refused("completions", model="llama", prompt=[1] * 64).message
        server.ask("models/start", model="llama", ctx_len=10**6)
        assert server.card("llama")["context_length"] == 4096
        server.ask("models/stop", model="llama")
        assert server.loaded() == set()
        assert (
            server.refused("models/start", model="llama", model_path=str(llama)).param
            == "model_path"
        )


def test_too_little_memory_is_refused_with_numbers(llama):
    line = failure_line(cortexlite("serve", llama, "--port=0", "--memory=50MB"))
    assert re.search(r"needs about [78]\d MB", line)
    assert "budget is 50 MB" in line


@pytest.mark.parametrize("name", ["{outside}", "../outside", "../outside.gguf", "outside", "a\0b"])
def test_a_request_cannot_name_a_path(lab, tiny_folder, llama, name):
    outside = shutil.copy(llama, tiny_folder.parent / "outside.gguf")
    assert Model("", (outside,)).header
    body = {"model": name.format(outside=outside), "prompt": "a"}
    for path in ("completions", "models/start", "models/pull"):
        lab.refused(path, 404, **body)


def test_a_request_that_arrives_during_a_restart_gets_the_new_context(llama):
    with Running(llama, "--threads=1") as server, ThreadPoolExecutor() as pool:
        worker = server.worker("llama")
        worker.suspend()
        pool.submit(server.ask, "completions", model="llama", prompt="a")
        eventually(lambda: server.card("llama")["worker"]["requests"])
        started = pool.submit(server.ask, "models/start", model="llama", ctx_len=512)
        eventually(lambda: server.card("llama")["context_length"] == 512)
        server.ask("completions", model="llama", prompt="a")
        worker.resume()
        assert "context of 512" in started.result()["message"]
