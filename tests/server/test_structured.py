import json
import re

import jsonschema
import pytest

from cortexlite.ipc import limits
from tests.kit.server import CHAT, user
from tests.kit.tiny import HERMES, TEMPLATE

TICKET = {
    "type": "object",
    "properties": {"kind": {"enum": ["bug", "idea"]}, "urgent": {"type": "boolean"}},
    "required": ["kind", "urgent"],
}
WEATHER = {"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time"}},
]


def output(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.mark.parametrize(
    "options",
    [
        output(TICKET),
        output(TICKET) | {"logprobs": True},
        {"guided_json": json.dumps(TICKET)},
        {"structured_outputs": {"json": TICKET}},
    ],
)
def test_even_a_random_model_writes_valid_objects(lab, options):
    choices = lab.chat("llama", "?", n=12, **options)
    for choice in choices:
        assert choice["finish"] == "stop"
        jsonschema.validate(json.loads(choice["text"]), TICKET | {"additionalProperties": False})
    assert len({choice["text"] for choice in choices}) > 1


def test_a_required_key_that_is_not_declared_opens_the_object_no_further(server):
    schema = TICKET | {"required": ["kind", "urgent", "id"]}
    (choice,) = server.chat(CHAT, "Report bug 7.", temperature=0, max_tokens=60, **output(schema))
    assert list(json.loads(choice["text"])) == schema["required"]


def test_json_mode_gives_an_object(server):
    options = {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 80}
    (choice,) = server.chat(CHAT, 'Reply with {"name": "Tom"}.', **options)
    assert json.loads(choice["text"])["name"] == "Tom"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_regex": r"\d{2}/\d{2}\n"}, r"[0-9]{2}/[0-9]{2}\n"),
        ({"structured_outputs": {"regex": "(yes|no)é"}}, "(yes|no)é"),
        ({"guided_choice": ['a"b', "ab", "ab c"]}, 'a"b|ab|ab c'),
        ({"structured_outputs": {"grammar": 'start: "x" N\nN: /[0-3]/'}}, "x[0-3]"),
        ({"guided_grammar": 'root ::= "x" [0-3] ("!" | "?")'}, "x[0-3][!?]"),
    ],
)
def test_other_constraints_hold_in_chat_and_completions(lab, options, pattern):
    for ask in (lab.chat, lab.complete):
        for choice in ask("llama", "?", n=6, max_tokens=40, **options):
            assert re.fullmatch(pattern, choice["text"])
            assert choice["finish"] == "stop"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (output({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (output({"not": {"type": "string"}}), "not"),
        (output({"$ref": "#/$defs/missing"}), "missing"),
        (output({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (output({"city": "string"}), "begins with 'city'"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "both"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"if": {}, "then": False}}]}, "if"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "get_tim"}}}, "'get_time'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS * 2}, "Two tools"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_stream(lab, options, said):
    error = lab.refused(
        "chat/completions", model="llama", messages=user("?"), stream=True, **options
    )
    assert said in error.message
    assert error.param


def test_constrained_text_that_is_cut_never_reports_stop(lab):
    for cut in ({"max_tokens": 5}, {"stop": "urgent"}):
        assert lab.chat("llama", "?", **output(TICKET), **cut)[0]["finish"] == "length"


def test_required_and_named_calls_are_enforced(lab):
    options = {"tools": TOOLS, "n": 48, "parallel_tool_calls": False, "temperature": 2}
    choices = lab.chat("llama", "?", tool_choice="required", **options)
    assert {choice["finish"] for choice in choices} == {"tool_calls"}
    assert {tuple(call) for choice in choices for call in choice["calls"]} == {
        ("get_weather", '{"city": "Oslo"}'),
        ("get_weather", '{"city": "Rome"}'),
        ("get_time", "{}"),
    }
    named = lab.chat("llama", "?", tool_choice=TOOLS[1], **options)
    assert [choice["calls"] for choice in named] == [[["get_time", "{}"]]] * 48


def test_a_call_that_the_limit_cuts_is_length(lab):
    (choice,) = lab.chat("llama", "?", tools=TOOLS, tool_choice=TOOLS[0], max_tokens=45)
    assert (choice["calls"], choice["finish"]) == ([["get_weather", '{"city']], "length")


def test_reasoning_content_and_parallel_calls_come_apart(lab, says):
    model = says(
        *["<think>", "Hm.", "</think>", "Looking.", "\n<tool"],
        *['_call>\n{"name": "get_weather", "arguments": {"city": "', 'Oslo"}}\n</tool_call>'],
        '\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
        metadata=HERMES,
    )
    calls = [["get_weather", '{"city": "Oslo"}'], ["get_time", "{}"]]
    expected = {"reasoning": "Hm.", "text": "Looking.", "calls": calls, "finish": "tool_calls"}
    assert lab.chat(model, "?", n=2, tools=TOOLS) == [expected] * 2
    (choice,) = lab.chat(model, "?", tools=TOOLS, tool_choice="none")
    assert (choice["calls"], choice["finish"]) == ([], "stop")


def test_tools_beside_a_schema_give_a_call_or_a_valid_object(lab):
    options = {"n": 48, "temperature": 2, "parallel_tool_calls": False}
    choices = lab.chat("llama", "?", tools=TOOLS, **options, **output(TICKET))
    assert {choice["finish"] for choice in choices} == {"stop", "tool_calls"}
    for choice in choices:
        if not choice["calls"]:
            jsonschema.validate(json.loads(choice["text"]), TICKET)


@pytest.mark.parametrize("opener", ["", "<think>\n"])
def test_thinking_is_apart_and_counted_whoever_opens_it(lab, says, opener):
    script = ["Let me", " see.", "\n</think>\n\n", '{"kind": "bug", "urgent": true}']
    template = {"tokenizer.chat_template": "{# <think> #}" + TEMPLATE + opener}
    model = says(*([] if opener else ["<think>"]), *script, metadata=template)
    for options in ({}, output(TICKET) | {"logprobs": True}):
        (choice,) = lab.chat(model, "?", **options)
        assert (choice["reasoning"], choice["text"]) == ("Let me see.", script[-1])
    usage = lab.ask("chat/completions", model=model, messages=user("?"))["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 2 + (not opener)
    (choice,) = lab.chat(model, "?", reasoning_effort="none", **output(TICKET))
    assert choice["reasoning"] == ""
    jsonschema.validate(json.loads(choice["text"]), TICKET)


def test_prose_after_a_plain_json_call_is_not_forced_into_a_second_call(lab, says):
    model = says('{"name": "get_time", "arguments": {}}', "\n", "Done.")
    (choice,) = lab.chat(model, "?", tools=TOOLS)
    assert (choice["calls"], choice["finish"]) == ([["get_time", "{}"]], "tool_calls")


def test_the_most_optional_properties_can_all_be_followed(lab):
    properties = {f"key{n}": {"type": "null"} for n in range(limits.OPTIONAL_PROPERTIES)}
    (choice,) = lab.chat("llama", "?", **output({"type": "object", "properties": properties}))
    assert json.loads(choice["text"]).keys() <= properties.keys()


def test_a_grammar_that_allows_only_the_end_wins_over_ignore_eos(lab):
    assert lab.complete("llama", "?", guided_regex="", ignore_eos=True)[0]["text"] == ""
