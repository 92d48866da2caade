"""A request's tools, and which of them the model is offered once its history is read."""

import json
from typing import Any, Literal

from msgspec import Struct

from cortexlite.ipc.errors import InvalidInput, did_you_mean
from cortexlite.ipc.jobs import Tool
from cortexlite.protocols.anthropic.client_tools import CLIENT_TOOLS
from cortexlite.protocols.chat_checks import ToolUse, function_tool, hosted_tool_error

_SEARCH_TYPE = "tool_search_tool"
# How the types of the tools that Anthropic's servers run begin.
_HOSTED_TYPES = ("web_search", "web_fetch", "code_execution", "advisor", "mcp_", _SEARCH_TYPE)


class ToolDefinition(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Any = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    max_characters: int | None = None

    @property
    def hosted(self) -> bool:
        """Whether only Anthropic's servers could run it, or only code that runs on them."""
        if self.allowed_callers and "direct" not in self.allowed_callers:
            return True
        return self.input_schema is None and (self.type or "").startswith(_HOSTED_TYPES)

    def to_tool(self, where: str) -> Tool:
        description, schema = self.description, self.input_schema
        if self.type and self.type != "custom" and schema is None:
            if self.type not in CLIENT_TOOLS:
                raise InvalidInput(
                    f"'{where}' has the type {self.type[:50]!r}, whose arguments this server does "
                    "not know. Send it as a custom tool, with an 'input_schema'.",
                    where,
                )
            description, schema = CLIENT_TOOLS[self.type]
        lines = [description] if description else []
        if self.max_characters:
            lines.append(f"A view shows {self.max_characters} characters at most.")
        for example in self.input_examples or []:
            lines.append(f"Example arguments: {json.dumps(example, ensure_ascii=False)}")
        return function_tool(self.name, "\n".join(lines), schema, where, self.strict)


class ChangedTool(Struct):
    """What a `tool_addition` or a `tool_removal` block is about."""

    type: Literal[
        "tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"
    ]
    name: str | None = None
    definition: ToolDefinition | None = None


class ToolSelection(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Toolbox:
    """The tools that a request defines. Its history loads deferred ones, and adds and removes."""

    def __init__(self, declared: list[ToolDefinition]) -> None:
        self._defined: dict[str, Tool] = {}
        self._offered: dict[str, Tool] = {}
        self._hosted: set[str] = set()
        # Nothing here runs the hosted search, so a tool that waited for it would never be loaded.
        defers = not any((tool.type or "").startswith(_SEARCH_TYPE) for tool in declared)
        for index, definition in enumerate(declared):
            if definition.name in self._defined:
                raise InvalidInput(f"Two tools are named '{definition.name}'.", "tools")
            name = self._define(definition, f"tools[{index}]")
            if not (defers and definition.defer_loading):
                self.load(name)

    def load(self, name: str) -> None:
        """Offer a tool from here on, if the request defines it."""
        if name in self._defined:
            self._offered[name] = self._defined[name]

    def add(self, changed: ChangedTool, where: str) -> None:
        if changed.definition:
            self.load(self._define(changed.definition, f"{where}.definition"))
        elif not changed.type.startswith("mcp_"):
            self.load(self._known_name(changed, where))

    def remove(self, changed: ChangedTool, where: str) -> None:
        if not changed.type.startswith("mcp_"):
            self._offered.pop(self._known_name(changed, where), None)

    def choose(self, choice: ToolSelection) -> tuple[list[Tool], ToolUse]:
        """The tools that the model is shown, and how it may use them."""
        if choice.type == "tool":
            name = choice.name or ""
            if name in self._hosted:
                raise hosted_tool_error(name)
            self.load(name)
            use = ToolUse("required", [name], parallel=False)
        else:
            mode = "required" if choice.type == "any" else choice.type
            use = ToolUse(mode, parallel=not choice.disable_parallel_tool_use)
        return list(self._offered.values()), use

    def _define(self, definition: ToolDefinition, where: str) -> str:
        name = definition.name or ""
        if definition.hosted:
            self._hosted.add(name)
        else:
            self._defined[name] = definition.to_tool(where)
        return name

    def _known_name(self, changed: ChangedTool, where: str) -> str:
        name = changed.name or ""
        if name not in self._defined and name not in self._hosted:
            raise InvalidInput(
                f"'{where}' names {name[:200]!r}, which is not in 'tools'."
                + did_you_mean(name, self._defined),
                where,
            )
        return name
