"""Each field in Ollama's request types works, is a hint, or is refused by name.

A field that a later `ollama` package adds fails the first test until it is classed here. The
tables also have the fields that only Ollama's api/types.go has.
"""

import msgspec
import pytest
from ollama import _types as sdk

from cortexlite.protocols.decoding import decode
from cortexlite.protocols.ollama.request import (
    EmbedRequest,
    GenerateRequest,
    OldEmbedRequest,
    OllamaChatRequest,
)
from cortexlite.protocols.ollama.tools import ToolNames
from tests.kit import tiny
from tests.kit.fields import Part
from tests.kit.server import EMBEDDER, user

BRIEF = {"num_predict": 1}
FUNCTION = {"name": "lamp", "parameters": {"type": "object"}}
CALLED = {"name": "lamp", "arguments": {}}
GENERATION = {
    "model": "llama",
    "stream": False,
    "options": {"num_predict": 2},
    "format": "json",
    "keep_alive": "14s",
    "think": False,
    "logprobs": False,
    "top_logprobs": 2,
    "truncate": True,
}
SHIFT, RENDER = {"shift": True}, {"_debug_render_only": True}
LOADING = "numa low_vram f16_kv logits_all vocab_only use_mmap use_mlock embedding_only"
SIZES = "num_batch num_gpu main_gpu num_thread draft_num_predict"
SAMPLING = "temperature top_p min_p typical_p repeat_penalty presence_penalty frequency_penalty"


def chat(fields):
    body = {"model": "gemma3", "messages": user("Hi"), "options": BRIEF, "logprobs": True}
    return body | fields


def generate(fields):
    return {"model": "fills", "prompt": "Hi", "options": BRIEF, "logprobs": True} | fields


def as_turn(turn):
    return chat({"messages": [*user("Hi"), turn, *user("And?")]})


def as_call(call):
    return as_turn({"role": "assistant", "tool_calls": [call]})


# By the package's class. A string is the key of more of a class's fields, in another setting.
PARTS = {
    sdk.ChatRequest: Part(
        chat,
        {},
        GENERATION | {"messages": user("Ho"), "tools": [{"function": FUNCTION}]},
        SHIFT,
        RENDER,
    ),
    sdk.GenerateRequest: Part(
        generate,
        {},
        GENERATION | {"prompt": "Ho", "suffix": "a", "system": "a", "context": [97], "raw": True},
        SHIFT | dict.fromkeys(["width", "height", "steps"], 8),
        RENDER | {"template": "{{ .System }}", "images": ["AAAA"]},  # this model cannot see
    ),
    sdk.Options: Part(
        lambda options: chat({"options": BRIEF | options}),
        {},
        dict.fromkeys([*SAMPLING.split(), "mirostat_tau", "mirostat_eta"], 0.5)
        | dict.fromkeys(["seed", "num_predict", "top_k", "repeat_last_n", "mirostat"], 2)
        | {"stop": ["x"], "num_ctx": 10**6},
        dict.fromkeys([*LOADING.split(), "penalize_newline"], True)
        | dict.fromkeys([*SIZES.split(), "tfs_z"], 1),
    ),
    "cutting": Part(
        lambda options: chat({"options": BRIEF | options, "truncate": True}), {}, {"num_keep": 9}
    ),
    sdk.Message: Part(
        as_turn,
        {"role": "tool"},
        {"role": "user", "content": "a", "images": ["AAAA"], "tool_name": "a", "tool_call_id": "a"},
    ),
    "reply": Part(
        as_turn, {"role": "assistant"}, {"thinking": "Hm.", "tool_calls": [{"function": CALLED}]}
    ),
    sdk.Message.ToolCall: Part(
        as_call, {"function": CALLED}, {"id": "a", "function": CALLED | {"name": "fan"}}
    ),
    sdk.Message.ToolCall.Function: Part(
        lambda function: as_call({"function": function}),
        CALLED,
        {"name": "fan", "arguments": {"on": True}},
        {"index": 1},
    ),
    sdk.Tool: Part(
        lambda tool: chat({"tools": [tool]}),
        {"function": FUNCTION},
        {"function": FUNCTION | {"name": "fan"}},
        {"type": "function", "items": {}},
    ),
    sdk.Tool.Function: Part(
        lambda function: chat({"tools": [{"function": function}]}),
        FUNCTION,
        {"name": "fan", "description": "Blows.", "parameters": {"properties": {"on": {}}}},
    ),
    sdk.EmbedRequest: Part(
        lambda fields: {"model": EMBEDDER, "input": "Hi"} | fields,
        {},
        {"model": EMBEDDER.upper(), "input": ["Ho"], "truncate": False, "dimensions": 8},
        {"options": {"num_ctx": 8}},
    ),
    sdk.EmbeddingsRequest: Part(
        lambda fields: {"model": EMBEDDER, "prompt": "Hi"} | fields,
        {},
        {"model": EMBEDDER.upper(), "prompt": "Ho"},
        {"options": {"num_ctx": 8}},
    ),
}
# Classed under another key above, or tested by what they do in test_ollama.py.
ELSEWHERE = {
    sdk.Options: PARTS["cutting"].fields,
    sdk.Message: PARTS["reply"].fields,
    sdk.EmbedRequest: {"keep_alive"},
    sdk.EmbeddingsRequest: {"keep_alive"},
    sdk.ShowRequest: {"model"},
    sdk.DeleteRequest: {"model"},
    sdk.PullRequest: {"model", "stream", "insecure"},  # Ollama ignores the last one too
}


def route_of(body):
    if body["model"].lower() == EMBEDDER:
        return "embed" if "input" in body else "embeddings"
    return "chat" if "messages" in body else "generate"


def meaning(body):
    kinds = {"chat": OllamaChatRequest, "generate": GenerateRequest, "embed": EmbedRequest}
    route = route_of(body)
    given = decode(msgspec.json.encode(body), kinds.get(route, OldEmbedRequest))
    if route == "chat":
        job = given.to_job(ToolNames(given.tools or []), 4096, None)
    elif route == "generate":
        job = given.to_job(has_template=True)
    else:
        job = given.to_job(384) if route == "embed" else given.prompt
    return given.model, job, getattr(given, "stream", None), given.idle_seconds


def test_every_field_is_classed():
    for kind in {*PARTS, *ELSEWHERE} - {"cutting", "reply"}:
        classed = ELSEWHERE.get(kind, set()) | (PARTS[kind].fields if kind in PARTS else set())
        assert kind.model_fields.keys() - classed == set(), kind


@pytest.fixture(scope="module")
def fills(says):
    return says("ok", controls=tiny.FILL_IN)


@pytest.mark.parametrize("kind", PARTS, ids=lambda kind: getattr(kind, "__qualname__", kind))
def test_each_field_does_as_it_is_classed(lab, server, fills, kind):
    def send(body):
        target = server if route_of(body).startswith("embed") else lab
        model = fills if body["model"] == "fills" else body["model"]
        return target.http.post(f"/api/{route_of(body)}", json=body | {"model": model})

    PARTS[kind].check(meaning, send)
