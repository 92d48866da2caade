"""The `anthropic` package."""

import json
import re
from typing import Literal, get_args

import anthropic
import pydantic
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command

from cortexlite.protocols.anthropic.client_tools import CLIENT_TOOLS
from tests.kit import tiny
from tests.kit.server import CHAT, EMBEDDER, Running, user

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}
TOOLS = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
GREEDY = {"extra_body": {"temperature": 0}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}


def client(server, key="x"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True
    )


def messages(server, key="x"):
    return client(server, key).messages


def count(lab, said, model="llama", **options):
    """A tiny model has a token for each byte."""
    turns = user(said) if isinstance(said, str) else said
    return (
        client(lab).beta.messages.count_tokens(model=model, messages=turns, **options).input_tokens
    )


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


def exchange(name, content, call_id="a"):
    call = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    return [{"role": "assistant", "content": [call]}, *user([result])]


def ask(server, model, said, **options):
    """The blocking reply, which a stream must also add up to."""
    body = {"model": model, "messages": user(said) if isinstance(said, str) else said}
    body |= {"max_tokens": 99, **GREEDY, **options}
    whole = messages(server).create(**body)
    with messages(server).stream(**body) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_message()
    assert (kinds[0], kinds[-2:]) == ("message_start", ["message_delta", "message_stop"])
    assert kinds.count("content_block_stop") == len(whole.content)
    varying = {"id": True, "usage": True, "content": {"__all__": {"id"}}}
    assert streamed.to_dict().keys() >= {"id", "usage"}
    dumps = [
        m.model_dump(exclude=varying, exclude_none=True, warnings=False) for m in (whole, streamed)
    ]
    assert dumps[0] == dumps[1]
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_a_real_model_answers_and_the_count_is_its_prompt(server):
    question = "What is the capital of France?"
    reply = ask(server, CHAT, question, system="Be brief.", max_tokens=9)
    assert "Paris" in reply.content[0].text
    counted = count(server, question, CHAT, system="Be brief.")
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_each_way_of_ending_has_its_reason(lab, says):
    model = says(*"BCDE")
    for options, ending in [
        ({}, ("BCDE", "end_turn", None)),
        ({"max_tokens": 2}, ("BC", "max_tokens", None)),
        ({"stop_sequences": ["E", "CD"]}, ("B", "stop_sequence", "CD")),
    ]:
        reply = ask(lab, model, "Go", **options)
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ending
    assert ask(lab, model, "a" * 4085).stop_reason == "model_context_window_exceeded"


def test_a_last_assistant_turn_is_continued(lab, says):
    history = [*user("Go"), {"role": "assistant", "content": [{"type": "text", "text": "BC"}]}]
    assert ask(lab, says(*"BCDE"), history).content[0].text == "DE"


def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(lab, caller):
    options = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    reply = ask(lab, caller, "Sky?", **options)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ["Snow", [IMAGE]], strict=True)
    ]
    history = [*user("Sky?"), {"role": "assistant", "content": reply.content}, *user(results)]
    assert (
        ask(lab, caller, history, **options).usage.cache_read_input_tokens
        >= reply.usage.input_tokens
    )
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(lab, caller, "Sky?", **options, tool_choice=single).content) == 3


def test_every_tool_choice_is_enforced(lab):
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "weather"},
    ):
        (call,) = ask(lab, "llama", "?", tools=TOOLS, tool_choice=choice).content
        assert call.input["city"] in ("Oslo", "Rome")
    assert (
        ask(lab, "llama", "?", tools=TOOLS, tool_choice={"type": "none"}).stop_reason != "tool_use"
    )
    with pytest.raises(anthropic.BadRequestError, match="hosted"):
        ask(lab, "llama", "?", tools=TOOLS, tool_choice={"type": "tool", "name": "web_search"})


def test_structured_output_parses(lab):
    class Mood(pydantic.BaseModel):
        mood: Literal["up", "down"]

    reply = messages(lab).parse(
        model="llama", messages=user("?"), max_tokens=99, output_format=Mood
    )
    assert isinstance(reply.parsed_output, Mood)


def test_claude_codes_changing_first_line_does_not_defeat_the_cache(lab):
    for stamp in ("a1b2c", "9f8e7"):
        line = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={stamp};"
        system = [{"type": "text", "text": text} for text in (line, "Be careful. " * 40)]
        usage = (
            messages(lab)
            .create(
                model="llama",
                system=system,
                messages=user("Hi"),
                max_tokens=1,
                extra_query={"beta": "true"},
                extra_headers={"anthropic-beta": "interleaved-thinking-2025-05-14"},
            )
            .usage
        )
    assert usage.input_tokens == 1 and usage.cache_read_input_tokens > 480


