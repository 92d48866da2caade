"""Formats that differ only in their markup.

Patterns (see pattern.py) describe the markup. The grammar and the parser are derived from them.
"""

import json
import re
from dataclasses import dataclass, field

from cortexlite.ipc.jobs import Tool, ToolCall
from cortexlite.worker.constraints.lark import SPACE, Rules, either
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls import pattern
from cortexlite.worker.toolcalls.argument_grammar import arguments_rule
from cortexlite.worker.toolcalls.base import ReplySpec, ToolFormat
from cortexlite.worker.toolcalls.notation import JSON, Notation, parse_arguments, read_value
from cortexlite.worker.toolcalls.tagged_arguments import TaggedArguments


@dataclass(frozen=True)
class LiteralArguments:
    """Arguments that are written as one value: `{"city": "Oslo"}` or `(city='Oslo')`."""

    notation: Notation = JSON

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.notation.quote,)

    def rule(self, rules: Rules, tool: Tool) -> str:
        return arguments_rule(rules, tool, self.notation)

    def read(self, scanner: Scanner, tool: Tool, tail: str) -> Reading[None]:
        """Emit the arguments as JSON, and consume the pattern `tail` that follows them."""
        if self.notation == JSON:
            yield from scanner.stream_json_object("arguments")
        else:
            yield from read_value(scanner)
        yield from scanner.match(pattern.regex(tail))

    def write(self, arguments: str) -> str:
        values = parse_arguments(arguments)
        if not self.notation.keywords:
            return json.dumps(values, ensure_ascii=False)
        pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
        return f"({', '.join(pairs)})"


@dataclass(kw_only=True)
class MarkupFormat(ToolFormat):
    """A reply's calls are written as: `opener first call (between call)* closer`."""

    family: str
    detect_by: tuple[str, ...]
    opener: str  # plain text. The next four are patterns.
    first: str = ""
    call: str  # holds `$name` and then `$arguments`
    between: str | None = None  # repeat the opener here if each call has one. None: one call.
    closer: str = ""
    arguments: LiteralArguments | TaggedArguments = field(default_factory=LiteralArguments)
    opener_optional: bool = False  # whether the model sometimes starts at `first`
    calls_end_thinking: bool = True

    def __post_init__(self) -> None:
        self._head, _, self._tail = self.call.partition("$arguments")
        self.openers = (self.opener, self.first.strip()) if self.opener_optional else (self.opener,)
        self.markers = (
            self.opener,
            self.first,
            self.call,
            self.between or "",
            self.closer,
            *self.arguments.markers,
        )

    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        return self._calls(rules, spec, self.first if opener == self.opener else "")

    def read_calls(self, scanner: Scanner, spec: ReplySpec, opener: str) -> Reading[None]:
        return self._read_calls(scanner, spec, self.first if opener == self.opener else "")

    def write(self, calls: list[ToolCall]) -> str:
        written = (
            pattern.text(self._head, name=call.name, id=call.id, index=str(index))
            + self.arguments.write(call.arguments)
            + pattern.text(self._tail)
            for index, call in enumerate(calls)
        )
        inside = pattern.text(self.between or "").join(written)
        return self.opener + pattern.text(self.first) + inside + pattern.text(self.closer)

    def _calls(self, rules: Rules, spec: ReplySpec, before: str) -> str:
        """The grammar of the calls, with the pattern `before` ahead of the first."""
        arguments = {tool.name: rules.rule(self.arguments.rule(rules, tool)) for tool in spec.tools}

        def call(start: str) -> str:
            heads = (pattern.grammar(rules, start + self._head, name=name) for name in arguments)
            options = either(map(" ".join, zip(heads, arguments.values(), strict=True)))
            return rules.rule(f"{options} {pattern.grammar(rules, self._tail)}")

        more = ""
        if spec.parallel and self.between is not None:
            more = f"({pattern.grammar(rules, self.between)} {call('')})*"
        return f"{call(before)} {more} {pattern.grammar(rules, self.closer)}"

    def _read_calls(self, scanner: Scanner, spec: ReplySpec, before: str) -> Reading[None]:
        tools = {tool.name: tool for tool in spec.tools}
        names = "|".join(map(re.escape, tools))
        # One name can begin another. If no markup follows the name, wait for what ends it.
        name_end = r"(?=[^\w.:/-])" if self._head.endswith("$name") else ""
        while True:
            found = yield from scanner.match(
                pattern.regex(before + self._head, name=names) + name_end
            )
            scanner.emit("call", found["name"])
            yield from self.arguments.read(scanner, tools[found["name"]], self._tail)
            before = self.between or ""


