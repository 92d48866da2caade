"""Llama 3.1 to 3.3: the whole reply is one `{"name": …, "parameters": …}`."""

from functools import partial

from cortexlite.worker.constraints.lark import Rules, either, quote
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls.argument_grammar import arguments_rule
from cortexlite.worker.toolcalls.base import ReplySpec, ToolFormat


class Llama3(ToolFormat):
    family = "Llama 3"
    detect_by: tuple[str, ...] = (r"<\|start_header_id\|>", '"parameters": ', "tool_calls")
    openers = ('{"name": ',)
    markers: tuple[str, ...] = ("<|python_tag|>",)
    key = "parameters"

    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        tag = "".join(f"({rules.literal(marker)})? " for marker in self.markers)
        # Its lexemes end where JSON's do, so that it can stand beside an output schema.
        calls = (
            f'{quote(quote(tool.name))} ", " {quote(quote(self.key))} ": " '
            + arguments_rule(rules, tool)
            for tool in spec.tools
        )
        return f'{tag}{rules.after_space("{")} {quote(quote("name"))} ": " {either(calls)} "}}"'

    def answer_rule(self, rules: Rules, spec: ReplySpec, not_starting: list[str]) -> str:
        options = [rules.once("", partial(self.calls_rule, rules, spec, ""))] if spec.tools else []
        if spec.constraint and not spec.must_call:
            # Only a call has a space after its first colon, so no answer can pass for one.
            options.append(rules.constraint(spec.constraint, compact=bool(spec.tools)))
        elif not spec.must_call:
            # Text that began with a brace would take the call's first lexeme from it.
            options.append(rules.text(not_starting=[*not_starting, "{", *self.markers]))
        return either(options)

    def read_content(self, scanner: Scanner, spec: ReplySpec) -> Reading[str]:
        heads = [f'{self.openers[0]}"{tool.name}", "{self.key}": ' for tool in spec.tools]
        if not ((yield from scanner.accept(*self.markers)) or (yield from scanner.peek(*heads))):
            yield from scanner.stream_until("content")
        return self.openers[0]

    def read_calls(self, scanner: Scanner, spec: ReplySpec, opener: str) -> Reading[None]:
        while True:
            yield from scanner.read_until('"name": "')
            name, _ = yield from scanner.read_until('"')
            scanner.emit("call", name)
            yield from scanner.read_until(":")
            yield from scanner.stream_json_object("arguments")
