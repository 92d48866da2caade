"""Reduces a JSON Schema to what llguidance can enforce, and reports each keyword that is lost."""

import json
import re
from functools import lru_cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Tool
from cortexlite.worker.constraints.schema import (
    DEFINITIONS,
    Schema,
    closed,
    map_inner,
    resolve,
    standalone,
    walk,
)
from cortexlite.worker.llama.stack import with_stack_for

_MAPS = ("properties", "patternProperties", *DEFINITIONS)  # keywords that hold schemas by name
_LISTS = ("prefixItems", "anyOf", "oneOf", "allOf")  # keywords that hold a list of schemas
_UPPER_BOUNDS = ("const", "enum", "maximum", "exclusiveMaximum")
_VALUE_TYPES: dict[str, type] = {
    "pattern": str,
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("required", *_LISTS), list),
    **dict.fromkeys(_MAPS, dict),
}
# When two of these conflict, the later one is dropped. Any other keyword constrains nothing.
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
_UUID = "#{8}-#{4}-V#{3}-[89ab]#{3}-#{12}".replace("#", "[0-9a-f]")  # V is the version
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    **{f"uuid{version}": _UUID.replace("V", version) for version in "12345678"},
}
# llguidance has no look-ahead. This finds the one that starts Pydantic's Decimal: ^(?![-+.]*$)
_LOOKAHEAD = re.compile(r"\^\(\?!\^?\[([^]^\\]+)\]\*\$\)")


class UnenforcedKeyword(NamedTuple):
    path: str
    keyword: str
    reason: str

    def __str__(self) -> str:
        return f"{self.keyword!r} at {self.path[:200]!r} cannot be enforced: {self.reason[:200]!r}"


def enforceable(schema: Schema, param: str) -> Schema:
    """An output schema as llguidance can enforce it. Refused if a keyword would be lost."""
    schema, lost = _reduce(schema, strict=True)
    if lost:
        raise InvalidInput(f"In the schema of '{param}', {lost[0]}", param)
    return schema


def enforceable_tool(tool: Tool, warnings: list[str]) -> Tool:
    """The tool with a schema that llguidance can enforce."""
    # Each argument is compiled by itself, so even an optional one must allow some value.
    schema, lost = _reduce(tool.parameters, strict=tool.strict, each_part=True)
    report_unenforced(tool, lost[:10], warnings)
    return replace(tool, parameters=schema)


def report_unenforced(tool: Tool, lost: list[UnenforcedKeyword], warnings: list[str]) -> None:
    """Refuse the request if the tool is strict, and otherwise warn."""
    if lost and tool.strict:
        raise InvalidInput(f"The tool '{tool.name}' is strict, and {lost[0]}", "tools")
    warnings.extend(f"In the tool '{tool.name}', {keyword}" for keyword in lost)


def well_formed(schema: Schema) -> Schema:
    """A schema that a chat template can walk: values of the wrong type are dropped or emptied."""
    fixed = dict(schema)
    if "properties" in schema:
        given = schema["properties"] if isinstance(schema["properties"], dict) else {}
        fixed["properties"] = {k: v if isinstance(v, dict) else {} for k, v in given.items()}
    for keyword, kind in (("required", list), ("enum", list), ("description", str)):
        if not isinstance(schema.get(keyword, kind()), kind):
            del fixed[keyword]
    # Gemma 4's template mistakes these keywords of an object for its properties.
    if schema.get("type") == "object":
        fixed = {key: value for key, value in fixed.items() if key not in ("items", "prefixItems")}
    return map_inner(fixed, well_formed)


def _reduce(
    schema: Schema, *, strict: bool, each_part: bool = False
) -> tuple[Schema, list[UnenforcedKeyword]]:
    """The enforceable schema, with its objects closed if possible, and the keywords it lost.

    With `each_part`, every schema inside it must also compile by itself.
    """
    schema = _with_plain_patterns(schema)
    lost: list[UnenforcedKeyword] = []
    if each_part or _problem(schema):
        schema = _Pruner(schema, lost, strict=strict).prune(schema, "#")
    # Any remaining problem involves several schemas, such as `oneOf` branches that may overlap.
    for keyword in ("oneOf", "allOf", "required", "$ref", "properties"):
        if (problem := _problem(schema)) and (looser := _without(schema, keyword)) != schema:
            lost.append(UnenforcedKeyword("#", keyword, problem))
            schema = looser
    if each_part:
        for part in reversed(list(walk(schema))[1:]):
            if _may_allow_nothing(part) and (problem := _problem(standalone(schema, part))):
                lost.append(UnenforcedKeyword("#", next(iter(part)), problem))
                part.clear()
    if problem := _problem(schema):
        return {"type": "object"}, [*lost, UnenforcedKeyword("#", "type", problem)]
    tighter = closed(schema)
    return schema if tighter == schema or _problem(tighter) else tighter, lost


def _may_allow_nothing(schema: Schema) -> bool:
    """Whether its keywords and inner schemas, each satisfiable alone, may contradict each other."""
    inner = [
        schema.get("items"),
        *schema.get("prefixItems", ()),
        *schema.get("anyOf", ()),
        *schema.get("properties", {}).values(),
    ]
    joined = len(schema) > 1 and not schema.keys().isdisjoint(("$ref", "anyOf", "const", "enum"))
    plain = schema.keys() <= {"type", "const", "enum"}
    return (joined and not plain) or False in inner or "allOf" in schema or "oneOf" in schema


