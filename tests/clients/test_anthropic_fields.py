"""Each field and block in the `anthropic` package's types works, is a hint, or is refused by name.

A type or a field that a later release adds fails the first test until it is classed here.
"""

import asyncio
import re
from typing import get_args

import msgspec
import pytest
from anthropic.types import MessageCountTokensParams, MessageCreateParams, beta
from typing_extensions import get_type_hints, is_typeddict

from cortexlite.protocols.anthropic.context_edits import apply_edits
from cortexlite.protocols.anthropic.request import MessagesRequest
from cortexlite.protocols.decoding import decode
from tests.kit.fields import DIALECTS_PAGE, Part
from tests.kit.server import user

SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}}
LAMP, CLOCK = {"name": "lamp", "input_schema": SCHEMA}, {"name": "clock", "input_schema": {}}
LATER = [{"name": name, "input_schema": {}, "defer_loading": True} for name in ("fan", "bell")]
TEXT = {"type": "text", "text": "Bees"}
PICTURE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
PLAIN = {"type": "text", "media_type": "text/plain", "data": "Bees"}
CALL = {"type": "tool_use", "id": "a", "name": "lamp", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "Done"}
ADD_FAN = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "fan"}}
THINKING = {"type": "adaptive"}
CACHE = {"cache_control": {"type": "ephemeral"}}
CALLER = CACHE | {"caller": {"type": "direct"}}


def request(**fields):
    body = {"model": "llama", "max_tokens": 1, "messages": user("Hi"), "thinking": THINKING}
    return body | {"tools": [LAMP, CLOCK, *LATER]} | fields


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def as_turn(turn):
    return request(messages=[*user("Hi"), turn, *user("And?")])


def from_user(block):
    return request(messages=user([block, TEXT]))


def from_assistant(block):
    return as_turn(assistant(block, TEXT))


def from_system(block):
    return as_turn({"role": "system", "content": [block]})


def as_result(result):
    return request(messages=[*user("Hi"), assistant(CALL), *user([result])])


def in_result(block):
    return as_result(RESULT | {"content": [block]})


def as_tool(tool):
    return request(tools=[LAMP, tool])


def as_edit(edit):
    """A history of five thoughtful calls, each in a turn of its own."""
    turns = []
    for name in "abcde":
        thought = {"type": "thinking", "thinking": "Hm.", "signature": ""}
        call = CALL | {"id": name, "input": {"on": True}}
        result = RESULT | {"tool_use_id": name, "content": "Done. " * 20}
        turns += [*user("Go"), assistant(thought, call), *user([result]), assistant(TEXT)]
    return request(messages=[*turns, *user("And?")], context_management={"edits": [edit]})


def under(name, place=lambda fields: request(**fields), **others):
    """Place an object as the field `name` of another."""
    return lambda value: place(others | {name: value})


def amount(kind, value):
    return {"type": kind, "value": value}


def literal(kind, name):
    hint = get_type_hints(kind).get(name)
    return get_args(hint)[0] if get_args(hint) else None


CLEAR = {"type": "clear_tool_uses_20250919", "trigger": amount("tool_uses", 1)}
CLEAR_THINKING = {"type": "clear_thinking_20251015"}
image_source = under("source", in_result, type="image")
document_source = under("source", from_user, type="document")
added = under("tool", from_system, type="tool_addition")
REQUEST = Part(
    lambda fields: request(**fields),
    {},
    works={
        "model": "gemma3",
        "max_tokens": 2,
        "messages": user("Ho"),
        "system": [TEXT],
        "stream": True,
        "stop_sequences": ["x"],
        "thinking": {"type": "disabled"},
        "tools": [LAMP],
        "tool_choice": {"type": "any"},
        "output_config": {"effort": "low"},
        "context_management": {"edits": [CLEAR]},
    },
    hints=CACHE
    | dict.fromkeys(["container", "fallback_credit_token", "inference_geo"], "x")
    | {
        "billing_policy": {"type": "billing_policy"},
        "diagnostics": {"previous_message_id": "x"},
        "fallbacks": "default",
        "mcp_servers": [{"type": "url", "name": "x", "url": "x"}],
        "metadata": {"user_id": "x"},
        "server_timeout_minutes": 15,
        "service_tier": "auto",
        "speed": "fast",
    },
    refused={
        "compaction": {"type": "summarize"},
        "resumption": {"type": "enabled"},
        "thread": {"type": "create"},
    },
)
TOOL_OPTIONS = {
    "allowed_callers": ["code_execution_20250825"],
    "defer_loading": True,
    "input_examples": [{"on": True}],
    "strict": True,
}
PARALLEL = {"disable_parallel_tool_use": True}
DISPLAY, BINDING = {"display": "omitted"}, {"block_binding": {}}
CITED = {"citations": {"enabled": True}}


