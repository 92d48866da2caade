"""Each tool-call format on a real template: what that renders must pass the grammar and parse."""

import json
import re
from os.path import commonprefix
from random import Random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortexlite.ipc.jobs import Chat, Constraint, Message, Tool, ToolCall
from cortexlite.worker.constraints.matcher import GrammarCompiler
from cortexlite.worker.input.chat import ChatEncoder
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.output.scanner import Scanner
from tests.kit import tiny

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"]
HARMONY += ["<|call|>", "<|return|>"]
MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
# template -> its format, the model's control tokens, what ends a turn, and the most calls in one
HERMES = "Hermes, Qwen JSON and Granite 4"
GEMMA = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
MODELS = {
    "Qwen-Qwen2.5-7B-Instruct": (HERMES, [], "<|im_end|>", 2),
    "Qwen-Qwen3-0.6B": (HERMES, [], "<|im_end|>", 2),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (
        HERMES,
        ["<tool_call>", "</tool_call>"],
        "<|im_end|>",
        2,
    ),
    "Qwen3-Coder": ("Qwen XML", [], "<|im_end|>", 2),
    "Qwen3.5-4B": ("Qwen XML", [], "<|im_end|>", 2),
    "meta-llama-Llama-3.2-3B-Instruct": ("Llama 3", ["<|python_tag|>"], "<|eot_id|>", 1),
    "mistralai-Mistral-Nemo-Instruct-2407": ("Mistral Nemo", MISTRAL[:1], "<|eot_id|>", 2),
    "Mistral-Small-3.2-24B-Instruct-2506": ("Mistral", MISTRAL, "<|eot_id|>", 2),
    "openai-gpt-oss-120b": ("gpt-oss", HARMONY, "<|call|>", 1),
    "google-gemma-2-2b-it": ("Generic", [], "<end_of_turn>", 2),
    "google-gemma-4-31B-it": ("Gemma 4", GEMMA, "<|tool_response>", 2),
    "LFM2.5-Instruct": ("LFM2", ["<|tool_call_start|>", "<|tool_call_end|>"], "<|im_end|>", 2),
    "upstage-Solar-Open-100B": ("Solar Open", ["<|tool_calls|>", "<|content|>"], "<|calls|>", 2),
}
PROPERTIES = {
    "text": {"type": "string", "maxLength": 60},
    "free": {"type": "string"},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "urgent": {"type": "boolean"},
    "unit": {"enum": ["c", "f"], "type": "string"},
    "tags": {"type": "array", "items": {"type": "string", "enum": ["x", "y"]}, "maxItems": 2},
}
SEND = Tool("send", "Sends", {"type": "object", "properties": PROPERTIES, "required": ["count"]})
SEND_ALL = Tool("send_all", "Sends all", {"type": "object", "properties": {}})
ARGUMENTS = {"free": 'é "}\\ 1\n🦙', "count": 7, "urgent": True, "unit": "c", "tags": ["x", "y"]}
ANSWER = {"type": "object", "properties": {"name": {"enum": ["send", "no"]}}, "required": ["name"]}
QUESTION = Message("user", "Go")


