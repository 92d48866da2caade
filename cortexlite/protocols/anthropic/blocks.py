"""Anthropic's turns and content blocks, and their conversion to a job's messages."""

import json
from typing import Any, Literal

from msgspec import Struct, structs

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Media, Message, ToolCall
from cortexlite.protocols.anthropic.signatures import thinking_in
from cortexlite.protocols.anthropic.tools import ChangedTool, Toolbox
from cortexlite.protocols.chat_checks import attachment_placeholder, build_message, history_call
from cortexlite.protocols.decoding import unsupported

Effort = Literal["low", "medium", "high", "xhigh", "max"]
Parts = list[str | Media]

# Blocks that mean something only to Anthropic's servers.
_OPAQUE_TYPES = ("redacted_thinking", "fallback", "mcp_tool_listing")


class Source(Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class Transformations(Struct):
    oversized_image: Literal["downsize", "error"] | None = None


class Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    status: str | None = None
    title: str | None = None
    context: str | None = None
    url: str | None = None
    source: str | Source | None = None
    citations: Any = None  # a document's setting, or the list that an earlier reply's text had
    transformations: Transformations | None = None
    tabs: Any = None
    state_changes: Any = None
    tool: ChangedTool | None = None
    tool_changes: "list[Block] | None" = None


class TurnConfig(Struct):
    effort: Effort | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class Conversation:
    """Reads turns into `messages`, and tells the toolbox of each tool that they load or change."""

    def __init__(self, system: str | list[Block] | None, turns: list[Turn], tools: Toolbox) -> None:
        self._tools = tools
        self.messages: list[Message] = []
        if system:
            self.messages.append(build_message("system", self._parts(system, "system")))
        self._opening = list(self.messages)
        last_user = max((n for n, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            where = f"messages[{index}].content"
            if turn.role == "system":
                expired = turn.clear_at == "next_user_message" and index < last_user
                self._read_system_turn(turn, where, expired=expired)
            else:
                self._read_turn(turn, where)
        if not self.messages:
            raise InvalidInput("'messages' has nothing to reply to.", "messages")

    def _read_system_turn(self, turn: Turn, where: str, *, expired: bool) -> None:
        parts: Parts = []
        for index, block in enumerate(_blocks(turn)):
            parts += self._block_parts(block, f"{where}[{index}]")
        if parts and not expired:
            self.messages.append(build_message("system", parts))

    def _read_turn(self, turn: Turn, where: str) -> None:
        """Each tool's result becomes a message of its own, and so does the rest of the turn."""
        if turn.content is None:
            raise InvalidInput(f"'{where}' is missing.", where)
        draft, may_be_empty = _Draft(turn.role), True
        for index, block in enumerate(_blocks(turn)):
            param = f"{where}[{index}]"
            if block.type.endswith("tool_result"):
                if draft.calls:  # a hosted tool's result is in the same turn as its call
                    self.messages.append(draft.message())
                    draft = _Draft(turn.role)
                self.messages.append(self._result(block, param))
                may_be_empty = False
            elif block.type.endswith("tool_use"):
                if turn.role != "assistant" or not block.name:
                    raise InvalidInput(f"'{param}' needs a name, and the assistant's role.", param)
                self._tools.load(block.name)
                draft.calls.append(history_call(block.id, block.name, block.input))
            elif block.type == "thinking":
                draft.thoughts.append(block.thinking or thinking_in(block.signature))
            elif block.type == "compaction":
                if block.content:  # a compaction that failed has none
                    self._compact(block, param)
                    draft, may_be_empty = _Draft(turn.role), False
            elif block.type not in _OPAQUE_TYPES:
                draft.parts += self._block_parts(block, param)
        if draft.parts or draft.calls or may_be_empty:
            self.messages.append(draft.message())

    def _compact(self, block: Block, where: str) -> None:
        """Put a compaction's summary in place of all that came before it."""
        summary = self._parts(block.content, f"{where}.content")
        heading = "A summary of the conversation so far:"
        self.messages = [*self._opening, build_message("user", [heading, *summary])]
        for index, change in enumerate(block.tool_changes or []):
            self._change_tools(change, f"{where}.tool_changes[{index}]")

    def _change_tools(self, block: Block, where: str) -> None:
        where = f"{where}.tool"
        if block.tool is None:
            raise InvalidInput(f"'{where}' is missing.", where)
        if block.type == "tool_removal":
            self._tools.remove(block.tool, where)
        else:
            self._tools.add(block.tool, where)

    def _result(self, block: Block, where: str) -> Message:
        if block.status == "running":
            raise unsupported(f"{where}.status", "Send a tool's result once it has finished.")
        content = block.content
        if isinstance(content, dict) and block.type != "tool_result":
            for reference in _found_tools(content):
                self._tools.load(reference)
            content = _json(_readable(content))
        parts = self._parts(content, f"{where}.content", in_result=True)
        if block.is_error or block.status == "failed":
            text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {text}")
        return structs.replace(build_message("tool", parts), call_id=block.tool_use_id or "")

    def _parts(self, content: object, where: str, *, in_result: bool = False) -> Parts:
        if isinstance(content, dict):
            raise InvalidInput(f"'{where}' must be text or a list of blocks.", where)
        if not isinstance(content, list):
            return [str(content or "")]
        return [
            part
            for index, block in enumerate(content)
            for part in self._block_parts(block, f"{where}[{index}]", in_result=in_result)
        ]

    def _block_parts(self, block: Block, where: str, *, in_result: bool = False) -> Parts:
        if block.type == "text":
            if block.text is None:
                raise InvalidInput(f"'{where}' has no text.", where)
            return [block.text]
        if block.type == "image":
            return [_image(block, where)]
        if block.type in ("tool_addition", "tool_removal"):
            self._change_tools(block, where)
            return []
        if block.type == "tool_reference":
            self._tools.load(block.tool_name or "")
            return [f"The tool {block.tool_name} is loaded."]
        if block.type == "web_search_result":  # its text is encrypted
            return [f"{block.title} {block.url}"]
        if block.type == "browser_state":
            return [_json({"tabs": block.tabs, "state_changes": block.state_changes or []})]
        if block.type in ("document", "search_result"):
            return self._document_parts(block, where, in_result=in_result)
        return [attachment_placeholder(block.type, where, in_result=in_result)]

    def _document_parts(self, block: Block, where: str, *, in_result: bool) -> Parts:
        # In a tool's result this is let pass, because an error would end an agent's loop.
        if isinstance(block.citations, dict) and block.citations.get("enabled") and not in_result:
            raise unsupported(f"{where}.citations", "Turn them off, and ask for quotes instead.")
        source = block.source
        headings = [block.title, source if isinstance(source, str) else None, block.context]
        if block.type == "search_result":
            parts = self._parts(block.content, f"{where}.content", in_result=in_result)
        elif isinstance(source, Source) and source.type in ("text", "content"):
            content = source.data or source.content
            parts = self._parts(content, f"{where}.source.content", in_result=in_result)
        else:
            parts = [
                attachment_placeholder("document (a PDF or a file)", where, in_result=in_result)
            ]
        return [*filter(None, headings), *parts]


class _Draft(Struct):
    """The blocks of a turn that go into one message."""

    role: str
    parts: Parts = []
    calls: list[ToolCall] = []
    thoughts: list[str] = []

    def message(self) -> Message:
        message = build_message(self.role, self.parts)
        return structs.replace(message, calls=self.calls, reasoning="\n".join(self.thoughts))


def _blocks(turn: Turn) -> list[Block]:
    return [Block("text", turn.content)] if isinstance(turn.content, str) else turn.content or []


def _image(block: Block, where: str) -> Media:
    if block.transformations and block.transformations.oversized_image == "error":
        way_out = "Leave it out: an image is always scaled to the size that the model takes."
        raise unsupported(f"{where}.transformations.oversized_image", way_out)
    source = block.source if isinstance(block.source, Source) else Source("none")
    return Media(source.data or source.url or f"{source.type}:", where)


def _found_tools(result: dict[str, Any]) -> list[str]:
    """The names of the tools that a hosted search has found."""
    found = result.get("tool_references")
    listed = found if isinstance(found, list) else []
    return [str(entry.get("tool_name")) for entry in listed if isinstance(entry, dict)]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _readable(result: Any) -> Any:
    """A hosted tool's result, without what is encrypted or in base64."""
    if isinstance(result, list):
        return list(map(_readable, result))
    if not isinstance(result, dict):
        return result
    if result.get("type") == "base64":
        return attachment_placeholder("base64", "", in_result=True)
    return {key: _readable(value) for key, value in result.items() if "encrypted" not in key}
