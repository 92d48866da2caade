"""What all formats share: a reply is thinking, then content, then calls, and each may be absent."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from cortexlite.ipc.jobs import Chat, Constraint, Tool, ToolCall
from cortexlite.worker.constraints.lark import SPACE, Rules, either, quote
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls.thinking import Thinking

_BLANK_LINE = "\n\n"  # all that may follow the thinking, when the answer's own white space matters


@dataclass(frozen=True)
class ReplySpec:
    """What one request allows its reply to hold."""

    tools: list[Tool]
    must_call: bool
    parallel: bool
    constraint: Constraint | None
    thinking: Thinking | None  # None when the reply has no thinking block
    may_reason: bool  # for gpt-oss, which reasons in a channel and has no such block
    continued: bool  # the reply continues the prompt's last message

    @property
    def space_matters(self) -> bool:
        """Whether white space at the start of the answer may be part of it."""
        return self.constraint is not None and self.constraint.kind != "json"


class ToolFormat(ABC):
    """One family's way to write a reply. `grammar` and `read` must describe the same texts."""

    family: str

    detect_by: tuple[str, ...]
    """Regexes. A chat template that matches all of them has this format."""

    openers: tuple[str, ...]
    """The texts that end the content and start the calls."""

    markers: tuple[str, ...]
    """All of the format's markup. Control tokens that occur in it are shown to the parser."""

    always_has_markup = False
    """Whether a reply has markup even when there are no tools."""

    calls_end_thinking = False
    """Whether a model may start its calls without closing its thinking."""

    def prepare(self, chat: Chat) -> Chat:
        """The conversation as this format's templates want it."""
        return chat

    @abstractmethod
    def calls_rule(self, rules: Rules, spec: ReplySpec, opener: str) -> str:
        """The grammar of the calls that follow `opener`."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, spec: ReplySpec, opener: str) -> Reading[None]:
        """Parse the calls that follow `opener`. The grammar has already kept them well formed."""

    def write(self, calls: list[ToolCall]) -> str:
        """Calls as text, for a template that leaves them out."""
        return "\n".join(f'{{"name": "{c.name}", "arguments": {c.arguments}}}' for c in calls)

    def grammar(self, rules: Rules, spec: ReplySpec) -> str | None:
        """The start rule for a whole reply. None when any text will do."""
        if not spec.tools and not spec.constraint:
            return None
        # Each opener's calls are one rule, since forty tools make a large grammar.
        openers = self.openers if spec.tools else ()
        calls = {opener: rules.rule(self.calls_rule(rules, spec, opener)) for opener in openers}
        thinking, answer = spec.thinking, self.answer_rule(rules, spec, calls, [])
        if thinking is None:
            return answer
        # Free text gets no rule for its leading space: the lexer could not tell the two apart.
        space = f"{SPACE}?" if spec.must_call or spec.constraint else ""
        answer = rules.rule(f"{quote(_BLANK_LINE) if spec.space_matters else space} {answer}")
        thought = [f"{rules.text_through(thinking.close)} {answer}"]
        if self.calls_end_thinking:
            thought += [f"{rules.text_through(opener)} {rule}" for opener, rule in calls.items()]
        if thinking.begun:
            return either(thought)
        return either(
            [
                f"{rules.after_space(thinking.open)} {either(thought)}",
                f"{rules.after_space(thinking.close)} {answer}",
                self.answer_rule(rules, spec, calls, [thinking.open, thinking.close]),
            ]
        )

    def answer_rule(
        self, rules: Rules, spec: ReplySpec, calls: dict[str, str], not_starting: list[str]
    ) -> str:
        """The grammar of what follows the thinking. `calls` maps each opener to its calls' rule."""
        if not spec.must_call and not spec.constraint:
            text = rules.text(not_starting=not_starting, without=self.openers[0])
            called = (f"{rules.text_through(opener, text)} {calls[opener]}" for opener in calls)
            return either([text, *called])
        options = [f"{rules.after_space(opener)} {rule}" for opener, rule in calls.items()]
        if spec.constraint and not spec.must_call:
            options.append(rules.constraint(spec.constraint))
        return either(options)

    def read(self, scanner: Scanner, spec: ReplySpec) -> Reading[None]:
        """Parse a whole reply."""
        opener = yield from self._read_thinking(scanner, spec)
        if spec.tools:
            opener = opener or (yield from self.read_content(scanner, spec))
            yield from self.read_calls(scanner, spec, opener)
        else:
            yield from scanner.stream_until("content")

    def read_content(self, scanner: Scanner, spec: ReplySpec) -> Reading[str]:
        """Parse the content of a reply that may call tools, and return the calls' opener."""
        if opener := (yield from scanner.accept(*self.openers)):
            return opener
        # Constrained content is the whole reply, even if a string in it spells the opener.
        ends = {} if spec.constraint else self._spaced_openers
        return ends[(yield from scanner.stream_until("content", *ends))]

    @property
    def _spaced_openers(self) -> dict[str, str]:
        """Each opener, keyed by its spellings with white space before it, which is not content."""
        return {
            space + opener: opener for opener in self.openers for space in ("", " ", "\n", "\n\n")
        }

    def _read_thinking(self, scanner: Scanner, spec: ReplySpec) -> Reading[str | None]:
        """Parse any thinking. Return the calls' opener, if that ended it."""
        if not (thinking := spec.thinking):
            return None
        tag = (
            thinking.open
            if thinking.begun
            else (yield from scanner.accept(thinking.open, thinking.close))
        )
        if tag == thinking.open:
            if not spec.continued:
                yield from scanner.skip("\n")
            openers = self._spaced_openers if spec.tools and self.calls_end_thinking else {}
            ends = ("\n" + thinking.close, thinking.close, *openers)
            if (end := (yield from scanner.stream_until("reasoning", *ends))) in openers:
                return openers[end]
        if tag and spec.space_matters:
            yield from scanner.read_until(_BLANK_LINE)
        elif tag:
            yield from scanner.skip(" \n")
        return None