class Speaker:
    def __init__(self, name, samples, folder, controls=()):
        known = MODELS.get(name, (None, controls, None, None))
        self.kind, controls, self.end, self.most_calls = known
        source = (samples / "templates" / f"{name}.jinja").read_text("utf-8")
        path = tiny.random_model(folder / "model.gguf", controls=controls)
        self.vocabulary = LlamaModel(str(path), vocabulary_only=True).vocabulary
        self._encoder = ChatEncoder(source, self.vocabulary)
        self.template = self._encoder.template
        self._grammars = GrammarCompiler(self.vocabulary)

    def prompt(self, constraint=None, tools=(SEND, SEND_ALL), **options):
        chat = Chat([QUESTION], list(tools), [tool.name for tool in tools], **options)
        prompt = self._encoder.encode(chat, constraint, lambda text: None)
        return prompt.parser, self._grammars.compile(prompt.grammar, "tools")

    def written(self, message):
        """The text of an assistant's turn, as its template writes it."""
        before = self.template.render(Chat([QUESTION], [SEND, SEND_ALL])).text
        after = self.template.render(
            Chat([QUESTION, message], [SEND, SEND_ALL], ending="none")
        ).text
        if not after.startswith(before):  # some templates move the tools when the chat grows
            before = after[: after.rindex("[/INST]") + 7] if "[/INST]" in after else before
        before = before.removesuffix("<|channel>thought\n<channel|>")
        reply = after[len(commonprefix([before, after])) :]  # noqa: RUF071
        return re.split(rf"{re.escape(self.end)}|<\|return\|>|<turn\|>", reply)[0]

    def allows(self, grammar, text):
        tokens = [*self.vocabulary.encode(text, special=True), tiny.EOS]
        return grammar.valid(tokens) == tokens

    def babble(self, grammar, random):
        """A random reply that the grammar allows, biased towards ending."""
        weights = np.ones(self.vocabulary.size)
        weights[[*b'"{}]\n<', *self.vocabulary.controls]] = 60
        # Free text would rarely spell a marker by chance.
        spellings = ["</think>", "\n</parameter>", "<tool_call>", "<|end|>", "{", "'"]
        markers = [self.vocabulary.encode(marker, special=True) for marker in spellings]
        text = b""
        for _ in range(1500):
            tokens = grammar.valid(random.choice(markers))
            if not tokens or random.random() < 0.8:
                totals = (weights * grammar.allowed()).cumsum()
                tokens = random.choices(range(len(weights)), cum_weights=totals)
            for token in tokens:
                if token in self.vocabulary.ends:
                    return text.decode()
                grammar.consume(token)
                text += self.vocabulary.piece(token)
        pytest.fail(f"the reply did not end: {text[:300]}")


@pytest.fixture(scope="module", params=MODELS)
def speaker(request, samples, tmp_path_factory):
    return Speaker(request.param, samples, tmp_path_factory.mktemp("speaker"))


def parse(parser, pieces):
    scanner, found = Scanner(parser), {"content": "", "reasoning": "", "calls": []}
    parts = [part for piece in pieces for part in scanner.feed(piece)] + scanner.feed("", last=True)
    for part, text in parts:
        if part == "call":
            found["calls"].append([text, ""])
        elif part == "arguments":
            found["calls"][-1][1] += text
        else:
            found[part] += text
    return found


def parse_cut_every_way(parser, text):
    whole = parse(parser, [text])
    assert parse(parser, text) == whole
    assert all(parse(parser, [text[:cut], text[cut:]]) == whole for cut in range(len(text)))
    return whole


def test_the_template_chooses_the_format(speaker):
    assert speaker.template.format.family == speaker.kind


@pytest.mark.parametrize("must_call", [False, True])
def test_rendered_calls_are_allowed_and_parse_back_to_themselves(speaker, must_call):
    calls = [("send", ARGUMENTS), ("send_all", {})][: speaker.most_calls]
    made = [ToolCall(name, name, json.dumps(given, ensure_ascii=False)) for name, given in calls]
    text = speaker.written(Message("assistant", calls=made))
    parser, grammar = speaker.prompt(must_call=must_call)
    assert speaker.allows(grammar, text), text
    found = parse_cut_every_way(parser, text)
    assert [(name, json.loads(given)) for name, given in found["calls"]] == calls
    assert found["content"] == ""
    assert not speaker.allows(grammar, text.replace("send", "sent"))
    if len(calls) > 1:
        assert not speaker.allows(
            speaker.prompt(must_call=must_call, parallel_calls=False)[1], text
        )


