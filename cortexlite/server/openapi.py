"""The OpenAPI description, built from the same types that check requests."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from cortexlite import __version__
from cortexlite.protocols.decoding import REFUSED
from cortexlite.server.routes import ROUTES
from cortexlite.server.routes.table import Route

_STRING = {"type": "string"}
_SECURITY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@cache
def describe_api() -> dict[str, Any]:
    kinds = [kind for r in ROUTES for kind in (r.dialect.error_type, r.body, r.reply) if kind]
    schemas, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    content_of = {
        kind: {"application/json": {"schema": schema}}
        for kind, schema in zip(kinds, schemas, strict=True)
    }
    notes, examples = _read("reference.toml"), _read("examples.toml")
    for component in components.values():
        component.pop("description", None)  # docstrings are for maintainers
    for name, refused in notes["refused"].items():
        for field in refused:
            components[name]["properties"][field] = {"description": REFUSED}
    # Ollama's requests nest their sampling fields in Options.
    for name in {route.body.__name__ for route in ROUTES if route.body} | {"Options"}:
        _explain(components[name], notes["fields"] | notes["types"].get(name, {}))
    for route in reversed(ROUTES):  # where routes share a type, the first one's model is kept
        if route.path in examples:
            model = examples[route.path][0]["body"].get("model")
            fields = components[route.body.__name__]["properties"]
            for name in fields.keys() & {"model", "name"}:
                fields[name]["examples"] = [model]
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        operation = _operation(route, content_of, notes["streams"].get(route.path))
        if route.path in examples:
            body = operation["requestBody"]["content"]["application/json"]
            operation["requestBody"]["content"] = {
                "application/json": body | {"examples": _examples(examples[route.path])}
            }
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "cortexlite", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SECURITY_SCHEMES},
        "security": [{"key": []}, {"header": []}, {}],  # {} is for a server without a key
    }


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((files("cortexlite.server") / name).read_text("utf-8"))


def _examples(given: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        f"example-{number}": {
            "summary": example["summary"],
            "value": example["body"],
            "x-capability": example.get("capability"),
        }
        for number, example in enumerate(given, 1)
    }


def _operation(route: Route, content_of: dict[Any, Any], events: str | None) -> dict[str, Any]:
    """Describe one route. `events` describes its stream, if it has one."""
    reply = dict(content_of.get(route.reply, {"text/plain": {}}))
    if events:
        reply[route.dialect.media_type] = {"x-events": events}
    parameters: list[object] = [
        {"name": name, "in": "query", "schema": _STRING} for name in route.query
    ]
    if "{id}" in route.path:
        parameters.append({"name": "id", "in": "path", "required": True, "schema": _STRING})
    operation: dict[str, Any] = {
        "summary": route.handler.__doc__,
        "parameters": parameters,
        "responses": {
            "200": {"description": "The reply", "content": reply},
            "default": {"description": "An error", "content": content_of[route.dialect.error_type]},
        },
    }
    if route.body is not None:
        content = content_of[route.body]
        if route.form:
            content = {"multipart/form-data": content["application/json"]}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _explain(request: dict[str, Any], notes: dict[str, list[Any]]) -> None:
    """Give each field its meaning, and put the fields in the order of the notes."""
    fields = request["properties"]
    known = [
        name for name in notes if name in fields and fields[name].get("description") != REFUSED
    ]
    for name in known:
        meaning, default, example = notes[name]
        fields[name] |= {"description": meaning, "x-default": default, "examples": [example]}
    request["properties"] = {name: fields[name] for name in (*known, *fields)}
