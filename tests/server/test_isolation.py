"""No request holds up another, outlives its client, or takes memory past the limits.

Nothing here is timed: the slow thing is held still, or is still running when the quick one ends.
"""

import hashlib
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import psutil
import pytest
from filelock import FileLock

from cortexlite.ipc import limits
from tests.kit import tiny
from tests.kit.server import (
    CHAT,
    Running,
    begin,
    eventually,
    gone,
    held_in,
    posix_only,
    user,
    with_limits,
)

LONG = {"model": "llama", "prompt": "a", "max_tokens": 4000, "ignore_eos": True}


def requests(server, model="llama"):
    return (server.card(model)["worker"] or {}).get("requests", 0)


def memory(server):
    return psutil.Process(server.process.pid).memory_info().rss


def test_health_answers_while_a_large_reply_is_built(llama, tmp_path):
    body = LONG | {"n": 16, "max_tokens": 60, "logprobs": True, "top_logprobs": 20}
    gate = tmp_path / "gate"
    held = held_in("cortexlite.protocols.openai.chat.ChatReply.body", gate)
    with Running(llama, **held) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.post, "chat/completions", messages=user("a"), **body)
        eventually(gate.exists, 120)  # the server has begun the reply, and is held there
        try:
            assert server.http.get("/health", timeout=20).is_success
            assert server.complete("llama", "a")
            assert not reply.done()
        finally:
            gate.unlink()
        last = reply.result().json()["choices"][15]["logprobs"]["content"][-1]
    assert len(last["top_logprobs"]) == 20


def test_pulls_behind_a_lock_block_nothing_end_with_their_clients_and_let_the_server_stop(
    hub, llama
):
    hub.repos["acme/m"] = {"m.gguf": (data := llama.read_bytes())}
    blob = hub.cache / "models--acme--m/blobs" / hashlib.sha256(data).hexdigest()
    with Running(llama, env=hub.env) as server, FileLock(f"{blob}.cortexlite.incomplete.lock"):

        def pull(stack):
            reply = stack.enter_context(
                server.http.stream("POST", "/v1/models/pull", json={"model": "acme/m"})
            )
            return reply.status_code

        with ExitStack() as stack:
            assert [pull(stack) for _ in range(limits.PULLS + 1)] == [200] * limits.PULLS + [429]
            assert server.ask("responses", model="llama", input="a", max_output_tokens=1)
            assert server.card("llama")
        with ExitStack() as stack:
            eventually(lambda: pull(stack) == 200)
            server.process.terminate()
            eventually(lambda: server.http.get("/health").status_code == 503)
            server.process.terminate()
            assert server.process.wait(10) == 0


def test_a_small_request_passes_a_large_one_whose_work_ends_with_its_client(server):
    prompts = [f"{n} " + "word, " * 300 + "x" * 5000 for n in range(2048)]
    worker, waiting = server.worker(CHAT), server.metric("sequences_waiting", CHAT)
    with begin(server, "/v1/completions", {"model": CHAT, "prompt": prompts}):
        eventually(lambda: requests(server, CHAT))
        server.ask("completions", model=CHAT, prompt="a", max_tokens=1)
        assert server.metric("sequences_waiting", CHAT) == waiting  # it has yet to be tokenized
    before = worker.cpu_times().user
    eventually(lambda: worker.cpu_percent(0.3) < 5)
    assert worker.cpu_times().user - before < 1


@pytest.mark.parametrize("tools", [[], [{"type": "function", "function": {"name": "f"}}]])
def test_a_small_chat_passes_others_that_are_as_small_but_slow_to_render(lab, says, tools):
    endless = "{% for _ in messages %}{% for _ in messages %}{% for _ in messages %}"
    template = endless + "{% endfor %}" * 3 + tiny.TEMPLATE
    model = says("Hi", metadata={"tokenizer.chat_template": template})
    body = {"model": model, "messages": user("a"), "tools": tools, "max_tokens": 1}
    slow = body | {"messages": [{"role": "assistant", "content": "b"}, *user("a")] * 1000}
    lab.ask("chat/completions", **body)
    with begin(lab, "/v1/chat/completions", slow), begin(lab, "/v1/chat/completions", slow):
        eventually(lambda: requests(lab, model) == 2)
        lab.ask("chat/completions", **body)
        eventually(lambda: requests(lab, model) == 2, seconds=1)  # neither has reached its limit


