"""gpt-oss: a reply is a run of messages, each with a header that names its channel or its tool."""

import json
import re

from msgspec.structs import replace

from cortexlite.ipc.jobs import Chat
from cortexlite.worker.constraints.lark import Rules, either
from cortexlite.worker.constraints.schema import Schema, map_inner
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls.argument_grammar import arguments_rule
from cortexlite.worker.toolcalls.base import ReplySpec, ToolFormat
from cortexlite.worker.toolcalls.history import one_call_each

_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


class Harmony(ToolFormat):
    family = "gpt-oss"
    detect_by = (r"<\|channel\|>", r"<\|message\|>", r"<\|start\|>assistant")
    openers = ("<|message|>",)
    markers = (*openers, "<|channel|>", "<|constrain|>", "<|start|>", "<|end|>")
    always_has_markup = True

    def prepare(self, chat: Chat) -> Chat:
        tools = [
            replace(tool, parameters=_defaults_as_strings(tool.parameters)) for tool in chat.tools
        ]
        return replace(chat, messages=one_call_each(chat.messages), tools=tools)

    def grammar(self, rules: Rules, spec: ReplySpec) -> str | None:
        if spec.continued:
            return rules.constraint(spec.constraint) if spec.constraint else None
        if not spec.tools and not spec.constraint and spec.may_reason:
            return None

        def optional_message(channel: str) -> str:
            header = rules.literal(f"<|channel|>{channel}<|message|>")
            return (
                f"({header} {rules.text_through('<|end|>')} {rules.literal('<|start|>assistant')})?"
            )

        endings = [self.calls_rule(rules, spec, "")] if spec.tools else []
        if not spec.must_call:
            answer = (
                rules.constraint(spec.constraint)
                if spec.constraint
                else rules.text(without="<|end|>")
            )
            endings.append(f"{rules.literal('<|channel|>final<|message|>')} {answer}")
        analysis = optional_message("analysis") if spec.may_reason else ""
        commentary = optional_message("commentary") if spec.tools else ""
        return f"{analysis} {commentary} {either(endings)}"

    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        # A call ends the turn, so there is only one. Its `to=` is before or after the channel.
        kinds = [
            f"{kind}<|message|>"
            for kind in ("", " json", " <|constrain|>json", " <|constrain|> json")
        ]
        channel = rules.literal("<|channel|>commentary")
        calls = []
        for tool in spec.tools:
            to = rules.literal(f" to=functions.{tool.name}")
            header = f"({to} {channel} | {channel} {to}) {either(map(rules.literal, kinds))}"
            calls.append(f"{header} {arguments_rule(rules, tool)}")
        return rules.rule(either(calls))

    def read(self, scanner: Scanner, spec: ReplySpec) -> Reading[None]:
        if spec.continued:
            yield from scanner.stream_until("content", "<|end|>")
        yield from self.read_calls(scanner, spec, "")

    def read_calls(self, scanner: Scanner, spec: ReplySpec, opener: str) -> Reading[None]:
        while True:
            header = yield from scanner.read_until(*self.openers)
            if spec.tools and (recipient := _RECIPIENT.search(header)):
                scanner.emit("call", recipient[1])
                yield from scanner.stream_json_object("arguments")
            elif spec.constraint and "final" in header:
                yield from scanner.stream_until("content")
            elif spec.constraint or "analysis" in header:
                # Under a constraint, remarks before a call must not pass for the answer.
                yield from scanner.stream_until("reasoning", "<|end|>")
            else:
                yield from scanner.stream_until("content", "<|end|>")


def _defaults_as_strings(schema: Schema) -> Schema:
    """The template joins an enum's or a oneOf's default to a string, and fails on other types."""
    spelled = map_inner(schema, _defaults_as_strings)
    listed = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
    if listed and not isinstance(schema.get("default", ""), str):
        spelled["default"] = json.dumps(schema["default"])
    return spelled
