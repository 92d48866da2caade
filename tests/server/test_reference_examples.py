"""The examples on the reference page: whole requests, and each field's."""

import json

import msgspec
import pytest

from cortexlite.models.library import Library
from cortexlite.server.app import ROUTES
from cortexlite.server.openapi import describe_api
from tests.kit import tiny
from tests.kit.hub import Hub
from tests.kit.server import EMBEDDER, RERANKER, Running

WITH_BODY = [route for route in ROUTES if route.body and not route.form]
MANAGING = ("/v1/models/pull", "/v1/models/cancel", "/api/pull", "/api/delete", "/api/create")
# A field that means something only beside another gets that one's example too.
NEEDS = {
    "tool_choice": "tools",
    "function_call": "functions",
    "top_logprobs": "logprobs",
    "stream_options": "stream",
}


def examples_of(route):
    operation = describe_api()["paths"][route.path][route.method.lower()]
    return list(operation["requestBody"]["content"]["application/json"]["examples"].values())


def fields_of(route):
    return describe_api()["components"]["schemas"][route.body.__name__]["properties"]


@pytest.fixture(scope="module")
def catalogued(starters, tmp_path_factory):
    """The catalog's names. The embedder and the reranker are real, and the rest are stand-ins."""
    folder = tmp_path_factory.mktemp("examples")
    (eyes := folder / "eyes").mkdir()
    tiny.projector(eyes / "mmproj-F32.gguf")
    words = [b"word%d" % number for number in range(700)]
    controls = ["<|vision_start|>", "<|vision_end|>", *tiny.FILL_IN]
    chat = tiny.random_model(eyes / "eyes.gguf", "qwen2vl", controls, tiny.HERMES, words=words)
    hub = Hub(folder)
    hub.repos = {
        "acme/small": {"small.gguf": tiny.random_model(folder / "small.gguf").read_bytes()},
        "bartowski/Llama-3.2-3B-Instruct-GGUF": {"Llama-3.2-3B-Q4_K_M.gguf": chat.read_bytes()},
    }
    sources = {name: Library().locate(name).files[0] for name in (EMBEDDER, RERANKER)}
    sources |= {"smollm2-360m": chat, "qwen2.5-coder-1.5b": chat, "smollm2-135m": "acme/small"}
    assert sources.keys() <= Library().catalog.keys()
    (catalog := folder / "models.toml").write_text(
        "".join(
            f'[models."{name}"]\nsource = {json.dumps(str(s))}\n' for name, s in sources.items()
        )
    )
    with Running("--catalog", catalog, "--context=1024", env=hub.env) as server:
        yield server
    hub.close()


def test_each_request_field_is_explained_with_an_example_of_its_type():
    for route in (route for route in ROUTES if route.body):
        for field in msgspec.structs.fields(route.body):
            described = fields_of(route)[field.encode_name]
            assert described.get("description"), (route.body, field.name)
            for example in described.get("examples", ()):
                msgspec.convert(example, field.type, str_keys=True)


def test_each_routes_examples_run(catalogued):
    for route in WITH_BODY:
        for example in examples_of(route):
            body = example["value"]
            reply = catalogued.http.request(route.method, route.path, json=body)
            assert (reply.status_code, '"error":{' in reply.text) == (200, False), reply.text
            if capability := example["x-capability"]:
                assert capability in catalogued.card(body["model"])["capabilities"]


def test_the_example_with_token_ids_embeds_the_same_texts(catalogued):
    (route,) = [route for route in ROUTES if route.path == "/v1/embeddings"]
    texts, ids = (catalogued.ask("embeddings", **e["value"])["data"] for e in examples_of(route))
    assert texts == ids


@pytest.mark.parametrize(
    "route", [r for r in WITH_BODY if r.path not in MANAGING], ids=lambda route: route.path
)
def test_each_fields_example_runs_in_its_routes_example(catalogued, route):
    fields = {n: f["examples"][0] for n, f in fields_of(route).items() if "examples" in f}
    base, refused = examples_of(route)[0]["value"], {}
    if "previous_response_id" in fields:
        fields["previous_response_id"] = catalogued.ask("responses", **base)["id"]
    for name, value in fields.items():
        body = base | {name: value}
        if NEEDS.get(name) in fields:
            body[NEEDS[name]] = fields[NEEDS[name]]
        if name == "continue_final_message":
            body["messages"] = [*fields["messages"], {"role": "assistant", "content": "Hi"}]
        if route.path == "/tokenize" and body.keys() & {"messages", "content"}:
            del body["prompt"]  # it takes one of the three
        reply = catalogued.http.request(route.method, route.path, json=body)
        if reply.status_code != 200:
            refused[name] = reply.text
    assert refused == {}
