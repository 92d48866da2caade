"""Calls as bare JSON with no markup: Llama 3's format, and the fallback that is built on it."""

from itertools import groupby

from msgspec.structs import replace

from cortexlite.ipc.jobs import Chat, Message
from cortexlite.worker.constraints.lark import Rules, either, quote
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls import history
from cortexlite.worker.toolcalls.argument_grammar import arguments_rule
from cortexlite.worker.toolcalls.base import ReplySpec, ToolFormat

_INSTRUCTIONS = """\
If a function can answer the user, reply with only its call, as JSON on one line. When you have \
its result, or need no function, answer in plain words."""
# A small model never calls without an example. A forced call gets none: the model would copy it.
_EXAMPLE = """ For example, with a function get_price:
User: How much is a pen?
Assistant: {"name": "get_price", "arguments": {"item": "pen"}}
User: get_price returned: $2
Assistant: A pen costs $2."""
# Without this after each result, a small model calls again for ever.
_REMINDER = "Now tell me the answer in plain words, unless you need another call."


class Llama3(ToolFormat):
    """Llama 3.1 to 3.3: the whole reply is one `{"name": …, "parameters": …}`."""

    family = "Llama 3"
    detect_by: tuple[str, ...] = (r"<\|start_header_id\|>", '"parameters": ', "tool_calls")
    openers = ('{"name": ',)
    markers: tuple[str, ...] = ("<|python_tag|>",)
    key = "parameters"

    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        tag = "".join(f"({rules.literal(marker)})? " for marker in self.markers)
        # The call is cut into lexemes as `%json` cuts an object, since the reply may be either.
        calls = (
            f'{quote(quote(tool.name))} ", " {quote(quote(self.key))} ": " '
            + arguments_rule(rules, tool)
            for tool in spec.tools
        )
        return f'{tag}{rules.after_space("{")} {quote(quote("name"))} ": " {either(calls)} "}}"'

    def answer_rule(
        self, rules: Rules, spec: ReplySpec, calls: dict[str, str], not_starting: list[str]
    ) -> str:
        options = list(calls.values())
        if spec.constraint and not spec.must_call:
            # Only a call has a space after its first colon, so no answer can pass for one.
            options.append(rules.constraint(spec.constraint, compact=bool(spec.tools)))
        elif not spec.must_call:
            # Text may not begin with a brace, or the lexer would read every call as text.
            options.append(rules.text(not_starting=[*not_starting, "{", *self.markers]))
        return either(options)

    def read_content(self, scanner: Scanner, spec: ReplySpec) -> Reading[str]:
        heads = [f'{self.openers[0]}"{tool.name}", "{self.key}": ' for tool in spec.tools]
        if not ((yield from scanner.accept(*self.markers)) or (yield from scanner.peek(*heads))):
            yield from scanner.stream_until("content")  # to the end of the reply
        return self.openers[0]

    def read_calls(self, scanner: Scanner, spec: ReplySpec, opener: str) -> Reading[None]:
        while True:
            yield from scanner.read_until('"name": "')
            name = yield from scanner.read_until('"')
            scanner.emit("call", name)
            yield from scanner.read_until(":")
            yield from scanner.stream_json_object("arguments")


class Generic(Llama3):
    """For a template with no tool format that we know. The system prompt teaches the calls."""

    family = "Generic"
    detect_by = ()
    markers = ()
    key = "arguments"

    def prepare(self, chat: Chat) -> Chat:
        if not chat.tools and not any(m.calls or m.role == "tool" for m in chat.messages):
            return chat
        messages = []
        for role, run in groupby(chat.messages, lambda message: message.role):
            messages += history.calls_as_text(history.results_as_text(list(run)), self.write)
            if role == "tool":
                messages.append(Message("user", _REMINDER))
        if chat.tools:
            how = _INSTRUCTIONS if chat.must_call else _INSTRUCTIONS + _EXAMPLE
            messages = history.with_tools_described(messages, chat.tools, how)
        return replace(chat, messages=history.merge_same_role(messages), tools=[])

    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        call = rules.rule(super().calls_rule(rules, spec, opener))
        # A model that starts a line to say something else must not be forced into another call.
        return f'{call} ("\\n" {call})* ("\\n" /[^{{"]{{1,12}}/)?' if spec.parallel else call
