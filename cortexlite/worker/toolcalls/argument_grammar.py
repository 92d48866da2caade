"""A tool's JSON Schema to grammar rules for its arguments.

llguidance's `%json` holds an object's keys to the schema's order. A model that starts with a later
key would lose the optional ones before it. So objects, and whatever contains one, get rules of our
own, as do values that a notation writes differently from JSON. The rest is left to `%json`.
"""

import json
import re
from typing import Any

from cortexlite.ipc.jobs import Constraint, Tool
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

# For each type, the keywords that our own rules enforce.
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_TEXT = {"type", "minLength", "maxLength", "pattern"}
# These constrain an object as a whole, so a list of separate arguments cannot be held to them.
_WHOLE_OBJECT = """$ref allOf anyOf oneOf enum const minProperties maxProperties patternProperties
""".split()  # noqa: SIM905
_ANY_VALUE = {
    "anyOf": [{"type": kind} for kind in ("object", "array", "string", "number", "boolean", "null")]
}
# What opens an object, what follows each key, and what closes it.
_OBJECT_MARKS = ("{", ":", "}")
_KEYWORD_MARKS = ("(", "=", ")")
_MAX_ITEMS = 100  # an array with larger bounds is left to `%json`


def arguments_rule(rules: Rules, tool: Tool, notation: Notation = JSON) -> str:
    """The rule for a tool's arguments as one value."""
    values = ValueRules(rules, tool.parameters, notation)
    if tool.grammar:
        return values.custom_input(tool.grammar)
    if not notation.keywords:
        return values.rule(tool.parameters)
    return values.rule(flat_parameters(rules, tool), as_keywords=True)


def parameters(schema: Schema) -> dict[str, Any]:
    """An object's properties, including those of its `$ref` and branches, less any `False` one."""
    every = dict(schema.get("properties") or {})
    for part in parts(schema, schema):  # a key that several parts declare may be any of theirs
        for key, inner in (part.get("properties") or {}).items():
            every[key] = inner if every.get(key, inner) == inner else {"anyOf": [every[key], inner]}
    every |= {key: True for key in schema.get("required") or [] if key not in every}
    return {key: inner for key, inner in every.items() if inner is not False}


def flat_parameters(rules: Rules, tool: Tool) -> Schema:
    """A tool's schema as plain properties, for a model that writes its arguments one by one.

    Each keyword that this loses is reported.
    """
    schema, found = tool.parameters, parameters(tool.parameters)
    required, others = schema.get("required") or [], schema.get("additionalProperties", True)
    declared = found and set(required) <= set(schema.get("properties") or ())
    lost = [keyword for keyword in _WHOLE_OBJECT if keyword in schema]
    if others not in (True, False, {}) and not declared:
        lost.append("additionalProperties")
    reason = "this model writes arguments one by one"
    report_unenforced(tool, [UnenforcedKeyword("#", key, reason) for key in lost], rules.warnings)
    closed = bool(found) or (others is False and tool.strict)
    return {
        "type": "object",
        "properties": found,
        "required": required,
        "additionalProperties": not closed,
    }


def is_text(schema: Schema, *, strict: bool = True) -> bool:
    """Whether `text_rule` can enforce this schema. Unless `strict`, its `format` is ignored."""
    known = _TEXT if strict else {*_TEXT, "format"}
    return schema.get("type") == "string" and schema.keys() <= known


def text_rule(rules: Rules, schema: Schema, without: str) -> str:
    """A string's characters, with no quotes or escapes. They never spell `without`."""
    terms = [rules.text(without=without)]
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        terms.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if wanted := schema.get("pattern"):
        # JSON Schema's patterns match anywhere, unless they are anchored.
        before = "" if wanted.startswith("^") else ANY
        after = "" if wanted.endswith("$") else ANY
        terms.append(f"({before} {regex_literal(wanted)} {after})")
    return rules.terminal(" & ".join(terms))


