"""Each template that llama.cpp collects writes a tool exchange, and the reply must read back."""

import json
import re

import pytest

from cortexlite.ipc.jobs import Chat, Constraint, Message, Tool, ToolCall
from cortexlite.worker.input.template import ChatTemplate
from tests.kit import tiny
from tests.kit.server import ROOT
from tests.worker.toolcalls.test_formats import QUESTION, Speaker, parse

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "days": {"type": "number"}}}
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "urgent": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["c", "f"]},
    "stops": {"type": "array", "items": STOP},
}
DESCRIBED = {key: schema | {"description": key} for key, schema in PROPERTIES.items()}
TOOLS = [
    Tool("plan", "Plans", {"type": "object", "properties": DESCRIBED, "required": ["city"]}),
    Tool("plan_all", "Plans all", {"type": "object", "properties": {}}),
]
ARGUMENTS = {"urgent": True, "city": "São {Paulo}, <b>: 🦙", "code": "007", "count": 7, "unit": "c"}
CALLS = [("plan", ARGUMENTS | {"stops": [{"at": "Rio", "days": 1.5}]}), ("plan_all", {})]
# These have no tool format of their own.
GENERIC = "SmolLM3|Qwen3-ASR|gemma-2|rwkv|Phi-3.5"
CONTROL = r"<[|｜][^<>\s]*>|<[^<>\s]*\|>|｜DSML｜|\[[A-Z_]+\]|\]<\]minimax\[>\["


@pytest.fixture(scope="module")
def names(samples):
    stems = (path.stem for path in (samples / "templates").glob("*.jinja"))
    return sorted(name for name in stems if not re.search("-tts|translategemma", name))


def speakers(names, samples, folder, controlled):
    for name in names:
        source = (samples / "templates" / f"{name}.jinja").read_text("utf-8")
        found = set(re.findall(CONTROL, source)) - {"<|eot_id|>", "<|turn|>"}
        (folder / name).mkdir()
        yield name, Speaker(name, samples, folder / name, sorted(found) * controlled)


def reply_of(speaker, calls):
    """The template's own text for these calls, and all that follows them."""
    template = speaker.template
    made = [
        ToolCall(f"call{n}", name, json.dumps(given, ensure_ascii=False))
        for n, (name, given) in enumerate(calls)
    ]
    results = [Message("tool", "RESULT", call_id=call.id, name=call.name) for call in made]
    before, thinking = template.render(Chat([QUESTION], TOOLS))
    after = template.render(
        Chat([QUESTION, Message("assistant", calls=made), *results], TOOLS)
    ).text
    if after.startswith(before):
        return after[len(before) :]
    # A template may write a past turn without the thinking that it opens a new one with.
    start = after.index(template.format.openers[0], after.rindex("Go", 0, after.index("Paulo")))
    return (f"Hm{thinking.close}" if thinking and thinking.begun else "") + after[start:]


def read_back(speaker, text, **options):
    """The calls in as much of the text as the grammar takes for a whole reply."""
    parser, grammar = speaker.prompt(tools=TOOLS, **options)
    tokens = grammar.valid(speaker.vocabulary.encode(text.partition("RESULT")[0], special=True))
    while tokens and grammar.valid([*tokens, tiny.EOS])[-1:] != [tiny.EOS]:
        tokens.pop()
    reply = speaker.vocabulary.decode(tokens)
    found = parse(parser, [reply])
    assert parse(parser, reply) == found
    assert found["content"].strip() == "" or not found["calls"]
    return [(name, json.loads(given)) for name, given in found["calls"]]