def test_a_name_may_have_letters_of_any_script(speaker):
    name = "lumière_天气"
    text = speaker.written(Message("assistant", calls=[ToolCall("a", name, "{}")]))
    parser, grammar = speaker.prompt(tools=[Tool(name, "", SEND_ALL.parameters)])
    assert speaker.allows(grammar, text), text
    assert [called for called, _ in parse(parser, text)["calls"]] == [name]


def test_a_plain_answer_is_allowed_unless_a_call_is_required(speaker):
    text = speaker.written(Message("assistant", "Use <b> and {x}."))
    parser, grammar = speaker.prompt()
    assert speaker.allows(grammar, text), text
    assert not speaker.allows(speaker.prompt(must_call=True)[1], text)
    found = parse_cut_every_way(parser, text)
    assert (found["content"].strip(), found["calls"]) == ("Use <b> and {x}.", [])


@pytest.mark.parametrize("mode", ["auto", "required", "schema"])
def test_whatever_the_grammar_allows_parses_to_valid_calls_or_a_valid_answer(speaker, mode):
    constraint = Constraint("json", ANSWER, "response_format") if mode == "schema" else None
    parser, grammar = speaker.prompt(constraint, must_call=mode == "required")
    outcomes = set()
    # Babble seldom opens a call by chance, so one reply is begun as the template's.
    call = speaker.written(Message("assistant", calls=[ToolCall("call_1", "send", '{"count": 1}')]))
    for seed, start in enumerate([*[""] * 25, call[: call.rindex("count")]]):
        begun = grammar.fresh()
        for token in speaker.vocabulary.encode(start, special=True):
            begun.consume(token)
        text = start + speaker.babble(begun, Random(seed))
        found = parse(parser, text)
        assert found == parse(parser, [text])
        for name, arguments in found["calls"]:
            schema = {"send": SEND, "send_all": SEND_ALL}[name].parameters
            jsonschema.validate(json.loads(arguments), schema)
        if constraint and not found["calls"]:
            jsonschema.validate(json.loads(found["content"]), ANSWER)
        outcomes.add(bool(found["calls"]))
    assert outcomes == {True, mode == "required"}


FRAGMENTS = [
    *HARMONY,
    *MISTRAL,
    *GEMMA,
    *["<|tool_call_start|>[send(", "call:send{", "'", "=", ")"],
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "</function>", "send"],
    *["<parameter=", "\n</parameter>", "free", ">\n", " to=functions.send", "final", "analysis"],
    *['{"name": "', '", "arguments": ', '", "parameters": ', *'{}[]":\\\n é'],
]


@pytest.fixture(scope="module")
def parser(speaker):
    return speaker.prompt()[0]


@settings(max_examples=150)
@given(pieces=st.lists(st.sampled_from(FRAGMENTS), max_size=25))
def test_no_text_breaks_a_parser_or_depends_on_its_cuts(parser, pieces):
    assert (
        parse(parser, pieces) == parse(parser, "".join(pieces)) == parse(parser, ["".join(pieces)])
    )


@pytest.fixture(scope="module")
def qwen(samples, tmp_path_factory):
    return Speaker("Qwen3.5-4B", samples, tmp_path_factory.mktemp("qwen"))


def xml_call(value):
    parameter = f"<parameter=p>\n{value}\n</parameter>"
    return f"<tool_call>\n<function=f>\n{parameter}\n</function>\n</tool_call>"


def one_parameter(schema):
    definitions = {"Unit": {"type": "string", "enum": ["c", "f"]}}
    return [Tool("f", "", {"type": "object", "properties": {"p": schema}, "$defs": definitions})]


