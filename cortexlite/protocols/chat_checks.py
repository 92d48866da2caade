"""Builds and checks a chat's messages, tools and output schema, for every dialect."""

import re
from collections import defaultdict, deque
from typing import Any, Literal, NamedTuple

import msgspec

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, did_you_mean
from cortexlite.ipc.jobs import Chat, Constraint, Generate, Media, Message, Tool, ToolCall

Schema = dict[str, Any]

NAME_CHARACTERS, NAME_LENGTH = r"\w.:/-", 128  # of a tool's name
_TOOL_NAME = re.compile(f"[{NAME_CHARACTERS}]{{1,{NAME_LENGTH}}}")
_SHAPE_KEYWORDS = frozenset(
    {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "properties", "items"}
)
# Claude Code opens its system prompt with a line that changes each time, defeating prefix caching.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:(?:[ \t]*[\w-]+=[^;\s]*+;?)+|.*)\s*")


class ToolUse(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    only: list[str] | None = None  # the tools that may be called. None allows all.
    parallel: bool = True


def function_tool(
    name: str | None,
    description: str | None,
    parameters: Any,
    where: str,
    strict: bool | None = None,
) -> Tool:
    if not name or not _TOOL_NAME.fullmatch(name):
        raise InvalidInput(
            f"'{where}' needs a name of 1 to {NAME_LENGTH} letters, digits or _.:/-", where
        )
    if parameters is None:  # the tool takes no arguments
        return Tool(name, description or "", {"type": "object", "properties": {}}, strict=True)
    schema = parameters if isinstance(parameters, dict) else {"type": None}
    if strict and schema.get("type", "object") != "object":
        raise InvalidInput(f"The parameters of the tool '{name}' must have the type object.", where)
    # The first operand puts `type` first in the prompt, and the last one forces its value.
    schema = {"type": "object"} | (schema or {"properties": {}}) | {"type": "object"}
    return Tool(name, description or "", schema, bool(strict))


def hosted_tool_error(name: str) -> InvalidInput:
    return InvalidInput(
        f"'tool_choice' names the hosted tool {name[:100]!r}, and this server runs no tools.",
        "tool_choice",
    )


def attachment_placeholder(kind: str, where: str, *, in_result: bool) -> str:
    """Refuse a part that is of no kind that models take, unless it is in a tool's result.

    There a note replaces the part, because an error would end an agent's loop.
    """
    if not in_result:
        raise InvalidInput(
            f"'{where}' has the type {kind[:50]!r}, whose content is not supported. Send text or "
            "images.",
            where,
        )
    return "[An attachment, which this model cannot see.]"


def build_message(role: Any, parts: list[str | Media]) -> Message:
    """Join the parts, with a line break between adjacent texts. Media keep their positions."""
    texts, media = [], []
    length = 0
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(part, str):
            texts.append("\n" + part if isinstance(before, str) else part)
            length += len(texts[-1])
        elif role in ("user", "tool"):
            media.append(msgspec.structs.replace(part, at=length))
        else:
            raise InvalidInput(
                f"'{part.where}' is {part.noun}, which only a user or a tool can send.", part.where
            )
    return Message(role, "".join(texts), media=media)


def make_chat(messages: list[Message], tools: list[Tool], use: ToolUse, **fields: Any) -> Chat:
    _pair_tool_results(messages)
    if messages[0].role == "system":
        messages[0].content = _BILLING_HEADER.sub("", messages[0].content)
    names = [tool.name for tool in tools]
    if len(names) > limits.TOOLS:
        raise InvalidInput(f"There are more than {limits.TOOLS} tools.", "tools")
    if len(set(names)) < len(names):
        raise InvalidInput(f"Two tools are named '{max(names, key=names.count)}'.", "tools")
    if use.mode == "none":
        return Chat(messages, **fields)
    for name in use.only or ():
        if name not in names:
            raise InvalidInput(
                f"'tool_choice' names {name[:200]!r}, which is not in 'tools'."
                + did_you_mean(name, names),
                "tool_choice",
            )
    names = names if use.only is None else use.only
    if use.mode == "required" and not names:
        raise InvalidInput(
            "'tool_choice' requires a call, and there are no tools but hosted ones, if any.",
            "tool_choice",
        )
    return Chat(messages, tools, names, use.mode == "required", use.parallel, **fields)


def continue_last_reply(chat: Chat) -> Chat:
    """Continue a final assistant message, as Anthropic and Ollama do. An empty one is dropped."""
    last = chat.messages[-1]
    if last.role == "assistant" and not last.calls:
        if last.content:
            chat.ending = "continue"
        elif len(chat.messages) > 1:
            chat.messages.pop()
    return chat


def history_call(call_id: str | None, name: str, arguments: Any) -> ToolCall:
    """A tool call from the chat's history. Its arguments may be JSON text or an object."""
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
    return ToolCall(call_id or "", name, arguments)


def complete_arguments(text: str) -> msgspec.Raw | None:
    """A call's arguments, for a reply that holds them as an object. None if they were cut off."""
    try:
        return msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return None


def schema_constraint(schema: Schema, param: str) -> Constraint:
    # Clients may send an example or a wrapper by mistake. As a schema, that would allow anything.
    if schema and _SHAPE_KEYWORDS.isdisjoint(schema):
        raise InvalidInput(
            f"'{param}' is not a JSON Schema with a 'type', or any other keyword that "
            f"gives a shape. It begins with {next(iter(schema))[:50]!r}.",
            param,
        )
    return Constraint("json", schema, param)


def check_schema_size(job: Generate) -> None:
    tools = job.prompts[0].tools if isinstance(job.prompts[0], Chat) else []
    if len(msgspec.json.encode([job.constraint, tools])) > limits.SCHEMA_BYTES:
        param = job.constraint.param if job.constraint else "tools"
        raise InvalidInput(f"'{param}' is larger than {limits.SCHEMA_BYTES} bytes.", param)


def _pair_tool_results(messages: list[Message]) -> None:
    """Give each call of a turn a unique id, and each result its call's id and name.

    A result answers the first unanswered call of the latest turn that has its id, or else its
    tool's name. A result with neither answers the first unanswered call of all.
    """
    names: dict[str, str] = {}  # of the tools, by call id
    waiting: dict[tuple[str, str], deque[ToolCall]] = {}
    answered: set[str] = set()
    for index, message in enumerate(messages):
        if message.calls:
            waiting, answered = defaultdict(deque), set()
        for number, call in enumerate(message.calls):
            waiting["id", call.id].append(call)
            waiting["name", call.name].append(call)
            waiting["any", ""].append(call)
            if not call.id or len(waiting["id", call.id]) > 1:
                call.id = f"call_{index}_{number}"  # not random, so the prefix stays cached
            names[call.id] = call.name
        if message.role == "tool":
            key = ("name", message.name) if message.name else ("any", "")
            calls = waiting.get(("id", message.call_id) if message.call_id else key)
            while calls and calls[0].id in answered:
                calls.popleft()
            if calls:
                message.call_id = calls[0].id
                answered.add(message.call_id)
            message.name = names.get(message.call_id, message.name)
