"""`context_management`: edits that clear old thinking and old tool results from a prompt."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from cortexlite.ipc.jobs import Chat, Message
from cortexlite.protocols.decoding import unsupported

Counter = Callable[[Chat], Awaitable[int]]
"""Counts a chat's tokens."""

_CLEARED = "[This result was cleared, to save room.]"
_MOST_EDITS = 8  # there are three kinds, and each may count the prompt twice
# Anthropic's defaults.
_KEPT_THINKING_TURNS, _KEPT_TOOL_USES = 1, 3
_CLEAR_AT_TOKENS, _COMPACT_AT_TOKENS = 100_000, 150_000


class Amount(Struct):
    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: Annotated[int, Meta(ge=0)] = 0


class ClearThinking(Struct, tag="clear_thinking_20251015"):
    keep: Literal["all"] | Amount | None = None


class ClearToolUses(Struct, tag="clear_tool_uses_20250919"):
    trigger: Amount | None = None
    keep: Amount | None = None
    clear_at_least: Amount | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None


class Compact(Struct, tag="compact_20260112"):
    trigger: Amount | None = None


Edit = ClearThinking | ClearToolUses | Compact


class ContextManagement(Struct):
    edits: Annotated[list[Edit], Meta(max_length=_MOST_EDITS)] | None = None


class ClearedThinking(Struct, tag="clear_thinking_20251015"):
    cleared_thinking_turns: int
    cleared_input_tokens: int


class ClearedToolUses(Struct, tag="clear_tool_uses_20250919"):
    cleared_tool_uses: int
    cleared_input_tokens: int


class AppliedEdits(Struct):
    applied_edits: list[ClearedThinking | ClearedToolUses]


async def apply_edits(chat: Chat, edits: list[Edit], count: Counter) -> AppliedEdits:
    """Change the chat's messages as the edits ask, and report those that cleared something."""
    applied: list[ClearedThinking | ClearedToolUses | None] = []
    for edit in edits:
        if isinstance(edit, ClearThinking):
            applied.append(await _clear_thinking(chat, edit, count))
        elif isinstance(edit, ClearToolUses):
            applied.append(await _clear_tool_uses(chat, edit, count))
    return AppliedEdits([report for report in applied if report])


async def refuse_compaction(chat: Chat, edits: list[Edit], count: Counter) -> None:
    """Refuse an edit that compacts, once the prompt is long enough to trigger it."""
    for index, edit in enumerate(edits):
        if isinstance(edit, Compact):
            trigger = edit.trigger.value if edit.trigger else _COMPACT_AT_TOKENS
            if (tokens := await count(chat)) > trigger:
                raise unsupported(
                    f"context_management.edits[{index}]",
                    f"It compacts at a 'trigger' of {trigger} tokens, and the prompt has {tokens}. "
                    "Have the client summarise the conversation.",
                )


async def _clear_thinking(
    chat: Chat, edit: ClearThinking, count: Counter
) -> ClearedThinking | None:
    keep = edit.keep or Amount("thinking_turns", _KEPT_THINKING_TURNS)
    if not isinstance(keep, Amount) or keep.type == "all":
        return None
    numbered = list(_by_turn(chat.messages))
    thoughtful = sorted({turn for turn, message in numbered if message.reasoning}, reverse=True)
    if not (old := set(thoughtful[keep.value :])):
        return None
    before = await count(chat)
    chat.messages = [structs.replace(m, reasoning="") if n in old else m for n, m in numbered]
    return ClearedThinking(len(old), before - await count(chat))


def _by_turn(messages: list[Message]) -> Iterator[tuple[int, Message]]:
    """Each message after its turn's number. A turn goes on through all of its tool calls."""
    turn, earlier_role = 0, "system"
    for message in messages:
        if message.role == "user" and earlier_role != "tool":
            turn += 1
        earlier_role = message.role
        yield turn, message


async def _clear_tool_uses(
    chat: Chat, edit: ClearToolUses, count: Counter
) -> ClearedToolUses | None:
    calls = [call for message in chat.messages for call in message.calls]
    older = calls[::-1][edit.keep.value if edit.keep else _KEPT_TOOL_USES :]
    excluded = set(edit.exclude_tools or [])
    if not (old := {call.id for call in older if call.name not in excluded}):
        return None
    before, trigger = await count(chat), edit.trigger or Amount("input_tokens", _CLEAR_AT_TOKENS)
    if (len(calls) if trigger.type == "tool_uses" else before) <= trigger.value:
        return None
    named = edit.clear_tool_inputs
    inputs = {call.name for call in calls} if named is True else set(named or [])
    messages = [_without_uses(message, old, inputs) for message in chat.messages]
    saved = before - await count(structs.replace(chat, messages=messages))
    if edit.clear_at_least and saved < edit.clear_at_least.value:
        return None
    chat.messages = messages
    return ClearedToolUses(len(old), max(saved, 0))


def _without_uses(message: Message, ids: set[str], inputs: set[str]) -> Message:
    """The message without these calls' results, nor their arguments if `inputs` has the tool."""
    if message.role == "tool" and message.call_id in ids:
        return structs.replace(message, content=_CLEARED, media=[])
    calls = [
        structs.replace(call, arguments="{}") if call.id in ids and call.name in inputs else call
        for call in message.calls
    ]
    return structs.replace(message, calls=calls)
