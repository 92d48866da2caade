"""Ollama's tools, whose names may be any text, and whose schemas' keywords match in any case."""

import re
from typing import Any

from msgspec import Struct

from cortexlite.ipc.jobs import Tool
from cortexlite.protocols.chat_checks import NAME_CHARACTERS, NAME_LENGTH, function_tool

# The keywords that Ollama's own types have.
_KEYWORDS = {
    keyword.lower(): keyword
    for keyword in ("type", "properties", "required", "description", "enum", "items", "anyOf")
}


class OllamaFunction(Struct):
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    arguments: Any = None


class OllamaTool(Struct):
    """A tool's definition or a call to it: Ollama gives both the same shape."""

    function: OllamaFunction | None = None
    id: str | None = None


class ToolNames:
    """The name that the model is shown for each tool.

    A space or a quote would break a call's markup, so `_` takes its place. Replies have the
    client's own name.
    """

    def __init__(self, tools: list[OllamaTool]) -> None:
        names = [tool.function.name or "" for tool in tools if tool.function]
        self._given = {name: name for name in names if _writable(name) == name}
        for index, name in enumerate(names):
            if (shown := _writable(name)) != name:
                if shown in self._given:
                    shown = f"{shown[: NAME_LENGTH - 4]}_{index}"
                self._given[shown] = name
        self._shown = {name: shown for shown, name in self._given.items()}

    def shown(self, name: str | None) -> str:
        return self._shown.get(name or "") or _writable(name or "")

    def given(self, shown: str) -> str:
        return self._given[shown]


def offered_tools(tools: list[OllamaTool], names: ToolNames) -> list[Tool]:
    return [
        function_tool(
            names.shown(spec.name), spec.description, _schema(spec.parameters), f"tools[{index}]"
        )
        for index, tool in enumerate(tools)
        if (spec := tool.function)
    ]


def _writable(name: str) -> str:
    return re.sub(f"[^{NAME_CHARACTERS}]", "_", name[:NAME_LENGTH])


def _schema(given: Any) -> Any:
    """A schema with its keywords in their proper case. As in Go, a null one is not there."""
    if not isinstance(given, dict):
        return given
    schema = {
        _KEYWORDS.get(key.lower(), key): value
        for key, value in given.items()
        if value is not None or key.lower() not in _KEYWORDS
    }
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _schema(inner) for name, inner in properties.items()}
    if isinstance(options := schema.get("anyOf"), list):
        schema["anyOf"] = list(map(_schema, options))
    if "items" in schema:
        schema["items"] = _schema(schema["items"])
    return schema
