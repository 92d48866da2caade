import sqlite3
from contextlib import closing

import pytest

from tests.kit.server import CHAT, ROOT, Running, error_of, user
from tests.kit.tiny import TEMPLATE

TOOL = {"type": "function", "name": "get_time", "parameters": {"properties": {}}, "strict": True}


def input_tokens(server, model="llama", **body):
    return server.ask("responses/input_tokens", model=model, **body)["input_tokens"]


def test_the_stream_builds_the_response_event_by_event(lab, says):
    template = {"tokenizer.chat_template": "{# <think> #}" + TEMPLATE}
    model = says("<think>", "Hm.", "</think>", "Hel", "lo", metadata=template)
    events = lab.stream("responses", model=model, input="?", include=[])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(*inner):
        return [
            "output_item.added",
            "content_part.added",
            *inner,
            "content_part.done",
            "output_item.done",
        ]

    assert [event["type"].removeprefix("response.") for event in events] == [
        *["created", "in_progress"],
        *item("reasoning_text.delta", "reasoning_text.done"),
        *item("output_text.delta", "output_text.delta", "output_text.done"),
        "completed",
    ]
    response = events[-1]["response"]
    thought, message = response["output"]
    assert thought["content"][0]["text"] == "Hm."
    assert message["content"] == [
        {"type": "output_text", "text": "Hello", "annotations": [], "logprobs": []}
    ]
    assert lab.http.get(f"/v1/responses/{response['id']}").json() == response
    blocking = lab.ask("responses", model=model, input="?")
    assert [item["content"] for item in blocking["output"]] == [
        thought["content"],
        message["content"],
    ]


def test_a_cut_reply_is_incomplete(lab):
    body = {"model": "llama", "input": "?", "max_output_tokens": 3, "ignore_eos": True}
    last = lab.stream("responses", **body)[-1]
    assert last["type"] == "response.incomplete"
    for response in (last["response"], lab.ask("responses", **body)):
        assert response["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_call_and_its_output_continue_by_id_or_by_items(lab):
    body = {"tools": [TOOL], "tool_choice": {"type": "function", "name": "get_time"}}
    first = lab.stream("responses", model="llama", input=user("?"), **body)[-1]["response"]
    (call,) = first["output"]
    assert (call["type"], call["name"], call["arguments"]) == ("function_call", "get_time", "{}")
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "noon"}
    by_id = lab.ask(
        "responses", model="llama", input=[result], previous_response_id=first["id"], **body
    )
    for replayed in (call, {"type": "item_reference", "id": call["id"]}):
        whole = input_tokens(lab, input=[*user("?"), replayed, result], **body)
        assert whole == by_id["usage"]["input_tokens"] > first["usage"]["input_tokens"]


def test_a_real_model_remembers_through_previous_response_id(server):
    options = {"model": CHAT, "temperature": 0, "max_output_tokens": 24}
    first = server.openai.responses.create(input="My dog is called Biscuit.", **options)
    second = server.openai.responses.create(
        input="What is my dog called?", previous_response_id=first.id, **options
    )
    assert "Biscuit" in second.output_text


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"tool_choice": {"type": "web_search"}}, 400, "web_search"),
        ({"input": user([{"type": "input_image"}])}, 400, "no image_url"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, 400, "input[0].call_id"),
        ({"input": []}, 400, "empty"),
        ({"background": True}, 400, "background"),
        ({"previous_response_id": "resp_' OR 1=1 --"}, 404, "no stored response"),
    ],
)
def test_a_request_that_cannot_be_honoured_says_why(lab, body, status, said):
    assert (
        said in lab.refused("responses", status, **{"model": "llama", "input": "?"} | body).message
    )


def test_responses_survive_a_restart_and_a_deleted_parent(llama, tmp_path):
    env = {"CORTEXLITE_HOME": str(tmp_path)}
    body = {"model": "llama", "input": "?", "max_output_tokens": 2}
    with Running(llama, env=env) as server:
        parent = server.ask("responses", **body)
        child = server.ask("responses", previous_response_id=parent["id"], **body)
        unstored = server.ask("responses", store=False, **body)
        length = input_tokens(server, input="?", previous_response_id=child["id"])
    with Running(llama, env=env) as server:
        assert server.http.get(f"/v1/responses/{child['id']}").json() == child
        server.openai.responses.delete(parent["id"])
        for response in (parent, unstored):
            error_of(server.http.get(f"/v1/responses/{response['id']}"), 404)
        assert input_tokens(server, input="?", previous_response_id=child["id"]) == length
    with Running(llama, "--store-days=0", env=env) as server:
        error_of(server.http.get(f"/v1/responses/{server.ask('responses', **body)['id']}"), 404)
        assert server.http.get(f"/v1/responses/{child['id']}").json() == child


def test_no_store_writes_nothing(llama, tmp_path):
    with Running(llama, "--no-store", env={"CORTEXLITE_HOME": str(tmp_path)}) as server:
        body = {"model": "llama", "input": "?", "max_output_tokens": 2}
        assert server.ask("responses", **body)["store"] is False
        assert server.refused("responses", store=True, **body).param == "store"
    assert list(tmp_path.iterdir()) == []


def test_format_1_opens_and_a_newer_one_is_left_alone(llama, tmp_path):
    with closing(sqlite3.connect(tmp_path / "responses.sqlite3")) as db:
        db.executescript((ROOT / "tests/format-1/responses.sql").read_text("utf-8"))
        with Running(llama, env={"CORTEXLITE_HOME": str(tmp_path)}) as server:
            assert server.openai.responses.retrieve("resp_1").output_text == "Hello"
            same = [*user("Hi"), {"role": "assistant", "content": "Hello"}, *user("Bye")]
            continued = input_tokens(server, input="Bye", previous_response_id="resp_1")
            assert continued == input_tokens(server, input=same)
            db.execute("PRAGMA user_version = 3")
            assert "newer" in error_of(server.http.delete("/v1/responses/resp_1"), 503).message
