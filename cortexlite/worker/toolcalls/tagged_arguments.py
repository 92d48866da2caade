"""Arguments that are written one by one, each between tags: `<parameter=city>Oslo</parameter>`.

A string is written bare, with no quotes, and any other value as JSON. So only the tool's schema
tells "1" from 1.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from cortexlite.ipc.jobs import Tool
from cortexlite.worker.constraints.lark import Rules, either, quote
from cortexlite.worker.constraints.schema import Schema, resolve, without_annotations
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls import pattern
from cortexlite.worker.toolcalls.argument_grammar import (
    ValueRules,
    flat_parameters,
    is_text,
    parameters,
    string_enum,
    text_rule,
)
from cortexlite.worker.toolcalls.notation import PYTHON, as_json, escape, parse_arguments

_ANY_KEY = r'/[^<>"\/\n]{1,64}/'
_MAX_DEPTH = 6  # of nested tags, since a schema may refer to itself


@dataclass(frozen=True)
class TaggedArguments:
    open: str  # a pattern with `$key`, and perhaps `$type`
    close: str  # plain text, but for any `$key`
    # How `$type` is written for each JSON type. The key "" stands for all that are not listed.
    types: dict[str, str] = field(default_factory=dict)
    nested: bool = False  # whether arrays and objects are tags too
    cdata: bool = False  # whether a string may be in a CDATA section

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, self.close

    def rule(self, rules: Rules, tool: Tool) -> str:
        if tool.grammar:
            opening = self._opening_rule(rules, self.open, {"type": "string"}, key="input")
            closing = pattern.text(self.close, key="input")
            return f"{opening} {rules.constraint(tool.grammar)} {rules.literal(closing)}"
        whole = flat_parameters(rules, tool)
        if whole["properties"]:
            return self._members(rules, ValueRules(rules, tool.parameters, PYTHON), tool, whole, 0)
        if not whole["additionalProperties"]:
            return '""'
        # The tool declares no parameters, so any keys will do.
        before, _, after = self.open.partition("$key")
        opening = (
            f"{pattern.grammar(rules, before)} {_ANY_KEY} {self._opening_rule(rules, after, {})}"
        )
        end, keyed, rest = self.close.partition("$key")
        closing_key = _ANY_KEY if keyed else ""
        return f"({opening} {rules.text_through(end)} {closing_key} {rules.literal(rest)})*"

    def read(self, scanner: Scanner, tool: Tool, tail: str) -> Reading[None]:
        """Emit the arguments as JSON, and consume the pattern `tail` that follows them."""
        schemas = parameters(tool.parameters)
        return self._read_members(scanner, tool, schemas, pattern.regex(tail), 0)

    def write(self, arguments: str) -> str:
        return "".join(
            pattern.text(self.open, key=key, type=self.types.get("string", ""))
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + pattern.text(self.close, key=key)
            for key, value in parse_arguments(arguments).items()
        )

    def _members(
        self, rules: Rules, values: ValueRules, tool: Tool, schema: Schema, depth: int
    ) -> str:
        required = schema.get("required") or []
        return rules.any_order(
            [
                (self._member(rules, values, tool, key, inner, depth), key in required)
                for key, inner in schema["properties"].items()
                if inner is not False
            ]
        )

    def _member(
        self, rules: Rules, values: ValueRules, tool: Tool, key: str, given: Any, depth: int
    ) -> str:
        schema = _simplified(tool, given)
        opening = self._opening_rule(rules, self.open, schema, key=key)
        end = pattern.text(self.close, key=key)
        kind = self._nested_kind(schema, depth)
        if kind == "object":
            value = self._members(rules, values, tool, schema, depth + 1)
        elif kind == "array":
            item = rules.rule(self._member(rules, values, tool, "item", schema["items"], depth + 1))
            most = int(schema["maxItems"]) if "maxItems" in schema else ""
            value = f"{item}{{{int(schema.get('minItems', 0))},{most}}}" if most != 0 else ""
        elif not schema or _is_bare(tool, schema):
            return f"{opening} {rules.text_through(end, text_rule(rules, schema, end))}"
        elif members := string_enum(schema):
            spellings = (s for m in members for s in (["null", "None"] if m is None else [m]))
            return f"{opening} {either(rules.literal(text + end) for text in spellings)}"
        else:
            value = values.rule(schema)
        return f"{opening} {value} {rules.literal(end)}"

    def _opening_rule(self, rules: Rules, tag: str, schema: Schema, **values: str) -> str:
        """The rule for `tag`, with the schema's `$type`. Any type will do if it has none."""
        own = self.types.get(kind, self.types.get("")) if (kind := _kind(schema)) else None
        spellings = [own] if own else dict.fromkeys(self.types.values()) or [""]
        return either(pattern.grammar(rules, tag, type=word, **values) for word in spellings)

    def _nested_kind(self, schema: Schema, depth: int) -> str | None:
        """The type of an object or array that is written as nested tags, or None."""
        kind = _kind(schema)
        inner = schema.get("properties" if kind == "object" else "items")
        described = kind in ("object", "array") and inner and isinstance(inner, dict)
        return kind if self.nested and described and depth < _MAX_DEPTH else None

    def _read_members(
        self, scanner: Scanner, tool: Tool, schemas: Schema, end: str, depth: int, item: Any = None
    ) -> Reading[None]:
        """Parse tags up to the regex `end`: an object of `schemas`, or else an array of `item`."""
        opening = pattern.regex(self.open, key=".+?")
        scanner.emit("arguments", "{" if item is None else "[")
        comma = ""
        while key := (yield from scanner.match(f"{end}|{opening}"))["key"]:
            scanner.emit("arguments", f"{comma}{quote(key)}: " if item is None else comma)
            schema = _simplified(tool, schemas.get(key) if item is None else item)
            close = pattern.text(self.close, key=key)
            if kind := self._nested_kind(schema, depth):
                members, closing = schema.get("properties", {}), pattern.regex(close)
                items = schema["items"] if kind == "array" else None
                yield from self._read_members(scanner, tool, members, closing, depth + 1, items)
            else:
                if self.cdata and (yield from scanner.accept("<![CDATA[")):
                    close = f"]]>{close}"
                yield from _read_value(scanner, tool, schema, close)
            comma = ", "
        scanner.emit("arguments", "}" if item is None else "]")


