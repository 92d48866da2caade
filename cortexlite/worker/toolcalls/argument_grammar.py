"""The grammar of a tool's arguments as one value.

llguidance holds an object's keys to the schema's order. A model that starts with a later key would
lose the optional ones before it, so objects and the ways down to them get rules of our own. So does
all that a notation spells in its own way.
"""

import json
import re
from functools import cached_property
from typing import Any

from cortexlite.ipc.jobs import Tool
from cortexlite.worker.constraints.enforce import UnenforcedKeyword, report_unenforced
from cortexlite.worker.constraints.escaped import within_json_string
from cortexlite.worker.constraints.lark import ANY, SPACE, Rules, either, quote, regex_literal
from cortexlite.worker.constraints.schema import (
    Schema,
    parts,
    resolve,
    standalone,
    walk,
    without_annotations,
)
from cortexlite.worker.toolcalls.notation import BARE_KEY, ESCAPE, GEMMA_QUOTE, JSON, Notation

_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_TEXT = {"type", "minLength", "maxLength", "pattern"}
_WHOLE_OBJECT = """$ref allOf anyOf oneOf enum const minProperties maxProperties patternProperties
""".split()  # noqa: SIM905
_KINDS = ["object", "array", "string", "number", "boolean", "null"]
_KEY = r'/"[^"\\\x00-\x1f]*"/'
_MOST_COUNTED = 100  # items. Longer bounds are left to llguidance.


def arguments_rule(rules: Rules, tool: Tool, notation: Notation = JSON) -> str:
    values = ValueRules(rules, tool.parameters, notation)
    if tool.grammar:
        return values.custom_input(tool)
    if not notation.keywords:
        return values.rule(tool.parameters)
    return values.rule(flat_parameters(rules, tool), outermost=True)


def parameters(schema: Schema) -> dict[str, Any]:
    """An object's members, from all of its parts. One that allows no value is left out."""
    every = dict(schema.get("properties") or {})
    for part in parts(schema, schema):  # a key that several parts declare may be any of theirs
        for key, inner in (part.get("properties") or {}).items():
            every[key] = inner if every.get(key, inner) == inner else {"anyOf": [every[key], inner]}
    every |= {key: True for key in schema.get("required") or [] if key not in every}
    return {key: inner for key, inner in every.items() if inner is not False}


def flat_parameters(rules: Rules, tool: Tool) -> Schema:
    """A tool's parameters as a plain object, for a model that has no way to write any other."""
    schema, found = tool.parameters, parameters(tool.parameters)
    required, others = schema.get("required") or [], schema.get("additionalProperties", True)
    declared = found and set(required) <= set(schema.get("properties") or ())
    typed_others = others not in (True, False, {}) and not declared
    for keyword in (*_WHOLE_OBJECT, *["additionalProperties"] * typed_others):
        if keyword in schema:
            gap = UnenforcedKeyword("#", keyword, "this model writes arguments one by one")
            report_unenforced(tool, gap, rules.warnings)
    closed = bool(found) or (others is False and tool.strict)
    whole = {"type": "object", "properties": found, "required": required}
    return whole | {"additionalProperties": not closed}


def is_text(schema: Schema, *, strict: bool = True) -> bool:
    """Whether `text_rule` can hold a string to this schema. A format alone is only a note."""
    known = _TEXT if strict else {*_TEXT, "format"}
    return schema.get("type") == "string" and schema.keys() <= known


def text_rule(rules: Rules, schema: Schema, without: str) -> str:
    """A string's own characters."""
    terms = [rules.text(without=without)]
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        terms.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if wanted := schema.get("pattern"):
        before, after = ANY * (not wanted.startswith("^")), ANY * (not wanted.endswith("$"))
        terms.append(f"({before} {regex_literal(wanted)} {after})")
    return rules.terminal(" & ".join(terms))


