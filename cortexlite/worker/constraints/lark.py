"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Constraint
from cortexlite.worker.constraints.enforce import enforceable
from cortexlite.worker.llama.control_tokens import any_of

ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{1,32}/"
_BITS = 64
_DEFINITION = re.compile(r"^[ \t]*[\w?!.-]+(?:\[.*?\])?[ \t]*:", re.MULTILINE)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


def regex_literal(regex: str) -> str:
    # Between slashes, a slash or a line break of the pattern's own must be escaped.
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"}
    escapes[r"\d"] = "[0-9]"  # llguidance would allow the digits of every script
    body = re.sub(r"(?s)\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), regex)
    return f"/{body}/" if body else '""'


class Rules:
    """A grammar in the making. Each method returns an expression for use in another rule."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        """`controls` has those of the reply's markers that the model has as control tokens."""
        self._controls = controls
        self._spellings = re.compile(f"({any_of(controls)})")
        self._names: dict[tuple[str, str], str] = {}
        self._made: dict[str, str] = {}
        self._schema_chars = 0
        self._written: list[str] = []
        self._numbers = count()
        self.warnings: list[str] = []

    def finish(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *rules, *self._written])

    def rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"r{len(self._names)}")

    def once(self, key: str, make: Callable[[], str]) -> str:
        if key not in self._made:
            self._made[key] = self.rule(make())
        return self._made[key]

    def reserve(self) -> str:
        """A name for `define`, so that a rule can refer to itself."""
        return f"n{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._written.append(f"{name} : {body}")

    def any_order(
        self, members: list[tuple[str, bool]], between: str = "", extra: str | None = None
    ) -> str:
        """Each member at most once, and each required one for certain. `extra` may recur."""
        members = sorted(members, key=lambda member: not member[1])
        needed = sum(required for _, required in members)
        if needed > _BITS:  # so many are held to their order, as one member
            members[:needed] = [(f" {between} ".join(rule for rule, _ in members[:needed]), True)]
            needed = 1
        # A rule's parameter has a bit for each member that has been written.
        one, rest = self.reserve(), self.reserve()
        steps = [
            f"{self.rule(rule)} {rest}::set_bit({bit}) %if bit_clear({bit})"
            if bit < _BITS
            else f"{self.rule(rule)} {rest}::_"
            for bit, (rule, _) in enumerate(members)
        ] + [f"{extra} {rest}::_"] * bool(extra)
        whole = f" %if is_ones([0:{needed}])" if needed else ""
        self.define(f"{one}::_", "\n  | ".join(steps))
        left = "" if extra or len(members) > _BITS else f" %if not(is_ones([0:{len(members)}]))"
        self.define(f"{rest}::_", f'""{whole}\n  | {between} {one}::_{left}')
        return self.rule(f"{one}::0x0") + ("" if needed else "?")

    def terminal(self, body: str) -> str:
        return self._names.setdefault((body, ""), f"T{len(self._names)}")

    def literal(self, text: str) -> str:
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
        """A marker after any white space, where free text may stand instead."""
        plain = self._spellings.split(marker)[0]
        if not plain:
            return f"{SPACE}? {self.literal(marker)}"
        return f"{self.terminal(f'{SPACE}? {quote(plain)}')} {self.literal(marker[len(plain) :])}"

    def json(self, schema: Any, param: str, *, compact: bool = False) -> str:
        """A value of a schema that is known to be enforceable."""
        # Fixed white space cannot run on, and lets the grammar force whole keys at a time.
        comma, colon = (",", ":") if compact else (", ", ": ")
        layout = {"whitespace_flexible": False, "item_separator": comma, "key_separator": colon}
        layout["json_allow_general_unicode_escapes"] = param == "tools"  # some are trained so
        text = json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False)
        self._schema_chars += len(text)
        if self._schema_chars > 4 * limits.SCHEMA_BYTES:
            raise InvalidInput(f"'{param}' is too large once its references are copied in.", param)
        return self.rule(f"%json {text}")

    def constraint(self, constraint: Constraint, *, compact: bool = False) -> str:
        kind, value, param = constraint.kind, constraint.value, constraint.param
        if kind == "json":
            return self.json(enforceable(value, param), param, compact=compact)
        if kind == "choice":
            return self.terminal(either(map(quote, value)))
        if kind == "regex":
            return self.terminal(regex_literal(value))
        if len(_DEFINITION.findall(value)) > limits.GRAMMAR_RULES:
            raise InvalidInput(f"'{param}' has more than {limits.GRAMMAR_RULES} rules.", param)
        try:
            return self.rule(f"%lark {{\n{any_to_lark(value)}\n}}")
        except Exception as error:  # llguidance's GBNF reader raises nothing more exact
            reason = str(error).partition("\n")[0][:300]
            raise InvalidInput(f"'{param}' is neither Lark nor GBNF: {reason}", param) from None