def test_errors_and_the_key_are_anthropics(llama):
    with Running(llama, key="sesame") as server:
        for key, body, status, kind in [
            ("wrong", {}, 401, "authentication_error"),
            ("sesame", {"model": "other"}, 404, "not_found_error"),
            ("sesame", {"messages": user([IMAGE])}, 400, "invalid_request_error"),
            (
                "sesame",
                {"messages": user("a" * 5000), "stream": True},
                400,
                "invalid_request_error",
            ),
        ]:
            with pytest.raises(anthropic.APIStatusError) as caught:
                messages(server, key).create(
                    **{"model": "llama", "messages": user("?"), "max_tokens": 1} | body
                )
            error = caught.value
            assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (
                status,
                "error",
                kind,
            )
            assert error.request_id
        assert server.metric("requests_total", "llama") == 2


def test_an_overflow_has_the_numbers_that_claude_code_reads(lab):
    for length in (4096 - count(lab, ""), 20_000, 140_000):
        with pytest.raises(anthropic.BadRequestError) as caught:
            ask(lab, "llama", "a" * length)
        found = re.search(r"prompt is too long\D*(\d+) tokens > (\d+) maximum", str(caught.value))
        tokens, most = map(int, found.groups())
        assert 4095 <= most <= 4096 and most < tokens <= count(lab, "a" * length)
        assert "at least" in found[0] if length > 8 * 4096 else tokens == count(lab, "a" * length)


def test_models_are_listed_in_pages_and_described(server):
    models = client(server).models
    names = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
    assert [model.id for model in models.list(limit=2)] == names
    assert [model.id for model in client(server).beta.models.list().data] == names
    assert (len((page := models.list(limit=2)).data), page.has_more) == (2, True)
    assert [model.id for model in models.list(limit=1, before_id=names[2])] == names[1::-1]
    chat = models.retrieve(CHAT)
    assert (chat.display_name, chat.max_input_tokens) == (CHAT, 2048)
    assert chat.capabilities.structured_outputs.supported
    assert not models.retrieve(EMBEDDER).capabilities.structured_outputs.supported
    for action, kind in [
        (lambda: models.retrieve("other"), "not_found_error"),
        (lambda: models.list(limit=0), "invalid_request_error"),
        (lambda: models.list(after_id="other"), "invalid_request_error"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            action()
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_deferred_tool_is_in_the_prompt_only_while_it_is_loaded(lab):
    clock = {"name": "clock", "description": "x" * 2000, "input_schema": {}, "defer_loading": True}
    named = {"type": "tool_reference", "name": "clock"}
    reference = {"type": "tool_reference", "tool_name": "clock"}
    added, removed = (
        system({"type": f"tool_{how}", "tool": named}) for how in ("addition", "removal")
    )
    found = {"type": "tool_search_tool_result", "content": {"tool_references": [reference]}}
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}

    def shown(turns, *more, **options):
        return count(lab, user("Hi") + turns, tools=[WEATHER, clock, *more], **options) > 2000

    assert not shown([]) and not shown([added, removed])
    assert shown([added]) and shown([added, removed, added])
    assert shown(exchange("weather", [reference])) and shown(exchange("clock", "Noon"))
    assert shown([{"role": "assistant", "content": [found]}])
    assert shown([], search) and shown([], tool_choice={"type": "tool", "name": "clock"})
    assert not shown([], *(clock | {"name": f"t{n}", "description": ""} for n in range(2000)))
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[1\].content\[0\].tool.*clock"):
        count(lab, [*user("Hi"), added], tools=[WEATHER])


def test_an_added_tool_can_be_called_and_a_removed_one_cannot(lab):
    lamp = {"type": "tool_definition", "definition": {"name": "lamp"}}
    changes = system(
        {"type": "text", "text": "The tools have changed."},
        {"type": "tool_addition", "tool": lamp},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    )
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (call,) = ask(lab, "llama", [*user("Hi"), changes], tools=TOOLS, tool_choice=choice).content
    assert call.name == "lamp"


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("bash_20250124", {"command": "ls"}),
        ("text_editor_20250124", {"command": "undo_edit", "path": "/a"}),
        ("text_editor_20250429", {"command": "insert", "path": "/a", "new_str": "b"}),
        ("text_editor_20250728", {"command": "insert", "path": "/a", "insert_text": "b"}),
        ("memory_20250818", {"command": "rename", "old_path": "/a", "new_path": "/b"}),
    ],
)
def test_a_tool_that_the_client_runs_is_called_with_its_own_arguments(lab, says, kind, arguments):
    call = json.dumps({"name": "run", "arguments": arguments})
    model = says(f"<tool_call>\n{call}\n</tool_call>", metadata=tiny.HERMES)
    tools, choice = [{"type": kind, "name": "run"}], {"type": "tool", "name": "run"}
    (block,) = ask(lab, model, "Go", tools=tools, tool_choice=choice).content
    assert (block.name, block.input) == ("run", arguments)


