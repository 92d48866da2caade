"""gpt-oss: a reply is a run of messages, each with a header that names its channel or its tool."""

import json
import re
from typing import Any

from msgspec.structs import replace

from cortexlite.ipc.events import Part
from cortexlite.ipc.jobs import Chat
from cortexlite.worker.constraints.lark import Rules, either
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
        tools = [replace(tool, parameters=_spell_defaults(tool.parameters)) for tool in chat.tools]
        return replace(chat, messages=one_call_each(chat.messages), tools=tools)

    def grammar(self, rules: Rules, spec: ReplySpec) -> str | None:
        if spec.continued:
            return rules.constraint(spec.constraint) if spec.constraint else None
        if not spec.tools and not spec.constraint and spec.may_reason:
            return None

        def aside(channel: str) -> str:
            header = rules.literal(f"<|channel|>{channel}<|message|>")
            return (
                f"({header} {rules.text_through('<|end|>')} {rules.literal('<|start|>assistant')})?"
            )

        endings = [self.calls_rule(rules, spec, "")] if spec.tools else []
        if not spec.must_call:
            text = rules.text(without="<|end|>")
            answer = rules.constraint(spec.constraint) if spec.constraint else text
            endings.append(f"{rules.literal('<|channel|>final<|message|>')} {answer}")
        asides = [aside("analysis")] * spec.may_reason + [aside("commentary")] * bool(spec.tools)
        return " ".join([*asides, either(endings)])

    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        # A call ends the turn, so there is never a second. Its recipient has two possible places.
        kinds = [
            f"{kind}<|message|>"
            for kind in ("", " json", " <|constrain|>json", " <|constrain|> json")
        ]
        channel = rules.literal("<|channel|>commentary")
        calls = []
        for tool in spec.tools:
            to = rules.literal(f" to=functions.{tool.name}")
            arguments = arguments_rule(rules, tool)
            header = f"({to} {channel} | {channel} {to}) {either(map(rules.literal, kinds))}"
            calls.append(f"{header} {arguments}")
        return rules.rule(either(calls))

    def read(self, scanner: Scanner, spec: ReplySpec) -> Reading[None]:
        if spec.continued:
            yield from scanner.stream_until("content", "<|end|>")
        yield from self.read_calls(scanner, spec, "")

    def read_calls(self, scanner: Scanner, spec: ReplySpec, opener: str) -> Reading[None]:
        while True:
            yield from self._read_message(scanner, spec)

    def _read_message(self, scanner: Scanner, spec: ReplySpec) -> Reading[None]:
        header, _ = yield from scanner.read_until(*self.openers)
        if spec.tools and (recipient := _RECIPIENT.search(header)):
            scanner.emit("call", recipient[1])
            yield from scanner.stream_json_object("arguments")
        elif spec.constraint and "final" in header:
            yield from scanner.stream_until("content")
        else:
            # Under a constraint, remarks before a call must not pass for the answer.
            part: Part = "reasoning" if "analysis" in header or spec.constraint else "content"
            yield from scanner.stream_until(part, "<|end|>")


def _spell_defaults(schema: Any) -> Any:
    """The template adds the default of an enum or a oneOf to a string, so it must be one."""
    if isinstance(schema, list):
        return [_spell_defaults(inner) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    spelled = {key: _spell_defaults(inner) for key, inner in schema.items()}
    listed = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
    if listed and not isinstance(schema.get("default", ""), str):
        spelled["default"] = json.dumps(schema["default"])
    return spelled
