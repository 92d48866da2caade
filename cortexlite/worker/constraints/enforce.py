"""Makes a JSON Schema one that llguidance can enforce, and says what that cost."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits
from msgspec.structs import replace

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Tool
from cortexlite.worker.constraints.schema import (
    Schema,
    closed,
    map_inner,
    resolve,
    standalone,
    walk,
)

_LIMITS = LLParserLimits(verbose_errors=False)
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CEILINGS = ("const", "enum", "maximum", "exclusiveMaximum")
_LISTS = ("prefixItems", "anyOf", "oneOf", "allOf")
_KINDS: dict[str, type] = {"pattern": str, "required": list, "minLength": int, "maxLength": int}
_KINDS |= {"minItems": int, "maxItems": int}
_KINDS |= dict.fromkeys(_MAPS, dict) | dict.fromkeys(_LISTS, list)
# Of two that clash, the later one goes. A keyword that is not here constrains nothing.
_KEYWORDS = """type $ref enum const properties required additionalProperties patternProperties
prefixItems items anyOf oneOf allOf minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
minLength maxLength pattern format minItems maxItems minProperties maxProperties additionalItems
uniqueItems contains minContains maxContains propertyNames not if then else dependencies
dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties $dynamicRef $recursiveRef
""".split()  # noqa: SIM905

# llguidance's own patterns for these allow values that Python's parsers refuse, such as year 0.
_LEAP = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"(([1-9][0-9]{{3}}|0[1-9][0-9]{{2}}|00[1-9][0-9]|000[1-9])-{_DAY}|{_LEAP}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_CLOCK})"
_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P(#W|(#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS})".replace("#", "[0-9]{1,5}")
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "duration": _DURATION}
_FORMATS |= {
    f"uuid{version}": f"#{{8}}-#{{4}}-{version}#{{3}}-[89ab]#{{3}}-#{{12}}".replace("#", "[0-9a-f]")
    for version in range(1, 9)
}
_NOT_ONLY = re.compile(r"\^\(\?!\^?\[([^]^\\]+)\]\*\$\)")  # as in Pydantic's Decimal: ^(?![-+.]*$)


class UnenforcedKeyword(NamedTuple):
    """A keyword that cannot be enforced."""

    path: str
    keyword: str
    reason: str

    def __str__(self) -> str:
        return f"{self.keyword!r} at {self.path[:200]!r} cannot be enforced: {self.reason[:200]!r}"


def enforceable(schema: Schema, param: str) -> Schema:
    """An output schema, such that the reply both validates and ends."""
    schema, gaps = _prepare(schema, strict=True)
    if gaps:
        raise InvalidInput(f"In the schema of '{param}', {gaps[0]}", param)
    return schema


def enforceable_tool(tool: Tool, warnings: list[str]) -> Tool:
    # Each argument is compiled by itself, so even an optional one must allow some value.
    schema, gaps = _prepare(tool.parameters, strict=tool.strict, in_parts=True)
    for gap in gaps[:10]:
        report_unenforced(tool, gap, warnings)
    return replace(tool, parameters=schema)


def report_unenforced(tool: Tool, gap: UnenforcedKeyword, warnings: list[str]) -> None:
    if tool.strict:
        raise InvalidInput(f"The tool '{tool.name}' is strict, and {gap}", "tools")
    warnings.append(f"In the tool '{tool.name}', {gap}")


def well_formed(schema: Schema) -> Schema:
    """A schema that a template can walk: where a schema or a list belongs, one stands."""
    fixed = dict(schema)
    if "properties" in schema:
        given = schema["properties"] if isinstance(schema["properties"], dict) else {}
        fixed["properties"] = {k: v if isinstance(v, dict) else {} for k, v in given.items()}
    for keyword, kind in (("required", list), ("enum", list), ("description", str)):
        if not isinstance(schema.get(keyword, kind()), kind):
            del fixed[keyword]
    if schema.get("type") == "object":  # Gemma 4's takes an object's other keys for its properties
        fixed = {key: value for key, value in fixed.items() if key not in ("items", "prefixItems")}
    return map_inner(fixed, well_formed)


def _prepare(
    schema: Schema, *, strict: bool, in_parts: bool = False
) -> tuple[Schema, list[UnenforcedKeyword]]:
    schema = _respelled(schema)
    gaps: list[UnenforcedKeyword] = []
    if in_parts or _problem(schema):
        schema = _Pruner(schema, gaps, strict=strict).prune(schema, "#")
    # What is left lies between schemas, such as branches that may overlap.
    for keyword in ("oneOf", "allOf", "required", "$ref", "properties"):
        if (problem := _problem(schema)) and (looser := _without(schema, keyword)) != schema:
            gaps.append(UnenforcedKeyword("#", keyword, problem))
            schema = looser
    if in_parts:
        for part in reversed(list(walk(schema))[1:]):
            if _may_clash(part) and (problem := _problem(standalone(schema, part))):
                gaps.append(UnenforcedKeyword("#", next(iter(part)), problem))
                part.clear()
    if problem := _problem(schema):
        return {"type": "object"}, [*gaps, UnenforcedKeyword("#", "type", problem)]
    tighter = closed(schema)
    return schema if tighter == schema or _problem(tighter) else tighter, gaps


def _may_clash(schema: Schema) -> bool:
    """Whether it can allow no value although each of its keywords, and each schema in it, does."""
    inner = [schema.get("items"), *schema.get("prefixItems", ()), *schema.get("anyOf", ())]
    inner += [*schema.get("properties", {}).values()]
    joined = len(schema) > 1 and not schema.keys().isdisjoint(("$ref", "anyOf", "const", "enum"))
    plain = schema.keys() <= {"type", "const", "enum"}
    return (joined and not plain) or False in inner or "allOf" in schema or "oneOf" in schema


def _respelled(schema: Schema) -> Schema:
    """The same values, or fewer, in terms that llguidance has."""
    schema = map_inner(schema, _respelled)
    pattern, name = schema.get("pattern"), schema.get("format")
    if pattern is None and isinstance(name, str) and name in _FORMATS:
        schema["pattern"] = f"^{_FORMATS[schema.pop('format')]}$"
    elif isinstance(pattern, str) and "allOf" not in schema and (found := _NOT_ONLY.match(pattern)):
        schema["pattern"] = "^" + pattern[found.end() :]
        schema["allOf"] = [{"pattern": f"[^{found[1]}]"}]
    return schema


def _without(schema: Schema, keyword: str) -> Schema:
    schema = map_inner(schema, lambda inner: _without(inner, keyword))
    if (value := schema.pop(keyword, None)) and keyword == "oneOf":
        schema.setdefault("anyOf", value)
    if keyword == "properties":
        schema.pop("additionalProperties", None)
    return schema


class _Pruner:
    """Tries each schema by itself, with those inside it left open, and drops what fails."""

    def __init__(self, root: Schema, gaps: list[UnenforcedKeyword], *, strict: bool) -> None:
        self._root = root
        self._gaps = gaps
        self._strict = strict

    def prune(self, schema: Any, path: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._gaps.append(UnenforcedKeyword(*path.rpartition("/")[::2], "it is not a schema"))
            return {}
        kept = self._enforceable_part(schema, path)
        kept |= {key: schema[key] for key in _MAPS[2:] if isinstance(schema.get(key), dict)}
        for key, value in kept.items():
            at = f"{path}/{key}"
            if key in _MAPS:
                kept[key] = {name: self.prune(v, f"{at}/{name}") for name, v in value.items()}
            elif key in (*_LISTS, "items") and isinstance(value, list):
                kept[key] = self._prune_each(value, at, narrow=self._strict and key == "anyOf")
            elif key in ("items", "additionalProperties"):
                kept[key] = self.prune(value, at)
        return kept

    def _enforceable_part(self, schema: Schema, path: str) -> Schema:
        given = {key: schema[key] for key in _KEYWORDS if key in schema}
        if not self._own_problem(given):
            return given
        kept: Schema = {}
        for key, value in given.items():
            if problem := self._own_problem(kept | {key: value}):
                self._gaps.append(UnenforcedKeyword(path, key, problem))
            else:
                kept[key] = value
        if "properties" in given.keys() - kept.keys():
            kept.pop("additionalProperties", None)
        return kept

    def _prune_each(self, schemas: list[Any], path: str, *, narrow: bool) -> list[Any]:
        """With `narrow`, branches with gaps are left out if any has none. Replies stay valid."""
        before, pruned, whole = len(self._gaps), [], []
        for index, schema in enumerate(schemas):
            known = len(self._gaps)
            pruned.append(self.prune(schema, f"{path}/{index}"))
            whole += pruned[-1:] * (len(self._gaps) == known)
        if narrow and any(branch != {"type": "null"} for branch in whole):
            del self._gaps[before:]
            return whole
        return pruned

    def _own_problem(self, schema: Schema) -> str:
        if "$ref" in schema and resolve(self._root, schema) is None:
            return f"{schema['$ref']} is not in this schema"
        for key, value in schema.items():  # llguidance reads only those of the schema's own type
            if key in _KINDS and not isinstance(value, _KINDS[key]):
                return f"{key} has a value of the wrong kind"
        shallow = {key: value for key, value in schema.items() if key != "$ref"}
        for key, value in schema.items():
            if key in _MAPS and isinstance(value, dict):
                shallow[key] = dict.fromkeys(value, True)
            elif key in (*_LISTS, "items") and isinstance(value, list):
                shallow[key] = [True] * (1 if key.endswith("Of") and value else len(value))
            elif key in ("items", "additionalProperties"):
                shallow[key] = True
        return _problem(shallow)


def _problem(schema: Schema) -> str:
    if max(map(_optional_count, walk(schema))) > limits.OPTIONAL_PROPERTIES:
        return f"an object has more than {limits.OPTIONAL_PROPERTIES} optional properties"
    if any(_too_low([part.get(key) for key in _CEILINGS]) for part in walk(schema)):
        return "a number is too far below zero"
    text = json.dumps(schema)
    # An agent sends the same tools with every request.
    return (_compile if len(text) < 2**14 else _compile.__wrapped__)(text)


@lru_cache(maxsize=2048)
def _compile(text: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(text)
    except ValueError as error:
        return str(error)
    return " ".join(LLMatcher.validate_grammar(grammar, limits=_LIMITS).split())[:400]


def _too_low(value: Any) -> bool:
    """llguidance overflows its stack where an integer must be at most the least one of 64 bits."""
    if isinstance(value, dict | list):
        return any(map(_too_low, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and value <= 1024 - 2**63


def _optional_count(schema: Schema) -> int:
    properties, required = schema.get("properties"), schema.get("required")
    needed = set(map(str, required)) if isinstance(required, list) else set()
    return len(properties.keys() - needed) if isinstance(properties, dict) else 0