def client_tool(kind, name, **more):
    return Part(as_tool, {"type": kind, "name": name}, TOOL_OPTIONS | {"name": "x"} | more, CACHE)


def hosted_result(kind, content, other, **more):
    call = CALL | {"type": "server_tool_use", "name": "web_search"}
    sample = {"type": kind, "tool_use_id": "a", "content": content}
    works = {"tool_use_id": "b", "content": other} | more
    return Part(lambda block: as_turn(assistant(call, block, TEXT)), sample, works, CALLER)


# By the name of the package's class, without Beta, Request and Param.
PARTS = {
    "MessageCreateStreaming": REQUEST,
    "MessageCreateNonStreaming": REQUEST,
    "MessageCountTokens": REQUEST,
    "UserMessage": Part(as_turn, user("a")[0], {"content": [TEXT]}),
    "AssistantMessage": Part(as_turn, assistant(TEXT), {"content": "b"}),
    "SystemMessage": Part(
        as_turn,
        {"role": "system", "content": "a"},
        {"content": [TEXT], "clear_at": "next_user_message", "output_config": {"effort": "low"}},
    ),
    "SystemMessageOutputConfig": Part(
        under("output_config", as_turn, role="system"), {}, {"effort": "max"}
    ),
    "OutputConfig": Part(
        under("output_config"),
        {},
        {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        {"task_budget": {"type": "tokens", "total": 9}},
    ),
    "JSONOutputFormat": Part(
        under("format", under("output_config")),
        {"type": "json_schema", "schema": SCHEMA},
        {"schema": {"type": "null"}},
    ),
    "ThinkingConfigEnabled": Part(
        under("thinking"), {"type": "enabled"}, DISPLAY, BINDING | {"budget_tokens": 1024}
    ),
    "ThinkingConfigAdaptive": Part(under("thinking"), THINKING, DISPLAY, BINDING),
    "ThinkingConfigDisabled": Part(under("thinking"), {"type": "disabled"}),
    "ThinkingConfigBetweenTools": Part(under("thinking"), {"type": "between_tools"}),
    "ToolChoiceAuto": Part(under("tool_choice"), {"type": "auto"}, PARALLEL),
    "ToolChoiceAny": Part(under("tool_choice"), {"type": "any"}, PARALLEL),
    "ToolChoiceNone": Part(under("tool_choice"), {"type": "none"}),
    "ToolChoiceTool": Part(
        under("tool_choice"), {"type": "tool", "name": "lamp"}, {"name": "fan"}, PARALLEL
    ),
    # Blocks.
    "TextBlock": Part(from_assistant, TEXT, {"text": "Ants"}, CACHE | {"citations": []}),
    "ImageBlock": Part(
        in_result,
        {"type": "image", "source": PICTURE},
        {"source": PICTURE | {"data": "BBBB"}},
        CACHE,
        {"transformations": {"oversized_image": "error"}},
    ),
    "Base64ImageSource": Part(image_source, PICTURE, {"data": "B"}, {"media_type": "image/gif"}),
    "URLImageSource": Part(image_source, {"type": "url", "url": "data:,a"}, {"url": "data:,b"}),
    "DocumentBlock": Part(
        from_user,
        {"type": "document", "source": PLAIN},
        {"source": PLAIN | {"data": "Ants"}, "context": "From a diary", "title": "May"},
        CACHE,
        CITED,
    ),
    "PlainTextSource": Part(document_source, PLAIN, {"data": "Ants"}, {"media_type": "text/plain"}),
    "ContentBlockSource": Part(
        document_source, {"type": "content", "content": "a"}, {"content": [TEXT]}
    ),
    "SearchResultBlock": Part(
        from_user,
        {"type": "search_result", "content": [TEXT], "source": "a", "title": "b"},
        {"content": [TEXT, TEXT], "source": "c", "title": "d"},
        CACHE,
        CITED,
    ),
    "ThinkingBlock": Part(
        from_assistant,
        {"type": "thinking", "thinking": "", "signature": "x"},
        {"thinking": "Hm.", "signature": "thinking:SG0u"},
    ),
    "CompactionBlock": Part(
        from_assistant,
        {"type": "compaction", "content": "a"},
        {"content": "b", "tool_changes": [ADD_FAN]},
        CACHE | {"encrypted_content": "x", "signature": "x"},
    ),
    **{
        name: Part(
            from_assistant,
            CALL | {"type": kind},
            {"id": "b", "name": "clock", "input": {"on": True}},
            CALLER | {"toolset_name": "x", "server_name": "x"},
        )
        for name, kind in [
            ("ToolUseBlock", "tool_use"),
            ("ServerToolUseBlock", "server_tool_use"),
            ("MCPToolUseBlock", "mcp_tool_use"),
        ]
    },
    "ToolResultBlock": Part(
        as_result,
        RESULT,
        {"tool_use_id": "b", "content": [TEXT], "is_error": True, "status": "failed"},
        CACHE | {"toolset_name": "x"},
    ),
    "ToolReferenceBlock": Part(
        in_result, {"type": "tool_reference", "tool_name": "fan"}, {"tool_name": "bell"}, CACHE
    ),
    "BrowserStateBlock": Part(
        in_result,
        {"type": "browser_state", "tabs": []},
        {"tabs": [{"tab_id": "1"}], "state_changes": [{"type": "tab_opened", "tab_id": "1"}]},
        CACHE,
    ),
    "MCPToolResultBlock": hosted_result("mcp_tool_result", "a", [TEXT], is_error=True),
    "WebSearchToolResultBlock": hosted_result(
        "web_search_tool_result", [], [{"type": "web_search_result", "title": "a", "url": "b"}]
    ),
    **{
        f"{kind.title().replace('_', '')}ToolResultBlock": hosted_result(
            f"{kind}_tool_result", {"stdout": "a"}, {"stdout": "b"}
        )
        for kind in [
            "web_fetch",
            "advisor",
            "code_execution",
            "bash_code_execution",
            "text_editor_code_execution",
            "tool_search",
        ]
    },
    # Tools.
    "Tool": Part(
        as_tool,
        CLOCK,
        TOOL_OPTIONS | {"name": "watch", "input_schema": SCHEMA, "description": "Ticks."},
        CACHE | {"eager_input_streaming": True},
    ),
    "ToolBash20241022": client_tool("bash_20241022", "bash"),
    "ToolBash20250124": client_tool("bash_20250124", "bash"),
    "ToolTextEditor20241022": client_tool("text_editor_20241022", "edit"),
    "ToolTextEditor20250124": client_tool("text_editor_20250124", "edit"),
    "ToolTextEditor20250429": client_tool("text_editor_20250429", "edit"),
    "ToolTextEditor20250728": client_tool("text_editor_20250728", "edit", max_characters=9),
    "MemoryTool20250818": client_tool("memory_20250818", "memory"),
    "ToolAdditionBlock": Part(
        from_system, ADD_FAN, {"tool": {"type": "tool_reference", "name": "bell"}}, CACHE
    ),
    "ToolRemovalBlock": Part(
        from_system,
        ADD_FAN | {"type": "tool_removal"},
        {"tool": {"type": "tool_reference", "name": "lamp"}},
        CACHE,
    ),
    "ToolChangeToolReference": Part(added, ADD_FAN["tool"], {"name": "bell"}),
    "ToolChangeToolDefinition": Part(
        added, {"type": "tool_definition", "definition": LAMP}, {"definition": LATER[0]}
    ),
    # Edits.
    "ContextManagementConfig": Part(under("context_management"), {}, {"edits": [CLEAR]}),
    "ClearToolUses20250919Edit": Part(
        as_edit,
        CLEAR,
        {
            "trigger": amount("tool_uses", 5),
            "keep": amount("tool_uses", 1),
            "clear_at_least": amount("input_tokens", 9999),
            "exclude_tools": ["lamp"],
            "clear_tool_inputs": ["lamp"],
        },
    ),
    "ClearThinking20251015Edit": Part(as_edit, CLEAR_THINKING, {"keep": "all"}),
    "Compact20260112Edit": Part(
        as_edit,
        {"type": "compact_20260112"},
        hints={"instructions": "x", "pause_after_compaction": True},
        refused={"trigger": amount("input_tokens", 9)},
    ),
    "AllThinkingTurns": Part(under("keep", as_edit, **CLEAR_THINKING), {"type": "all"}),
    **{
        name: Part(under(key, as_edit, **edit), amount(kind, 1), {"value": 9999})
        for name, edit, key, kind in [
            ("InputTokensTrigger", CLEAR, "trigger", "input_tokens"),
            ("ToolUsesTrigger", CLEAR, "trigger", "tool_uses"),
            ("ToolUsesKeep", CLEAR, "keep", "tool_uses"),
            ("InputTokensClearAtLeast", CLEAR, "clear_at_least", "input_tokens"),
            ("ThinkingTurns", CLEAR_THINKING, "keep", "thinking_turns"),
        ]
    },
}
# Types that are left out or refused whole, whatever their fields: a pattern for their names, and
# where one goes. One that is left out also has the request that it must be equal to.
HOSTED = r"(CodeExecution|WebSearch|WebFetch|Advisor)Tool\d+|ToolSearchTool(Bm25_|Regex)\d+"
LEFT_OUT = {
    HOSTED + "|MCPToolset": (as_tool, request(tools=[LAMP])),
    "(RedactedThinking|Fallback|MCPToolListing)Block": (from_assistant, as_turn(assistant(TEXT))),
    "ToolChangeMCPTool(set)?Reference": (added, request(messages=user("Hi") + user("And?"))),
}
REFUSED = {
    r"(ToolComputerUse|ComputerToolset|BrowserToolset|WaitTool)\d+": as_tool,
    "ContainerUploadBlock": from_user,
    "(Base64PDF|URLPDF|FileDocument)Source": document_source,
    "FileImageSource": under("source", from_user, type="image"),
}
HEADERS = {"betas", "user_profile_id", "workspace_id"}  # the package does not put them in the body
# These are passed on as JSON, so their own fields need no class.
FREE = re.compile(r"Tool\.input_schema|BrowserStateBlock\..*|\w+ToolResultBlock\.content")


def sdk_types():
    """Each class that a request can hold in a field that works, after its plain name."""
    found = {}

    def visit(hint):
        for inner in get_args(hint):
            visit(inner)
        if not is_typeddict(hint) or hint in found:
            return
        name = found[hint] = re.sub("^Beta(Request)?|Params?", "", hint.__name__)
        for field, inner in get_type_hints(hint).items():
            if name in PARTS and field in PARTS[name].works and not FREE.match(f"{name}.{field}"):
                visit(inner)

    for root in (MessageCreateParams, MessageCountTokensParams):
        visit(root)
    for root in (beta.MessageCreateParams, beta.MessageCountTokensParams):
        visit(root)
    return [(name, kind) for kind, name in found.items()]


def named(pattern):
    return [kind for name, kind in sdk_types() if re.fullmatch(pattern, name)]


def meaning(body):
    async def count(chat):
        return len(msgspec.json.encode(chat)) // 2

    given = decode(msgspec.json.encode(body), MessagesRequest)
    chat = given.to_chat()
    asyncio.run(apply_edits(chat, given.edits, count))
    return given.model, given.to_job(chat), given.stream, given.shows_thinking, bool(given.edits)


def test_every_type_and_field_is_classed():
    whole, unclassed = "|".join([*LEFT_OUT, *REFUSED]), set()
    for name, kind in sdk_types():
        if name in PARTS:
            fields = get_type_hints(kind).keys() - {"type", "role"} - HEADERS
            unclassed |= {f"{name}.{field}" for field in fields - PARTS[name].fields}
        elif not re.fullmatch(whole, name):
            unclassed.add(name)
    assert unclassed == set()
    assert PARTS.keys() <= {name for name, _ in sdk_types()}


@pytest.mark.parametrize("name", PARTS)
def test_each_field_does_as_it_is_classed(lab, name):
    PARTS[name].check(meaning, lambda body: lab.post("messages", **body))


@pytest.mark.parametrize("pattern", LEFT_OUT)
def test_what_only_anthropics_servers_can_use_is_left_out(pattern):
    place, without = LEFT_OUT[pattern]
    assert named(pattern)
    for kind in named(pattern):
        sample = {"type": literal(kind, "type"), "name": literal(kind, "name")}
        assert meaning(place(sample)) == meaning(without)
        assert (
            re.sub(r"(_bm25|_regex)?_\d+$|_(tool_?|toolset_?)reference", "", sample["type"])
            in DIALECTS_PAGE
        )


@pytest.mark.parametrize("pattern", REFUSED)
def test_what_cannot_be_shown_to_a_model_is_refused_by_its_place(lab, pattern):
    assert named(pattern)
    for kind in named(pattern):
        reply = lab.post("messages", **REFUSED[pattern]({"type": literal(kind, "type")}))
        assert reply.status_code == 400
        assert re.match(r"'(tools\[1]|messages\[0].content\[0])'", reply.json()["error"]["message"])
