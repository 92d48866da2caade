"""POST /v1/messages: the request, and its blocks as a conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Chat, Fraction, Generate, Image, Message, Sampling, StopList
from cortexlite.protocols.chat_checks import (
    Schema,
    ToolUse,
    attachment_placeholder,
    build_message,
    continue_last_reply,
    function_tool,
    history_call,
    hosted_tool_error,
    make_chat,
    schema_constraint,
)

# Blocks that only Anthropic's servers can read, or that hosted tools leave in a history.
_SKIPPED_TYPE_SUFFIXES = ("redacted_thinking", "_tool_use", "_tool_result")


class Source(Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    title: str | None = None
    source: str | Source | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ToolDefinition(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Any = None
    strict: bool | None = None

    @property
    def hosted(self) -> bool:
        return self.type not in (None, "custom") and self.input_schema is None


class ToolSelection(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: str


class SchemaFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: SchemaFormat | None = None


class CountRequest(Struct, kw_only=True):
    model: str
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: str | list[Block] | None = None
    tools: Annotated[list[ToolDefinition], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: ToolSelection | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None

    def to_chat(self) -> Chat:
        messages = [build_message("system", _parts(self.system, "system"))] if self.system else []
        for index, turn in enumerate(self.messages):
            messages += _messages(turn, f"messages[{index}].content")
        tools = [
            function_tool(t.name, t.description, t.input_schema, f"tools[{index}]", t.strict)
            for index, t in enumerate(self.tools or [])
            if not t.hosted
        ]
        effort = "none"
        if self.thinking and self.thinking.type != "disabled":
            effort = (self.output_config or OutputConfig()).effort or "medium"
        return continue_last_reply(make_chat(messages, tools, self._tool_use(), effort=effort))

    def _tool_use(self) -> ToolUse:
        choice = self.tool_choice or ToolSelection("auto")
        if choice.type != "tool":
            mode = "required" if choice.type == "any" else choice.type
            return ToolUse(mode, None, not choice.disable_parallel_tool_use)
        if any(tool.hosted and tool.name == choice.name for tool in self.tools or []):
            raise hosted_tool_error(choice.name or "")
        return ToolUse("required", [choice.name or ""], False)


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]
    stream: bool | None = None
    stop_sequences: StopList | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None

    def to_job(self) -> Generate:
        constraint = None
        if self.output_config and self.output_config.format:
            constraint = schema_constraint(self.output_config.format.schema, "output_config.format")
        elif self.output_format:
            constraint = schema_constraint(self.output_format.schema, "output_format")
        return Generate(
            prompts=[self.to_chat()],
            sampling=Sampling(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k),
            max_tokens=self.max_tokens,
            stops=self.stop_sequences or [],
            constraint=constraint,
            param="messages",
        )


def _messages(turn: Turn, where: str) -> Iterator[Message]:
    """One message for each of a turn's tool results, and then one for the rest of the turn."""
    if isinstance(turn.content, str):
        yield Message(turn.role, turn.content)
        return
    parts: list[str | Image] = []
    calls, thoughts = [], []
    for index, block in enumerate(turn.content):
        param = f"{where}[{index}]"
        if block.type == "tool_result":
            result_parts = _parts(block.content, f"{param}.content", in_result=True)
            if block.is_error and result_parts and isinstance(result_parts[0], str):
                result_parts[0] = f"Error: {result_parts[0]}"
            elif block.is_error:
                result_parts.insert(0, "Error: ")
            yield structs.replace(
                build_message("tool", result_parts), call_id=block.tool_use_id or ""
            )
        elif block.type == "tool_use":
            if turn.role != "assistant" or not block.name:
                raise InvalidInput(f"'{param}' needs a name, and the assistant's role.", param)
            calls.append(history_call(block.id, block.name, block.input))
        elif block.type == "thinking":
            thoughts.append(block.thinking or "")
        elif not block.type.endswith(_SKIPPED_TYPE_SUFFIXES):
            parts += _block_parts(block, param, in_result=False)
    if parts or calls or all(block.type != "tool_result" for block in turn.content):
        yield structs.replace(
            build_message(turn.role, parts), calls=calls, reasoning="\n".join(thoughts)
        )


def _parts(content: object, where: str, *, in_result: bool = False) -> list[str | Image]:
    if isinstance(content, dict):
        raise InvalidInput(f"'{where}' must be text or a list of blocks.", where)
    if not isinstance(content, list):
        return [str(content or "")]
    return [
        part
        for index, block in enumerate(content)
        for part in _block_parts(block, f"{where}[{index}]", in_result=in_result)
    ]


def _block_parts(block: Block, where: str, *, in_result: bool) -> list[str | Image]:
    source = block.source if isinstance(block.source, Source) else Source("none")
    if block.type == "text":
        if block.text is None:
            raise InvalidInput(f"'{where}' has no text.", where)
        return [block.text]
    if block.type == "image":
        return [Image(source.data or source.url or f"{source.type}:", where)]
    if block.type == "tool_reference":
        return [block.tool_name or ""]
    if block.type == "search_result":
        parts = _parts(block.content, f"{where}.content", in_result=in_result)
    elif block.type == "document" and source.type in ("text", "content"):
        parts = _parts(
            source.data or source.content, f"{where}.source.content", in_result=in_result
        )
    else:
        return [attachment_placeholder(block.type, where, in_result=in_result)]
    return [block.title, *parts] if block.title else parts
