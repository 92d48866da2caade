"""What a chat template can take. It is probed once with sample chats, when it is first used."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from msgspec import structs

from cortexlite.ipc.jobs import Chat, Message, Tool, ToolCall
from cortexlite.worker.toolcalls import history
from cortexlite.worker.toolcalls.base import ToolFormat
from cortexlite.worker.toolcalls.notation import parse_arguments

ToolsPlace = Literal["tools", "functions", "system message"]

_TOOL = Tool(
    "sample",
    "TOOL_MARK",
    {"type": "object", "properties": {"key": {"type": "string", "description": "Some text"}}},
)
_USER, _REPLY = Message("user", "USER_MARK"), Message("assistant", "REPLY_MARK")
_SYSTEM = Message("system", "SYSTEM_MARK")
_ID = "123456789"  # Mistral's templates take only ids of nine characters
_EXAMPLE = ToolCall("1", "function_name", '{"parameter": "value"}')


@dataclass(frozen=True)
class Capabilities:
    no_tools_as_list: bool = False  # it fails on `tools=None`, which transformers passes
    needs_reasoning: bool = False  # it fails on an assistant turn with no `reasoning_content`
    arguments_as_text: bool = False  # it wants a call's arguments as JSON text, not as a dict
    tools_place: ToolsPlace | None = "tools"  # where it looks for tools. None if it shows none.
    system: bool = True  # it shows a system message at the start
    late_system: bool = True  # it shows one later in the chat, and still shows the first
    repeated_roles: bool = True  # it takes two user turns in a row
    any_order: bool = True  # the assistant may speak first, and the user straight after a tool
    any_id: bool = True  # it takes call ids of any form
    calls: bool = True  # it shows past calls
    parallel_calls: bool = True  # it shows more than one call in a turn
    results: bool = True  # it shows tools' results

    def adapt(self, chat: Chat, tool_format: ToolFormat) -> Chat:
        """The same conversation, in a form that the template shows in full."""
        messages = chat.messages
        if chat.tools and self.tools_place is None:
            how = "" if chat.must_call else f"To call one, write:\n{tool_format.write([_EXAMPLE])}"
            messages = history.with_tools_described(messages, chat.tools, how)
        elif chat.tools and self.tools_place == "system message" and messages[0].role != "system":
            messages = [Message("system"), *messages]
        if not self.any_id:
            messages = history.with_short_ids(messages)
        if not self.calls:
            messages = history.calls_as_text(messages, tool_format.write)
        elif not self.parallel_calls:
            messages = history.one_call_each(messages)
        if not self.results:
            messages = history.results_as_text(messages)
        systems = [index for index, m in enumerate(messages) if m.role == "system"]
        if systems and not (self.system and (systems == [0] or self.late_system)):
            messages = history.system_as_user(messages, keep_first=self.system)
        if not self.repeated_roles:
            messages = history.merge_same_role(messages)
        if not self.any_order:
            messages = history.with_turns_between(messages)
        return structs.replace(chat, messages=messages)

    def variables(self, chat: Chat) -> dict[str, Any]:
        """The chat as the variables that a template reads."""
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in chat.tools
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        messages = list(map(self._message, chat.messages))
        variables = {
            "messages": messages,
            "add_generation_prompt": chat.ending == "new_turn",
            "tools": tools if tools or self.no_tools_as_list else None,
        }
        if tools and self.tools_place == "functions":
            variables["functions"] = json.dumps(functions, ensure_ascii=False)
        elif tools and self.tools_place == "system message":
            messages[0]["tools"] = json.dumps(functions, ensure_ascii=False)
        return variables

    def _message(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning:
            fields["reasoning_content"] = fields["reasoning"] = message.reasoning
            if not (message.content and message.calls):  # gpt-oss refuses all three at once
                fields["thinking"] = message.reasoning
        elif self.needs_reasoning and message.role == "assistant":
            fields["reasoning_content"] = ""
        if message.name:
            fields["name"] = message.name
        if message.role == "tool":
            fields["tool_call_id"] = message.call_id
        if message.calls:
            fields["tool_calls"] = list(map(self._call, message.calls))
        return fields

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments if self.arguments_as_text else parse_arguments(call.arguments)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def probe(render: Callable[[dict[str, Any]], str]) -> tuple[Capabilities, str]:
    """A template's capabilities, and its text for a sample tool exchange.

    `render` returns no text where the template fails.
    """
    found = Capabilities()

    def text(*messages: Message, tools: bool = False, **trial: Any) -> str:
        chat = Chat(list(messages), [_TOOL] if tools else [])
        return render(replace(found, **trial).variables(chat))

    def call(*ids: str, **trial: Any) -> str:
        return text(_USER, *_exchange(*ids), tools=True, **trial)

    found = replace(found, no_tools_as_list=not text(_USER))
    found = replace(found, needs_reasoning=not text(_USER, _REPLY, _USER))
    # A template that drops a dict of arguments, or prints Python's repr of it, wants JSON text.
    as_mapping, as_text = (call(_ID, arguments_as_text=way) for way in (False, True))
    if ("ARGUMENT_0" not in as_mapping or "{'key': 'ARG" in as_mapping) and "ARGUMENT_0" in as_text:
        found = replace(found, arguments_as_text=True)
    sample, system = call(_ID), "SYSTEM_MARK" in text(_SYSTEM, _USER)
    opening = [_SYSTEM, _USER] if system else [_USER]
    places = (
        p for p in get_args(ToolsPlace) if "TOOL_MARK" in text(*opening, tools=True, tools_place=p)
    )
    user_after_tool = not sample or text(_USER, *_exchange(_ID), _USER, tools=True)
    late = text(*opening, _REPLY, Message("system", "LATE_MARK"), _USER)
    found = replace(
        found,
        tools_place=next(places, None),
        system=system,
        late_system="LATE_MARK" in late and ("SYSTEM_MARK" in late or not system),
        repeated_roles="USER_MARK" in text(_USER, Message("user", "Again")),
        any_order=bool(text(_REPLY, _USER) and user_after_tool),
        any_id=not sample or bool(call("call_1")),
        calls="ARGUMENT_0" in sample,
        parallel_calls="ARGUMENT_1" in call(_ID, "987654321"),
        results="RESULT_MARK" in sample,
    )
    return found, sample


def _exchange(*ids: str) -> list[Message]:
    calls = [ToolCall(i, _TOOL.name, f'{{"key": "ARGUMENT_{n}"}}') for n, i in enumerate(ids)]
    results = [Message("tool", "RESULT_MARK", call_id=i, name=_TOOL.name) for i in ids]
    return [Message("assistant", calls=calls), *results]
