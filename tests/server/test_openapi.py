"""Schemathesis against the server's own description of itself."""

import re

import msgspec
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from cortexlite.models.library import Library
from cortexlite.server.app import ROUTES
from tests.kit import audio, tiny
from tests.kit.hub import Hub
from tests.kit.server import EMBEDDER, RERANKER, Running

MODELS = {"embed": EMBEDDER, "rerank": RERANKER}
CHECKS = [not_a_server_error, response_schema_conformance]
MANAGING = re.compile("/models/|{id}|/api/(pull|delete|create|copy|push)|/audio/|/hub/")


@pytest.fixture(scope="module")
def target(starters, tmp_path_factory):
    llama = tiny.random_model(tmp_path_factory.mktemp("tiny") / "llama.gguf", controls=tiny.FILL_IN)
    # A generated pull or delete must reach neither the real hub nor the other tests' home.
    hub = Hub(tmp_path_factory.mktemp("hub"))
    real = [f"{name}={Library().locate(name).files[0]}" for name in (EMBEDDER, RERANKER)]
    with Running(llama, *real, "--context=256", env=hub.env) as server:
        yield server, schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    hub.close()


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_no_generated_request_gets_a_5xx_or_kills_a_worker(target, route):
    server, schema = target
    operation = schema[route.path][route.method]
    fields = msgspec.structs.fields(route.body) if route.body else []
    required, statuses = {"input", "prompt", *(f.name for f in fields if f.required)}, set()
    modes = list(GenerationMode) if route.body else [GenerationMode.POSITIVE]

    @settings(max_examples=40, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes), st.randoms())
    def check(case, random):
        if isinstance(case.body, dict) and not MANAGING.search(route.path):
            case.body = dict(case.body)  # it may be one of the description's own examples
            case.body["model"] = next((MODELS[k] for k in MODELS if k in route.path), "llama")
            case.body.pop("keep_alive", None)
            # Most bodies would be refused for one field or another before a worker saw them.
            case.body["input"] = case.body.get("input") or "a"
            optional = sorted(case.body.keys() - required)
            for name in random.sample(optional, max(len(optional) - random.choice([1, 3, 99]), 0)):
                del case.body[name]
        statuses.add(
            case.call_and_validate(base_url=server.url, checks=CHECKS, timeout=60).status_code
        )

    # Hypothesis also draws on the constants of whatever is imported, so a round may have no 200.
    for number in range(15):
        seed(number)(check)()
        if 200 in statuses or MANAGING.search(route.path):
            break
    else:
        pytest.fail(f"No request reached a worker. The statuses were {statuses}.")
    assert server.log.count("Loaded ") == 3
    assert "ended with" not in server.log


def test_each_route_that_manages_succeeds_as_it_is_described(hub, llama, tmp_path):
    """Fuzzing cannot guess a name, an id or a sound, so it sees these routes refuse."""
    hub.repos = {name: {"m.gguf": llama.read_bytes()} for name in ("acme/a", "acme/b", "acme/c")}
    hub.repos["acme/ears"] = {
        "ears.gguf": tiny.scripted(tmp_path / "ears.gguf", ["Hello"]).read_bytes(),
        "mmproj.gguf": audio.projector(tmp_path / "mmproj.gguf", width=320).read_bytes(),
    }
    with Running(env=hub.env) as server:
        server.ask("models/pull", model="acme/ears", stream=False)
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        untried = {(route.method, route.path) for route in ROUTES if MANAGING.search(route.path)}

        def call(method, path, id=None, status=200, query=None, **body):
            untried.remove((method, path))
            given = {"path_parameters": {"id": id}} if id else {"body": body} if body else {}
            case = schema[path][method].Case(**given, query=query)
            reply = case.call_and_validate(base_url=server.url, checks=CHECKS)
            assert reply.status_code == status, reply.text

        call("GET", "/v1/hub/search", query={"q": "acme"})
        call("GET", "/v1/hub/repos/{id}", "acme/a")
        call("POST", "/v1/models/pull", model="acme/a", stream=False)
        call("POST", "/api/pull", model="acme/b", stream=False)
        server.ask("models/pull", model="acme/c", background=True)
        call("POST", "/v1/models/cancel", model="acme/c")
        call("POST", "/v1/models/start", model="acme/a")
        call("GET", "/v1/models/{id}", "acme/a")
        stored = server.ask("responses", model="acme/a", input="a", max_output_tokens=1)
        call("GET", "/v1/responses/{id}", stored["id"])
        call("DELETE", "/v1/responses/{id}", stored["id"])
        call("POST", "/api/create", model="mine", stream=False, **{"from": "acme/ears"})
        call("POST", "/api/copy", source="mine", destination="twin")
        call("POST", "/v1/models/stop", model="acme/a")
        call("DELETE", "/v1/models/{id}", "acme/a")
        call("DELETE", "/api/delete", model="acme/b")
        call("POST", "/v1/audio/transcriptions", model="acme/ears", file=audio.tone())
        call("POST", "/api/push", status=400)
        call("POST", "/api/blobs/{id}", "sha256", status=400)
    assert untried == set()
