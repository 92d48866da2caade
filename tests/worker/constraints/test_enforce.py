"""A tool's schema is enforced as far as it can be, in JSON and in XML."""

import json

import pytest

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Constraint, Message, Tool, ToolCall
from tests.worker.toolcalls.test_formats import Speaker, parse

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
# A schema, a value that is still allowed, and one that is still not.
AWKWARD = {
    "lookahead": ({"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}, "ab", "abcd"),
    "propertyNames": (
        {"type": "object", "propertyNames": TEXT, "additionalProperties": NUMBER},
        {"a": 1},
        {"a": "x"},
    ),
    "uniqueItems": ({"type": "array", "items": NUMBER, "uniqueItems": True}, [1, 2], ["x"]),
    "not": ({"type": "integer", "not": {"const": 3}}, 1, "x"),
    "format": ({"type": "string", "format": "file-path", "minLength": 2}, "/a", "a"),
    "bounds": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 5, "x"),
    "least": ({"type": "integer", "enum": [1, -(2**63)]}, 1, "x"),
    "$ref": ({"type": "array", "items": {"$ref": "#/$defs/gone"}}, [1], 1),
    "mistake": ({"type": "object", "additionalProperties": "string"}, {"a": 1}, 1),
    "required": ({"type": "object", "required": True}, {}, 1),
    "range": ({"type": "integer", "minimum": 2, "maximum": 1}, 2, "x"),
    "type": ({"type": "array", "items": {"type": "str"}}, ["a"], 1),
}


@pytest.fixture(scope="module", params=["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder"])
def speaker(request, samples, tmp_path_factory):
    return Speaker(request.param, samples, tmp_path_factory.mktemp("speaker"))


def arrives(speaker, tools, arguments):
    """Whether the model may write these arguments. If so, they must parse back whole."""
    parser, grammar = speaker.prompt(tools=tools, must_call=True)
    text = speaker.written(Message("assistant", calls=[ToolCall("1", "f", json.dumps(arguments))]))
    if allowed := speaker.allows(grammar, text):
        assert json.loads(parse(parser, text)["calls"][0][1]) == arguments
    return allowed


def tool(properties, required=(), name="f", **options):
    return Tool(
        name,
        "",
        {"type": "object", "properties": properties, "required": list(required)},
        **options,
    )


@pytest.mark.parametrize("name", AWKWARD)
def test_only_the_awkward_keyword_goes_unenforced(speaker, name):
    schema, right, wrong = AWKWARD[name]
    properties = {"p": schema, "n": NUMBER}
    assert arrives(speaker, [tool(properties)], {"p": right, "n": 1})
    assert not arrives(speaker, [tool(properties)], {"p": wrong})
    assert not arrives(speaker, [tool(properties)], {"n": "x"})
    with pytest.raises(InvalidInput, match=r"'f' is strict.*#/properties/p"):
        speaker.prompt(tools=[tool(properties, strict=True)])


def test_arguments_arrive_in_any_order_at_any_depth(speaker):
    span = {"type": "object", "properties": {"end": NUMBER, "start": NUMBER}, "required": ["end"]}
    tools = [tool({"a": NUMBER, "b": TEXT, "spans": {"type": "array", "items": span}}, ["b"])]
    assert arrives(speaker, tools, {"spans": [{"start": 1, "end": 2}], "b": "x", "a": 1})
    for wrong in ({"a": 1}, {"b": "x", "c": 1}, {"b": "x", "spans": [{"start": 1}]}):
        assert not arrives(speaker, tools, wrong)


def test_no_comma_follows_the_last_possible_argument(speaker):
    grammar = speaker.prompt(tools=[tool({"a": NUMBER})], must_call=True)[1]
    text = speaker.written(Message("assistant", calls=[ToolCall("1", "f", '{"a": 7}')]))
    tokens = speaker.vocabulary.encode(text[: text.index("7") + 1] + ",")
    assert grammar.valid(tokens) == tokens[:-1]


def test_an_object_with_no_properties_holds_anything(speaker):
    assert arrives(
        speaker, [tool({"data": {"type": "object", "properties": {}}})], {"data": {"a": [1]}}
    )
    assert arrives(speaker, [Tool("f", "", {"type": "object"})], {"a": 1, "b": "text"})


def test_many_large_tools_compile(speaker):
    def large(name):
        nested = {"type": "object", "properties": {f"{name}{n}": NUMBER for n in range(6)}}
        return tool({f"p{n}": [TEXT, NUMBER, nested][n % 3] for n in range(12)}, ["p0"], name)

    assert arrives(
        speaker, [*(large(f"t{n}") for n in range(128)), large("f")], {"p4": 1, "p0": "x"}
    )


def test_a_patch_fits_a_custom_tools_grammar(speaker):
    lark = (
        'start: "*** Begin" LF line+ "*** End" LF?\n'
        'line: ("+" | "-") /(.*)/ LF -> row\n%import common.LF'
    )
    tools = [
        tool({"input": TEXT}, ["input"], strict=True, grammar=Constraint("grammar", lark, "tools"))
    ]
    assert arrives(speaker, tools, {"input": '*** Begin\n+a = "b\\n"\n-\tc\n*** End'})
    assert not arrives(speaker, tools, {"input": "*** Begin\nx\n*** End"})