@pytest.mark.parametrize("controlled", [False, True], ids=["text", "control tokens"])
def test_each_templates_own_calls_read_back(names, samples, tmp_path, controlled):
    failures = {}
    for name, speaker in speakers(names, samples, tmp_path, controlled):
        one = re.search("Llama-3.[123]-.*Instruct|gpt-oss|llm-jp|GigaChat", name)
        calls = CALLS[:1] if one else CALLS
        text = reply_of(speaker, calls)
        if any(read_back(speaker, text, must_call=must) != calls for must in (False, True)):
            failures[name] = text.partition("RESULT")[0]
        assert not read_back(speaker, text.replace("plan", "plot"), must_call=True), name
        assert not speaker.allows(speaker.prompt(tools=TOOLS, must_call=True)[1], "No."), name
    assert failures == {}


def test_the_manual_lists_the_native_families(names, samples):
    page = (ROOT / "docs/features.md").read_text("utf-8")
    sources = {n: (samples / "templates" / f"{n}.jinja").read_text("utf-8") for n in names}
    families = {name: ChatTemplate(source).format.family for name, source in sources.items()}
    native = {name: family for name, family in families.items() if family != "Generic"}
    assert set(native) == {name for name in names if not re.search(GENERIC, name)}
    assert f"{len(native)} have a native" in page
    assert {family for family in native.values() if family not in " ".join(page.split())} == set()


@pytest.mark.parametrize(
    "name",
    [
        "Cohere2MoE",
        "Kimi-K3",
        "muse-spark",
        "thinkingmachines-Inkling",
        "IFM-K2-Horizon",
        "GLM-4.6",
    ],
)
@pytest.mark.parametrize("schema", [None, {"const": "SO"}])
def test_markup_around_thoughts_and_content_stays_out_of_both(samples, tmp_path, name, schema):
    ((_, speaker),) = speakers([name], samples, tmp_path, controlled=True)
    said = Message("assistant", '"SO"', reasoning="WHY")
    before = speaker.template.render(Chat([QUESTION], TOOLS)).text
    after = speaker.template.render(Chat([QUESTION, said], TOOLS, ending="none")).text
    text = after.removeprefix(before).partition('"SO"')[0] + '"SO"'
    parser, grammar = speaker.prompt(schema and Constraint("json", schema, "format"), tools=TOOLS)
    assert speaker.allows(grammar, text), text
    for reader in (parser, speaker.prompt(Constraint("json", {}, "format"), tools=[])[0]):
        assert parse(reader, text) == {"content": '"SO"', "reasoning": "WHY", "calls": []}


def rendered(samples, name, *messages):
    source = (samples / "templates" / f"{name}.jinja").read_text("utf-8")
    return ChatTemplate(source).render(Chat(list(messages), TOOLS)).text


def exchange(number):
    call = ToolCall(f"toolu_{number}", "plan", '{"city": "Oslo"}')
    return Message("assistant", calls=[call]), Message("tool", f"R{number}", call_id=call.id)


def test_mistrals_templates_take_foreign_ids_and_a_user_after_a_tool(names, samples):
    for name in (name for name in names if "istral" in name):
        text = rendered(samples, name, QUESTION, *exchange(1), Message("user", "NEXT"))
        assert text.index("R1") < text.index("NEXT")


def test_four_hundred_tool_rounds_render(samples):
    rounds = [message for number in range(400) for message in exchange(number)]
    assert "R399" in rendered(samples, "google-gemma-4-31B-it", QUESTION, *rounds)


def test_a_forced_call_gets_no_example_to_copy():
    template = ChatTemplate(tiny.TEMPLATE)
    offered, forced = (template.render(Chat([QUESTION], TOOLS, must_call=m)) for m in (False, True))
    assert ("get_price" in offered.text, "get_price" in forced.text) == (True, False)


def test_phi_gets_its_tools_on_the_system_message():
    turn = "<|{{ m.role }}|>{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"
    template = ChatTemplate("{% for m in messages %}" + turn + "{% endfor %}")
    text = template.render(Chat([QUESTION, *exchange(1)], TOOLS)).text
    assert text.startswith('<|system|><|tool|>[{"name": "plan"')
    assert '<|assistant|><|tool_call|>[{"name": "plan", "arguments": {"city": "Oslo"}}]' in text