def test_a_small_request_runs_beside_one_that_fills_the_context(starters):
    with (
        Running(CHAT, "--context=4096") as server,
        begin(server, "/v1/completions", {"model": CHAT, "prompt": [1000] * 4090}),
    ):
        eventually(lambda: server.metric("sequences_running", CHAT))
        server.ask("completions", model=CHAT, prompt=[2000] * 100, max_tokens=8)
        assert server.metric("sequences_running", CHAT) == 1


def test_a_finished_stream_that_is_not_read_lets_its_model_go(tiny_folder):
    with Running("--models-dir", tiny_folder, "--memory=100MB", "--threads=1") as server:
        unread = LONG | {"stream": True, "n": 64, "max_tokens": 200, "logprobs": 20}
        with begin(server, "/v1/completions", unread):
            eventually(lambda: requests(server))
            assert server.http.post(
                "/v1/completions", json={"model": "mamba", "prompt": "a"}, timeout=40
            ).is_success
            assert "model=llama" not in server.log  # its request is still open


def test_an_eviction_is_undone_when_its_request_leaves(tiny_folder):
    with Running("--models-dir", tiny_folder, "--memory=100MB", "--threads=1") as server:
        with begin(server, "/v1/completions", LONG | {"n": 128}):
            eventually(lambda: requests(server))
            worker = server.worker("llama")
            with begin(server, "/v1/completions", {"model": "mamba", "prompt": "a"}):
                eventually(lambda: server.card("llama")["worker"]["unloads_in"] == 0)
            eventually(lambda: len(server.workers()) == 1)
        assert server.complete("llama", "b")
        assert server.worker("llama") == worker


def test_abandoned_requests_silent_connections_and_unfinished_bodies_all_end(llama):
    with Running(llama, **with_limits(HEADER_SECONDS=3)) as server, ExitStack() as stack:
        silent, trickling = (
            stack.enter_context(socket.create_connection(server.address, 60)) for _ in "ab"
        )
        trickling.sendall(b"GET /health HTTP/1.1\r\nhost: loc")
        worker, before = server.worker("llama"), memory(server)
        worker.suspend()
        for _ in range(20):
            with begin(server, "/v1/completions", {"model": "llama", "prompt": "a" * 10**7}):
                eventually(lambda: requests(server) or gone(worker.pid))
            eventually(lambda: not requests(server))
        assert memory(server) - before < 100 * 10**6
        while not gone(worker.pid):  # clients that give up do not keep it alive
            with suppress(httpx2.TimeoutException):
                server.http.post("/v1/completions", json=LONG, timeout=1)
        for _ in range(25):
            stack.enter_context(
                begin(server, "/v1/completions", {"prompt": "a" * 16 * 10**6}, cut=1)
            )
        assert memory(server) - before < limits.RECEIVING_BYTES + 130 * 10**6
        assert server.complete("llama", "a")
        assert (silent.recv(1), trickling.recv(1)) == (b"", b"")


def test_references_are_limited_before_they_are_expanded(lab, says):
    model = says(*(f"{n} " + "a" * 200 for n in range(40)))
    (item,) = lab.ask("responses", model=model, input="?")["output"]
    before = memory(lab)
    for path in ("responses", "responses/input_tokens"):
        error = lab.refused(path, model=model, input=[{"id": item["id"]}] * 9999)
        assert "With what it refers to" in error.message
    assert memory(lab) - before < 30 * 10**6


@posix_only("Windows lets nobody change a loaded file")
@pytest.mark.parametrize("how", ["deleted", "renamed over", "overwritten"])
def test_a_loaded_model_follows_its_file(lab, says, tiny_folder, tmp_path, how):
    path = tiny_folder / f"{says('old')}.gguf"
    assert lab.complete(path.stem, "a")[0]["text"] == "old"
    worker, new = lab.worker(path.stem), tiny.scripted(tmp_path / "new.gguf", ["newer"])
    if how == "deleted":
        path.unlink()
        eventually(lambda: gone(worker.pid))
    else:
        (shutil.copy if how == "overwritten" else shutil.move)(new, path)
        assert lab.complete(path.stem, "a")[0]["text"] == "newer"
