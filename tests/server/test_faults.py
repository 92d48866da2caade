import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.kit.fork import WINDOWS
from tests.kit.server import (
    KILLED,
    Running,
    cortexlite,
    disk_fills_at,
    error_of,
    eventually,
    failure_line,
    gone,
    user,
    with_a_bug_in,
    with_limits,
)

LONG = {"model": "llama", "extra_body": {"ignore_eos": True}}


def long_chat(server, n=16, **options):
    return server.openai.chat.completions.create(messages=user("a"), n=n, **LONG, **options)


def test_a_killed_worker_fails_its_own_requests_and_is_replaced(tiny_folder):
    with (
        Running("--models-dir", tiny_folder, "--threads=1") as server,
        ThreadPoolExecutor() as pool,
    ):
        streams = [
            long_chat(server, stream=True),
            server.openai.responses.create(input="a", stream=True, **LONG),
        ]
        blocking = pool.submit(long_chat, server)
        other = pool.submit(
            server.ask, "completions", model="mamba", prompt="a", max_tokens=2000, ignore_eos=True
        )
        eventually(lambda: server.card("llama")["worker"]["requests"] == 3)
        server.worker("llama").kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match=f"ended with {KILLED}"):
                list(stream)
        with pytest.raises(openai.InternalServerError, match=f"ended with {KILLED}"):
            blocking.result()
        assert other.result()["usage"]["completion_tokens"] == 2000
        assert server.complete("llama", "a")


def test_a_hung_worker_is_ended(llama):
    with Running(llama, **with_limits(IDLE_HANG_SECONDS=2)) as server:
        stream, worker = long_chat(server, stream=True), server.worker("llama")
        worker.suspend()
        with pytest.raises(openai.APIError, match="hung"):
            list(stream)
        eventually(lambda: gone(worker.pid))
        assert server.complete("llama", "a")


@pytest.mark.parametrize("idle_timeout", [0, 300])
def test_a_model_that_keeps_crashing_backs_off_and_recovers(llama, idle_timeout):
    with Running(llama, f"--idle-timeout={idle_timeout}") as server:
        for _ in range(3):
            stream = long_chat(server, stream=True)
            server.worker("llama").kill()
            with pytest.raises(openai.APIError):
                list(stream)
        reply = server.post("completions", model="llama", prompt="a")
        assert "crashed 3 times" in error_of(reply, 503).message
        assert int(reply.headers["retry-after"]) in (1, 2)
        eventually(lambda: server.post("completions", model="llama", prompt="a").is_success)


@pytest.mark.parametrize("how", ["SIGTERM", "stdin"])
def test_stopping_drains_running_requests(llama, how):
    with Running(llama, "--threads=1") as server:
        stream, worker = long_chat(server, n=2, stream=True, max_tokens=900), server.worker("llama")
        worker.suspend()
        if not WINDOWS:  # there a worker has a console of its own
            worker.terminate()  # as a signal to the whole process group would
        if how == "SIGTERM":
            server.process.terminate()
        else:
            server.stdin.close()
        eventually(lambda: server.http.get("/health").status_code == 503)
        server.refused("completions", 503, model="llama", prompt="a")
        worker.resume()
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 2
        assert server.process.wait(10) == 0
        assert gone(worker.pid)
        assert server.stdout.read() == b""


@pytest.mark.parametrize("how", ["deadline", "second signal"])
def test_draining_ends_with_an_error_for_what_is_left(llama, how):
    with Running(llama, f"--drain-timeout={0.2 if how == 'deadline' else 600}") as server:
        stream = long_chat(server, n=128, stream=True)
        server.worker("llama").suspend()
        server.process.terminate()
        if how == "second signal":
            eventually(lambda: server.http.get("/health").status_code == 503)
            server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(10) == 0


def test_no_worker_outlives_a_killed_server(llama):
    with Running(llama) as server:
        assert server.greeting.keys() == {"url", "pid", "version"}
        assert server.greeting["pid"] == server.process.pid
        worker = long_chat(server, stream=True) and server.worker("llama")
        server.process.kill()
        eventually(lambda: gone(worker.pid))


def test_a_port_in_use_is_one_line(lab):
    with socket.socket() as second, pytest.raises(OSError) as in_use:
        second.bind(lab.address)
    assert in_use.value.strerror in failure_line(cortexlite("serve", "--port", lab.address[1]))


def test_a_full_disk_fails_the_new_response_and_keeps_the_old(llama, tmp_path):
    env = {"CORTEXLITE_HOME": str(tmp_path)}
    body = {"model": "llama", "input": "a", "max_output_tokens": 1}
    large = body | {"metadata": {"notes": "a" * 300_000}}
    with Running(llama, env=env, **disk_fills_at(200_000)) as server:
        kept = server.ask("responses", **body)
        assert "response store" in server.refused("responses", 507, **large).message
        events = server.post("responses", stream=True, **large).text.split("\ndata: ")
        assert json.loads(events[-1])["type"] == "error"
        assert server.http.get(f"/v1/responses/{kept['id']}").json() == kept
        assert server.ask("responses", **body)


def test_two_servers_share_a_home_and_a_kill_loses_no_answered_response(llama, tmp_path):
    env = {"CORTEXLITE_HOME": str(tmp_path)}
    body = {"model": "llama", "input": "a", "max_output_tokens": 1}
    with (
        Running(llama, env=env) as doomed,
        Running(llama, env=env) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        asked = [pool.submit(server.ask, "responses", **body) for server in [doomed, other] * 60]
        asked[40].result()
        doomed.process.kill()
        answered = [future.result() for future in asked if not future.exception()]
        assert len(answered) > 60
        assert [other.http.get(f"/v1/responses/{r['id']}").json() for r in answered] == answered


def test_a_bug_in_mid_stream_reaches_the_client_as_an_error(llama):
    bug = with_a_bug_in("cortexlite.server.http.relay._add_and_encode")
    with Running(llama, **bug) as server:
        with pytest.raises(openai.APIError, match="Its log has the details"):
            list(long_chat(server, stream=True))
        eventually(lambda: "status=500" in server.log)
