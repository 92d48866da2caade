"""Rewrites a chat's messages into the forms that templates insist on, and drops old turns."""

import hashlib
import json
from collections.abc import Callable
from itertools import pairwise, takewhile

from msgspec.structs import replace

from cortexlite.ipc.jobs import Message, Tool, ToolCall


def merge_same_role(messages: list[Message]) -> list[Message]:
    """Make one turn of consecutive plain messages from one role."""
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1][-1] if groups else None
        if last and last.role == message.role != "tool" and not last.calls:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        replace(group[-1], content="\n\n".join(m.content for m in group if m.content))
        for group in groups
    ]


def system_as_user(messages: list[Message], *, keep_first: bool) -> list[Message]:
    """Turn system messages into user text. With `keep_first`, those that open the chat remain."""
    return merge_same_role(
        [
            replace(message, role="user")
            if message.role == "system" and (index > 0 or not keep_first)
            else message
            for index, message in enumerate(merge_same_role(messages))
        ]
    )


def one_call_each(messages: list[Message]) -> list[Message]:
    """Turn parallel calls into a run of single calls, each followed by its result."""
    rewritten: list[Message] = []
    unanswered: dict[str, Message] = {}  # single calls by their id, held until their results
    for message in messages:
        if message.role != "tool":
            rewritten += unanswered.values()
            unanswered = {call.id: replace(message, calls=[call]) for call in message.calls}
            for call in message.calls[1:]:
                unanswered[call.id] = Message("assistant", calls=[call])
        elif message.call_id in unanswered:
            rewritten.append(unanswered.pop(message.call_id))
        if not message.calls:
            rewritten.append(message)
    return rewritten + list(unanswered.values())


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse any id but nine letters and digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    return [
        replace(m, call_id=short(m.call_id), calls=[replace(c, id=short(c.id)) for c in m.calls])
        for m in messages
    ]


def with_turns_between(messages: list[Message]) -> list[Message]:
    """Add filler turns, so that the user speaks first, and never straight after a tool."""
    filled, before = [], "system"
    for message in messages:
        if (before, message.role) == ("tool", "user"):
            filled.append(Message("assistant", "OK."))
        elif (before, message.role) == ("system", "assistant"):
            filled.append(Message("user"))
        filled.append(message)
        before = message.role
    return filled


def calls_as_text(messages: list[Message], write: Callable[[list[ToolCall]], str]) -> list[Message]:
    return [
        replace(m, content=f"{m.content}\n{write(m.calls)}".lstrip("\n"), calls=[])
        if m.calls
        else m
        for m in messages
    ]


def results_as_text(messages: list[Message]) -> list[Message]:
    return [
        Message("user", f"{m.name or 'The function'} returned: {m.content}")
        if m.role == "tool"
        else m
        for m in messages
    ]


def with_tools_described(messages: list[Message], tools: list[Tool], how: str) -> list[Message]:
    """List the tools in the system prompt, followed by `how` to call them."""
    listed = "".join(
        f"- {t.name}: {t.description} Its arguments: "
        f"{json.dumps(t.parameters, ensure_ascii=False)}\n"
        for t in tools
    )
    described = Message("system", f"You can call these functions:\n{listed}\n{how}")
    at = 1 if messages[0].role == "system" else 0  # after any system prompt, and joined to it
    return [*merge_same_role([*messages[:at], described]), *messages[at:]]


def turn_starts(messages: list[Message]) -> list[int]:
    """Where a shortened history may begin: at a user's turn, or after a whole tool exchange."""
    return [
        index
        for index, (before, message) in enumerate(pairwise(messages), 1)
        if message.role == "user" or (message.role, before.role) == ("assistant", "tool")
    ]


def without_oldest(messages: list[Message], start: int, *, keep_systems: bool) -> list[Message]:
    """Keep the system prompt and all from `start` on. In mid-turn, keep the user's request too.

    With `keep_systems`, later system messages are kept as well.
    """
    dropped = messages[:start]
    if keep_systems:
        kept = [message for message in dropped if message.role == "system"]
    else:
        kept = list(takewhile(lambda message: message.role == "system", dropped))
    if messages[start].role != "user":
        kept += [message for message in dropped if message.role == "user"][-1:]
    return kept + messages[start:]
