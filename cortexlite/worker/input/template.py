"""A model's chat template: a conversation in, prompt text out."""

import secrets
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError
from msgspec.structs import replace

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Chat, Message
from cortexlite.worker.input.capabilities import probe
from cortexlite.worker.input.sandbox import Sandbox
from cortexlite.worker.toolcalls.families import choose_format
from cortexlite.worker.toolcalls.thinking import Thinking, find_thinking

# What a template raises when it meets data that it did not expect.
_REJECTIONS = (
    TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
)
_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
)


class Rendered(NamedTuple):
    text: str
    thinking: Thinking | None  # None when the reply cannot think


class ChatTemplate:
    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        try:
            self._sandbox = Sandbox(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InvalidInput(
                f"This model's chat template is not valid Jinja: {error}. "
                "Give it another with 'template' in a catalog.",
                "messages",
            ) from None
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._capabilities, sample = probe(self._try_render)
        self.format = choose_format(source + sample)
        self._thinking = find_thinking(source + sample)

    def render(self, chat: Chat) -> Rendered:
        if taken := _RESERVED_VARIABLES & chat.variables.keys():
            raise InvalidInput(
                f"'chat_template_kwargs' cannot set '{min(taken)}'.", "chat_template_kwargs"
            )
        thinking = self._thinking
        if chat.ending == "continue":
            state = thinking.within_message(chat.messages[-1].content) if thinking else None
            return Rendered(self._continue(chat), state)
        text = self._render(chat)
        state = thinking.after_prompt(text) if thinking and chat.ending == "new_turn" else None
        if state and chat.effort == "none":  # the template has ignored `enable_thinking`
            return Rendered(text + state.empty_block(), None)
        return Rendered(text, state)

    def branch_points(self, chat: Chat, text: str) -> list[int]:
        """The offsets in a chat's text where later prompts are likely to diverge from it.

        They are at the first and the last user message, and where the reply to the last begins,
        since a template may drop that reply's reasoning once the user has spoken again. Each is
        found by rendering a chat that differs from there on.
        """
        users = [index for index, m in enumerate(chat.messages) if m.role == "user"]
        other, offsets = Message("user", "\a"), []
        histories = [chat.messages[:index] for index in {*users[:1], *users[-1:]}]
        histories += [[*chat.messages[: i + 1], Message("assistant", "\a")] for i in users[-1:]]
        for messages in histories:
            with suppress(InvalidInput):
                later = self._render(replace(chat, messages=[*messages, other], ending="new_turn"))
                offsets.append(len(commonprefix([text, later])))  # noqa: RUF071 (not paths)
        return offsets

    def _continue(self, chat: Chat) -> str:
        """The text up to the end of the last message, without what the template closes it with."""
        mark = secrets.token_hex(16)
        *earlier, last = chat.messages
        messages = [*earlier, replace(last, content=last.content + mark)]
        text, found, _ = self._render(replace(chat, messages=messages)).partition(mark)
        if not found:
            raise InvalidInput(
                "This model's template drops the last message, so it cannot be continued.",
                "continue_final_message",
            )
        return text

    def _render(self, chat: Chat) -> str:
        chat = self._capabilities.adapt(self.format.prepare(chat), self.format)
        variables: dict[str, Any] = {}
        if chat.effort is not None:
            thinks = chat.effort != "none"
            variables = {"enable_thinking": thinks, "thinking": thinks}
            if thinks:
                variables["reasoning_effort"] = chat.effort
        variables |= chat.variables | self._tokens | self._capabilities.variables(chat)
        try:
            return self._sandbox.render(variables)
        except _REJECTIONS as error:
            raise InvalidInput(
                f"This model's chat template rejects these messages: {str(error)[:300]}", "messages"
            ) from None

    def _try_render(self, variables: dict[str, Any]) -> str:
        with suppress(*_REJECTIONS):
            return self._sandbox.render(variables | self._tokens)
        return ""
