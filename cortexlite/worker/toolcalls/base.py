"""What all formats share: a reply is thinking, then content, then calls, and each may be absent."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial

from cortexlite.ipc.jobs import Chat, Constraint, Tool, ToolCall
from cortexlite.worker.constraints.lark import SPACE, Rules, either, quote
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls.thinking import Thinking

_GAP = "\n\n"  # between the thinking and an answer that must be exact


@dataclass(frozen=True)
class ReplySpec:
    """What one request allows its reply to hold."""

    tools: list[Tool] = field(default_factory=list)
    must_call: bool = False
    parallel: bool = True
    constraint: Constraint | None = None
    thinking: Thinking | None = None
    may_reason: bool = True
    continued: bool = False

    @property
    def space_matters(self) -> bool:
        """Whether white space at the start of the answer may be part of it."""
        return self.constraint is not None and self.constraint.kind != "json"


class ToolFormat(ABC):
    family: str

    detect_by: tuple[str, ...]
    """Regexes that the template of a model that writes this format matches."""

    openers: tuple[str, ...]
    """The texts that end the content and start the calls."""

    markers: tuple[str, ...]
    """The format's markup, parts of which some models have as control tokens."""

    always_has_markup = False
    """Whether a reply has markup even when there are no tools."""

    calls_end_thinking = False
    """Whether a model may start its calls without closing its thinking."""

    def prepare(self, chat: Chat) -> Chat:
        """The conversation as this format's templates want it."""
        return chat

    @abstractmethod
    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        """The grammar of all that follows an opener."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, spec: ReplySpec, opener: str) -> Reading[None]:
        """Parse that. The grammar has vouched for it."""

    def write(self, calls: list[ToolCall]) -> str:
        """Calls as text, for a template that leaves them out."""
        return "\n".join(f'{{"name": "{c.name}", "arguments": {c.arguments}}}' for c in calls)

    def grammar(self, rules: Rules, spec: ReplySpec) -> str | None:
        """The start rule for a whole reply. None when any text will do."""
        if not spec.tools and not spec.constraint:
            return None
        thinking = spec.thinking
        if thinking is None:
            return self.answer_rule(rules, spec, [])
        # Free text takes its own leading space: the lexer could not tell the two apart.
        gap = f"{SPACE}?" if spec.must_call or spec.constraint else ""
        gap = quote(_GAP) if spec.space_matters else gap
        after = rules.rule(f"{gap} {self.answer_rule(rules, spec, [])}")
        thought = [f"{rules.text_through(thinking.close)} {after}"]
        if spec.tools and self.calls_end_thinking:
            calls = self._calls_after(rules, spec)
            thought += [f"{rules.text_through(opener)} {rest}" for opener, rest in calls.items()]
        if thinking.begun:
            return either(thought)
        return either(
            [
                f"{rules.after_space(thinking.open)} {either(thought)}",
                f"{rules.after_space(thinking.close)} {after}",
                self.answer_rule(rules, spec, [thinking.open, thinking.close]),
            ]
        )

    def answer_rule(self, rules: Rules, spec: ReplySpec, not_starting: list[str]) -> str:
        """The grammar of what follows the thinking."""
        calls = self._calls_after(rules, spec) if spec.tools else {}
        if not spec.must_call and not spec.constraint:
            text = rules.text(not_starting=not_starting, without=self.openers[0])
            return either([text, *(f"{rules.text_through(o, text)} {c}" for o, c in calls.items())])
        options = [f"{rules.after_space(opener)} {rest}" for opener, rest in calls.items()]
        if spec.constraint and not spec.must_call:
            options.append(rules.constraint(spec.constraint))
        return either(options)

    def read(self, scanner: Scanner, spec: ReplySpec) -> Reading[None]:
        """Parse a whole reply."""
        if not (opener := (yield from self._read_thinking(scanner, spec))):
            if not spec.tools:
                yield from scanner.stream_until("content")
            opener = yield from self.read_content(scanner, spec)
        yield from self.read_calls(scanner, spec, opener)

    def read_content(self, scanner: Scanner, spec: ReplySpec) -> Reading[str]:
        """Parse the content of a reply that may call tools, and return the calls' opener."""
        if opener := (yield from scanner.accept(*self.openers)):
            return opener
        # Constrained content is the whole reply, even if a string in it spells the opener.
        ends = {} if spec.constraint else self._spaced_openers
        return ends[(yield from scanner.stream_until("content", *ends))]

    @property
    def _spaced_openers(self) -> dict[str, str]:
        return {gap + opener: opener for opener in self.openers for gap in ("", " ", "\n", "\n\n")}

    def _calls_after(self, rules: Rules, spec: ReplySpec) -> dict[str, str]:
        """Each opener's calls. They are written once, as forty tools make a large grammar."""
        return {
            opener: rules.once(opener, partial(self.calls_rule, rules, spec, opener))
            for opener in self.openers
        }

    def _read_thinking(self, scanner: Scanner, spec: ReplySpec) -> Reading[str | None]:
        """Parse any thinking. Return the calls' opener, if that ended it."""
        if not (thinking := spec.thinking):
            return None
        mark = thinking.open
        if not thinking.begun:
            mark = (yield from scanner.accept(thinking.open, thinking.close)) or ""
        if mark == thinking.open:
            if not spec.continued:
                yield from scanner.skip("\n")
            openers = self._spaced_openers if spec.tools and self.calls_end_thinking else {}
            closes = ("\n" + thinking.close, thinking.close)
            if (
                mark := (yield from scanner.stream_until("reasoning", *closes, *openers))
            ) in openers:
                return openers[mark]
        if mark:
            yield from scanner.read_until(_GAP) if spec.space_matters else scanner.skip(" \n")
        return None
