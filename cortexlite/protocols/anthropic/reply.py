"""POST /v1/messages: the message, and the events that build it."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from cortexlite.ipc.events import Delta, Event, Finished, Part, Started
from cortexlite.protocols.anthropic.context_edits import AppliedEdits
from cortexlite.protocols.anthropic.request import MessagesRequest
from cortexlite.protocols.anthropic.signatures import UNSIGNED, signature_holding
from cortexlite.protocols.chat_checks import complete_arguments
from cortexlite.protocols.reply import Accumulator, Reply, new_id, sse

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str = UNSIGNED


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any


ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: int  # without the cached ones
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0


class AnthropicMessage(Struct, tag="message"):
    id: str
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage
    stop_reason: str | None = None
    stop_sequence: str | None = None
    context_management: AppliedEdits | UnsetType = UNSET
    role: str = "assistant"


class UneditedCount(Struct):
    original_input_tokens: int


class TokenCount(Struct):
    input_tokens: int
    context_management: UneditedCount | UnsetType = UNSET


class MessagesReply(Reply):
    def __init__(self, request: MessagesRequest, model: str, edits: AppliedEdits) -> None:
        self._id = new_id("msg_")
        self._model = model
        self._max_tokens = request.max_tokens
        self._edits = edits if request.edits else UNSET
        self._shows_thinking = request.shows_thinking
        self._withheld: list[str] = []  # the open block's thinking, if it is not shown
        self._index = 0  # of the open content block, or else of the next one
        self._open_part: Part | None = None

    def body(self, accumulator: Accumulator) -> AnthropicMessage:
        blocks: list[ReplyBlock] = []
        for delta in accumulator.deltas(0):
            if delta.part == "arguments":
                assert isinstance(blocks[-1], ToolUseBlock)
                blocks[-1].input = complete_arguments(delta.text) or {}
            elif delta.part == "reasoning" and not self._shows_thinking:
                blocks.append(ThinkingBlock("", signature_holding(delta.text)))
            else:
                blocks.append(_block(delta.part, delta.text))
        end = accumulator.finished[0]
        usage, reason = _usage(accumulator), self._stop_reason(end)
        return AnthropicMessage(self._id, self._model, blocks, usage, reason, end.stop, self._edits)

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if isinstance(event, Started):  # message_start waits for this, to report the cache hit
            usage = MessageUsage(
                accumulator.prompt_tokens - event.cached_tokens, event.cached_tokens, 0
            )
            yield _event(
                "message_start", message=AnthropicMessage(self._id, self._model, [], usage)
            )
        if not isinstance(event, Delta):
            return
        if event.part == "call" or event.part not in (self._open_part, "arguments"):
            yield from self._close_block()
            self._open_part = event.part
            block = _block(event.part, event.text if event.part == "call" else "")
            if isinstance(block, ThinkingBlock):
                block.signature = ""
            yield _event("content_block_start", index=self._index, content_block=block)
        if event.part == "reasoning" and not self._shows_thinking:
            self._withheld.append(event.text)
            yield self._delta(*_DELTAS[event.part], "")  # a silent stream would time out
        elif event.part != "call":
            yield self._delta(*_DELTAS[event.part], event.text)

    def closing(self, accumulator: Accumulator) -> Iterator[bytes]:
        yield from self._close_block()
        end = accumulator.finished[0]
        delta = {"stop_reason": self._stop_reason(end), "stop_sequence": end.stop}
        edits = {} if self._edits is UNSET else {"context_management": self._edits}
        yield _event("message_delta", delta=delta, usage=_usage(accumulator), **edits)
        yield _event("message_stop")

    def _close_block(self) -> Iterator[bytes]:
        if self._open_part == "reasoning":
            withheld, self._withheld = "".join(self._withheld), []
            signature = signature_holding(withheld) if withheld else UNSIGNED
            yield self._delta("signature_delta", "signature", signature)
        if self._open_part:
            yield _event("content_block_stop", index=self._index)
            self._index += 1

    def _delta(self, kind: str, field: str, text: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _stop_reason(self, end: Finished) -> str:
        if end.stop is not None:
            return "stop_sequence"
        if end.reason == "length":
            return (
                "max_tokens" if end.tokens == self._max_tokens else "model_context_window_exceeded"
            )
        return "tool_use" if end.reason == "tool_calls" else "end_turn"


def _block(part: Part, text: str) -> ReplyBlock:
    if part == "call":
        return ToolUseBlock(new_id("toolu_"), text, {})
    return TextBlock(text) if part == "content" else ThinkingBlock(text)


def _usage(accumulator: Accumulator) -> MessageUsage:
    cached = accumulator.cached_tokens
    return MessageUsage(accumulator.prompt_tokens - cached, cached, accumulator.completion_tokens)


def _event(kind: str, **fields: object) -> bytes:
    return sse({"type": kind, **fields}, kind)
