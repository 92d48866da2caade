"""Formats that differ only in their markup, which is written as in `pattern.py`."""

import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Protocol

from cortexlite.ipc.jobs import Tool, ToolCall
from cortexlite.worker.constraints.lark import SPACE, Rules, either
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls import pattern
from cortexlite.worker.toolcalls.base import ReplySpec, ToolFormat
from cortexlite.worker.toolcalls.literals import LiteralArguments


class Arguments(Protocol):
    """How a call's arguments are written."""

    @property
    def markers(self) -> tuple[str, ...]: ...

    def rule(self, rules: Rules, tool: Tool) -> str: ...

    def read(self, scanner: Scanner, tool: Tool, tail: str) -> Reading[None]:
        """Emit them as JSON, and consume the pattern `tail` that follows them."""

    def write(self, arguments: str) -> str: ...


@dataclass
class MarkupFormat(ToolFormat):
    """The calls are: opener, first, call, (between, call)…, closer."""

    family: str
    detect_by: tuple[str, ...]
    opener: str  # plain text
    call: str
    between: str | None = None  # None where a turn has one call
    closer: str = ""
    _: KW_ONLY
    first: str = ""
    opener_optional: bool = False  # whether the model sometimes leaves out the opener
    arguments: Arguments = field(default_factory=LiteralArguments)
    calls_end_thinking: bool = True

    def __post_init__(self) -> None:
        self._head, _, self._tail = self.call.partition("$arguments")
        self.openers = (self.opener, self.first.strip()) if self.opener_optional else (self.opener,)
        self.markers = (self.opener, self.first, self.call, self.between or "", self.closer)
        self.markers += self.arguments.markers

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
        # One name can begin another, so what follows a last one must be seen too.
        whole = r"(?=[^\w.:/-])" * self._head.endswith("$name")
        while True:
            found = yield from scanner.match(pattern.regex(before + self._head, name=names) + whole)
            scanner.emit("call", found["name"])
            yield from self.arguments.read(scanner, tools[found["name"]], self._tail)
            before = self.between or ""


@dataclass(kw_only=True)
class SectionedFormat(MarkupFormat):
    """Its content has markup too, so a reply is a run of sections and has no free text."""

    content: tuple[str, str]
    lead: str = ""  # may stand before any section
    ending: str = ""
    always_has_markup = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.markers += (*self.content, self.lead, self.ending)

    def grammar(self, rules: Rules, spec: ReplySpec) -> str | None:
        if not spec.tools and not spec.constraint:
            return None
        lead = pattern.grammar(rules, f"«{self.lead}»·") if self.lead else f"{SPACE}?"
        ending = f"({rules.literal(self.ending)})?" if self.ending else ""
        thinking, (opening, closing) = spec.thinking, map(rules.literal, self.content)
        inside = spec.continued and not thinking
        opening = "" if inside else opening
        options, calls = [], ""
        if spec.tools:
            calls = f"{rules.rule(self._calls(rules, spec, self.opener + self.first))} {ending}"
            options += [f"{opening} {closing} {lead} {calls}", *[calls] * (not inside)]
        if spec.constraint and not spec.must_call:
            options.append(f"{opening} {rules.constraint(spec.constraint)} ({closing} {ending})?")
        elif not spec.must_call:
            text = rules.text(without=self.content[1])
            closed = f"{rules.text_through(self.content[1])} ({lead} {calls} | {ending})"
            options = [f"{opening} {either([text, closed])}", *options[1:]]
        answer = rules.rule(either(options))
        if inside or not thinking:
            return answer if inside else f"{lead} {answer}"
        thought = f"{rules.text_through(thinking.close)} {lead} {answer}"
        if not thinking.begun:
            return f"{lead} ({rules.literal(thinking.open)} {thought} | {answer})"
        if spec.tools and self.opener:
            calls = self._calls(rules, spec, self.first)
            return either([thought, f"{rules.text_through(self.opener)} {calls} {ending}"])
        return thought

    def read(self, scanner: Scanner, spec: ReplySpec) -> Reading[None]:
        thinking, (opening, closing) = spec.thinking, self.content
        inside = spec.continued and not thinking
        if not spec.continued and not (thinking and thinking.begun):
            yield from self._skip_lead(scanner)
        if thinking and (thinking.begun or (yield from scanner.accept(thinking.open))):
            ends = [self.opener] if spec.tools and thinking.begun and self.opener else []
            if (yield from scanner.stream_until("reasoning", thinking.close, *ends)) in ends:
                yield from self._read_calls(scanner, spec, self.first)
            yield from self._skip_lead(scanner)
        if inside or (yield from scanner.accept(opening)) or not spec.tools:
            yield from scanner.stream_until("content", closing)
            yield from self._skip_lead(scanner)
        if spec.tools:
            yield from self._read_calls(scanner, spec, f"·{self.opener}{self.first}")

    def _skip_lead(self, scanner: Scanner) -> Reading[None]:
        if self.lead:
            yield from scanner.accept(self.lead)
