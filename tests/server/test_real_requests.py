"""What real programs send. Hints and offers never cost a request."""

import datetime
import gzip
import json
import uuid
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest

from cortexlite.ipc import limits
from tests.kit import tiny
from tests.kit.server import CHAT, Running, error_of, user

LAMP = {"name": "lamp", "parameters": {"properties": {"on": {"const": 1}}, "required": ["on"]}}
HELLO = {"model": "llama", "messages": user("Hi"), "max_tokens": 2}
NOTE = {"type": "custom", "name": "note"}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def call(name, arguments, call_id=""):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_an_offer_to_upgrade_is_ignored_quietly(lab):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    for _ in range(2):
        assert lab.http.post("/v1/chat/completions", json=HELLO, headers=offer).json()["choices"]
    assert "upgrade" not in lab.log.lower()


def test_a_gzip_body_is_inflated_within_the_limit(lab):
    def send(content, encoding="gzip"):
        headers = {"content-encoding": encoding}
        return lab.http.post("/v1/chat/completions", content=content, headers=headers)

    packed = gzip.compress(json.dumps(HELLO).encode())
    assert send(packed).json()["choices"]
    assert "gzip" in error_of(send(packed[:-12])).message
    assert "zstd" in error_of(send(packed, "zstd")).message
    error_of(send(gzip.compress(b" " * (limits.BODY_BYTES + 1))), 413)


@pytest.mark.parametrize("path", ["/", "/health", "/openapi.json", "/api/version", "/nothing"])
def test_head_answers_as_get_does_without_the_body(lab, path):
    head, got = lab.http.head(path), lab.http.get(path)
    assert (head.status_code, head.content) == (got.status_code, b"")
    assert head.headers["content-length"] == got.headers["content-length"]


def test_vs_codes_own_origin_is_allowed(lab):
    reply = lab.http.get("/health", headers={"origin": "vscode-file://vscode-app"})
    assert reply.headers["access-control-allow-origin"] == "vscode-file://vscode-app"


def test_minus_one_is_no_seed_and_no_limit(lab, says):
    body = {"model": "llama", "prompt": "a", "seed": -1, "ignore_eos": True}
    assert len({lab.ask("completions", **body)["choices"][0]["text"] for _ in range(3)}) == 3
    model = says(*"BCDEFGHIJKLMNOPQRSTU")
    for ask in (lab.chat, lab.complete):
        (choice,) = ask(model, "a", max_tokens=-1)
        assert (len(choice["text"]), choice["finish"]) == (20, "stop")


def test_hints_change_nothing(server):
    body = {"temperature": 0, "max_tokens": 12}
    hints = {"store": True, "verbosity": "low", "service_tier": "flex", "prompt_cache_key": "k"}
    (plain,) = server.chat(CHAT, "Describe rain.", **body)
    before = server.metric("draft_tokens_accepted_total", CHAT)
    hints["prediction"] = {"type": "content", "content": plain["text"]}
    assert server.chat(CHAT, "Describe rain.", **body, **hints) == [plain]
    assert server.metric("draft_tokens_accepted_total", CHAT) >= before + 10
    hints = {"reasoning": {"summary": "detailed"}, "text": {"verbosity": "high"}}
    assert server.ask("responses", model=CHAT, input="Hi", max_output_tokens=2, **hints)["output"]


def test_old_function_calls_get_the_old_shape(lab, says):
    model = says("x", metadata=tiny.HERMES)
    history = [
        *user("On!"),
        {"role": "assistant", "function_call": {"name": "lamp", "arguments": '{"on": 1}'}},
        {"role": "function", "name": "lamp", "content": "LIT"},
    ]
    body = {"model": model, "messages": history, "functions": [LAMP], "reasoning_effort": "none"}
    body["function_call"] = {"name": "lamp"}
    with lab.openai.chat.completions.stream(**body) as stream:
        streamed = stream.get_final_completion()
    for reply in (lab.openai.chat.completions.create(**body), streamed):
        (choice,) = reply.choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert choice.message.function_call.model_dump() == {
            "name": "lamp",
            "arguments": '{"on": 1}',
        }
    assert "tool\nLIT" in lab.prompt_of(model, history)


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "thinking", "thinking": "WHY"}, {"type": "text", "text": "SO"}]},
        {"content": [{"type": "reasoning", "text": "WHY"}, {"type": "text", "text": "SO"}]},
        {"content": "SO", "reasoning": "WHY"},
    ],
)
def test_replayed_thoughts_are_reasoning(lab, caller, message):
    assert "assistant\nSOWHY" in lab.prompt_of(caller, [{"role": "assistant"} | message])