@pytest.mark.parametrize(
    ("schema", "written", "value", "wrong"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, "123", "123", ["1", "1234"]),
        ({"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}, "c", "c", ["k"]),
        ({"anyOf": [{"const": "c"}, {"type": "null"}]}, "None", None, ["f"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true", []),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"p": []}]', [{"p": []}], ["[[]]"]),
        ({"type": "string", "format": "date"}, "2024-01-02", "2024-01-02", ["soon"]),
        ({"type": "string", "format": "uri"}, "http://a.b/c", "http://a.b/c", []),
        ({"type": "string", "pattern": "b+"}, "abc", "abc", ["ac"]),
        ({}, "a b", "a b", []),
    ],
)
def test_an_xml_value_is_held_to_its_schema(qwen, schema, written, value, wrong):
    parser, grammar = qwen.prompt(tools=one_parameter(schema), effort="none")
    assert qwen.allows(grammar, xml_call(written))
    assert json.loads(parse_cut_every_way(parser, xml_call(written))["calls"][0][1]) == {"p": value}
    assert not any(qwen.allows(grammar, xml_call(other)) for other in wrong)


@pytest.mark.parametrize("before", ["", "Let me see.\n"])
def test_an_xml_call_may_lack_its_opening_tag(qwen, before):
    parser, grammar = qwen.prompt(tools=one_parameter({"type": "integer"}), effort="none")
    text = before + xml_call(1).removeprefix("<tool_call>\n")
    assert qwen.allows(grammar, text)
    found = parse_cut_every_way(parser, text)
    assert (found["content"], found["calls"]) == (before.strip(), [["f", '{"p": 1}']])


def test_commentary_does_not_force_a_call(samples, tmp_path):
    speaker = Speaker("openai-gpt-oss-120b", samples, tmp_path)
    text = (
        "<|channel|>commentary<|message|>So. <|end|><|start|>assistant<|channel|>final<|message|>"
    )
    parser, grammar = speaker.prompt()
    assert speaker.allows(grammar, text + "No.")
    assert parse(parser, text + "No.") == {"content": "So. No.", "reasoning": "", "calls": []}


def test_an_xml_call_may_end_the_thinking(qwen):
    parser, grammar = qwen.prompt(tools=one_parameter({"type": "integer"}))
    text = "I should call.\n\n" + xml_call(1)
    assert qwen.allows(grammar, text)
    found = parse_cut_every_way(parser, text)
    assert (found["reasoning"], found["calls"]) == ("I should call.", [["f", '{"p": 1}']])


def test_white_space_that_a_constraint_needs_survives_the_thinking(qwen):
    parser, grammar = qwen.prompt(Constraint("regex", r"\s+x", "regex"))
    assert qwen.allows(grammar, "Hm</think>\n\n\n x")
    assert not qwen.allows(grammar, "Hm</think>\n\nx")
    assert parse_cut_every_way(parser, "Hm</think>\n\n\n x")["content"] == "\n x"


def test_a_json_answer_cannot_pass_for_a_call_with_bad_arguments(speaker):
    grammar = speaker.prompt(Constraint("json", {"type": "object"}, "format"), effort="none")[1]
    if speaker.kind in ("Llama 3", "Generic"):
        head = f'{{"name": "send", "{speaker.template.format.key}": '
        assert not speaker.allows(grammar, head + '{"other": 1}}')
        assert speaker.allows(grammar, head + '{"count": 1}}')
    assert not speaker.allows(grammar, "Plain text")


def test_awkward_defaults_and_a_cut_call_still_render(speaker):
    schema = {"type": "integer", "enum": [1, 2], "default": 1, "description": "A size"}
    cut = Message("assistant", calls=[ToolCall("1", "f", '{"p": ')])
    messages = [QUESTION, cut, Message("tool", "RESULT", call_id="1", name="f")]
    assert "RESULT" in speaker.template.render(Chat(messages, one_parameter(schema))).text


@pytest.mark.parametrize("how", ["allOf", "anyOf"])
def test_an_object_made_of_parts_keeps_the_properties_of_each(qwen, how):
    base = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema = {how: [{"$ref": "#/$defs/A"}], "properties": {"b": {}}, "$defs": {"A": base}}
    grammar = qwen.prompt(Constraint("json", schema, "format"), tools=[], effort="none")[1]
    assert any(qwen.allows(grammar, text) for text in ('{"a": 1, "b": 2}', '{"b": 2, "a": 1}'))
