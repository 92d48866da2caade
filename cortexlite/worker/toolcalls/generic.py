"""For templates with no tool format that we know: bare JSON calls, taught in the system prompt."""

from itertools import groupby

from msgspec.structs import replace

from cortexlite.ipc.jobs import Chat, Message
from cortexlite.worker.constraints.lark import Rules
from cortexlite.worker.toolcalls.base import ReplySpec
from cortexlite.worker.toolcalls.history import (
    calls_as_text,
    merge_same_role,
    results_as_text,
    with_tools_described,
)
from cortexlite.worker.toolcalls.llama3 import Llama3

_INSTRUCTIONS = """\
If a function can answer the user, reply with only its call, as JSON on one line. When you have \
its result, or need no function, answer in plain words."""
# Without the example a small model never calls. When it must call, it copies the example's words.
_EXAMPLE = """ For example, with a function get_price:
User: How much is a pen?
Assistant: {"name": "get_price", "arguments": {"item": "pen"}}
User: get_price returned: $2
Assistant: A pen costs $2."""
# Without the reminder it calls again for ever.
_REMINDER = "Now tell me the answer in plain words, unless you need another call."


class Generic(Llama3):
    family = "Generic"
    detect_by = ()
    markers = ()
    key = "arguments"

    def prepare(self, chat: Chat) -> Chat:
        if not chat.tools and not any(m.calls or m.role == "tool" for m in chat.messages):
            return chat
        messages = []
        for role, run in groupby(chat.messages, lambda message: message.role):
            messages += calls_as_text(results_as_text(list(run)), self.write)
            if role == "tool":
                messages.append(Message("user", _REMINDER))
        if chat.tools:
            how = _INSTRUCTIONS + _EXAMPLE * (not chat.must_call)
            messages = with_tools_described(messages, chat.tools, how)
        return replace(chat, messages=merge_same_role(messages), tools=[])

    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        call = rules.rule(super().calls_rule(rules, spec, opener))
        # A model that starts a line to say something else must not be forced into another call.
        return f'{call} ("\\n" {call})* ("\\n" /[^{{"]{{1,12}}/)?' if spec.parallel else call