@pytest.mark.parametrize("given", ["", "same"])
def test_calls_with_no_ids_of_their_own_keep_their_results(lab, given):
    calls = [call("a", '{"n": 1}', given), call("b", '{"n": ', given), call("c", {"n": 3}, given)]
    results = [{"role": "tool", "tool_call_id": given, "content": text} for text in "123"]
    text = lab.prompt_of("llama", [{"role": "assistant", "tool_calls": calls}, *results])
    assert '{"n": 1}' in text and '{"n": 3}' in text
    assert all(f"{name} returned: {n}" in text for name, n in zip("abc", "123", strict=True))


def test_an_image_is_a_note_in_a_result_and_refused_from_a_user(lab):
    assert "cannot see" in lab.prompt_of("llama", [{"role": "tool", "content": [PICTURE]}])
    error = lab.refused("chat/completions", model="llama", messages=user([PICTURE]))
    assert error.param == "messages[0].content[0]"


def test_a_keyword_that_cannot_be_enforced_is_logged_once_or_refused_if_strict(lab):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tool = {"name": "tagger", "parameters": schema}
    for _ in range(2):
        lab.ask("chat/completions", **HELLO, tools=[{"function": tool}])
    assert lab.log.count("'tagger', 'uniqueItems' at '#/properties/tags'") == 1
    error = lab.refused("chat/completions", **HELLO, tools=[{"function": tool | {"strict": True}}])
    assert all(word in error.message for word in ("tagger", "uniqueItems", "#/properties/tags"))


# As Pydantic 2.12 describes one. Later versions do not tell it from any other string.
DECIMAL = {
    "anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?![-+.]*$)[+-]?\d*\.?\d*$"}]
}


def test_a_random_model_writes_what_pydantic_parses(lab):
    class Order(pydantic.BaseModel):
        price: Annotated[Decimal, pydantic.WithJsonSchema(DECIMAL)]
        day: datetime.date
        at: datetime.datetime
        time: datetime.time
        span: datetime.timedelta
        id: uuid.UUID
        newer: pydantic.UUID4

    short = {ord('"'): 4, ord(","): 4}
    replies = lab.chat("llama", "?", n=24, guided_json=Order.model_json_schema(), logit_bias=short)
    assert len({Order.model_validate_json(choice["text"]).day for choice in replies}) > 12


def test_hosted_tools_are_left_out_and_cannot_be_chosen(lab):
    body = {"model": "llama", "tools": [{"type": "web_search"}, {"type": "function", **LAMP}]}
    body["input"] = [{"type": "web_search_call", "id": "ws_1"}, *user("On!")]
    reply = lab.ask("responses", **body, tool_choice="required", parallel_tool_calls=False)
    assert [item["name"] for item in reply["output"] + reply["tools"]] == ["lamp", "lamp"]
    assert "hosted" in lab.refused("responses", **body, tool_choice={"type": "web_search"}).message


def test_a_namespaced_call_comes_back_in_its_namespace(lab):
    inner = [{"type": "function", **LAMP}]
    tools = [{"type": "namespace", "name": n, "description": n, "tools": inner} for n in "ab"]
    choice = {"type": "function", "name": "lamp", "namespace": "b"}
    body = {"model": "llama", "tools": tools, "tool_choice": choice}
    first = lab.ask("responses", **body, input="On!")
    (made,) = first["output"]
    assert (made["name"], made["namespace"], made["arguments"]) == ("lamp", "b", '{"on": 1}')
    result = {"type": "function_call_output", "call_id": made["call_id"], "output": "lit"}
    second = lab.ask("responses", **body, input=[result], previous_response_id=first["id"])
    assert (
        second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]
    )