def test_the_memory_tool_has_each_argument_that_the_packages_handler_reads():
    commands = get_args(get_args(BetaMemoryTool20250818Command)[0])
    properties = CLIENT_TOOLS["memory_20250818"].parameters["properties"]
    assert properties.keys() == {name for command in commands for name in command.model_fields}
    named = {get_args(command.model_fields["command"].annotation)[0] for command in commands}
    assert set(properties["command"]["enum"]) == named


def test_omitted_thinking_is_not_shown_and_still_reaches_the_next_turn(lab, caller):
    replies = [
        ask(lab, caller, "Sky?", tools=TOOLS, thinking={"type": "adaptive", "display": display})
        for display in ("summarized", "omitted")
    ]
    assert [reply.content[0].thinking for reply in replies] == ["Hm.", ""]
    shown, omitted, without = (
        count(lab, [*user("Sky?"), {"role": "assistant", "content": blocks}], caller)
        for blocks in (replies[0].content, replies[1].content, replies[1].content[1:])
    )
    assert shown == omitted == without + len("Hm.")
    assert ask(lab, caller, "Sky?", thinking={"type": "between_tools"}).content[0].type == "text"


def test_a_system_turn_may_expire_or_hold_only_an_effort(lab, says):
    note = system({"type": "text", "text": "x" * 500}, clear_at="next_user_message")
    later = [{"role": "assistant", "content": "Yes?"}, *user("Go on")]
    assert count(lab, [*user("Hi"), note]) > 500
    assert count(lab, [*user("Hi"), note, *later]) == count(lab, [*user("Hi"), *later])
    model = says(
        "ok", metadata={"tokenizer.chat_template": "{{ reasoning_effort }}" + tiny.TEMPLATE}
    )
    turns = [*user("Hi"), {"role": "system", "output_config": {"effort": "low"}}]
    options = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}}
    assert count(lab, turns, model, **options) == count(lab, "Hi", model) + len("low")
    assert ask(lab, model, turns).content[0].text == "ok"
    with pytest.raises(anthropic.BadRequestError, match="nothing to reply to"):
        ask(lab, model, turns[1:])


def test_all_that_a_block_says_reaches_the_model(lab):
    long, text = "x" * 1000, {"type": "text", "text": "Bees"}
    plain = {"type": "text", "media_type": "text/plain", "data": "Bees"}
    ran = {"type": "code_execution_result", "stdout": long, "encrypted_stdout": long}
    call = {"type": "server_tool_use", "id": "a", "name": "code_execution", "input": {}}
    for role, blocks in [
        ("user", [{"type": "document", "source": plain, "context": long}]),
        ("user", [{"type": "search_result", "content": [text], "title": "a", "source": long}]),
        ("assistant", [call, {"type": "code_execution_tool_result", "content": ran}, text]),
    ]:
        assert 1000 < count(lab, [*user("Hi"), {"role": role, "content": blocks}]) < 1500


def test_a_compaction_takes_the_place_of_what_came_before_it(lab):
    def after(summary):
        block = {"type": "compaction", "content": summary}
        turns = [*user("x" * 3000), {"role": "assistant", "content": [block]}, *user("Go on")]
        return count(lab, turns, system="s" * 1000)

    assert 1500 < after("y" * 500) < 1600 and after(None) > 4000


def test_context_edits_clear_what_is_old_and_are_reported(lab, caller):
    turns = []
    for call_id in "abc":
        call, result = exchange("weather", "x" * 1500, call_id)
        call["content"].insert(0, {"type": "thinking", "thinking": "y" * 100, "signature": ""})
        turns += [*user("Go"), call, result, {"role": "assistant", "content": "Done"}]
    clear_results = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}}
    clear_results["trigger"] = {"type": "input_tokens", "value": 4000}
    body = {"model": caller, "messages": [*turns, *user("And?")]}
    body["context_management"] = {"edits": [{"type": "clear_thinking_20251015"}, clear_results]}
    api = client(lab).beta.messages
    reply, counted = api.create(**body, max_tokens=1), api.count_tokens(**body)
    with api.stream(**body, max_tokens=1) as stream:
        assert stream.get_final_message().context_management == reply.context_management
    thinking, results = reply.context_management.applied_edits
    assert (thinking.cleared_thinking_turns, thinking.cleared_input_tokens) == (2, 200)
    assert results.cleared_tool_uses == 2 and 2900 < results.cleared_input_tokens < 3000
    assert counted.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    saved = counted.context_management.original_input_tokens - counted.input_tokens
    assert saved == 200 + results.cleared_input_tokens


def test_a_result_that_is_still_running_is_refused(lab):
    call, result = exchange("weather", "Half")
    result["content"][0]["status"] = "running"
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[2\].content\[0\].status"):
        ask(lab, "llama", [*user("Hi"), call, result])