@dataclass(kw_only=True)
class SectionedFormat(MarkupFormat):
    """A format whose content has markup too, so that all of a reply is in marked sections."""

    content: tuple[str, str]  # what opens and closes the content
    lead: str = ""  # may stand before any section
    ending: str = ""  # may stand after the last
    always_has_markup = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.markers += (*self.content, self.lead, self.ending)

    def grammar(self, rules: Rules, spec: ReplySpec) -> str | None:
        if not spec.tools and not spec.constraint:
            return None
        lead = pattern.grammar(rules, f"«{self.lead}»·") if self.lead else f"{SPACE}?"
        ending = f"({rules.literal(self.ending)})?" if self.ending else ""
        thinking, answer = spec.thinking, self._content_and_calls(rules, spec, lead, ending)
        if not thinking:
            return answer if spec.continued else f"{lead} {answer}"
        thought = f"{rules.text_through(thinking.close)} {lead} {answer}"
        if not thinking.begun:
            return f"{lead} ({rules.literal(thinking.open)} {thought} | {answer})"
        if spec.tools and self.opener:
            calls = self._calls(rules, spec, self.first)
            return either([thought, f"{rules.text_through(self.opener)} {calls} {ending}"])
        return thought

    def _content_and_calls(self, rules: Rules, spec: ReplySpec, lead: str, ending: str) -> str:
        in_content = spec.continued and not spec.thinking  # the prompt has opened the content
        opening = "" if in_content else rules.literal(self.content[0])
        closing = rules.literal(self.content[1])
        options, calls = [], ""
        if spec.tools:
            calls = f"{rules.rule(self._calls(rules, spec, self.opener + self.first))} {ending}"
        if not spec.must_call and not spec.constraint:
            unclosed = rules.text(without=self.content[1])
            closed = f"{rules.text_through(self.content[1])} ({lead} {calls} | {ending})"
            options.append(f"{opening} {either([unclosed, closed])}")
        elif spec.tools:
            options.append(f"{opening} {closing} {lead} {calls}")
        if spec.tools and not in_content:
            options.append(calls)
        if spec.constraint and not spec.must_call:
            options.append(f"{opening} {rules.constraint(spec.constraint)} ({closing} {ending})?")
        return rules.rule(either(options))

    def read(self, scanner: Scanner, spec: ReplySpec) -> Reading[None]:
        thinking, (opening, closing) = spec.thinking, self.content
        in_content = spec.continued and not thinking
        leads = [self.lead] if self.lead else []
        if not spec.continued and not (thinking and thinking.begun):
            yield from scanner.accept(*leads)
        if thinking and (thinking.begun or (yield from scanner.accept(thinking.open))):
            ends = [self.opener] if spec.tools and thinking.begun and self.opener else []
            if (yield from scanner.stream_until("reasoning", thinking.close, *ends)) in ends:
                yield from self._read_calls(scanner, spec, self.first)
            yield from scanner.accept(*leads)
        if in_content or (yield from scanner.accept(opening)) or not spec.tools:
            yield from scanner.stream_until("content", closing)
            yield from scanner.accept(*leads)
        if spec.tools:
            yield from self._read_calls(scanner, spec, f"·{self.opener}{self.first}")