def _with_plain_patterns(schema: Schema) -> Schema:
    """The schema with formats and look-aheads as plain regexes. It allows no new values."""
    schema = map_inner(schema, _with_plain_patterns)
    pattern, name = schema.get("pattern"), schema.get("format")
    if pattern is None and isinstance(name, str) and name in _FORMATS:
        schema["pattern"] = f"^{_FORMATS[schema.pop('format')]}$"
    elif (
        isinstance(pattern, str) and "allOf" not in schema and (found := _LOOKAHEAD.match(pattern))
    ):
        schema["pattern"] = "^" + pattern[found.end() :]
        schema["allOf"] = [{"pattern": f"[^{found[1]}]"}]
    return schema


def _without(schema: Schema, keyword: str) -> Schema:
    """The schema without a keyword at any depth. A `oneOf` is loosened to an `anyOf`."""
    schema = map_inner(schema, lambda inner: _without(inner, keyword))
    if (value := schema.pop(keyword, None)) and keyword == "oneOf":
        schema.setdefault("anyOf", value)
    if keyword == "properties":
        schema.pop("additionalProperties", None)
    return schema


class _Pruner:
    """Compiles each schema without those inside it, and drops the keywords that fail."""

    def __init__(self, root: Schema, lost: list[UnenforcedKeyword], *, strict: bool) -> None:
        self._root = root
        self._lost = lost
        self._strict = strict

    def prune(self, schema: Any, path: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._lost.append(UnenforcedKeyword(*path.rpartition("/")[::2], "it is not a schema"))
            return {}
        kept = self._enforceable_part(schema, path)
        kept |= {key: schema[key] for key in DEFINITIONS if isinstance(schema.get(key), dict)}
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
                self._lost.append(UnenforcedKeyword(path, key, problem))
            else:
                kept[key] = value
        if "properties" in given.keys() - kept.keys():
            kept.pop("additionalProperties", None)
        return kept

    def _prune_each(self, schemas: list[Any], path: str, *, narrow: bool) -> list[Any]:
        """With `narrow`, keep only the branches that lose no keyword, if there are any.

        Fewer replies are then possible, but each is valid.
        """
        before, pruned, intact = len(self._lost), [], []
        for index, schema in enumerate(schemas):
            known = len(self._lost)
            pruned.append(self.prune(schema, f"{path}/{index}"))
            if len(self._lost) == known:
                intact.append(pruned[-1])
        if narrow and any(branch != {"type": "null"} for branch in intact):
            del self._lost[before:]
            return intact
        return pruned

    def _own_problem(self, schema: Schema) -> str | None:
        """`_problem`, with every schema inside this one replaced by `True`."""
        if "$ref" in schema and resolve(self._root, schema) is None:
            return f"{schema['$ref']} is not in this schema"
        shallow = {key: value for key, value in schema.items() if key != "$ref"}
        for key, value in schema.items():
            # llguidance checks only the keywords that apply to the schema's type. We read them all.
            if key in _VALUE_TYPES and not isinstance(value, _VALUE_TYPES[key]):
                return f"{key} has a value of the wrong kind"
            if key in _MAPS:
                shallow[key] = dict.fromkeys(value, True)
            elif key in (*_LISTS, "items") and isinstance(value, list):
                shallow[key] = [True] * (1 if key.endswith("Of") and value else len(value))
            elif key in ("items", "additionalProperties"):
                shallow[key] = True
        return _problem(shallow)


def _problem(schema: Schema) -> str | None:
    """Why llguidance cannot enforce the schema, or None if it can."""
    if max(map(_optional_count, walk(schema))) > limits.OPTIONAL_PROPERTIES:
        return f"an object has more than {limits.OPTIONAL_PROPERTIES} optional properties"
    if any(_too_low([part.get(key) for key in _UPPER_BOUNDS]) for part in walk(schema)):
        return "a number is too far below zero"
    text = json.dumps(schema)
    # An agent sends the same tools with every request, so all but large schemas are cached.
    if len(text) < 2**14:
        return _compile_error(text)
    return with_stack_for(len(text), partial(_compile_error.__wrapped__, text))


@lru_cache(maxsize=2048)
def _compile_error(text: str) -> str | None:
    from llguidance import LLMatcher, LLParserLimits

    try:
        grammar = LLMatcher.grammar_from_json_schema(text)
    except ValueError as error:
        return str(error)
    error_text = LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))
    return " ".join(error_text.split())[:400] or None


def _too_low(value: Any) -> bool:
    """llguidance overflows its stack on an integer whose upper bound is near -2**63."""
    if isinstance(value, dict | list):
        return any(map(_too_low, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and value <= 1024 - 2**63


def _optional_count(schema: Schema) -> int:
    properties, required = schema.get("properties"), schema.get("required")
    needed = set(map(str, required)) if isinstance(required, list) else set()
    return len(properties.keys() - needed) if isinstance(properties, dict) else 0
