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
class Shape:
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


class Format(ABC):
    family: str

    signs: tuple[str, ...]
    """Regexes that the template of a model that writes this format matches."""

    openers: tuple[str, ...]
    """The texts that end the content and start the calls."""

    markers: tuple[str, ...]
    """The format's markup, parts of which some models have as control tokens."""

    always_marked = False
    """Whether a reply has markup even when there are no tools."""

    calls_end_thinking = False
    """Whether a model may start its calls without closing its thinking."""

    def prepare(self, chat: Chat) -> Chat:
        """The conversation as this format's templates want it."""
        return chat

    @abstractmethod
    def calls_rule(self, rules: Rules, shape: Shape, opener: str) -> str:
        """The grammar of all that follows an opener."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, shape: Shape, opener: str) -> Reading[None]:
        """Parse that. The grammar has vouched for it."""

    def write(self, calls: list[ToolCall]) -> str:
        """Calls as text, for a template that leaves them out."""
        return "\n".join(f'{{"name": "{c.name}", "arguments": {c.arguments}}}' for c in calls)

    def grammar(self, rules: Rules, shape: Shape) -> str | None:
        """The start rule for a whole reply. None when any text will do."""
        if not shape.tools and not shape.constraint:
            return None
        thinking = shape.thinking
        if thinking is None:
            return self.answer_rule(rules, shape, [])
        # Free text takes its own leading space: the lexer could not tell the two apart.
        gap = f"{SPACE}?" if shape.must_call or shape.constraint else ""
        gap = quote(_GAP) if shape.space_matters else gap
        after = rules.rule(f"{gap} {self.answer_rule(rules, shape, [])}")
        thought = [f"{rules.through(thinking.close)} {after}"]
        if shape.tools and self.calls_end_thinking:
            calls = self._calls_after(rules, shape)
            thought += [f"{rules.through(opener)} {rest}" for opener, rest in calls.items()]
        if thinking.begun:
            return either(thought)
        return either(
            [
                f"{rules.spaced(thinking.open)} {either(thought)}",
                f"{rules.spaced(thinking.close)} {after}",
                self.answer_rule(rules, shape, [thinking.open, thinking.close]),
            ]
        )

    def answer_rule(self, rules: Rules, shape: Shape, not_starting: list[str]) -> str:
        """The grammar of what follows the thinking."""
        calls = self._calls_after(rules, shape) if shape.tools else {}
        if not shape.must_call and not shape.constraint:
            text = rules.text(not_starting=not_starting, without=self.openers[0])
            return either([text, *(f"{rules.through(o, text)} {c}" for o, c in calls.items())])
        options = [f"{rules.spaced(opener)} {rest}" for opener, rest in calls.items()]
        if shape.constraint and not shape.must_call:
            options.append(rules.constraint(shape.constraint))
        return either(options)

    def read(self, scanner: Scanner, shape: Shape) -> Reading[None]:
        """Parse a whole reply."""
        if not (opener := (yield from self._read_thinking(scanner, shape))):
            if not shape.tools:
                yield from scanner.pass_until("content")
            opener = yield from self.read_content(scanner, shape)
        yield from self.read_calls(scanner, shape, opener)

    def read_content(self, scanner: Scanner, shape: Shape) -> Reading[str]:
        """Parse the content of a reply that may call tools, and return the calls' opener."""
        if opener := (yield from scanner.accept(*self.openers)):
            return opener
        # Constrained content is the whole reply, even if a string in it spells the opener.
        ends = {} if shape.constraint else self._spaced_openers
        return ends[(yield from scanner.pass_until("content", *ends))]

    @property
    def _spaced_openers(self) -> dict[str, str]:
        return {gap + opener: opener for opener in self.openers for gap in ("", " ", "\n", "\n\n")}

    def _calls_after(self, rules: Rules, shape: Shape) -> dict[str, str]:
        """Each opener's calls. They are written once, as forty tools make a large grammar."""
        return {
            opener: rules.once(opener, partial(self.calls_rule, rules, shape, opener))
            for opener in self.openers
        }

    def _read_thinking(self, scanner: Scanner, shape: Shape) -> Reading[str | None]:
        """Parse any thinking. Return the calls' opener, if that ended it."""
        if not (thinking := shape.thinking):
            return None
        mark = thinking.open
        if not thinking.begun:
            mark = (yield from scanner.accept(thinking.open, thinking.close)) or ""
        if mark == thinking.open:
            if not shape.continued:
                yield from scanner.skip("\n")
            openers = self._spaced_openers if shape.tools and self.calls_end_thinking else {}
            closes = ("\n" + thinking.close, thinking.close)
            if (mark := (yield from scanner.pass_until("reasoning", *closes, *openers))) in openers:
                return openers[mark]
        if mark:
            yield from scanner.read_until(_GAP) if shape.space_matters else scanner.skip(" \n")
        return None