@pytest.mark.parametrize(
    "grammar",
    [
        {"syntax": "lark", "definition": 'start: "*** \\"é\\\\" LF /\\t/\n%import common.LF'},
        {"syntax": "regex", "definition": r'\*{3} "é\\\n\t'},
    ],
)
def test_a_custom_tool_gets_raw_text_that_fits_its_grammar(lab, grammar):
    text, tool = '*** "é\\\n\t', NOTE | {"format": {"type": "grammar", **grammar}}
    events = lab.stream("responses", model="llama", input="?", tools=[tool], tool_choice=NOTE)
    assert "usage" not in events[0]["response"]
    (item,) = events[-1]["response"]["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "note", text)
    assert "".join(e["delta"] for e in events if e["type"].endswith("input.delta")) == text
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "ok"}
    assert lab.ask("responses", model="llama", input=[item, result], max_output_tokens=1)["output"]
    custom = {"name": "note", "format": {"type": "grammar", "grammar": grammar}}
    tool = {"type": "custom", "custom": custom}
    reply = lab.ask(
        "chat/completions", model="llama", messages=user("?"), tools=[tool], tool_choice=tool
    )
    assert reply["choices"][0]["message"]["tool_calls"][0]["custom"] == {
        "input": text,
        "name": "note",
    }


def test_truncation_drops_old_turns_and_never_half_an_exchange(tmp_path):
    def exchange(n):
        made = {"type": "function_call", "call_id": f"{n}", "name": "f", "arguments": "{}"}
        return [made, {"type": "function_call_output", "call_id": f"{n}", "output": "x" * 40}]

    path = tiny.scripted(tmp_path / "m.gguf", ["ok"], metadata=tiny.HERMES)
    with Running(path, "--context=600") as server:
        body = {"model": "m", "instructions": "RULES", "max_output_tokens": 9}
        items = [*user("old" * 60), *user("TASK"), *(i for n in range(9) for i in exchange(n))]
        assert server.refused("responses", **body, input=items).code == "context_length_exceeded"
        reply = server.ask("responses", **body, input=items, truncation="auto")
        sizes = [
            server.ask("responses/input_tokens", **body, input=[items[1], *items[-2 * kept :]])[
                "input_tokens"
            ]
            for kept in range(1, 9)
        ]
        assert reply["usage"]["input_tokens"] == max(size for size in sizes if size <= 591)


def test_vllms_stop_fields_work(lab, says):
    model = says(*"BCDEF")

    def text(**options):
        return lab.complete(model, "a", temperature=0, **options)[0]["text"]

    assert text(stop_token_ids=[ord("D")]) == "BC"
    assert text(stop="CD", include_stop_str_in_output=True) == "BCD"
    assert text(stop="B", min_tokens=2) == "BCDEF"
    assert len(text(min_tokens=9)) >= 9
    assert lab.refused("completions", model=model, prompt="a", min_tokens=17).param == "min_tokens"
    assert (
        "9999" in lab.refused("completions", model=model, prompt="a", stop_token_ids=[9999]).message
    )


def test_prompt_logprobs_are_the_echoed_ones_in_vllms_shape(server):
    body = {"model": CHAT, "prompt": [504, 3575, 282, 4649], "max_tokens": 1, "logprobs": 2}
    (choice,) = server.ask("completions", **body, echo=True, prompt_logprobs=2)["choices"]
    first, *rest = choice["prompt_logprobs"]
    own = [at[str(token)]["logprob"] for token, at in zip(body["prompt"][1:], rest, strict=True)]
    assert [first, *own] == choice["logprobs"]["token_logprobs"][:4]
    assert all({1, 2} <= {entry["rank"] for entry in at.values()} for at in rest)
    reply = server.ask("chat/completions", **HELLO | {"model": CHAT}, prompt_logprobs=0)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_a_doubled_slash_keeps_the_routes_dialect(lab):
    """A base URL that ends in a slash makes one."""
    for path in ("/api/chat", "/v1/messages"):
        doubled = lab.url + "//".join(path.rsplit("/", 1))
        assert lab.http.post(doubled, json={}).json() == lab.http.post(path, json={}).json()
