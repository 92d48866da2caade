"""Every chat template that llama.cpp collects."""

import re

import pytest

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Chat, Message, Tool, ToolCall
from cortexlite.worker.input.template import ChatTemplate

CITY = {"type": "string", "description": "Where"}
TOOL = Tool(
    "get_weather",
    "Reports the sky",
    {"type": "object", "properties": {"city": CITY}, "required": ["city"]},
)
ROUND_TRIP = [
    Message("user", "QUESTION"),
    Message("assistant", calls=[ToolCall("call_1", TOOL.name, '{"city": "ARGUMENT"}')]),
    Message("tool", "OUTCOME", call_id="call_1", name=TOOL.name),
]
CASES = {
    "plain": (
        Chat([Message("user", "FIRST"), Message("assistant", "REPLY"), Message("user", "SECOND")]),
        ["FIRST", "REPLY", "SECOND"],
    ),
    "system": (Chat([Message("system", "RULES"), Message("user", "FIRST")]), ["RULES", "FIRST"]),
    "tools": (Chat(ROUND_TRIP, [TOOL]), ["QUESTION", "ARGUMENT", "OUTCOME"]),
}


@pytest.fixture(scope="module")
def templates(samples):
    paths = sorted((samples / "templates").glob("*.jinja"))
    # Four models speak or make music, and one translates. None of them takes a conversation.
    paths = [path for path in paths if not re.search("-tts|translategemma", path.stem)]
    assert len(paths) == 77
    return {path.stem: ChatTemplate(path.read_text("utf-8"), "<s>", "</s>") for path in paths}


@pytest.mark.parametrize("case", CASES)
def test_every_template_shows_all_that_was_said(templates, case):
    chat, expected = CASES[case]
    failures = {}
    for name, template in templates.items():
        try:
            text = template.render(chat).text
            # Each part once and in order, and each tool with its name and its parameters.
            if re.findall("|".join(expected), text) != expected:
                failures[name] = re.findall("|".join(expected), text)
            if chat.tools and not all(
                part in text for part in (TOOL.name, TOOL.description, "Where")
            ):
                failures[name] = "the tool"
        except InvalidInput as error:
            failures[name] = error.message
    assert failures == {}


def test_no_template_loses_a_system_message_for_a_later_one(templates):
    """Claude Code sends one after the user's turn, and another after a tool's result."""
    rules, first, second = (Message("system", text) for text in ("RULES", "NOTE_1", "NOTE_2"))
    chat = Chat([rules, ROUND_TRIP[0], first, *ROUND_TRIP[1:], second], [TOOL])
    texts = {name: template.render(chat).text for name, template in templates.items()}
    said = {message.content for message in chat.messages}
    assert [name for name, text in texts.items() if not all(s in text for s in said)] == []


def test_effort_and_variables_reach_the_template(templates):
    def render(name, **options):
        return templates[name].render(Chat([Message("user", "Hi")], **options))

    assert "Reasoning: high" in render("openai-gpt-oss-120b", effort="high").text
    assert not render("Qwen-Qwen3-0.6B").thinking.begun
    for off in ({"effort": "none"}, {"variables": {"enable_thinking": False}}):
        assert render("Qwen-Qwen3-0.6B", **off) == (
            render("Qwen-Qwen3-0.6B").text + "<think>\n\n</think>\n\n",
            None,
        )
    assert render("Qwen3.5-4B").thinking.begun
