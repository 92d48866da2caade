import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cortexlite.ipc import limits
from tests.kit.server import CHAT, ROOT, Running, error_of, eventually, posix_only, with_limits

ENDLESS = {"model": "llama", "prompt": "a", "n": 64, "max_tokens": 4000, "ignore_eos": True}


def send(server, body, withheld=0):
    """Send a request on a socket of its own, and read nothing."""
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
    )
    connection = socket.create_connection(server.address, timeout=30)
    connection.sendall(head.encode() + data[: len(data) - withheld])
    return connection


def sequences(server, model):
    return sum(server.metric(f"sequences_{state}", model) for state in ("running", "waiting"))


@pytest.mark.parametrize("queue", [20, limits.QUEUED_SEQUENCES])
def test_200_requests_at_once_each_get_a_whole_reply_or_a_429(llama, queue):
    def ask(index):
        body = {"prompt": f"{index}:", "echo": True, "max_tokens": 200, "ignore_eos": True}
        reply = server.post("completions", model="llama", **body)
        if reply.status_code != 200:
            error_of(reply, 429)
            assert int(reply.headers["retry-after"]) > 0
        else:
            assert reply.json()["choices"][0]["text"].startswith(f"{index}:")
            assert reply.json()["usage"]["completion_tokens"] == 200
        return reply.status_code

    with (
        Running(llama, f"--max-queue={queue}", "--threads=1") as server,
        ThreadPoolExecutor(200) as pool,
    ):
        assert set(pool.map(ask, range(200))) == ({200, 429} if queue == 20 else {200})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "prompt", [[100], [[n] * 1500 for n in range(100, 110)]], ids=["generating", "reading"]
)
def test_a_client_that_leaves_stops_its_work(server, stream, prompt):
    with send(server, ENDLESS | {"model": CHAT, "prompt": prompt, "n": 100, "stream": stream}):
        eventually(lambda: server.metric("sequences_waiting", CHAT))
    eventually(lambda: not sequences(server, CHAT))  # the work itself would take hours


def test_clients_that_stall_hold_up_nobody_and_lose_their_own_job(llama):
    flood = ENDLESS | {"stream": True, "n": 128, "max_tokens": 60, "prompt": ["a"] * 16}
    with (
        Running(llama, "--threads=1") as server,
        send(server, ENDLESS, withheld=5),
        send(server, flood) as deaf,
    ):
        eventually(lambda: sequences(server, "llama"))
        assert server.ask("completions", model="llama", prompt="a", ignore_eos=True)
        assert sequences(server, "llama")
        eventually(lambda: not sequences(server, "llama"), 60)
        with deaf.makefile("rb") as lines:
            assert "stopped reading" in next(line for line in lines if b'"error"' in line).decode()


def test_a_stream_that_waits_is_kept_alive(llama):
    with (
        Running(llama, **with_limits(KEEP_ALIVE_SECONDS=0.2)) as server,
        send(server, ENDLESS | {"stream": True, "n": 1}) as connection,
    ):
        worker = server.worker("llama")
        with connection.makefile("rb") as lines:
            next(lines)
            worker.suspend()
            try:
                assert b": keep-alive\n" in lines
            finally:
                worker.resume()


def test_a_body_that_stops_arriving_is_a_408_and_closes_its_connection(llama):
    with (
        Running(llama, **with_limits(BODY_SECONDS=0.2)) as server,
        send(server, ENDLESS, withheld=5) as connection,
        connection.makefile("rb") as reply,
    ):
        head, _, body = reply.read().partition(b"\r\n\r\n")  # which returns once it closes
    assert head.startswith(b"HTTP/1.1 408")
    error = json.loads(body)["error"]
    assert (error["type"], "took more than 0.2 s" in error["message"]) == ("timeout_error", True)


@posix_only("the soak counts file descriptors")
def test_a_short_soak_leaves_memory_files_and_the_idle_cpu_flat(llama, starters):
    command = [sys.executable, "-m", "scripts.soak", llama, "--requests=600"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_metrics_count_by_model(llama):
    with Running(llama) as server:
        for _ in range(2):
            server.ask("completions", model="llama", prompt=[1] * 50, max_tokens=3, ignore_eos=True)
        server.refused("completions", 404, model="unknown-name", prompt="a")
        expected = {
            "requests_total": 2,
            "prompt_tokens_total": 100,
            "cached_tokens_total": 49,
            "completion_tokens_total": 6,
            "time_to_first_token_seconds_count": 2,
            "kv_cells": 4096 + 256,
            "kv_cells_used": 52,
        }
        assert {name: server.metric(name, "llama") for name in expected} == expected
        assert "unknown-name" not in server.http.get("/metrics").text
