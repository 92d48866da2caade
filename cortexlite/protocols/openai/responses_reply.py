"""POST /v1/responses: the response object, and the events that build it."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.events import Delta, Event
from cortexlite.protocols.dialect import Dialect
from cortexlite.protocols.openai.chunks import ScoredToken, scored_tokens
from cortexlite.protocols.openai.failures import error_body
from cortexlite.protocols.openai.responses_request import ResponseRequest
from cortexlite.protocols.openai.tools import ChosenTool, CustomInput, ToolSpec, offered_tools
from cortexlite.protocols.reply import Accumulator, Reply, new_id, sse


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[ScoredToken]
    annotations: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputItem(Struct):
    id: str
    status: str = "in_progress"


class MessageItem(OutputItem, tag="message"):
    role: str = "assistant"
    content: list[OutputText] = []


class ReasoningItem(OutputItem, tag="reasoning"):
    summary: list[Any] = []
    content: list[ReasoningText] = []


class CallItem(OutputItem):
    call_id: str = ""
    name: str = ""
    namespace: str | UnsetType = UNSET


class FunctionCallItem(CallItem, tag="function_call"):
    arguments: str = ""


class CustomCallItem(CallItem, tag="custom_tool_call"):
    input: str = ""


AnyItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class Response(Struct, kw_only=True):
    id: str
    object: str = "response"
    created_at: int
    completed_at: int | None = None
    model: str
    status: str = "in_progress"
    output: list[AnyItem] = []
    usage: ResponseUsage | UnsetType = UNSET
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, Any]
    metadata: dict[str, Any]
    truncation: str


class DeletedResponse(Struct):
    id: str
    object: str = "response"
    deleted: bool = True


class InputTokens(Struct):
    input_tokens: int
    object: str = "response.input_tokens"


def response_of_item(item_id: str) -> str:
    """The id of an item's response. An item's id embeds it, so the store needs no item index."""
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


class ResponseReply(Reply):
    def __init__(self, request: ResponseRequest, model: str, *, store: bool) -> None:
        self.response = _new_response(request, model, store)
        self._sequence_numbers = count()
        self._tools_by_name = {offer.tool.name: offer for offer in offered_tools(request.tools)}
        self._current: AnyItem | None = None  # the open item, which the next three fields describe
        self._custom_input = CustomInput()
        self._pieces: list[str] = []
        self._logprobs: list[ScoredToken] = []
        self._final_events: list[bytes] | None = None  # made by `body`, and sent by `closing`

    def body(self, accumulator: Accumulator) -> Response:
        """The finished response. A blocking request replays its deltas through `chunks`.

        This may be called twice, since a response is stored before it is sent.
        """
        if self._final_events is None:
            for delta in accumulator.deltas(0):
                list(self.chunks(delta, accumulator))
            self._final_events = list(self._finish(accumulator))
        return self.response

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if not isinstance(event, Delta):
            return
        kind = {"content": MessageItem, "reasoning": ReasoningItem}.get(event.part, CallItem)
        if event.part == "call" or not isinstance(self._current, kind):
            yield from self._close_item("completed")
            yield from self._open_item(event)
        if event.part == "call":
            return
        if isinstance(self._current, CustomCallItem):
            if text := self._custom_input.feed(event.text):
                self._pieces.append(text)
                yield self._item_event("custom_tool_call_input.delta", delta=text)
            return
        self._pieces.append(event.text)
        if event.part == "content":
            logprobs = scored_tokens(event.logprobs)
            self._logprobs += logprobs
            yield self._part_event("output_text.delta", delta=event.text, logprobs=logprobs)
        elif event.part == "reasoning":
            yield self._part_event("reasoning_text.delta", delta=event.text)
        else:
            yield self._item_event("function_call_arguments.delta", delta=event.text)

    def closing(self, accumulator: Accumulator) -> Iterator[bytes]:
        self.body(accumulator)
        yield from self._final_events or ()
        yield self._event(self.response.status, response=self.response)

    def failure(self, error: CortexliteError, dialect: Dialect) -> bytes:
        detail = error_body(error).error
        event = {
            "type": "error",
            "sequence_number": next(self._sequence_numbers),
            "code": detail.code,
            "message": detail.message,
            "param": detail.param,
            "error": detail,  # OpenAI's SDK raises only for an event that has this member
        }
        return sse(event, "error")

    def _finish(self, accumulator: Accumulator) -> Iterator[bytes]:
        response = self.response
        cut = accumulator.finished[0].reason == "length"
        response.status = "incomplete" if cut else "completed"
        if not response.output:
            yield from self._open_item(Delta(0, "content", ""))
        yield from self._close_item(response.status)
        response.incomplete_details = {"reason": "max_output_tokens"} if cut else None
        response.completed_at = None if cut else int(time.time())
        response.usage = ResponseUsage(
            accumulator.prompt_tokens,
            accumulator.completion_tokens,
            accumulator.prompt_tokens + accumulator.completion_tokens,
            {"cached_tokens": accumulator.cached_tokens, "cache_write_tokens": 0},
            {"reasoning_tokens": accumulator.reasoning_tokens},
        )

    def _open_item(self, first: Delta) -> Iterator[bytes]:
        index = len(self.response.output)
        suffix = f"{self.response.id.removeprefix('resp_')}_{index}"
        if first.part == "content":
            self._current = MessageItem(f"msg_{suffix}")
        elif first.part == "reasoning":
            self._current = ReasoningItem(f"rs_{suffix}")
        else:
            offer = self._tools_by_name[first.text]
            kind, prefix = (CustomCallItem, "ctc") if offer.custom else (FunctionCallItem, "fc")
            self._current = kind(
                f"{prefix}_{suffix}",
                call_id=new_id("call_"),
                name=offer.name,
                namespace=offer.namespace or UNSET,
            )
            self._custom_input = CustomInput()
        self.response.output.append(self._current)
        self._pieces, self._logprobs = [], []
        yield self._event("output_item.added", output_index=index, item=self._current)
        if first.part != "call":
            part = OutputText("", []) if first.part == "content" else ReasoningText("")
            yield self._part_event("content_part.added", part=part)

    def _close_item(self, status: str) -> Iterator[bytes]:
        if (item := self._current) is None:
            return
        text = "".join(self._pieces)
        if isinstance(item, CustomCallItem):
            item.input = text
            yield self._item_event("custom_tool_call_input.done", input=text)
        elif isinstance(item, FunctionCallItem):
            item.arguments = text
            yield self._item_event("function_call_arguments.done", name=item.name, arguments=text)
        else:
            if isinstance(item, MessageItem):
                item.content = [OutputText(text, self._logprobs)]
                yield self._part_event("output_text.done", text=text, logprobs=self._logprobs)
            else:
                item.content = [ReasoningText(text)]
                yield self._part_event("reasoning_text.done", text=text)
            yield self._part_event("content_part.done", part=item.content[0])
        item.status = status
        yield self._event("output_item.done", output_index=len(self.response.output) - 1, item=item)

    def _part_event(self, kind: str, **fields: object) -> bytes:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> bytes:
        output = self.response.output
        return self._event(kind, item_id=output[-1].id, output_index=len(output) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        name = f"response.{kind}"
        return sse({"type": name, "sequence_number": next(self._sequence_numbers), **fields}, name)


def _new_response(request: ResponseRequest, model: str, store: bool) -> Response:
    output_format = request.text.format if request.text else None
    return Response(
        id=new_id("resp_"),
        created_at=int(time.time()),
        model=model,
        instructions=request.instructions,
        previous_response_id=request.previous_response_id,
        store=store,
        max_output_tokens=None if request.max_output_tokens == -1 else request.max_output_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        tools=_echo_tools(request.tools),
        tool_choice=_echo_tool_choice(request.tool_choice or "auto"),
        parallel_tool_calls=request.parallel_tool_calls is not False,
        text={"format": output_format or {"type": "text"}},
        reasoning={"effort": request.reasoning and request.reasoning.effort, "summary": None},
        metadata=request.metadata or {},
        truncation=request.truncation or "disabled",
    )


def _echo_tools(specs: list[ToolSpec] | None) -> list[dict[str, Any]]:
    """The request's tools as a response lists them, without the hosted ones."""
    tools: list[dict[str, Any]] = []
    for spec in specs or []:
        definition = spec.definition
        kind = spec.type or "function"
        tool = {"type": kind, "name": definition.name, "description": definition.description or ""}
        if kind == "function":
            parameters = definition.parameters if isinstance(definition.parameters, dict) else None
            tools.append(
                {
                    **tool,
                    "description": definition.description,  # only a function's may be null
                    "parameters": parameters,
                    "strict": definition.strict,
                }
            )
        elif kind == "custom":
            tools.append({**tool, "format": definition.format} if definition.format else tool)
        elif kind == "namespace":
            tools.append({**tool, "tools": _echo_tools(spec.tools)})
    return tools


def _echo_tool_choice(choice: str | ChosenTool) -> str | dict[str, Any]:
    if isinstance(choice, str):
        return choice
    if choice.type != "allowed_tools":
        return _tool_reference(choice)
    allowed = choice.allowed_tools or choice
    tools = list(map(_tool_reference, allowed.tools or []))
    return {"type": choice.type, "mode": allowed.mode or "auto", "tools": tools}


def _tool_reference(spec: ToolSpec) -> dict[str, Any]:
    return {"type": spec.type or "function", "name": spec.definition.name}
