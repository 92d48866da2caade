"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Constraint
from cortexlite.worker.constraints.enforce import enforceable
from cortexlite.worker.llama.control_tokens import any_of

ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{1,32}/"
_BITS = 64  # in the parameter of one of llguidance's parametric rules
_DEFINITION = re.compile(r"^[ \t]*[\w?!.-]+(?:\[.*?\])?[ \t]*:", re.MULTILINE)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


def regex_literal(regex: str) -> str:
    """A regex as Lark writes it: between slashes, with slashes and line breaks escaped."""
    # llguidance's \d would allow the digits of every script.
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", r"\d": "[0-9]"}
    body = re.sub(r"(?s)\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), regex)
    return f"/{body}/" if body else '""'


class Rules:
    """Builds one grammar. Each method returns an expression for use in another rule."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        """`controls` has the ids of the control tokens in the reply's markup, by spelling."""
        self._controls = controls
        self._spellings = re.compile(f"({any_of(controls)})")
        self._names: dict[tuple[str, str], str] = {}  # by body and options, so none is repeated
        self._schema_chars = 0
        self._defined: list[str] = []
        self._numbers = count()
        self.warnings: list[str] = []

    def finish(self, start: str) -> str:
        """The whole grammar's text."""
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *rules, *self._defined])

    def rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"r{len(self._names)}")

    def reserve(self) -> str:
        """A name for `define`, so that a rule can refer to itself."""
        return f"n{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._defined.append(f"{name} : {body}")

    def any_order(
        self, members: list[tuple[str, bool]], between: str = "", extra: str | None = None
    ) -> str:
        """Members in any order, each at most once. A member is a rule, and whether it is required.

        `extra` is a rule that may occur any number of times.
        """
        members = sorted(members, key=lambda member: not member[1])
        needed = len([rule for rule, required in members if required])
        if needed > _BITS:  # too many to track, so they become one member with a fixed order
            members[:needed] = [(f" {between} ".join(rule for rule, _ in members[:needed]), True)]
            needed = 1
        # A rule's parameter has a bit for each member that has been written.
        one, rest = self.reserve(), self.reserve()
        steps = [
            f"{self.rule(rule)} {rest}::set_bit({bit}) %if bit_clear({bit})"
            if bit < _BITS
            else f"{self.rule(rule)} {rest}::_"
            for bit, (rule, _) in enumerate(members)
        ]
        if extra:
            steps.append(f"{extra} {rest}::_")
        if_complete = f" %if is_ones([0:{needed}])" if needed else ""
        self.define(f"{one}::_", "\n  | ".join(steps))
        unlimited = extra or len(members) > _BITS
        if_any_left = "" if unlimited else f" %if not(is_ones([0:{len(members)}]))"
        self.define(f"{rest}::_", f'""{if_complete}\n  | {between} {one}::_{if_any_left}')
        return self.rule(f"{one}::0x0") + ("" if needed else "?")

    def terminal(self, body: str) -> str:
        return self._names.setdefault((body, ""), f"T{len(self._names)}")

    def literal(self, text: str) -> str:
        """Exact text. Control tokens in it are matched by their ids."""
        return " ".join(
            f"<[{self._controls[run]}]>" if index % 2 else quote(run)
            for index, run in enumerate(self._spellings.split(text))
            if run
        )

    def text(self, *, not_starting: Iterable[str] = (), without: str = "") -> str:
        """Free text, which may be empty."""
        banned = [rf"~(/\s*/ {quote(start)} {ANY})" for start in not_starting]
        banned += [f"~({ANY} {quote(without)} {ANY})"] if without else []
        return self.terminal(" & ".join([ANY, *banned]))

    def text_through(self, marker: str, text: str | None = None) -> str:
        """Free text up to the first `marker`, and the marker."""
        plain, *controlled = self._spellings.split(marker)
        if not controlled:
            return self.rule(f"{text or ANY} {quote(marker)}", "[lazy]")
        before = self.terminal(f"{text or self.text(without=marker)} {quote(plain)}")
        return f"{before} {self.literal(marker.removeprefix(plain))}"

    def after_space(self, marker: str) -> str:
        """A marker after optional white space, at a place where free text could also begin."""
        plain = self._spellings.split(marker)[0]
        if not plain:
            return f"{SPACE}? {self.literal(marker)}"
        return f"{self.terminal(f'{SPACE}? {quote(plain)}')} {self.literal(marker[len(plain) :])}"

    def json(self, schema: Any, param: str, *, compact: bool = False) -> str:
        """A value of a schema that is known to be enforceable."""
        # With fixed white space a model cannot pad for ever, and the grammar can force whole keys.
        layout = {
            "whitespace_flexible": False,
            "item_separator": "," if compact else ", ",
            "key_separator": ":" if compact else ": ",
            # Some models are trained to write \uXXXX in a call's arguments.
            "json_allow_general_unicode_escapes": param == "tools",
        }
        text = json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False)
        self._schema_chars += len(text)
        if self._schema_chars > 4 * limits.SCHEMA_BYTES:
            raise InvalidInput(f"'{param}' is too large once its references are copied in.", param)
        return self.rule(f"%json {text}")

    def constraint(self, constraint: Constraint, *, compact: bool = False) -> str:
        """A request's JSON Schema, choice, regex, or grammar in Lark or GBNF."""
        kind, value, param = constraint.kind, constraint.value, constraint.param
        if kind == "json":
            return self.json(enforceable(value, param), param, compact=compact)
        if kind == "choice":
            return self.terminal(either(map(quote, value)))
        if kind == "regex":
            return self.terminal(regex_literal(value))
        if len(_DEFINITION.findall(value)) > limits.GRAMMAR_RULES:
            raise InvalidInput(f"'{param}' has more than {limits.GRAMMAR_RULES} rules.", param)
        from llguidance import gbnf_to_lark

        try:
            return self.rule(f"%lark {{\n{gbnf_to_lark.any_to_lark(value)}\n}}")
        except Exception as error:  # llguidance's GBNF reader raises nothing more exact
            reason = str(error).partition("\n")[0][:300]
            raise InvalidInput(f"'{param}' is neither Lark nor GBNF: {reason}", param) from None