class ValueRules:
    """Rules for the parts of one enforceable schema."""

    def __init__(self, rules: Rules, root: Schema, notation: Notation = JSON) -> None:
        self._rules = rules
        self._root = root
        self._notation = notation
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any]] = []
        self._pad = f"{SPACE}?" if notation.spaced else ""

    def rule(self, schema: Any, *, outermost: bool = False) -> str:
        rule = self._object(schema, "(=)") if outermost else self._rule(schema)
        while self._pending:
            name, target = self._pending.pop()
            self._rules.define(name, self._rule(target))
        return rule

    def custom_input(self, tool: Tool) -> str:
        assert tool.grammar
        rules, marks = self._rules, "(=)" if self._notation.keywords else "{:}"
        if self._notation.quote == GEMMA_QUOTE:
            around, text = rules.literal(GEMMA_QUOTE), rules.constraint(tool.grammar)
        else:
            around, text = quote('"'), rules.constraint(within_json_string(tool.grammar))
        member = f"{self._key('input', marks[1])} {around} {text} {around}"
        return rules.rule(f"{quote(marks[0])} {member} {quote(marks[2])}")

    def _rule(self, given: Any) -> str:
        schema, own = without_annotations(given), self._notation != JSON
        kind = schema.get("type")
        if schema.keys() == {"$ref"} and isinstance(target := resolve(self._root, schema), dict):
            return self._named(target)
        if own and (spelled := self._spelled(schema)):
            return self._rules.rule(spelled)
        if own or any("properties" in inner or "$ref" in inner for inner in walk(schema)):
            if schema.keys() == {"anyOf"} and all(schema["anyOf"]):
                return self._rules.rule(either(map(self._rule, schema["anyOf"])))
            plain = schema.keys() <= _OBJECT and (own or schema.get("properties"))
            if plain and kind in ("object", ["object", "null"]):
                return either([self._object(schema), *['"null"'] * (kind != "object")])
            countable = max(schema.get("minItems", 0), schema.get("maxItems", 0)) <= _MOST_COUNTED
            items = schema.get("items", {} if own else None)
            listed = isinstance(items, dict) and schema.get("maxItems", 2) > 0
            if kind == "array" and schema.keys() <= _ARRAY and countable and listed:
                return self._array(schema)
        return self._json(schema)

    def _json(self, schema: Schema) -> str:
        return self._rules.json(standalone(self._root, schema), "tools")

    def _named(self, target: Schema) -> str:
        if id(target) not in self._names:
            self._names[id(target)] = self._rules.reserve()
            self._pending.append((self._names[id(target)], target))
        return self._names[id(target)]

    @cached_property
    def _anything(self) -> Schema:
        return {"anyOf": [{"type": kind} for kind in _KINDS]}

    def _spelled(self, schema: Schema) -> str | None:
        """The rule for what this notation does not write as JSON does."""
        kind, members = schema.get("type"), string_enum(schema)
        if not schema:
            return self._named(self._anything)
        if members:
            return either(self._word(member) for member in members)
        if schema == {"type": "boolean"}:
            return either([self._word(True), self._word(False)])
        if schema == {"type": "null"}:
            return self._word(None)
        if isinstance(kind, list) and schema.keys() <= _OBJECT | _ARRAY | _TEXT:
            own = {"object": _OBJECT, "array": _ARRAY, "string": _TEXT}
            each = ({k: schema[k] for k in schema if k in own.get(name, ())} for name in kind)
            return either(
                self._rule(s | {"type": name}) for s, name in zip(each, kind, strict=True)
            )
        return self._string(schema) if is_text(schema) else None

    def _string(self, schema: Schema) -> str | None:
        rules, mark = self._rules, self._notation.quote
        if mark == GEMMA_QUOTE:
            return (
                f"{rules.literal(mark)} {rules.text_through(mark, text_rule(rules, schema, mark))}"
            )
        if mark == '"':
            return None
        if len(schema) == 1:  # these models do not always escape a line break
            return either(regex_literal(rf"{q}([^{q}\\]|{ESCAPE})*{q}") for q in "'\"")
        unescaped = rules.terminal(rf"{text_rule(rules, schema, mark)} & /[^\\]*/")
        return either([rules.terminal(f'"\'" {unescaped} "\'"'), self._json(schema)])

    def _word(self, value: object) -> str:
        mark, spellings = self._notation.quote, [json.dumps(value, ensure_ascii=False)]
        if mark == GEMMA_QUOTE and isinstance(value, str) and mark not in value:
            return self._rules.literal(mark + value + mark)
        if mark != '"' and not re.search(r"\\[^\\'nrt]", repr(value)):
            spellings.append(repr(value))
        return either(map(quote, dict.fromkeys(spellings)))

    def _key(self, key: str, colon: str) -> str:
        unquoted = (self._notation.bare_keys or colon == "=") and re.fullmatch(BARE_KEY, key)
        return f"{quote(key) if unquoted else self._word(key)} {self._mark(colon)}"

    def _mark(self, mark: str) -> str:
        if mark == "=":
            return quote(mark)
        return f"{quote(mark)} {self._pad}" if self._pad else quote(f"{mark} ")

    def _object(self, schema: Schema, marks: str = "{:}") -> str:
        rules, (opening, colon, closing) = self._rules, list(marks)
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        declared = dict.fromkeys(required, others) | schema.get("properties", {})
        members = [
            (f"{self._key(key, colon)} {self._rule(inner)}", key in required)
            for key, inner in declared.items()
            if inner is not False
        ]
        extra = None
        if others is not False:
            forms = {_KEY: '"'} | ({r"/'[^'\\]*'/": "'"} if self._notation.quote == "'" else {})
            forms = (
                {regex_literal(BARE_KEY): ""} if self._notation.bare_keys or colon == "=" else forms
            )
            taken = [quote(mark + key + mark) for key in declared for mark in forms.values()]
            key = rules.terminal(either(forms) + (f" & ~{either(taken)}" if taken else ""))
            extra = f"{key} {self._mark(colon)} {self._rule(others)}"
        inside = rules.any_order(members, self._mark(","), extra) if members or extra else ""
        return rules.rule(f"{quote(opening)} {self._pad} {inside} {self._pad} {quote(closing)}")

    def _array(self, schema: Schema) -> str:
        item, fewest = self._rule(schema.get("items", {})), int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
        more = f"({self._mark(',')} {item}){{{max(fewest - 1, 0)},{most}}}" if most != 0 else ""
        items = f"({item} {more}){'' if fewest else '?'}"
        return self._rules.rule(f'"[" {self._pad} {items} {self._pad} "]"')


def string_enum(schema: Schema) -> list[str | None]:
    """The members of an enum of strings. Null may be one of them."""
    members = schema.get("enum", [schema["const"]] if "const" in schema else [])
    kinds = schema.get("type", ["string", "null"])
    allowed = {{"string": str, "null": type(None)}.get(k) for k in ("string", "null") if k in kinds}
    listed = schema.keys() - {"type"} in ({"enum"}, {"const"})
    return members if listed and all(type(member) in allowed for member in members) else []
