"""OpenAI's messages and content parts, and their conversion to a job's messages."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Media, Message, ToolCall
from cortexlite.protocols.chat_checks import attachment_placeholder, build_message, history_call
from cortexlite.protocols.openai.tools import custom_arguments

Role = Literal["system", "developer", "user", "assistant", "tool", "function"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_ROLES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")


class ImageUrl(Struct):
    url: str


class InputAudio(Struct):
    data: str
    format: str | None = None  # a hint: the file itself says


class ContentPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None
    reasoning: str | None = None
    image_url: str | ImageUrl | None = None
    input_audio: InputAudio | None = None


Content = str | list[ContentPart] | None


class CalledFunction(Struct):
    name: str
    arguments: Any = None


class CalledCustom(Struct):
    name: str
    input: str


class PastCall(Struct):
    function: CalledFunction | None = None
    custom: CalledCustom | None = None
    id: str | None = None


class ChatMessage(Struct):
    role: Role
    content: Content = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[PastCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MESSAGES)]


def content_to_message(role: str, content: Content, where: str) -> Message:
    if not isinstance(content, list):
        return build_message(role, [content or ""])
    parts: list[str | Media] = []
    for index, part in enumerate(content):
        param = f"{where}[{index}]"
        if part.type in _TEXT_PARTS:
            if part.text is None and part.refusal is None:
                raise InvalidInput(f"'{param}' has no text.", param)
            parts.append(part.text or part.refusal or "")
        elif part.type in ("image_url", "input_image") and (part.image_url or role != "tool"):
            if not (url := part.image_url):
                raise InvalidInput(f"'{param}' has no image_url. Send a data URL in it.", param)
            parts.append(Media(url if isinstance(url, str) else url.url, param))
        elif part.type == "input_audio" and (part.input_audio or role != "tool"):
            if not part.input_audio:
                raise InvalidInput(f"'{param}' has no input_audio. Send its data in that.", param)
            parts.append(Media(part.input_audio.data, param, kind="audio"))
        elif part.type not in _THOUGHT_PARTS:
            parts.append(attachment_placeholder(part.type, param, in_result=role == "tool"))
    return build_message(role, parts)


def text_of(content: Content, where: str) -> str:
    return content_to_message("assistant", content, where).content


def reasoning_of(content: Content, where: str) -> str:
    parts = content if isinstance(content, list) else []
    thoughts = (p.thinking or p.reasoning or p.text for p in parts if p.type in _THOUGHT_PARTS)
    return "\n".join(text_of(thought, where) for thought in thoughts if thought)


def to_messages(given: list[ChatMessage]) -> list[Message]:
    return [_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def _message(given: ChatMessage, where: str) -> Message:
    param = f"{where}.content"
    message = content_to_message(_ROLES.get(given.role, given.role), given.content, param)
    message.name = given.name or ""
    if message.role == "tool":
        message.call_id = given.tool_call_id or ""
        return message
    message.content = message.content or given.refusal or ""
    if given.role == "assistant":
        plain = given.reasoning if isinstance(given.reasoning, str) else ""
        message.reasoning = given.reasoning_content or plain or reasoning_of(given.content, param)
        legacy_calls = [PastCall(given.function_call)] if given.function_call else []
        calls = given.tool_calls or legacy_calls
        message.calls = [_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    elif given.content is None:
        raise InvalidInput(f"'{param}' is missing.", param)
    return message


def _call(call: PastCall, where: str) -> ToolCall:
    if call.function:
        return history_call(call.id, call.function.name, call.function.arguments)
    if call.custom:
        return history_call(call.id, call.custom.name, custom_arguments(call.custom.input))
    raise InvalidInput(f"'{where}.function' is missing.", f"{where}.function")
