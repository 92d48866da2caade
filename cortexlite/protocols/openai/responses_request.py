"""POST /v1/responses: the request, and its items as a conversation."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Chat, Generate, Message
from cortexlite.protocols.chat_checks import history_call
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported
from cortexlite.protocols.openai.messages import (
    Content,
    ContentPart,
    Effort,
    content_to_message,
    reasoning_of,
    text_of,
)
from cortexlite.protocols.openai.options import (
    GenerationOptions,
    OutputFormat,
    TokenLimit,
    TopCount,
    token_limit,
)
from cortexlite.protocols.openai.tools import (
    ToolChoice,
    Tools,
    custom_arguments,
    flat_name,
    to_chat,
)

_UNSUPPORTED: dict[str, Any] = {
    "background": [False],
    "conversation": [],
    "prompt": [],
    "prompt_logprobs": [],
    "context_management": [[]],
    "n": [1],
}
# Items that hosted tools leave in a history. They are skipped: the model has no such tools here.
_HOSTED_TOOL_ITEM = re.compile(r"\w+_call(_output)?|mcp_\w+|tool_search_output")


class Item(Struct, omit_defaults=True):
    """Any input or output item. Stored conversations hold these, so no field may change meaning."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    output: Content | dict[str, Any] = None
    input: str | None = None
    namespace: str | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


class TextFormat(OutputFormat, omit_defaults=True):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None


class ResponseRequest(GenerationOptions, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=limits.MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: TokenLimit | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: TopCount | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] | None = None

    background: Unsupported = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    context_management: Unsupported = None
    n: Unsupported = None

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return self.input or []

    def to_chat(self, items: list[Item]) -> Chat:
        """`items` is the whole conversation, which ends with this request's own."""
        refuse_unsupported(self, _UNSUPPORTED)
        messages = [Message("system", self.instructions)] if self.instructions else []
        # Errors count from this request's first item, so earlier items get negative indexes.
        for index, item in enumerate(items, len(self.items) - len(items)):
            _add_item(messages, item, f"input[{index}]")
        if not messages:
            raise InvalidInput("'input' is missing or empty.", "input")
        return to_chat(
            messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            effort=self.reasoning and self.reasoning.effort,
            variables=self.chat_template_kwargs or {},
            truncate=(self.truncation == "auto") if self.truncation else None,
        )

    def to_job(self, items: list[Item]) -> Generate:
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or [])
        output_format = self.text.format if self.text else None
        return self.job(
            [self.to_chat(items)],
            output_format.constraint("text.format") if output_format else None,
            max_tokens=token_limit(self.max_output_tokens, "max_output_tokens"),
            logprobs=(self.top_logprobs or 0) if scored else None,
            param="input",
        )


def _add_item(messages: list[Message], item: Item, where: str) -> None:
    """Add an item to `messages`. Consecutive reasoning, text and calls form one assistant turn."""

    def required(name: str) -> Any:
        if (value := getattr(item, name)) is None:
            raise InvalidInput(f"'{where}.{name}' is missing.", f"{where}.{name}")
        return value

    last = messages[-1] if messages and messages[-1].role == "assistant" else None
    content_param = f"{where}.content"
    if item.kind == "message":
        role = required("role").replace("developer", "system")
        message = content_to_message(role, required("content"), content_param)
        message.reasoning = reasoning_of(item.content, content_param)
        if role == "assistant" and last and not last.content:
            last.content = message.content
            last.reasoning = last.reasoning or message.reasoning
        else:
            messages.append(message)
    elif item.kind == "reasoning":
        parts = item.content or item.summary
        messages.append(
            Message(
                "assistant",
                reasoning=reasoning_of(parts, content_param) or text_of(parts, content_param),
            )
        )
    elif item.kind in ("function_call", "custom_tool_call"):
        if last is None:
            messages.append(last := Message("assistant"))
        custom = item.kind == "custom_tool_call"
        arguments = custom_arguments(required("input")) if custom else required("arguments")
        name = flat_name(item.namespace, required("name"))
        last.calls.append(history_call(required("call_id"), name, arguments))
    elif item.kind in ("function_call_output", "custom_tool_call_output"):
        output = required("output")
        if isinstance(output, dict):
            raise InvalidInput(
                f"'{where}.output' must be text or a list of parts.", f"{where}.output"
            )
        messages.append(content_to_message("tool", output, f"{where}.output"))
        messages[-1].call_id = required("call_id")
    elif not _HOSTED_TOOL_ITEM.fullmatch(item.kind[:100]):
        raise InvalidInput(
            f"'{where}' has the type {item.kind[:50]!r}, which is not supported.", where
        )
