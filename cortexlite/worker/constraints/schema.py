"""Walks, copies and closes JSON Schemas."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$comment",
    "$schema",
    *DEFINITIONS,
}
_BRANCHES = ("anyOf", "oneOf", "allOf")
# An object with one of these may need keys that its `properties` do not list.
_KEEPS_OPEN = frozenset({"additionalProperties", "$ref", "minProperties", *_BRANCHES})


def without_annotations(schema: Any) -> Schema:
    """A schema without the keywords that only describe it."""
    if not isinstance(schema, dict):
        return {}
    return {k: v for k, v in schema.items() if k not in _ANNOTATIONS and not k.startswith("x-")}


def resolve(root: Schema, schema: Any) -> Any:
    """What a schema's `$ref` points to in `root`, or None."""
    pointer = schema.get("$ref") if isinstance(schema, dict) else None
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(pointer).split("/")[1:]:
        members = {str(i): v for i, v in enumerate(target)} if isinstance(target, list) else target
        key = step.replace("~1", "/").replace("~0", "~")
        target = members.get(key) if isinstance(members, dict) else None
    return target


def standalone(root: Schema, part: Schema) -> Schema:
    """One part of `root` as a whole schema, with copies of just the definitions that it uses."""
    names: dict[int, str] = {}
    targets: list[Any] = []

    def copy(schema: Schema) -> Schema:
        copied = map_inner({k: v for k, v in schema.items() if k not in DEFINITIONS}, copy)
        if (target := resolve(root, schema)) is not None:
            if id(target) not in names:
                names[id(target)] = f"d{len(targets)}"
                targets.append(target)
            copied["$ref"] = f"#/$defs/{names[id(target)]}"
        return copied

    whole = copy(part)
    # Copying a target can add more of them, which this loop then reaches.
    return whole | {"$defs": {names[id(t)]: copy(t) if isinstance(t, dict) else t for t in targets}}


def map_inner(schema: Schema, change: Callable[[Schema], object]) -> Schema:
    """A copy, with each schema directly inside it changed."""

    def inner(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    copied = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "patternProperties", *DEFINITIONS) and isinstance(value, dict):
            copied[key] = {name: inner(each) for name, each in value.items()}
        elif key in ("prefixItems", "items", *_BRANCHES) and isinstance(value, list):
            copied[key] = [inner(each) for each in value]
        elif key in ("items", "additionalProperties"):
            copied[key] = inner(value)
    return copied


def walk(schema: Schema) -> Iterator[Schema]:
    """The schema and every schema inside it, each before those that it contains."""
    found = [schema]
    while found:
        yield (current := found.pop())
        map_inner(current, found.append)


def parts(root: Schema, schema: Schema) -> list[Schema]:
    """The other schemas that describe the same value: the `$ref`'s target, and each branch."""
    lists = (schema[key] for key in _BRANCHES if isinstance(schema.get(key), list))
    found = [resolve(root, schema), *(part for each in lists for part in each)]
    return [part for part in found if isinstance(part, dict)]


def _partial_objects(root: Schema) -> set[int]:
    """The ids of schemas that describe part of an object. Closing one would ban the other keys."""
    pending = [
        part
        for schema in walk(root)
        if "properties" in schema or (isinstance(both := schema.get("allOf"), list) and both[1:])
        for part in parts(root, schema)
    ]
    partial: set[int] = set()
    while pending:
        if id(part := pending.pop()) not in partial:
            partial.add(id(part))
            pending += parts(root, part)
    return partial


def closed(root: Schema) -> Schema:
    """The schema with its objects closed to keys that they do not declare."""
    return _close(root, _partial_objects(root), root=True)


def _close(schema: Schema, partial: set[int], *, root: bool = False) -> Schema:
    copied = map_inner(schema, lambda inner: _close(inner, partial))
    properties, required = copied.get("properties"), schema.get("required", [])
    # Clients write an inner object with no properties to mean any object.
    closable = (properties or root) and id(schema) not in partial and _KEEPS_OPEN.isdisjoint(schema)
    if closable and isinstance(properties, dict) and isinstance(required, list):
        properties |= {str(name): {} for name in required if str(name) not in properties}
        copied["additionalProperties"] = False
    return copied