def _kind(schema: Schema) -> str | None:
    """The schema's type, if it has just one."""
    return kind if isinstance(kind := schema.get("type"), str) else None


def _simplified(tool: Tool, given: Any) -> Schema:
    """A schema without its `$ref`, or the `anyOf` that Pydantic writes for an optional value."""
    schema, null = _dereferenced(tool.parameters, given), {"type": "null"}
    if schema.keys() == {"anyOf"} and len(schema["anyOf"]) == 2 and null in schema["anyOf"]:
        first, second = schema["anyOf"]
        other = _dereferenced(tool.parameters, second if first == null else first)
        if members := string_enum(other):
            return {"enum": [*members, None]}
        if _is_bare(tool, other):
            return other | {"type": ["string", "null"]}
    return schema


def _dereferenced(root: Schema, given: Any) -> Schema:
    schema = without_annotations(given)
    target = resolve(root, schema) if len(schema) == 1 else None
    return without_annotations(target) if isinstance(target, dict) else schema


def _is_bare(tool: Tool, schema: Schema) -> bool:
    """Whether the value is a string that is written without quotes.

    A strict tool's string with a `format` is written as JSON, since only `%json` enforces that.
    """
    textual = schema.get("type") in ("string", ["string", "null"])
    return textual and is_text(schema | {"type": "string"}, strict=tool.strict)


def _read_value(scanner: Scanner, tool: Tool, schema: Schema, end: str) -> Reading[None]:
    members, is_bare = string_enum(schema), _is_bare(tool, schema)
    if (is_bare and _kind(schema)) or (members and None not in members):
        # It can only be a string, so it is streamed.
        scanner.emit("arguments", '"')
        yield from scanner.stream_until(lambda text: scanner.emit("arguments", escape(text)), end)
        scanner.emit("arguments", '"')
        return
    text = yield from scanner.read_until(end)
    if text in members or (is_bare and text not in ("null", "None")):
        scanner.emit("arguments", quote(text))
    else:
        scanner.emit("arguments", as_json(text) if schema else _guess_json(text))


def _guess_json(text: str) -> str:
    """A value that has no schema: JSON if it can be read as that, and else a string."""
    try:
        value = json.loads(as_json(text) if text.isalpha() else text)
        # Encoding replaces lone surrogates.
        return (
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
        )
    except (ValueError, RecursionError):
        return quote(text)