class ValueRules:
    """Writes the rules for values of the schemas inside `root`, which must be enforceable."""

    def __init__(self, rules: Rules, root: Schema, notation: Notation = JSON) -> None:
        self._rules = rules
        self._root = root
        self._notation = notation
        self._names: dict[int, str] = {}  # of the rules for `$ref` targets, by the target's id
        self._pending: list[tuple[str, Any]] = []  # targets that are named, and not yet defined
        self._pad = f"{SPACE}?" if notation.spaced else ""

    def rule(self, schema: Any, *, as_keywords: bool = False) -> str:
        rule = self._object(schema, _KEYWORD_MARKS) if as_keywords else self._rule(schema)
        while self._pending:
            name, target = self._pending.pop()
            self._rules.define(name, self._rule(target))
        return rule

    def custom_input(self, grammar: Constraint) -> str:
        """The arguments of a custom tool: one string, `input`, that follows the tool's grammar."""
        rules = self._rules
        opening, colon, closing = _KEYWORD_MARKS if self._notation.keywords else _OBJECT_MARKS
        if self._notation.quote == GEMMA_QUOTE:
            around, text = rules.literal(GEMMA_QUOTE), rules.constraint(grammar)
        else:
            around, text = quote('"'), rules.constraint(within_json_string(grammar))
        member = f"{self._key('input', colon)} {around} {text} {around}"
        return rules.rule(f"{quote(opening)} {member} {quote(closing)}")

    def _rule(self, given: Any) -> str:
        schema, is_json = without_annotations(given), self._notation == JSON
        kind = schema.get("type")
        if schema.keys() == {"$ref"} and isinstance(target := resolve(self._root, schema), dict):
            return self._named(target)
        if not is_json and (rule := self._unlike_json(schema)):
            return self._rules.rule(rule)
        if is_json and not any("properties" in inner or "$ref" in inner for inner in walk(schema)):
            return self._json(schema)  # it holds no keys whose order could matter
        if schema.keys() == {"anyOf"} and all(schema["anyOf"]):
            return self._rules.rule(either(map(self._rule, schema["anyOf"])))
        plain = schema.keys() <= _OBJECT and (schema.get("properties") or not is_json)
        if plain and kind in ("object", ["object", "null"]):
            rule = self._object(schema)
            return either([rule] if kind == "object" else [rule, '"null"'])
        countable = max(schema.get("minItems", 0), schema.get("maxItems", 0)) <= _MAX_ITEMS
        items = schema.get("items", None if is_json else {})
        has_items = isinstance(items, dict) and schema.get("maxItems", 1) > 0
        if kind == "array" and schema.keys() <= _ARRAY and countable and has_items:
            return self._array(schema)
        return self._json(schema)

    def _json(self, schema: Schema) -> str:
        return self._rules.json(standalone(self._root, schema), "tools")

    def _named(self, target: Schema) -> str:
        """The name of a `$ref` target's rule. That is defined later, as it may refer to itself."""
        if id(target) not in self._names:
            self._names[id(target)] = self._rules.reserve()
            self._pending.append((self._names[id(target)], target))
        return self._names[id(target)]

    def _unlike_json(self, schema: Schema) -> str | None:
        """The rule for a value that this notation writes differently from JSON, or None."""
        kind, members = schema.get("type"), string_enum(schema)
        if not schema:
            return self._named(_ANY_VALUE)
        if members:
            return either(map(self._constant, members))
        if schema == {"type": "boolean"}:
            return either([self._constant(True), self._constant(False)])
        if schema == {"type": "null"}:
            return self._constant(None)
        if isinstance(kind, list) and schema.keys() <= _OBJECT | _ARRAY | _TEXT:
            keywords = {"object": _OBJECT, "array": _ARRAY, "string": _TEXT}
            branches = (
                {key: schema[key] for key in schema if key in keywords.get(name, ())}
                | {"type": name}
                for name in kind
            )
            return either(map(self._rule, branches))
        return self._string(schema) if is_text(schema) else None

    def _string(self, schema: Schema) -> str | None:
        rules, mark = self._rules, self._notation.quote
        if mark == GEMMA_QUOTE:
            return (
                f"{rules.literal(mark)} {rules.text_through(mark, text_rule(rules, schema, mark))}"
            )
        if mark == '"':
            return None
        if len(schema) == 1:  # any string. Models that write Python may leave a line break raw.
            return either(regex_literal(rf"{q}([^{q}\\]|{ESCAPE})*{q}") for q in "'\"")
        unescaped = rules.terminal(rf"{text_rule(rules, schema, mark)} & /[^\\]*/")
        return either([rules.terminal(f'"\'" {unescaped} "\'"'), self._json(schema)])

    def _constant(self, value: object) -> str:
        mark, spellings = self._notation.quote, [json.dumps(value, ensure_ascii=False)]
        if mark == GEMMA_QUOTE and isinstance(value, str) and mark not in value:
            return self._rules.literal(mark + value + mark)
        # Python's spelling is allowed too, if it has only escapes that the parser reads.
        if mark != '"' and not re.search(r"\\[^\\'nrt]", repr(value)):
            spellings.append(repr(value))
        return either(map(quote, dict.fromkeys(spellings)))

    def _key(self, key: str, colon: str) -> str:
        unquoted = (self._notation.bare_keys or colon == "=") and re.fullmatch(BARE_KEY, key)
        return f"{quote(key) if unquoted else self._constant(key)} {self._separator(colon)}"

    def _separator(self, mark: str) -> str:
        if mark == "=":
            return quote(mark)
        return f"{quote(mark)} {self._pad}" if self._pad else quote(f"{mark} ")

    def _object(self, schema: Schema, marks: tuple[str, str, str] = _OBJECT_MARKS) -> str:
        rules, (opening, colon, closing) = self._rules, marks
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        declared = dict.fromkeys(required, others) | schema.get("properties", {})
        members = [
            (f"{self._key(key, colon)} {self._rule(inner)}", key in required)
            for key, inner in declared.items()
            if inner is not False
        ]
        extra = None
        if others is not False:
            key = self._other_key(list(declared), colon)
            extra = f"{key} {self._separator(colon)} {self._rule(others)}"
        inside = rules.any_order(members, self._separator(","), extra) if members or extra else ""
        return rules.rule(f"{quote(opening)} {self._pad} {inside} {self._pad} {quote(closing)}")

    def _other_key(self, declared: list[str], colon: str) -> str:
        """A terminal for any key but the declared ones."""
        by_quote = {'"': r'/"[^"\\\x00-\x1f]*"/'}
        if self._notation.bare_keys or colon == "=":
            by_quote = {"": regex_literal(BARE_KEY)}
        elif self._notation.quote == "'":
            by_quote["'"] = r"/'[^'\\]*'/"
        taken = [quote(mark + key + mark) for key in declared for mark in by_quote]
        return self._rules.terminal(
            either(by_quote.values()) + (f" & ~{either(taken)}" if taken else "")
        )

    def _array(self, schema: Schema) -> str:
        item, fewest = self._rule(schema.get("items", {})), int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
        more = (
            f"({self._separator(',')} {item}){{{max(fewest - 1, 0)},{most}}}" if most != 0 else ""
        )
        items = f"({item} {more}){'' if fewest else '?'}"
        return self._rules.rule(f'"[" {self._pad} {items} {self._pad} "]"')


def string_enum(schema: Schema) -> list[str | None]:
    """The members of an enum of strings, which may include null. Empty for any other schema."""
    members = schema.get("enum", [schema["const"]] if "const" in schema else [])
    kinds = schema.get("type", ["string", "null"])
    allowed = {cls for name, cls in (("string", str), ("null", type(None))) if name in kinds}
    is_enum = schema.keys() - {"type"} in ({"enum"}, {"const"})
    return members if is_enum and all(type(member) in allowed for member in members) else []
