"""POST /v1/chat/completions: the request and its reply."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Delta, Event, Finished, TokenLogprob
from cortexlite.ipc.jobs import Chat, Generate
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported
from cortexlite.protocols.openai.chunks import (
    ChoicesReply,
    Envelope,
    ScoredToken,
    prompt_logprobs,
    scored_tokens,
)
from cortexlite.protocols.openai.messages import Content, Effort, Messages, text_of, to_messages
from cortexlite.protocols.openai.options import ChoicesRequest, TopCount, token_limit
from cortexlite.protocols.openai.tools import CustomInput, ToolChoice, Tools, offered_tools, to_chat
from cortexlite.protocols.reply import Accumulator, join_deltas, new_id

_UNSUPPORTED: dict[str, Any] = {
    "audio": [],
    "modalities": [["text"], []],
    "web_search_options": [],
    "best_of": [1],
    "echo": [False],
}

Reason = Literal["stop", "length", "tool_calls", "function_call"]


def set_ending(chat: Chat, continue_final: bool | None, add_prompt: bool | None) -> Chat:
    """Apply vLLM's `continue_final_message` and `add_generation_prompt`."""
    if continue_final:
        if add_prompt or chat.messages[-1].role != "assistant":
            raise InvalidInput(
                "'continue_final_message' needs the assistant's message last, and no "
                "'add_generation_prompt'.",
                "continue_final_message",
            )
        chat.ending = "continue"
    elif add_prompt is False:
        chat.ending = "none"
    return chat


class Prediction(Struct):
    content: Content = None


class ChatRequest(ChoicesRequest, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    prediction: Prediction | None = None
    functions: Tools | None = None
    function_call: ToolChoice = None

    audio: Unsupported = None
    modalities: Unsupported = None
    web_search_options: Unsupported = None
    best_of: Unsupported = None
    echo: Unsupported = None

    @property
    def top_count(self) -> int | None:
        """How many alternatives to list for each token. None turns log-probabilities off."""
        top = self.top_logprobs or self.n_probs or 0
        return top if self.logprobs or top else None

    @property
    def legacy(self) -> bool:
        """Whether the client uses `functions`, and so expects a single `function_call`."""
        return bool(self.functions and not self.tools)

    def to_job(self) -> Generate:
        refuse_unsupported(self, _UNSUPPORTED)
        limit_field = (
            "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        )
        predicted = self.prediction.content if self.prediction else None
        chat = to_chat(
            to_messages(self.messages),
            [*(self.tools or ()), *(self.functions or ())],
            self.tool_choice or self.function_call,
            False if self.legacy else self.parallel_tool_calls,
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs or {},
        )
        return self.job(
            [set_ending(chat, self.continue_final_message, self.add_generation_prompt)],
            self.response_format.constraint("response_format") if self.response_format else None,
            choices=self.n or 1,
            max_tokens=token_limit(getattr(self, limit_field), limit_field),
            prediction=text_of(predicted, "prediction.content"),
            logprobs=self.top_count,
            param="messages",
        )


class FunctionCall(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class CustomCall(Struct):
    input: str
    name: str | UnsetType = UNSET


class Call(Struct):
    function: FunctionCall | UnsetType = UNSET
    custom: CustomCall | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: str | UnsetType = UNSET
    index: int | UnsetType = UNSET


class AssistantMessage(Struct):
    """A whole message or, in a stream, a piece of one."""

    role: str | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[Call] | UnsetType = UNSET
    function_call: FunctionCall | UnsetType = UNSET


class ChatLogprobs(Struct):
    content: list[ScoredToken]
    refusal: None = None


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Reason


class ChatChunkChoice(Struct):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None = None
    finish_reason: Reason | None = None


class ChatReply(ChoicesReply):
    def __init__(self, request: ChatRequest, model: str) -> None:
        super().__init__(request, model, "chatcmpl-", "chat.completion.chunk")
        self._wants_logprobs = request.top_count is not None
        self._legacy = request.legacy
        self._custom_tools = {
            offer.tool.name for offer in offered_tools(request.tools) if offer.custom
        }
        # By choice, an entry for each call streamed so far. A plain function's is None.
        self._calls: dict[int, list[CustomInput | None]] = defaultdict(list)

    def body(self, accumulator: Accumulator) -> Envelope[ChatChoice]:
        choices = []
        for index in range(self._n):
            deltas = accumulator.deltas(index)
            logprobs = self._logprobs([token for delta in deltas for token in delta.logprobs])
            reason = self._reason(accumulator.finished[index])
            choices.append(ChatChoice(index, self._message(deltas), logprobs, reason))
        reply = self._with_usage("chat.completion", choices, accumulator)
        reply.prompt_logprobs = prompt_logprobs(accumulator).get(0, UNSET)
        return reply

    def opening(self) -> Iterator[bytes]:
        # The SDK's stream helper needs the choices to open in index order.
        for index in range(self._n):
            yield self._chunk(ChatChunkChoice(index, AssistantMessage("assistant", "")))

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if isinstance(event, Delta):
            logprobs = self._logprobs(event.logprobs) if event.logprobs else None
            yield self._chunk(ChatChunkChoice(event.choice, self._delta(event), logprobs))
        elif isinstance(event, Finished):
            end = ChatChunkChoice(event.choice, AssistantMessage(), None, self._reason(event))
            yield self._chunk(end, accumulator)

    def _delta(self, delta: Delta) -> AssistantMessage:
        if delta.part == "content":
            return AssistantMessage(content=delta.text)
        if delta.part == "reasoning":
            return AssistantMessage(reasoning_content=delta.text)
        calls = self._calls[delta.choice]
        if delta.part == "call":
            calls.append(CustomInput() if delta.text in self._custom_tools else None)
            call = self._call(delta.text, "")
        elif custom := calls[-1]:
            call = Call(custom=CustomCall(custom.feed(delta.text)))
        else:
            call = Call(FunctionCall(delta.text))
        call.index = len(calls) - 1
        return self._with_calls(AssistantMessage(), [call])

    def _message(self, deltas: list[Delta]) -> AssistantMessage:
        content, reasoning, named_calls = join_deltas(deltas)
        calls = [self._call(name, arguments) for name, arguments in named_calls]
        text = None if calls and not content else content
        message = AssistantMessage("assistant", text, None, reasoning or UNSET)
        return self._with_calls(message, calls) if calls else message

    def _call(self, name: str, arguments: str) -> Call:
        if name in self._custom_tools:
            return Call(
                UNSET, CustomCall(CustomInput().feed(arguments), name), new_id("call_"), "custom"
            )
        return Call(FunctionCall(arguments, name), UNSET, new_id("call_"), "function")

    def _with_calls(self, message: AssistantMessage, calls: list[Call]) -> AssistantMessage:
        if self._legacy:
            message.function_call = calls[0].function
        else:
            message.tool_calls = calls
        return message

    def _reason(self, end: Finished) -> Reason:
        return "function_call" if self._legacy and end.reason == "tool_calls" else end.reason

    def _logprobs(self, tokens: list[TokenLogprob]) -> ChatLogprobs | None:
        return ChatLogprobs(scored_tokens(tokens)) if self._wants_logprobs else None
