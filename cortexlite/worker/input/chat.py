"""A conversation to its prompt tokens, with the parser and the grammar for its reply."""

import json
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from msgspec import convert, structs, to_builtins

from cortexlite.ipc.jobs import Chat, Constraint
from cortexlite.worker.constraints.enforce import enforceable_tool, well_formed
from cortexlite.worker.constraints.lark import Rules
from cortexlite.worker.engine.kv.keys import Slice
from cortexlite.worker.input.template import ChatTemplate, Rendered
from cortexlite.worker.llama.control_tokens import ControlGuard, media_mark
from cortexlite.worker.llama.vocabulary import Vocabulary
from cortexlite.worker.output.scanner import Parser
from cortexlite.worker.toolcalls.base import ReplySpec


class Prompt(NamedTuple):
    tokens: list[int]
    parser: Parser
    grammar: str | None
    visible: frozenset[int] = frozenset()  # the control tokens that the parser must see
    warnings: tuple[str, ...] = ()
    branch_points: tuple[int, ...] = ()  # the lengths of prefixes that later prompts may share
    slices: tuple[Slice, ...] = ()  # of its images and audio


class ChatEncoder:
    def __init__(self, source: str, vocabulary: Vocabulary, *, branch_points: bool = False) -> None:
        self._finds_branch_points = branch_points
        self._vocabulary = vocabulary
        self._guard = ControlGuard(vocabulary)
        bos, eos = vocabulary.spelling(vocabulary.bos), vocabulary.spelling(vocabulary.eos)
        self.template = ChatTemplate(source, bos, eos)

    def render(self, chat: Chat, check_length: Callable[[str], None]) -> list[int]:
        """The prompt's tokens alone. In place of media n they hold the negative id ~n."""
        return self._guard.encode(self._render(chat, check_length)[1].text)

    def text(self, chat: Chat) -> str:
        return self._guard.restore(self._render(chat, check_length=lambda text: None)[1].text)

    def encode(
        self, chat: Chat, constraint: Constraint | None, check_length: Callable[[str], None]
    ) -> Prompt:
        hidden, (text, thinking) = self._render(chat, check_length)
        tokens = self._guard.encode(text)
        tools = [tool for tool in chat.tools if tool.name in chat.callable]
        tool_format = self.template.format
        markers = tool_format.markers if tools or tool_format.always_has_markup else ()
        if thinking:
            markers = (*markers, thinking.open, thinking.close)
        # The control tokens that are part of the reply's markup.
        controls = {
            spelling: token
            for spelling, token in self._vocabulary.control_ids.items()
            if any(spelling in marker for marker in markers)
        }
        rules = Rules(controls)
        spec = ReplySpec(
            tools=[enforceable_tool(tool, rules.warnings) for tool in tools],
            must_call=chat.must_call,
            parallel=chat.parallel_calls,
            constraint=constraint,
            thinking=thinking,
            may_reason=chat.effort != "none",
            continued=chat.ending == "continue",
        )
        start = tool_format.grammar(rules, spec)
        return Prompt(
            tokens,
            parser=partial(tool_format.read, spec=spec),
            grammar=start and rules.finish(start),
            visible=frozenset(controls.values()),
            warnings=tuple(rules.warnings),
            branch_points=self._branch_points(hidden, text, tokens)
            if self._finds_branch_points
            else (),
        )

    def _render(self, chat: Chat, check_length: Callable[[str], None]) -> tuple[Chat, Rendered]:
        for message in chat.messages:
            check_length(message.content)
        tools = [
            structs.replace(tool, parameters=well_formed(tool.parameters)) for tool in chat.tools
        ]
        hidden = self._hide(structs.replace(chat, tools=tools))
        rendered = self.template.render(hidden)
        check_length(self._guard.restore(rendered.text))
        return hidden, rendered

    def _branch_points(self, hidden: Chat, text: str, tokens: list[int]) -> tuple[int, ...]:
        """The template's branch points, counted in tokens instead of characters."""
        pieces = (self._vocabulary.piece(t) if t >= 0 else media_mark(~t) for t in tokens)
        ends = list(accumulate(map(len, pieces)))
        starts = (
            self._guard.restore(text[:at]) for at in self.template.branch_points(hidden, text)
        )
        # The last token before a branch point may merge with what follows, so it is left out.
        return tuple(bisect_left(ends, len(start.encode())) for start in starts)

    def _hide(self, chat: Chat) -> Chat:
        """The chat with placeholders where the client's text spells a control token."""
        for call in (call for message in chat.messages for call in message.calls):
            # JSON escapes could disguise a control token, so they are resolved first.
            with suppress(ValueError, RecursionError):
                call.arguments = json.dumps(json.loads(call.arguments or "{}"), ensure_ascii=False)
                call.arguments = call.arguments.encode(errors="replace").decode()
        return convert(self._guard.hide(to_builtins(chat)), Chat)
