"""OpenAI's tools and tool choices. The model sees every kind of tool as a plain function."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.jobs import Chat, Constraint, Message, Tool
from cortexlite.protocols.chat_checks import ToolUse, function_tool, hosted_tool_error, make_chat

_CLIENT_TOOL_TYPES = (None, "function", "custom")
# A custom tool takes free text, which the model writes as a function's one argument, `input`.
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
_ARGUMENTS_PREFIX = '{"input": "'
# The body of a JSON string, up to its closing quote or an unfinished escape or surrogate pair.
_WHOLE_CHARACTERS = re.compile(r'(?i)(?:[^"\\]+|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+')


class Grammar(Struct, omit_defaults=True):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InputFormat(Grammar, omit_defaults=True):
    """Chat nests the grammar under `grammar`. Responses has it at the top."""

    type: str | None = None
    grammar: Grammar | None = None


class Function(Struct):
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    format: InputFormat | None = None


class ToolSpec(Function):
    """Chat nests a tool under its type's name. Responses has it at the top."""

    type: str | None = None
    function: Function | None = None
    custom: Function | None = None
    tools: "list[ToolSpec] | None" = None
    namespace: str | None = None

    @property
    def definition(self) -> Function:
        return self.function or self.custom or self


class AllowedTools(Struct):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolSpec] | None = None


class ChosenTool(ToolSpec):
    mode: Literal["auto", "required"] | None = None
    allowed_tools: AllowedTools | None = None


Tools = Annotated[list[ToolSpec], Meta(max_length=limits.TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | ChosenTool | None


class OfferedTool(NamedTuple):
    tool: Tool
    name: str  # as the client knows it. `tool.name` includes the namespace.
    namespace: str | None
    custom: bool


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def offered_tools(specs: list[ToolSpec] | None) -> Iterator[OfferedTool]:
    """The tools to offer the model. Hosted tools are left out, since this server runs none."""
    for index, outer in enumerate(specs or []):
        group = outer if outer.type == "namespace" else None
        for spec in (group.tools or []) if group else [outer]:
            if spec.type in _CLIENT_TOOL_TYPES:
                yield _to_offered_tool(spec, group, f"tools[{index}]")


def to_chat(
    messages: list[Message],
    specs: list[ToolSpec] | None,
    choice: ToolChoice,
    parallel: bool | None,
    **fields: Any,
) -> Chat:
    offered = list(offered_tools(specs))
    if not isinstance(choice, ChosenTool):
        use = ToolUse(choice or "auto", None, parallel is not False)
    elif choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        entries = (allowed.tools or [])[: 2 * limits.TOOLS]
        names = dict.fromkeys(name for spec in entries for name in _chosen_names(spec, offered))
        use = ToolUse(allowed.mode or "auto", list(names), parallel is not False)
    elif choice.type in (*_CLIENT_TOOL_TYPES, "namespace"):
        use = ToolUse("required", _chosen_names(choice, offered), False)
    else:
        raise hosted_tool_error(choice.type or "")
    return make_chat(messages, [offer.tool for offer in offered], use, **fields)


class CustomInput:
    """Extracts a custom tool's text from its function's JSON arguments, as they stream."""

    def __init__(self) -> None:
        self._skip = len(_ARGUMENTS_PREFIX)  # characters of the prefix that are still to come
        self._pending = ""

    def feed(self, piece: str) -> str:
        text = self._pending + piece[self._skip :]
        self._skip = max(0, self._skip - len(piece))
        whole = _WHOLE_CHARACTERS.match(text)
        assert whole
        self._pending = text[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False)).encode(errors="replace").decode()


def _to_offered_tool(spec: ToolSpec, group: ToolSpec | None, where: str) -> OfferedTool:
    definition = spec.definition
    namespace = group.name if group else None
    name = definition.name and flat_name(namespace, definition.name)
    if spec.type != "custom":
        tool = function_tool(
            name, definition.description, definition.parameters, where, definition.strict
        )
        return OfferedTool(tool, definition.name or "", namespace, False)
    tool = function_tool(name, definition.description, _CUSTOM_SCHEMA, where, strict=True)
    grammar = (definition.format.grammar or definition.format) if definition.format else Grammar()
    if grammar.definition is not None:
        tool.grammar = Constraint(
            "regex" if grammar.syntax == "regex" else "grammar", grammar.definition, where
        )
        tool.description += f"\nIts input follows this {tool.grammar.kind}:\n{grammar.definition}"
    return OfferedTool(tool, definition.name or "", namespace, True)


def _chosen_names(spec: ToolSpec, offered: list[OfferedTool]) -> list[str]:
    """The names, as the model sees them, of the tools that one entry of `tool_choice` selects."""
    name = spec.definition.name or ""
    if spec.type == "namespace":
        listed = {tool.name for tool in spec.tools or []}  # if empty, the whole namespace is meant
        return [
            offer.tool.name
            for offer in offered
            if offer.namespace == name and (offer.name in listed or not listed)
        ]
    if spec.type not in _CLIENT_TOOL_TYPES:
        return []
    exact = [flat_name(spec.namespace, name)]
    if spec.namespace or any(offer.tool.name == name for offer in offered):
        return exact
    return [offer.tool.name for offer in offered if offer.name == name] or exact
