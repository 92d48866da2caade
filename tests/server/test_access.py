import json
import socket

import httpx2
import pytest

from cortexlite.server.app import ROUTES
from tests.kit.server import Running, cortexlite, error_of, eventually, failure_line, user

KEY = "s3cret-key"


@pytest.fixture(scope="module")
def locked(tiny_folder):
    allowed = ["--allow-host=box.example", "--allow-origin=https://app.example/"]
    with Running(
        tiny_folder / "llama.gguf", *allowed, "--log-json", "--verbose", key=KEY
    ) as server:
        yield server


def test_only_health_and_the_page_are_keyless(locked):
    def without(method, path, **headers):
        return httpx2.request(method, locked.url + path, headers=headers, trust_env=False)

    guarded = [(r.method, r.path) for r in ROUTES if not r.path.startswith("/health")]
    for method, path in [*guarded, ("GET", "/openapi.json"), ("GET", "/static/../metrics")]:
        reply = without(method, path)
        assert (reply.status_code, "API key" in reply.text) == (401, True)
    assert error_of(without("GET", "/v1/models"), 401).code == "invalid_api_key"
    for wrong in ("Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", KEY, f"Basic {KEY}"):
        error_of(without("GET", "/v1/models", authorization=wrong), 401)
    for path in (
        "/health",
        "/healthz",
        "/v1/health",
        "/v1/healthz",
        "/",
        "/docs",
        "/static/style.css",
    ):
        assert without("GET", path).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[(host, 200) for host in ("localhost:1", "127.0.0.1", "[::1]:80", "BOX.example:8")],
        *[
            (host, 403)
            for host in ("evil.example", "localhost.example.com", "127.0.0.1.example", "")
        ],
    ],
)
def test_hosts(locked, host, status):
    assert locked.http.get("/v1/models", headers={"host": host}).status_code == status


@pytest.mark.parametrize(
    "origin",
    [
        "tauri://localhost",
        "app://.",
        "vscode-webview://a1",
        "http://localhost:5173",
        "https://app.example",
    ],
)
def test_local_and_listed_origins_pass_their_preflight(locked, origin):
    asked = "authorization,x-stainless-os"
    headers = {"origin": origin, "access-control-request-headers": asked, "authorization": ""}
    reply = locked.http.options("/v1/chat/completions", headers=headers)
    assert (reply.status_code, reply.headers["access-control-allow-headers"]) == (204, asked)
    reply = locked.http.get("/v1/models", headers={"origin": origin})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    ["http://localhost.example.com", "null", "http://app.example", "http://localhost@evil.example"],
)
def test_a_foreign_origin_is_refused_before_anything_happens(locked, origin):
    reply = locked.http.post("/v1/models/stop", json={"model": "llama"}, headers={"origin": origin})
    assert "--allow-origin" in error_of(reply, 403).message
    assert "access-control-allow-origin" not in reply.headers
    assert locked.card("llama")["loaded"]


def test_with_any_host_allowed_a_request_needs_none():
    with Running("--allow-host=*") as server:
        for origin, status in (("http://localhost", 200), ("http://other.example", 403)):
            with socket.create_connection(server.address, 30) as connection:
                connection.sendall(f"GET /health HTTP/1.0\r\nOrigin: {origin}\r\n\r\n".encode())
                assert int(connection.recv(100).split()[1]) == status


def test_a_poll_that_awaits_the_key_is_not_logged_but_a_wrong_key_is(locked):
    polls = {
        "awaiting": {},
        "wrong-1": {"authorization": "Bearer a"},
        "wrong-2": {"x-api-key": "a"},
    }
    for name, key in polls.items():
        headers = key | {"x-poll": "1", "x-request-id": name}
        httpx2.get(f"{locked.url}/v1/models", headers=headers, trust_env=False)
    eventually(lambda: all(name in locked.log for name in polls))
    lines = map(json.loads, locked.log.splitlines())
    levels = [line["level"].lower() for line in lines if line.get("request_id") in polls]
    assert levels == ["debug", "info", "info"]


def test_another_address_needs_a_key_or_a_flag():
    assert "--no-api-key" in failure_line(cortexlite("serve", "--host=0.0.0.0", "--port=0"))


def test_the_log_has_one_line_a_request_and_no_prompt_or_key(locked):
    good = locked.post("chat/completions", model="llama", messages=user("PRIVATE"), max_tokens=2)
    locked.post("chat/completions", model="llama", messages=[{"role": "PRIVATE"}])
    locked.http.get("/x%0Ay?key=PRIVATE", headers={"x-request-id": "mine-1"})
    eventually(lambda: "mine-1" in locked.log)
    lines = [json.loads(line) for line in locked.log.splitlines()]
    (line,) = [line for line in lines if line.get("request_id") == good.headers["x-request-id"]]
    assert (line["status"], line["model"], line["prompt_tokens"]) == (200, "llama", 16)
    assert "PRIVATE" not in locked.log
    assert KEY not in locked.log


def test_a_path_cannot_forge_a_log_line(lab):
    error_of(lab.http.get("/a%0Astatus=200%1B"), 404)
    eventually(lambda: 'path="/a\\nstatus=200\\u001b"' in lab.log)
    error_of(lab.http.get("/v1/completions"), 405)
